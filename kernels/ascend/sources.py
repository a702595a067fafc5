"""Which kernel serves each operator, and the part of their source that is made from the definitions."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moefuse.graph_ops import OPERATORS, Operator, definition, dtypes, formats, ge, int8, layouts, matmul, swiglu

SOCS = ("ascend910b", "ascend950")
_FOLDER = Path(__file__).parent
_MIXED, _VECTOR, _VECTOR_WITH_SYNC = "KERNEL_TYPE_MIX_AIC_1_2", "KERNEL_TYPE_AIV_ONLY", "KERNEL_TYPE_MIX_AIV_1_0"


class AscendKernel(NamedTuple):
    header: str
    function: str
    task_type: str
    socs: tuple[str, ...] = SOCS


KERNELS = {
    "grouped_matmul": AscendKernel("matmul.h", "GroupedMatmulKernel", _MIXED),
    "grouped_matmul_split_k": AscendKernel("matmul.h", "GroupedMatmulSplitKKernel", _MIXED),
    "grouped_matmul_swiglu_quant": AscendKernel("matmul.h", "GroupedMatmulSwigluQuantKernel", _MIXED),
    "npu_quant_gmm": AscendKernel("matmul.h", "QuantGmmKernel", _MIXED),
    "npu_quant_gmm_v2": AscendKernel("matmul.h", "QuantGmmKernel", _MIXED),
    "grouped_matmul_with_routing": AscendKernel("routing.h", "GroupedMatmulWithRoutingKernel", _MIXED),
    "swiglu_group_quant": AscendKernel("swiglu.h", "SwigluGroupQuantKernel", _VECTOR_WITH_SYNC, ("ascend950",)),
    "dequantize": AscendKernel("swiglu.h", "DequantizeKernel", _VECTOR, ("ascend950",)),
    "route": AscendKernel("sort.h", "RouteKernel", _VECTOR),
    "dynamic_quant": AscendKernel("int8.h", "DynamicQuantKernel", _VECTOR),
    "quantize_weight": AscendKernel("int8.h", "QuantizeWeightKernel", _VECTOR),
    "pack_quant_scale": AscendKernel("int8.h", "PackQuantScaleKernel", _VECTOR),
    "to_fractal_nz": AscendKernel("layouts.h", "ToFractalNzKernel", _VECTOR),
    "from_fractal_nz": AscendKernel("layouts.h", "FromFractalNzKernel", _VECTOR),
}


def operators_on(soc: str) -> list[Operator]:
    return [operator for operator in OPERATORS if soc in KERNELS[operator.name].socs]


def entry_name(operator: Operator) -> str:
    """CANN finds a kernel's file and function by this form of the operator's type."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", operator.ge_type).lower()


def tiling_function(operator: Operator) -> str:
    return "moefuse::tiling::" + operator.ge_type.removeprefix("Moefuse")


def _entry(operator: Operator) -> str:
    kernel, tensors = KERNELS[operator.name], [*(tensor.name for tensor in operator.inputs), *operator.outputs]
    return f"""#include "{kernel.header}"

extern "C" __global__ __aicore__ void {entry_name(operator)}(
    {", ".join(f"GM_ADDR {name}" for name in (*tensors, "workspace", "tiling"))})
{{
    KERNEL_TASK_TYPE_DEFAULT({kernel.task_type});
    REGISTER_TILING_DEFAULT(moefuse::TilingData);
    GET_TILING_DATA(data, tiling);
    AscendC::TPipe pipe;
    moefuse::KeepNonFinite keep;
    moefuse::{kernel.function}({", ".join(tensors)}, AscendC::GetUserWorkspace(workspace), pipe, data);
}}
"""


def _constants() -> dict[str, int | float]:
    named = {
        int8: "INT8_AMAX_FLOOR MULTIPLIER_MASK SHIFT_AT SHIFT_ON_AT OFFSET_AT SIGNED_AT "
        "OFFSET_MIN OFFSET_MAX OFFSET_MASK",
        layouts: "NZ_ROWS NZ_COLUMNS",
        matmul: "RELU GELU_TANH FAST_GELU SILU",
        swiglu: "BLOCK_FP8 MX HIFLOAT8_STATIC HIFLOAT8_DYNAMIC FP8_AMAX_FLOOR HIFLOAT8_AMAX_FLOOR",
    }
    found: dict[str, int | float] = {name: dtype.ge for dtype, name in dtypes.CONSTANT_NAMES.items()}
    found |= {"ABSENT": dtypes.NO_DTYPE, "MAX_RANK": definition.MAX_RANK}
    found |= {name: getattr(module, name) for module, names in named.items() for name in names.split()}
    found |= {"FP8_BLOCK": swiglu.BLOCK_SIZES[swiglu.BLOCK_FP8], "MX_BLOCK": swiglu.BLOCK_SIZES[swiglu.MX]}
    found |= {f"{name}_TOP_EXPONENT": formats.MINIFLOATS[vars(dtypes)[name]].max_exponent for name in ("E2M1", "E1M2")}
    values = {name: formats.code_values(vars(dtypes)[name]) for name in ("E4M3", "E5M2", "E2M1", "E1M2", "HIFLOAT8")}
    return {**found, **{f"{name}_TOP": float(each[np.isfinite(each)].max()) for name, each in values.items()}}


def _definitions() -> str:
    lines = "".join(
        f"constexpr float {name} = {value!r}f;\n"
        if isinstance(value, float)
        else f"constexpr {'u' * (value >= 2**31)}int32_t {name} = {value};\n"
        for name, value in _constants().items()
    )
    return f"#pragma once\n\n#include <cstdint>\n\nnamespace moefuse {{\n{lines}}}  // namespace moefuse\n"


def kernel_sources(soc: str) -> dict[str, str]:
    """Every file that a chip's kernels and tiling consist of, by its path. CANN and the simulator get the same."""
    files = {str(path.relative_to(_FOLDER)): path.read_text() for path in sorted(_FOLDER.glob("op_*/*.h"))}
    entries = {f"op_kernel/{entry_name(operator)}.cpp": _entry(operator) for operator in operators_on(soc)}
    files |= {f"op_host/{name}": text for name, text in ge.host_headers().items()}
    return {**files, "op_kernel/definitions.h": _definitions(), **entries}
