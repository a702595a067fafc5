"""The operators in plain torch: the fallback on any device without kernels of its own.

Group lists and indices are read on the host, so a call waits for the device.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moefuse.graph_ops import Call

from . import matmul, operands, swiglu

_KERNELS: dict[str, Callable[..., list[Tensor]]] = {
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


def run(call: Call, tensors: Sequence[Tensor | None], device: torch.device) -> list[Tensor]:
    call.check_limits()
    # Autocast would lower the float32 matmuls, which the int8 ones rely on being exact.
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return [output.contiguous() for output in _KERNELS[call.operator.name](call, *tensors)]
