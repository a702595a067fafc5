"""Takes Python arguments as users bring them to an operator, in any framework."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from moefuse.graph_ops import ArgumentError, ArgumentTypeError, DType, Input, Operator
from moefuse.graph_ops.errors import either, refusal

LISTS = (list, tuple, range, np.ndarray)


class Types(NamedTuple):
    """A framework's classes."""

    tensor: type
    dtype: type
    symbolic_ints: tuple[type, ...] = ()
    symbolic_floats: tuple[type, ...] = ()


def check_types(operator: Operator, args: Sequence[Any], types: Types) -> None:
    count, nothing = len(operator.inputs), type(None)
    accepted: dict[type, tuple[tuple[type, ...], str]] = {
        int: ((Integral, *types.symbolic_ints), "an integer"),
        float: ((Real, *types.symbolic_ints, *types.symbolic_floats), "a number"),
        bool: ((Integral, np.bool_), "True or False"),
        str: ((str,), "a string"),
        DType: ((types.dtype, nothing), "a dtype or None"),
    }
    expected = [
        *(((types.tensor, nothing), "a tensor or a list" if t.listable else "a tensor") for t in operator.inputs),
        *(accepted[attr.kind] for attr in operator.attrs),
    ]
    for at, (name, value, (classes, fits)) in enumerate(zip(operator.parameters, args, expected, strict=True)):
        if value is None and at < count and not operator.inputs[at].optional:
            raise ArgumentTypeError(refusal(operator.name, name, "is None", "a tensor"))
        if not isinstance(value, classes):
            raise ArgumentTypeError(refusal(operator.name, name, f"is of type {type(value).__name__}", fits))


def integer_array(operator: Operator, tensor: Input, values: Any) -> np.ndarray:
    """A list of integers, for an input that may be one."""
    assert tensor.listable is not None
    name, dtype = operator.name, tensor.listable.name
    try:
        given = np.asarray(values)
    except ValueError:
        raise ArgumentError(refusal(name, tensor.name, "is ragged", "rows of equal length")) from None
    if given.size and given.dtype.kind not in "iu":
        raise ArgumentTypeError(refusal(name, tensor.name, f"holds {given.dtype} values", "integers"))
    narrowed = given.astype(dtype, order="C")
    if given.dtype != dtype and (narrowed != given).any():
        raise ArgumentError(
            refusal(name, tensor.name, f"holds {given[narrowed != given][0]}", f"values that fit {dtype}")
        )
    return narrowed


def dst_code(operator: str, dst_type: Any, quant_mode: int, types: Types, codes: Mapping[Any, int]) -> Any:
    """dst_type may be one of the framework's dtypes. The HiFloat8 modes ignore it."""
    if not isinstance(dst_type, types.dtype):
        return dst_type
    if dst_type not in codes and quant_mode in (0, 1):
        raise ArgumentTypeError(refusal(operator, "dst_type", f"is {dst_type}", f"an integer code, {either(codes)}"))
    return codes.get(dst_type, 290)


def splits(split_item: int) -> bool:
    if split_item not in (0, 1, 2, 3):
        fits = "0 or 1 for a tensor per group, 2 or 3 for one tensor"
        raise ArgumentError(refusal("grouped_matmul", "split_item", f"is {split_item!r}", fits))
    return split_item < 2


def group_sizes(group_list: Any, group_list_type: int) -> list[int]:
    values = group_list.tolist() if hasattr(group_list, "tolist") else list(group_list)
    return values if group_list_type else [end - start for start, end in pairwise([0, *values])]
