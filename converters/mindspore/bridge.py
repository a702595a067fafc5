"""Translates between MindSpore's dtypes and shapes and the definitions'."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mindspore as ms

from moefuse.graph_ops import ArgumentError, Call, DType, Operator, TensorSpec
from moefuse.graph_ops.definition import UNKNOWN
from moefuse.graph_ops.dtypes import DTYPES, E1M2, E2M1, E8M0, UINT8
from moefuse.graph_ops.errors import refusal

_UNKNOWN_RANK = -2
_AS_BYTES = (E8M0, E2M1, E1M2)


def mindspore_dtype(dtype: DType) -> Any:
    """MindSpore has no E8M0 or FP4. Their bytes are held as uint8."""
    return getattr(ms, UINT8.name if dtype in _AS_BYTES else dtype.name)


_KNOWN = {mindspore_dtype(dtype): dtype for dtype in DTYPES if dtype not in _AS_BYTES}


@cache
def own_dtype(dtype: Any) -> DType:
    """A dtype that no operator takes is named all the same, for the refusal."""
    return _KNOWN.get(dtype) or DType(str(dtype).lower(), 8, ge=-1, acl=-1)


def own_shape(shape: Sequence[int]) -> tuple[Any, ...]:
    return tuple(UNKNOWN if size < 0 else size for size in shape)


def mindspore_shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(-1 if size is UNKNOWN else size for size in spec.stored_shape)


def bind(operator: Operator, layouts: Sequence[Any], attrs: Sequence[Any]) -> Call:
    """Each layout is None or starts with a shape and a dtype, as MindSpore has them."""
    for tensor, layout in zip(operator.inputs, layouts, strict=True):
        if layout and _UNKNOWN_RANK in layout[0]:
            fits = "a known rank; sizes may be unknown"
            raise ArgumentError(refusal(operator.name, tensor.name, "has an unknown rank", fits))
    specs = [layout and TensorSpec(own_shape(layout[0]), own_dtype(layout[1])) for layout in layouts]
    return operator.bind(specs, operator.own_attrs(attrs, own_dtype))
