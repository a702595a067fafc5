"""Registers every definition as torch.ops.moefuse.<name>, with its kernels and its fake kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moefuse.backends import cpu_backend
from moefuse.graph_ops import OPERATORS, REQUIRED, ArgumentError, Call, DType, Operator
from moefuse.graph_ops.errors import refusal
from moefuse.kernels import portable
from moefuse.kernels.portable.bridge import bind, empty_outputs, op_name, spec_of, split_arguments

from .cpu_calls import Result, run_on_cpu
from .npu_calls import run_on_npu

LIBRARY = torch.library.Library("moefuse", "DEF")
_SCHEMA_TYPES = {int: "int", float: "float", bool: "bool", str: "str", DType: "ScalarType?"}


def schema(operator: Operator) -> str:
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


def checked(operator: Operator, args: tuple[Any, ...]) -> tuple[Call, Sequence[Tensor | None], torch.device]:
    tensors, attrs = split_arguments(operator, args)
    call = bind(operator, [spec_of(tensor) for tensor in tensors], attrs)
    return call, tensors, _check_devices(operator, tensors)


def _result(outputs: list[Tensor]) -> Result:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _fake(operator: Operator, *args: Any) -> Result:
    call, _, device = checked(operator, args)
    return _result(empty_outputs(call, device))


def _portable(operator: Operator, *args: Any) -> Result:
    return _result(portable.run(*checked(operator, args)))


def _on_npu(operator: Operator, *args: Any) -> Result:
    return _result(run_on_npu(*checked(operator, args)))


def _on_cpu(operator: Operator, *args: Any) -> Result:
    if cpu_backend.get() == "portable":
        return _portable(operator, *args)
    return run_on_cpu(operator, *split_arguments(operator, args))


for _operator in OPERATORS:
    _name = op_name(_operator)
    LIBRARY.define(_name + schema(_operator), tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    LIBRARY.impl(_name, partial(_on_cpu, _operator), "CPU")
    LIBRARY.impl(_name, partial(_on_npu, _operator), "PrivateUse1")
    LIBRARY.impl(_name, partial(_portable, _operator), "CompositeExplicitAutograd")
    torch.library.register_fake(f"moefuse::{_name}", partial(_fake, _operator), lib=LIBRARY)
