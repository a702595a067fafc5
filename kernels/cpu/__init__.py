"""Tuned CPU kernels. They work on addresses and know no framework."""

from collections.abc import Callable

from moefuse.graph_ops import Call

from . import matmul, operands, swiglu
from .launch import Kernel, Setting, with_huge_pages
from .targets import Target, current_target
from .threads import share_openmp_threads

_PLANNERS: dict[str, Callable[[Setting], Kernel]] = {
    "grouped_matmul": matmul.grouped_matmul,
    "grouped_matmul_split_k": matmul.grouped_matmul_split_k,
    "grouped_matmul_swiglu_quant": matmul.grouped_matmul_swiglu_quant,
    "grouped_matmul_with_routing": matmul.grouped_matmul_with_routing,
    "npu_quant_gmm": matmul.npu_quant_gmm,
    "npu_quant_gmm_v2": matmul.npu_quant_gmm,
    "swiglu_group_quant": swiglu.swiglu_group_quant,
    "dequantize": swiglu.dequantize,
    "dynamic_quant": operands.dynamic_quant,
    "quantize_weight": operands.quantize_weight,
    "route": operands.route,
    "pack_quant_scale": operands.pack_quant_scale,
    "to_fractal_nz": operands.to_fractal_nz,
    "from_fractal_nz": operands.from_fractal_nz,
}


def prepare(call: Call, strides: dict[str, tuple[int, ...]], threads: int, target: Target) -> tuple[Kernel, set[str]]:
    """The kernel for a checked call, given the strides of its non-contiguous inputs.

    Also gives the names of those among them that the kernel needs as contiguous copies.
    """
    setting = Setting(call, strides, threads, target)
    kernel = _PLANNERS[call.operator.name](setting)
    return with_huge_pages(kernel, call), set(strides) - setting.in_place


__all__ = ["Kernel", "Target", "current_target", "prepare", "share_openmp_threads"]
