"""Runs the tuned or the simulated kernels in the caller's thread, for PyNative calls that record no gradient.

Through a Custom primitive they would run in the background while the caller spins on one of the cores. MindSpore would
also copy every view, and raise a kernel's error only when some later result is read.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from mindspore import Tensor

from moefuse import planning
from moefuse.converters.mindspore.bridge import bind, mindspore_dtype
from moefuse.converters.mindspore.trampoline import thread_count
from moefuse.graph_ops import ArgumentError, Operator
from moefuse.kernels import cpu


def _address(tensor: Tensor) -> int:
    """data_ptr waits for the operators that MindSpore has queued."""
    address = (tensor.init_data() if tensor.has_init else tensor).data_ptr()
    if not address and tensor.size:
        raise ArgumentError(f"a tensor of shape {list(tensor.shape)} has no data; PyNative calls need real tensors")
    return address


@lru_cache(cpu.PLANS)
def _plan(
    operator: Operator, threads: int, target: planning.Target, attrs: tuple[Any, ...], *layouts: Any
) -> Callable[[Sequence[Any]], Any]:
    if any(layout and -1 in layout[0] for layout in layouts):
        raise ArgumentError(f"{operator.name}: a tensor has unknown sizes; PyNative calls need real tensors")
    call = bind(operator, layouts, attrs)
    kernel, copied = planning.prepare(call, [layout and layout[2] for layout in layouts], threads, target)
    allocations = [(out.stored_shape, mindspore_dtype(out.dtype)) for out in call.outputs]

    def run(tensors: Sequence[Any]) -> Any:
        tensors = [tensor.contiguous() if at in copied else tensor for at, tensor in enumerate(tensors)]
        outputs = [Tensor(dtype=dtype, shape=shape) for shape, dtype in allocations]  # mint.empty would be queued
        kernel(*[0 if tensor is None else _address(tensor) for tensor in (*tensors, *outputs)])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return run


def run_on_cpu(operator: Operator, tensors: Sequence[Tensor | None], attrs: tuple[Any, ...]) -> Any:
    layouts = [
        None if t is None else (t.shape, t.dtype, None if t.is_contiguous() else (*t.stride(),)) for t in tensors
    ]
    return _plan(operator, thread_count(), planning.current_target(), attrs, *layouts)(tensors)
