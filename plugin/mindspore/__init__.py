"""The operators for MindSpore, with the arguments of `moefuse.torch`. They work in PyNative mode and in graphs."""

import sys
from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Tensor, ops
from mindspore.common.dtype import Type

from moefuse.arguments import dst_code, splits
from moefuse.converters.mindspore.trampoline import load_library
from moefuse.layer import expert_layer

from . import plain
from .lowering import TYPES, Integers, call, on_ascend, runs_fused
from .splitting import split_groups

__all__ = [
    "dequantize",
    "dynamic_quant",
    "from_fractal_nz",
    "grouped_matmul",
    "grouped_matmul_swiglu_quant",
    "grouped_matmul_with_routing",
    "moe_ffn",
    "npu_quant_gmm",
    "npu_quant_gmm_v2",
    "pack_quant_scale",
    "quantize_weight",
    "route",
    "swiglu_group_quant",
    "to_fractal_nz",
]

_DST_CODES = {ms.float8_e5m2: 291, ms.float8_e4m3fn: 292, ms.hifloat8: 290}
_OPERATORS = sys.modules[__name__]
_splits = ops.constexpr(splits)

if not on_ascend():
    load_library()  # a model loaded from MindIR calls no function of this module


@ops.constexpr
def _dst_code(operator: str, dst_type: int | Type, quant_mode: int) -> int:
    return dst_code(operator, dst_type, quant_mode, TYPES, _DST_CODES)


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group_list: Integers,
    split_item: int = 0,
    transpose_weight: bool = False,
    *,
    group_list_type: int = 0,
) -> Any:
    """Multiplies each group of rows of x [M, K] by its expert's weight [E, K, N] and adds its bias [E, N].

    Returns a list of E tensors for split_item 0 or 1, and one [M, N] tensor for 2 or 3.
    """
    split = _splits(split_item)
    y = call("grouped_matmul", x, weight, bias, group_list, transpose_weight, group_list_type)
    return split_groups(y, group_list, group_list_type) if split else y


def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    group_list: Integers,
    *,
    group_list_type: int = 0,
    clamp_limit: float = -1.0,
) -> tuple[Tensor, Tensor]:
    """int8 grouped matmul, SwiGLU and per-token quantisation. Returns int8 [M, N / 2] and float32 scales [M]."""
    return call(
        "grouped_matmul_swiglu_quant", x, weight, weight_scale, x_scale, group_list, group_list_type, clamp_limit
    )


def npu_quant_gmm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    offset: None = None,
    per_token_scale: Tensor | None = None,
    bias: Tensor | None = None,
    group_list: Integers | None = None,
    output_dtype: Type | None = None,
    act_type: int = 0,
) -> Tensor:
    """int8 grouped matmul with bias, scales and an activation. group_list holds running totals."""
    return call("npu_quant_gmm", x, weight, scale, offset, per_token_scale, bias, group_list, output_dtype, act_type)


def npu_quant_gmm_v2(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    offset: None = None,
    per_token_scale: Tensor | None = None,
    bias: Tensor | None = None,
    group_list: Integers | None = None,
    output_dtype: Type | None = None,
    act_type: int = 0,
) -> Tensor:
    """npu_quant_gmm with a count per group in group_list."""
    return call("npu_quant_gmm_v2", x, weight, scale, offset, per_token_scale, bias, group_list, output_dtype, act_type)


def swiglu_group_quant(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    group_index: Integers | None = None,
    scale: Tensor | None = None,
    dst_type: int | Type = 291,
    quant_mode: int = 0,
    block_size: int = 0,
    round_scale: bool = False,
    clamp_limit: float = -1.0,
    dst_type_max: float = 15.0,
    output_origin: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """SwiGLU, then block FP8 (quant_mode 0), MX FP8 or FP4 (1), or static (2) or dynamic (3) HiFloat8.

    Returns y, y_scale and y_origin.
    """
    code = _dst_code("swiglu_group_quant", dst_type, quant_mode)
    options = (quant_mode, block_size, round_scale, clamp_limit, dst_type_max, output_origin)
    return call("swiglu_group_quant", x, weight, group_index, scale, code, *options)


def grouped_matmul_with_routing(
    x: Tensor,
    weight: Tensor,
    ecounts: Integers,
    indices: Integers,
    scale: Tensor | None = None,
    scale2: Tensor | None = None,
    *,
    top_k: int,
    mode: str = "up",
    transpose_b: bool = True,
    out_dtype: Type | None = None,
    weight_format: str = "nd",
    routing: str = "sorted",
    strict: bool = True,
) -> Tensor:
    """Grouped matmul that gathers each token's row for its experts ("up"), or sums their rows per token ("down")."""
    options = (top_k, mode, transpose_b, out_dtype, weight_format, routing, strict)
    return call("grouped_matmul_with_routing", x, weight, ecounts, indices, scale, scale2, *options)


def moe_ffn(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor | Sequence[Sequence[int]],
    topk_weights: Tensor,
    *,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    clamp_limit: float = -1.0,
) -> Tensor:
    """A whole expert layer: x [T, H] through each chosen expert's gate_up [E, H, 2I], SwiGLU and down [E, I, H].

    Returns each token's weighted sum, [T, H]. int8 weights with their scales select W8A8. The id E skips a choice.
    """
    inputs = (x, gate_up, down, topk_ids, topk_weights, gate_up_scale, down_scale)
    if runs_fused(*inputs, clamp_limit):
        return call("moe_ffn", *inputs, clamp_limit)
    return expert_layer(_OPERATORS, plain, inputs, clamp_limit)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises [E, K, N] per output channel. Returns int8 [E, K, N] and float32 scales [E, N]."""
    return call("quantize_weight", weight)


def dynamic_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises [..., K] per token. Returns int8 [..., K] and float32 scales [...]."""
    return call("dynamic_quant", x)


def route(topk_ids: Tensor | Sequence[Sequence[int]], num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the choices in topk_ids [T, top_k] by expert, into slots.

    Returns, as int32, the experts' running totals, each slot's token, and each slot's place in topk_ids.flatten().
    """
    return call("route", topk_ids, num_experts)


def dequantize(
    y: Tensor,
    y_scale: Tensor,
    *,
    dst_type: int | Type,
    quant_mode: int,
    group_index: Integers | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """Undoes swiglu_group_quant's quantisation, given the same options. Returns float32."""
    code = _dst_code("dequantize", dst_type, quant_mode)
    return call("dequantize", y, y_scale, group_index, scale, code, quant_mode)


def pack_quant_scale(scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """Packs float32 multipliers, and offsets, into the int64 scale of npu_quant_gmm's int8 output."""
    return call("pack_quant_scale", scale, offset)


def to_fractal_nz(weight: Tensor) -> Tensor:
    """Tiles int8 [E, rows, columns] as [E, ceil(columns / 32), rows rounded up to 16, 32], padded with zeros."""
    return call("to_fractal_nz", weight)


def from_fractal_nz(weight: Tensor, rows: int = -1, columns: int = -1) -> Tensor:
    """Undoes to_fractal_nz. Without the sizes from before, the padding stays."""
    return call("from_fractal_nz", weight, rows, columns)
