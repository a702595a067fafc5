"""Tuned CPU kernels. They work on addresses and know no framework."""

from collections.abc import Callable, Sequence

from moefuse.graph_ops import Call

from . import layer, matmul, operands, swiglu
from .launch import Kernel, Setting
from .pages import with_huge_pages
from .targets import Target, current_target
from .threads import share_openmp_threads

PLANS = 4096  # how many prepared kernels a caller should keep

_PLANNERS: dict[str, Callable[[Setting], Kernel]] = {
    "grouped_matmul": matmul.grouped_matmul,
    "grouped_matmul_split_k": matmul.grouped_matmul_split_k,
    "grouped_matmul_swiglu_quant": matmul.grouped_matmul_swiglu_quant,
    "grouped_matmul_with_routing": matmul.grouped_matmul_with_routing,
    "npu_quant_gmm": matmul.npu_quant_gmm,
    "npu_quant_gmm_v2": matmul.npu_quant_gmm,
    "moe_ffn": layer.moe_ffn,
    "swiglu_group_quant": swiglu.swiglu_group_quant,
    "dequantize": swiglu.dequantize,
    "dynamic_quant": operands.dynamic_quant,
    "quantize_weight": operands.quantize_weight,
    "route": operands.route,
    "pack_quant_scale": operands.pack_quant_scale,
    "to_fractal_nz": operands.to_fractal_nz,
    "from_fractal_nz": operands.from_fractal_nz,
}


def prepare(
    call: Call, strides: Sequence[tuple[int, ...] | None], threads: int, target: Target
) -> tuple[Kernel, set[int]]:
    """The kernel for a checked call. `strides` has an entry per input: None if it is contiguous or absent.

    Also gives the places of the inputs that the kernel needs as contiguous copies.
    """
    call.check_limits()
    names = [tensor.name for tensor in call.operator.inputs]
    setting = Setting(call, {name: given for name, given in zip(names, strides, strict=True) if given}, threads, target)
    kernel = with_huge_pages(_PLANNERS[call.operator.name](setting), call)
    return kernel, {names.index(name) for name in setting.strides.keys() - setting.in_place}


__all__ = ["PLANS", "Kernel", "Target", "current_target", "prepare", "share_openmp_threads"]
