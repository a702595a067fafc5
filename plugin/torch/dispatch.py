"""Calls an operator through torch's dispatcher, or past it where the dispatcher would only cost time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor

from moefuse.arguments import check_types
from moefuse.backends import BACKENDS, cpu_backend
from moefuse.graph_ops import MOE_FFN, Operator
from moefuse.kernels.portable.bridge import op_name

from .arguments import TYPES, with_tensors
from .autograd import FORMULAS, tracks_gradients
from .cpu_calls import run_on_cpu


def _key_sets(always: list[str], outside_inference_mode: list[str]) -> set[int]:
    found, keys = set(), _C.DispatchKeySet(_C.DispatchKey.Undefined)
    for names in (always, outside_inference_mode):
        for name in names:
            keys = keys.add(getattr(_C.DispatchKey, name))
        found.add(keys.raw_repr())
    return found


_PLAIN_TENSOR = _key_sets(["CPU", "AutocastCPU"], ["ADInplaceOrView", "AutogradCPU"])
_PLAIN_THREAD = _key_sets(["BackendSelect"], ["ADInplaceOrView"])


def _nothing_intercepts(tensors: Sequence[Tensor | None]) -> bool:
    """No mode, tracer, transform, profiler or tensor subclass wants to see the call."""
    for tensor in tensors:
        if tensor is not None and _C._dispatch_keys(tensor).raw_repr() not in _PLAIN_TENSOR:
            return False
    return (
        _C._dispatch_tls_local_include_set().raw_repr() in _PLAIN_THREAD
        and not _C._has_torch_function(tensors)
        and not _C._autograd._profiler_enabled()
    )


def caller(operator: Operator) -> Callable[..., Any]:
    op = getattr(torch.ops.moefuse, op_name(operator)).default
    count, differentiable = len(operator.inputs), operator in FORMULAS or operator is MOE_FFN
    direct = {"cpu"} if operator is MOE_FFN else {*BACKENDS} - {"portable"}
    checked: set[tuple[type, ...]] = set()

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            args = with_tensors(operator, args)
            check_types(operator, args, TYPES)
            return op(*args)
        if (*map(type, args),) not in checked:
            args = with_tensors(operator, args)
            if (types := (*map(type, args),)) not in checked:
                check_types(operator, args, TYPES)
                checked.add(types)
        tensors = args[:count]
        # The dispatcher takes as long as a whole small call.
        if (
            _nothing_intercepts(tensors)
            and cpu_backend.get() in direct
            and not (differentiable and tracks_gradients(tensors))
        ):
            return run_on_cpu(operator, tensors, args[count:])
        return op(*args)

    return call
