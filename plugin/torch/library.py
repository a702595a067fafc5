"""Registers every definition as torch.ops.moefuse.<name>, with its kernels and its fake kernel."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from moefuse.backends import cpu_backend
from moefuse.graph_ops import OPERATORS, REQUIRED, ArgumentError, Call, DType, Operator, TensorSpec
from moefuse.graph_ops.errors import refusal
from moefuse.kernels import cpu, portable
from moefuse.kernels.portable.bridge import bind, op_name, own_dtype, spec_of, split_arguments, torch_dtype

LIBRARY = torch.library.Library("moefuse", "DEF")
_SCHEMA_TYPES = {int: "int", float: "float", bool: "bool", str: "str", DType: "ScalarType?"}
_CPU = torch.device("cpu")
_PLANS = 4096  # distinct shapes whose checks and plans are remembered

cpu.share_openmp_threads(torch._C.__file__)


def _schema(operator: Operator) -> str:
    # A schema allows defaults only at the end of its parameters.
    last_required = max(index for index, tensor in enumerate(operator.inputs) if not tensor.optional)
    tensors = [
        f"Tensor{'?' * tensor.optional} {tensor.name}{'=None' * (index > last_required)}"
        for index, tensor in enumerate(operator.inputs)
    ]
    attrs = [
        f"{_SCHEMA_TYPES[attr.kind]} {attr.name}{'' if attr.default is REQUIRED else f'={attr.default!r}'}"
        for attr in operator.attrs
    ]
    return f"({', '.join(tensors + attrs)}) -> ({', '.join(['Tensor'] * len(operator.outputs))})"


def _check_devices(operator: Operator, tensors: Sequence[Tensor | None]) -> torch.device:
    """Group lists may stay on the CPU."""
    device = next(tensor.device for tensor in tensors if tensor is not None)
    for definition, tensor in zip(operator.inputs, tensors, strict=True):
        if tensor is not None and tensor.device != device and not (definition.listable and tensor.is_cpu):
            fits = f"{device}, where {operator.inputs[0].name} is"
            raise ArgumentError(refusal(operator.name, definition.name, f"is on {tensor.device}", fits))
    return device


def _checked(operator: Operator, args: tuple[Any, ...]) -> tuple[Call, Sequence[Tensor | None], torch.device]:
    tensors, attrs = split_arguments(operator, args)
    call = bind(operator, [spec_of(tensor) for tensor in tensors], attrs)
    return call, tensors, _check_devices(operator, tensors)


def _result(outputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _fake(operator: Operator, *args: Any) -> Tensor | tuple[Tensor, ...]:
    call, _, device = _checked(operator, args)
    return _result([torch.empty(out.stored_shape, dtype=torch_dtype(out.dtype), device=device) for out in call.outputs])


def _portable(operator: Operator, *args: Any) -> Tensor | tuple[Tensor, ...]:
    return _result(portable.run(*_checked(operator, args)))


@lru_cache(_PLANS)
def _plan(
    operator: Operator, threads: int, target: cpu.Target, attrs: tuple[Any, ...], *layouts: Any
) -> Callable[..., Tensor | tuple[Tensor, ...]]:
    """Does once all that depends only on shapes, strides, dtypes and attributes."""
    specs = [layout and TensorSpec(tuple(layout[0]), own_dtype(layout[2])) for layout in layouts]
    call = bind(operator, specs, attrs)
    strides = {tensor.name: layout[1] for tensor, layout in zip(operator.inputs, layouts, strict=True) if layout and layout[1]}
    kernel, to_copy = cpu.prepare(call, strides, threads, target)
    copied = [tensor.name in to_copy for tensor in operator.inputs]
    allocations = [(out.stored_shape, torch_dtype(out.dtype)) for out in call.outputs]

    def run(tensors: Sequence[Any]) -> Tensor | tuple[Tensor, ...]:
        if to_copy:
            tensors = [tensor.contiguous() if copy else tensor for tensor, copy in zip(tensors, copied, strict=True)]
        outputs = [torch.empty(shape, dtype=dtype, device=_CPU) for shape, dtype in allocations]
        kernel(*[0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *outputs)])
        return _result(outputs)

    return run


def _on_cpu(operator: Operator, *args: Any) -> Tensor | tuple[Tensor, ...]:
    if cpu_backend.get() == "portable":
        return _portable(operator, *args)
    tensors, attrs = split_arguments(operator, args)
    layouts = [None if t is None else (t.shape, None if t.is_contiguous() else t.stride(), t.dtype) for t in tensors]
    return _plan(operator, torch.get_num_threads(), cpu.current_target(), attrs, *layouts)(tensors)


for _operator in OPERATORS:
    _name = op_name(_operator)
    LIBRARY.define(_name + _schema(_operator), tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    LIBRARY.impl(_name, partial(_on_cpu, _operator), "CPU")
    LIBRARY.impl(_name, partial(_portable, _operator), "CompositeExplicitAutograd")
    torch.library.register_fake(f"moefuse::{_name}", partial(_fake, _operator), lib=LIBRARY)
