"""The matmul operators."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moefuse.graph_ops import Call, int8, matmul
from moefuse.graph_ops.routing import routed_slots
from moefuse.graph_ops.swiglu import clamp_bound

from .bridge import torch_dtype
from .operands import quantise_last_dim, untile
from .swiglu import swiglu

_EXACT_DEPTH = 1024  # so many int8 products sum exactly in float32, which every device multiplies


def _groups(ends: list[int]) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            yield expert, slice(start, end)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """In float32, or exactly in int32."""
    if x.is_floating_point():
        # A library's summation order may follow the strides; results must not.
        return x.float().contiguous() @ weight.float().contiguous()
    sums = x.new_zeros(len(x), weight.shape[1], dtype=torch.int32)
    for left, right in zip(x.split(_EXACT_DEPTH, 1), weight.split(_EXACT_DEPTH), strict=True):
        sums += (left.float() @ right.float()).int()
    return sums


def _zeros(call: Call, like: Tensor) -> list[Tensor]:
    return [like.new_zeros(out.shape, dtype=torch_dtype(out.dtype)) for out in call.outputs]


def grouped_matmul(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor) -> list[Tensor]:
    (y,) = _zeros(call, x)
    for expert, rows in _groups(matmul.group_ends(call, group_list.tolist())):
        sums = _product(x[rows], weight[expert].T if call.args.transpose_weight else weight[expert])
        y[rows] = sums if bias is None else sums + bias[expert]
    return [y]


def grouped_matmul_split_k(call: Call, x: Tensor, other: Tensor, group_list: Tensor) -> list[Tensor]:
    (y,) = _zeros(call, x)
    for group, rows in _groups(matmul.group_ends(call, group_list.tolist())):
        y[group] = _product(x[rows].T, other[rows])
    return [y]


def grouped_matmul_swiglu_quant(
    call: Call, x: Tensor, weight: Tensor, weight_scale: Tensor, x_scale: Tensor, group_list: Tensor
) -> list[Tensor]:
    y, y_scale = _zeros(call, x)
    for expert, rows in _groups(matmul.group_ends(call, group_list.tolist())):
        dequantised = _product(x[rows], weight[expert]).float() * x_scale[rows, None] * weight_scale[expert]
        y[rows], y_scale[rows] = quantise_last_dim(swiglu(dequantised, clamp_bound(call.args)))
    return [y, y_scale]


def _activate(z: Tensor, act_type: int) -> Tensor:
    if act_type == matmul.RELU:
        return z.relu()
    if act_type == matmul.GELU_TANH:
        t = (z + z * z * z * 0.044715) * 1.5957691216057308
        return z / ((-t.abs()).exp() + 1) * t.clamp(max=0).exp()
    if act_type == matmul.FAST_GELU:
        return z / (1 + (-1.702 * z).exp())
    return z / (1 + (-z).exp()) if act_type == matmul.SILU else z


def _requantise(sums: Tensor, packed: Tensor) -> Tensor:
    shifted = (sums >> ((packed >> int8.SHIFT_AT & 15) + 1)).clamp(-(2**15), 2**15 - 1)
    sums = torch.where(packed >> int8.SHIFT_ON_AT & 1 == 1, shifted, sums)
    multiplier = (packed & int8.MULTIPLIER_MASK).int().view(torch.float32)
    rounded = (sums.float() * multiplier).nan_to_num().round().clamp(int8.OFFSET_MIN, int8.OFFSET_MAX).long()
    offset = (packed >> int8.OFFSET_AT & int8.OFFSET_MASK ^ 256) - 256
    floor = (packed >> int8.SIGNED_AT & 1) * -128
    return (rounded + offset).clamp(floor, floor + 255)


def npu_quant_gmm(
    call: Call,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: None,
    per_token_scale: Tensor | None,
    bias: Tensor | None,
    group_list: Tensor,
) -> list[Tensor]:
    (y,) = _zeros(call, x)
    for expert, rows in _groups(matmul.group_ends(call, group_list.tolist())):
        sums = _product(x[rows], weight[expert])
        if bias is not None:
            sums += bias[expert]
        if y.dtype == torch.int8:
            y[rows] = _requantise(sums, scale[expert])
            continue
        z = sums.float() * scale[expert].float()
        y[rows] = _activate(z if per_token_scale is None else z * per_token_scale[rows, None], call.args.act_type)
    return [y]


def grouped_matmul_with_routing(
    call: Call, x: Tensor, weight: Tensor, ecounts: Tensor, indices: Tensor, scale: Tensor | None, scale2: Tensor | None
) -> list[Tensor]:
    args, (out,) = call.args, call.outputs
    slots = routed_slots(call, ecounts.tolist(), indices.cpu().numpy())
    sources, targets = (
        torch.arange(len(indices), device=x.device) if rows is None else torch.tensor(rows, device=x.device)
        for rows in (slots.sources, slots.targets)
    )
    y = x.new_zeros(out.shape, dtype=torch.float32 if args.mode == "down" else torch_dtype(out.dtype))
    stored = (out.shape[1], x.shape[1]) if args.transpose_b else (x.shape[1], out.shape[1])
    for expert, span in _groups(slots.ends):
        matrix = untile(weight[expert : expert + 1], *stored)[0] if args.weight_format == "nz" else weight[expert]
        products = _product(x[sources[span]], matrix.T if args.transpose_b else matrix)
        if scale is not None and scale2 is not None:
            products = products.float() * scale[expert] * scale2[sources[span]].view(-1, 1)
        if args.mode == "up":
            y[targets[span]] = products.to(y.dtype)
        else:
            _add_rows(y, targets[span], products)
    return [y.to(torch_dtype(out.dtype))]


def _add_rows(y: Tensor, rows: Tensor, values: Tensor) -> None:
    """Adds in the order given. Rows that repeat go in separate rounds, as index_add_ would race on them."""
    rows, order = rows.sort(stable=True)
    repeat = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    for turn in range(int(repeat.max()) + 1):
        y[rows[repeat == turn]] += values[order[repeat == turn]]
