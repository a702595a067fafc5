"""torch's side of taking Python arguments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moefuse.arguments import LISTS, Types, integer_array
from moefuse.graph_ops import Input, Operator

Integers = Tensor | Sequence[int] | np.ndarray

TYPES = Types(Tensor, torch.dtype, (torch.SymInt,), (torch.SymFloat,))
DST_CODES = {torch.float8_e5m2: 291, torch.float8_e4m3fn: 292, torch.float4_e2m1fn_x2: 296}


def _as_tensor(operator: Operator, tensor: Input, values: Any) -> Any:
    if tensor.listable is None or not isinstance(values, LISTS):
        return values
    if not torch.compiler.is_compiling():
        return torch.from_numpy(integer_array(operator, tensor, values))
    traced = torch.as_tensor(values) if isinstance(values, np.ndarray) else torch.tensor(values)
    return traced if traced.is_floating_point() and len(values) else traced.to(getattr(torch, tensor.listable.name))


def with_tensors(operator: Operator, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Makes tensors of the lists of integers. Anything else is left for the operator to judge."""
    inputs = [_as_tensor(operator, tensor, values) for tensor, values in zip(operator.inputs, args, strict=False)]
    return (*inputs, *args[len(inputs) :])
