"""Runs the tuned or the simulated kernels on CPU tensors."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from moefuse import planning
from moefuse.graph_ops import Operator, TensorSpec
from moefuse.kernels import cpu
from moefuse.kernels.portable.bridge import bind, own_dtype, torch_dtype

Result = Tensor | tuple[Tensor, ...]

_CPU = torch.device("cpu")

cpu.share_openmp_threads(torch._C.__file__)


@lru_cache(cpu.PLANS)
def _plan(
    operator: Operator, threads: int, target: planning.Target, attrs: tuple[Any, ...], *layouts: Any
) -> Callable[[Sequence[Any]], Result]:
    """Does once all that depends only on shapes, strides, dtypes and attributes."""
    call = bind(operator, [layout and TensorSpec(tuple(layout[0]), own_dtype(layout[1])) for layout in layouts], attrs)
    kernel, copied = planning.prepare(call, [layout and layout[2] for layout in layouts], threads, target)
    allocations = [(out.stored_shape, torch_dtype(out.dtype)) for out in call.outputs]

    def run(tensors: Sequence[Any]) -> Result:
        if copied:
            tensors = [tensor.contiguous() if at in copied else tensor for at, tensor in enumerate(tensors)]
        outputs = [torch.empty(shape, dtype=dtype, device=_CPU) for shape, dtype in allocations]
        kernel(*[0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *outputs)])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return run


def run_on_cpu(operator: Operator, tensors: Sequence[Tensor | None], attrs: tuple[Any, ...]) -> Result:
    layouts = [None if t is None else (t.shape, t.dtype, None if t.is_contiguous() else t.stride()) for t in tensors]
    return _plan(operator, torch.get_num_threads(), planning.current_target(), attrs, *layouts)(tensors)
