"""Translates between torch's tensors, dtypes and calls and the definitions'."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from moefuse.graph_ops import GROUPED_MATMUL, Call, DType, Operator, TensorSpec
from moefuse.graph_ops.dtypes import DTYPES


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.torch_name)


_KNOWN = {torch_dtype(dtype): dtype for dtype in DTYPES if not dtype.storage}
# FP4 is packed uint8 everywhere but at the output of a GE graph.
_KNOWN[torch.float4_e2m1fn_x2] = _KNOWN[torch.uint8]


@cache
def own_dtype(dtype: torch.dtype) -> DType:
    """A dtype that no operator takes is named all the same, for the refusal."""
    return _KNOWN.get(dtype) or DType(str(dtype).removeprefix("torch."), 8 * dtype.itemsize, ge=-1, acl=-1)


def spec_of(tensor: torch.Tensor | None) -> TensorSpec | None:
    return None if tensor is None else TensorSpec(tuple(tensor.shape), own_dtype(tensor.dtype))


def op_name(operator: Operator) -> str:
    """Under torch.ops.moefuse. There, grouped_matmul is the fused operator followed by split_item's split."""
    return "grouped_matmul_unsplit" if operator is GROUPED_MATMUL else operator.name


def split_arguments(operator: Operator, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Inputs and attributes. torch leaves out trailing arguments that have their default."""
    args += operator.defaults[len(args) :]
    return args[: len(operator.inputs)], args[len(operator.inputs) :]


def bind(operator: Operator, specs: Sequence[TensorSpec | None], attrs: Sequence[Any]) -> Call:
    return operator.bind(specs, operator.own_attrs(attrs, own_dtype))


def empty_outputs(call: Call, device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(out.stored_shape, dtype=torch_dtype(out.dtype), device=device) for out in call.outputs]
