"""Takes Python arguments as users bring them to an operator."""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moefuse.graph_ops import ArgumentTypeError, DType, Operator
from moefuse.graph_ops.errors import refusal
from moefuse.kernels.portable.bridge import op_name

Integers = Tensor | Sequence[int] | np.ndarray

_ACCEPTED: dict[type, tuple[tuple[type, ...], str]] = {
    int: ((Integral, torch.SymInt), "an integer"),
    float: ((Real, torch.SymInt, torch.SymFloat), "a number"),
    bool: ((Integral, np.bool_), "True or False"),
    str: ((str,), "a string"),
    DType: ((torch.dtype, type(None)), "a torch dtype or None"),
}


def _wrong_type(operator: str, argument: str, value: Any, fits: str) -> ArgumentTypeError:
    return ArgumentTypeError(refusal(operator, argument, f"is of type {type(value).__name__}", fits))


def as_tensor(operator: str, argument: str, values: Any, dtype: torch.dtype = torch.int64) -> Any:
    """Makes a tensor of a list of integers. Anything else is left for the operator to judge."""
    if isinstance(values, Tensor) or not isinstance(values, (list, tuple, range, np.ndarray)):
        return values
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype) if len(values) == 0 else torch.as_tensor(values)
    fits = f"integers that fit {str(dtype).removeprefix('torch.')}, in rows of equal length"
    try:
        given = torch.tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(refusal(operator, argument, f"cannot be read ({error})", fits)) from None
    if given.dtype == dtype:
        return given
    tensor = given.to(dtype)
    if given.numel() and (given.is_floating_point() or given.dtype == torch.bool or not torch.equal(tensor, given)):
        raise ArgumentTypeError(refusal(operator, argument, f"holds {given.dtype} values", fits))
    return tensor


def caller(operator: Operator) -> Callable[..., Any]:
    """Calls the torch operator, but raises this package's errors for arguments of the wrong Python type."""
    op, name = getattr(torch.ops.moefuse, op_name(operator)).default, operator.name
    expected = (
        *((t.name, (Tensor, type(None)), "a tensor or a list" if t.listable else "a tensor") for t in operator.inputs),
        *((attr.name, *_ACCEPTED[attr.kind]) for attr in operator.attrs),
    )
    first = operator.inputs[0].name

    def check(args: tuple[Any, ...]) -> None:
        if args[0] is None:  # torch would find no device to dispatch to
            raise ArgumentTypeError(refusal(name, first, "is None", "a tensor"))
        for (argument, accepted, fits), value in zip(expected, args, strict=True):
            if not isinstance(value, accepted):
                raise _wrong_type(name, argument, value, fits) from None

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            check(args)
            return op(*args)
        try:
            return op(*args)
        except RuntimeError:
            check(args)
            raise

    return call
