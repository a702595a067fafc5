"""GE's built-in nodes on the host: those that TorchAir emits for an MoE block and its gradient.

Each takes its inputs in order and its attributes by name. An attribute that a kernel does not name is an error,
and so is a value that it cannot honour.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.graph_ops import DType

from .protobuf import TORCH_DTYPES


class LowBitTensor(NamedTuple):
    """A tensor of a type that torch lacks. Its shape counts elements, as GE does."""

    packed: Tensor
    shape: tuple[int, ...]
    dtype: DType


class Node(NamedTuple):
    run: Callable[..., Any]
    fixed: dict[str, Any]  # attributes that are supported at this value only
    ignored: Sequence[str]  # attributes that do not change the result


def _node(run: Callable[..., Any], *ignored: str, **fixed: Any) -> Node:
    return Node(run, fixed, ignored)


def _ints(tensor: Tensor) -> list[int]:
    return tensor.flatten().tolist()


def _reshape(x: Tensor | LowBitTensor, shape: Tensor) -> Tensor | LowBitTensor:
    if isinstance(x, Tensor):
        return x.reshape(_ints(shape))
    return x._replace(shape=torch.empty(x.shape, device="meta").reshape(_ints(shape)).shape)


def _bitcast(x: Tensor | LowBitTensor, type: int) -> Tensor:
    """A wider type takes up the last dimension, and a narrower one adds a dimension."""
    dtype = TORCH_DTYPES[type]
    bits, source = (x.dtype.bits, x.packed) if isinstance(x, LowBitTensor) else (8 * x.itemsize, x.contiguous())
    shape, ratio = tuple(x.shape), 8 * dtype.itemsize // bits
    if ratio > 1 and shape[-1] != ratio:
        raise RuntimeError(f"Bitcast to {dtype} needs a last dimension of {ratio}, not shape {list(shape)}")
    shape = shape[:-1] if ratio > 1 else shape if ratio == 1 else (*shape, bits // 8 // dtype.itemsize)
    return source.flatten().view(dtype).view(shape)


def _matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *_: None, transpose_x1: bool = False, transpose_x2: bool = False
) -> Tensor:
    a, b = a.mT if transpose_x1 else a, b.mT if transpose_x2 else b
    return a @ b if bias is None else torch.addmm(bias, a, b)


def _gather(x: Tensor, indices: Tensor, axis: Tensor | int = 0) -> Tensor:
    return x[(slice(None),) * (int(axis) % x.dim()) + (indices.long(),)]


def _index(x: Tensor, *indices: Tensor, indices_mask: list[int]) -> Tensor:
    remaining = iter(indices)
    return x[tuple(next(remaining) if given else slice(None) for given in indices_mask)]


def _slice(x: Tensor, begin: Tensor, end: Tensor, axes: Tensor | None, strides: Tensor | None) -> Tensor:
    picks, count = [slice(None)] * x.dim(), begin.numel()
    steps = [1] * count if strides is None else _ints(strides)
    for axis, *bounds in zip(
        range(count) if axes is None else _ints(axes), _ints(begin), _ints(end), steps, strict=True
    ):
        picks[axis] = slice(*bounds)
    return x[tuple(picks)]


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    scatter = {"none": torch.scatter, "add": torch.scatter_add}[reduction]
    return scatter(x, axis, indices.long(), updates)


def _reduction(reduce: Callable[..., Tensor]) -> Node:
    def run(x: Tensor, axes: Tensor, keep_dims: bool = False) -> Tensor:
        return reduce(x, _ints(axes), keep_dims).to(x.dtype) if axes.numel() else x

    return _node(run, noop_with_empty_axes=True)


def _with_int32_indices(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return pair[0], pair[1].int()


def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _several(parts: Sequence[Tensor]) -> Any:
    return parts if len(parts) > 1 else parts[0]


def _split(x: Tensor, sizes: Tensor, axis: Tensor) -> Any:
    rest = x.shape[int(axis)] - int(sizes.clamp(min=0).sum())
    return _several(x.split([rest if size == -1 else size for size in _ints(sizes)], int(axis)))


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "ClipByValueV2": torch.clamp,
    "Equal": torch.eq,
    "FloorDiv": partial(torch.div, rounding_mode="floor"),
    "FloorMod": torch.remainder,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "LogicalAnd": torch.logical_and,
    "LogicalNot": torch.logical_not,
    "LogicalOr": torch.logical_or,
    "MaskedFill": torch.masked_fill,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "NotEqual": torch.ne,
    "OnesLike": torch.ones_like,
    "RealDiv": torch.div,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Rsqrt": torch.rsqrt,
    "SelectV2": torch.where,
    "Sigmoid": torch.sigmoid,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "ZerosLike": torch.zeros_like,
}
_GATHER_HINTS = ("validate_indices", "negative_index_support", "is_preprocessed")
_NATURAL = {"base": -1.0, "scale": 1.0, "shift": 0.0}
_NO_MASKS = {f"{name}_mask": 0 for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}

NODES: dict[str, Node] = {
    **{name: _node(function) for name, function in _ELEMENTWISE.items()},
    "AxpyV2": _node(lambda a, b, alpha: torch.add(a, b, alpha=alpha.item())),
    "Sxpy": _node(lambda a, b, alpha: torch.sub(a, b, alpha=alpha.item())),
    "Muls": _node(lambda x, value: (x * value).to(x.dtype)),
    "Pow": _node(lambda x, power: x ** (power if power.dim() else power.item())),
    "Exp": _node(torch.exp, **_NATURAL),
    "Log": _node(torch.log, **_NATURAL),
    "Swish": _node(functional.silu, scale=1.0),
    "Cast": _node(lambda x, dst_type: x.to(TORCH_DTYPES[dst_type])),
    "Bitcast": _node(_bitcast, keep_dim=False),
    # Making tensors
    "Fill": _node(lambda dims, value: value.new_full(_ints(dims), value.item())),
    "Range": _node(lambda start, *rest: torch.arange(start.item(), *(t.item() for t in rest), dtype=start.dtype)),
    "Shape": _node(lambda x, dtype=3: torch.tensor(x.shape, dtype=TORCH_DTYPES[dtype])),
    "Size": _node(lambda x, dtype=3: torch.tensor(prod(x.shape), dtype=TORCH_DTYPES[dtype])),
    # Rearranging. No node here writes to its input, so copies can be left out.
    "Identity": _node(lambda x: x),
    "TensorMove": _node(lambda x: x),
    "Reshape": _node(_reshape, axis=0, num_axes=-1),
    "Unsqueeze": _node(_unsqueeze),
    "Squeeze": _node(lambda x, axis=(): x.squeeze(axis) if axis else x.squeeze()),
    "Transpose": _node(lambda x, perm: x.permute(_ints(perm))),
    "BroadcastTo": _node(lambda x, shape: x.expand(_ints(shape))),
    "Tile": _node(lambda x, multiples: x.tile(_ints(multiples))),
    "Pack": _node(lambda *parts, axis=0: torch.stack(parts, axis), "N"),
    "Unpack": _node(lambda x, axis=0: _several(x.unbind(axis)), "num"),
    "ConcatV2": _node(lambda *parts: torch.cat(parts[:-1], int(parts[-1])), "N"),
    "SplitV": _node(_split, "num_split"),
    "StridedSliceV2": _node(_slice, **_NO_MASKS),
    # Gathering and scattering
    "Gather": _node(_gather, *_GATHER_HINTS, batch_dims=0),
    "GatherV2": _node(_gather, *_GATHER_HINTS, batch_dims=0),
    "GatherElements": _node(lambda x, index, dim=0: x.gather(dim, index.long())),
    "IndexByTensor": _node(_index),
    "ScatterElements": _node(_scatter),
    "InplaceIndexAdd": _node(lambda x, at, rows, alpha, axis: x.index_add(axis, at.long(), rows, alpha=alpha.item())),
    # Reducing and ranking
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceAny": _reduction(torch.any),
    "Cumsum": _node(lambda x, axis: x.cumsum(int(axis), dtype=x.dtype), exclusive=False, reverse=False),
    "SoftmaxV2": _node(lambda x, axes: x.softmax(*axes), half_to_float=False),
    "LogSoftmaxV2": _node(lambda x, axes: x.log_softmax(*axes)),
    "ArgMaxV2": _node(lambda x, axis, dtype=9: x.argmax(int(axis)).to(TORCH_DTYPES[dtype])),
    "ArgMaxWithValue": _node(lambda x, dimension, keep_dims: _with_int32_indices(x.max(dimension, keep_dims))[::-1]),
    "TopKV2": _node(
        lambda x, k, dim=-1, largest=True, sorted=True: _with_int32_indices(x.topk(int(k), dim, largest, sorted)),
        "sort_policy",
    ),
    "Sort": _node(lambda x, axis=-1, **options: _with_int32_indices(x.sort(dim=axis, **{"stable": False, **options}))),
    "LayerNormV4": _node(
        lambda x, shape, gain, shift, epsilon: torch.native_layer_norm(x, _ints(shape), gain, shift, epsilon)
    ),
    # Matmuls
    "MatMul": _node(_matmul),
    "MatMulV2": _node(_matmul, offset_x=0),
    "BatchMatMul": _node(
        lambda a, b, adj_x1=False, adj_x2=False: _matmul(a, b, transpose_x1=adj_x1, transpose_x2=adj_x2)
    ),
}


def builtin_kernel(ge_type: str, attributes: dict[str, Any]) -> Callable[..., Any]:
    run, fixed, ignored = NODES[ge_type]
    for name, supported in fixed.items():
        if attributes.get(name, supported) != supported:
            raise NotImplementedError(f"moefuse's host runner runs {ge_type} only with {name}={supported}")
    return partial(run, **{name: value for name, value in attributes.items() if name not in (*fixed, *ignored)})
