"""Takes Python arguments as users bring them to an operator."""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moefuse.graph_ops import ArgumentError, ArgumentTypeError, DType, Operator
from moefuse.graph_ops.errors import refusal

Integers = Tensor | Sequence[int] | np.ndarray

_ACCEPTED: dict[type, tuple[tuple[type, ...], str]] = {
    int: ((Integral, torch.SymInt), "an integer"),
    float: ((Real, torch.SymInt, torch.SymFloat), "a number"),
    bool: ((Integral, np.bool_), "True or False"),
    str: ((str,), "a string"),
    DType: ((torch.dtype, type(None)), "a torch dtype or None"),
}


def as_tensor(operator: str, argument: str, values: Any, dtype: str = "int64") -> Any:
    """Makes a tensor of a list of integers. Anything else is left for the operator to judge."""
    if isinstance(values, Tensor) or not isinstance(values, (list, tuple, range, np.ndarray)):
        return values
    if torch.compiler.is_compiling():
        traced = torch.as_tensor(values) if isinstance(values, np.ndarray) else torch.tensor(values)
        return traced if traced.is_floating_point() and len(values) else traced.to(getattr(torch, dtype))
    try:
        given = np.asarray(values)
    except ValueError:
        raise ArgumentError(refusal(operator, argument, "is ragged", "rows of equal length")) from None
    if given.size and given.dtype.kind not in "iu":
        raise ArgumentTypeError(refusal(operator, argument, f"holds {given.dtype} values", "integers"))
    narrowed = given.astype(dtype)
    if given.dtype != dtype and (narrowed != given).any():
        raise ArgumentError(
            refusal(operator, argument, f"holds {given[narrowed != given][0]}", f"values that fit {dtype}")
        )
    return torch.from_numpy(narrowed)


def type_checker(operator: Operator) -> Callable[[tuple[Any, ...]], None]:
    """Raises this package's errors for arguments of the wrong Python type, where torch would raise RuntimeError."""
    name, first = operator.name, operator.inputs[0].name
    expected = (
        *((t.name, (Tensor, type(None)), "a tensor or a list" if t.listable else "a tensor") for t in operator.inputs),
        *((attr.name, *_ACCEPTED[attr.kind]) for attr in operator.attrs),
    )

    def check(args: tuple[Any, ...]) -> None:
        if args[0] is None:  # torch would find no device to dispatch to
            raise ArgumentTypeError(refusal(name, first, "is None", "a tensor"))
        for (argument, accepted, fits), value in zip(expected, args, strict=True):
            if not isinstance(value, accepted):
                raise ArgumentTypeError(refusal(name, argument, f"is of type {type(value).__name__}", fits))

    return check
