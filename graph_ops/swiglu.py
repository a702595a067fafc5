"""SwiGLU with low-bit quantisation, and its inverse."""

from math import inf, prod
from types import SimpleNamespace
from typing import Any

from .definition import MAX_RANK, Attr, Call, Input, Operator, TensorSpec, differs
from .dtypes import (
    BY_GE_NUMBER,
    DST_CODES,
    DST_TYPES,
    E4M3,
    E5M2,
    E8M0,
    FLOAT32,
    FLOATS,
    HIFLOAT8,
    INDICES,
    INT64,
    UINT8,
    DType,
)
from .groups import running_totals

BLOCK_FP8, MX, HIFLOAT8_STATIC, HIFLOAT8_DYNAMIC = QUANT_MODES = (0, 1, 2, 3)
BLOCK_SIZES = {BLOCK_FP8: 128, MX: 32}
WIDTH_MULTIPLE = 256
# Smallest block maximum that a scale is made from, so that a block of zeros has a usable one.
FP8_AMAX_FLOOR = 1e-4
HIFLOAT8_AMAX_FLOOR = 1e-8
_FLOAT32_MAX = 3.4028234663852886e38

_DST_CODES_OF_MODE = {BLOCK_FP8: (23, 24, 291, 292), MX: (23, 24, 291, 292, 296, 297)}


def quantised_dtype(args: SimpleNamespace) -> DType:
    """The format that dst_type and quant_mode select."""
    return DST_TYPES[args.dst_type] if args.quant_mode in BLOCK_SIZES else HIFLOAT8


class DstTypeAttr(Attr):
    """Frameworks pass torch_npu's codes; GE takes its own DataType."""

    holds_dtype = True

    @property
    def ge_default(self) -> int:
        return DST_TYPES[self.default].ge

    def to_ge(self, args: SimpleNamespace) -> int:
        return quantised_dtype(args).ge

    def from_ge(self, value: Any) -> int:
        return DST_CODES[BY_GE_NUMBER[value]]


def check_clamp_limit(call: Call, zero_is_off: bool = False) -> None:
    limit = call.args.clamp_limit
    if not (limit > 0 or limit == -1 or (zero_is_off and limit == 0)):
        call.refuse("clamp_limit", f"is {limit}", "a positive limit, or -1 for none")


def clamp_bound(args: SimpleNamespace) -> float:
    """The limit to clamp with: infinite when clamping is off."""
    return args.clamp_limit if 0 < args.clamp_limit <= _FLOAT32_MAX else inf


def _check_format(call: Call) -> None:
    call.choice("quant_mode", QUANT_MODES)
    mode = call.args.quant_mode
    if mode in _DST_CODES_OF_MODE:
        call.choice("dst_type", _DST_CODES_OF_MODE[mode], f"when quant_mode is {mode}")


def _scale_spec(call: Call, leading: tuple[int, ...], width: int) -> TensorSpec:
    """y_scale for rows of `width` quantised values. Checks the tensors that decide it."""
    args = call.args
    groups = 1 if args.group_index is None else call.dims("group_index", "G")[0]
    if groups < 1:
        call.refuse_shape("group_index", "at least one group")
    if args.quant_mode == BLOCK_FP8:
        return TensorSpec((*leading, width // BLOCK_SIZES[BLOCK_FP8]), FLOAT32)
    if args.quant_mode == MX:
        return TensorSpec((*leading, width // (2 * BLOCK_SIZES[MX]), 2), E8M0)
    if args.quant_mode == HIFLOAT8_DYNAMIC:
        return TensorSpec((groups,), FLOAT32)
    if args.scale is None:
        call.refuse("scale", "is None", "one float32 multiplier per group when quant_mode is 2")
    call.shape("scale", G=groups)
    return TensorSpec((0,), FLOAT32)


def _swiglu_group_quant(call: Call) -> tuple[TensorSpec, ...]:
    args = call.args
    mode, when = args.quant_mode, f"when quant_mode is {args.quant_mode}"
    _check_format(call)
    check_clamp_limit(call, zero_is_off=mode not in BLOCK_SIZES)
    if mode in BLOCK_SIZES:
        call.choice("block_size", (0, BLOCK_SIZES[mode]), when)
        call.choice("output_origin", (False,), when)
    elif not 0 < args.dst_type_max <= _FLOAT32_MAX:
        call.refuse("dst_type_max", f"is {args.dst_type_max}", "a positive finite number, such as 15, 56, 224 or 32768")
    if mode == MX:
        call.choice("round_scale", (True,), when)
    call.dtypes()

    shape = args.x.shape
    max_rank = MAX_RANK - 1 if mode == MX else MAX_RANK  # MX scales have one more dimension
    if not 1 <= len(shape) <= max_rank:
        call.refuse_shape("x", f"1 to {max_rank} dimensions {when}")
    if shape[-1] % WIDTH_MULTIPLE != 0 or shape[-1] < 1:
        call.refuse_shape("x", f"a last dimension that is a positive multiple of {WIDTH_MULTIPLE}")
    leading, width = shape[:-1], shape[-1] // 2
    if args.weight is not None and args.weight.elements != prod(leading):
        call.refuse_shape("weight", f"{prod(leading)} elements, one per row of x")
    y = TensorSpec((*leading, width), quantised_dtype(args))
    return y, _scale_spec(call, leading, width), TensorSpec(y.shape if args.output_origin else (0,), args.x.dtype)


def _dequantize(call: Call) -> tuple[TensorSpec, ...]:
    args = call.args
    _check_format(call)
    dtype = quantised_dtype(args)
    formats = {"y": [dtype, UINT8], "y_scale": [E8M0, UINT8] if args.quant_mode == MX else [FLOAT32]}
    call.noting(f" for dst_type {args.dst_type} and quant_mode {args.quant_mode}").dtypes([formats])
    call.dtypes()
    if not args.y.shape:
        call.refuse_shape("y", "at least one dimension")
    leading, width = args.y.shape[:-1], args.y.shape[-1] * (8 // dtype.bits)
    if width % (WIDTH_MULTIPLE // 2) != 0 or width < 1:
        call.refuse_shape("y", f"rows that hold a positive multiple of {WIDTH_MULTIPLE // 2} values")
    scale = _scale_spec(call, leading, width)
    if differs(args.y_scale, scale.shape):
        call.refuse_shape("y_scale", f"{list(scale.shape)} for this y, quant_mode and group_index")
    return (TensorSpec((*leading, width), FLOAT32),)


_GROUP_INDEX = Input("group_index", optional=True, listable=INT64)

SWIGLU_GROUP_QUANT = Operator(
    "swiglu_group_quant",
    "MoefuseSwigluGroupQuant",
    inputs=(Input("x"), Input("weight", optional=True), _GROUP_INDEX, Input("scale", optional=True)),
    attrs=(
        DstTypeAttr("dst_type", int, 291),
        Attr("quant_mode", int, BLOCK_FP8),
        Attr("block_size", int, 0),
        Attr("round_scale", bool, False),
        Attr("clamp_limit", float, -1.0),
        Attr("dst_type_max", float, 15.0),
        Attr("output_origin", bool, False),
    ),
    outputs=("y", "y_scale", "y_origin"),
    dtype_table=({"x": FLOATS, "weight": [FLOAT32], "group_index": INDICES, "scale": [FLOAT32]},),
    rule=_swiglu_group_quant,
)

DEQUANTIZE = Operator(
    "dequantize",
    "MoefuseDequantize",
    inputs=(Input("y"), Input("y_scale"), _GROUP_INDEX, Input("scale", optional=True)),
    attrs=(DstTypeAttr("dst_type", int, 291), Attr("quant_mode", int, BLOCK_FP8)),
    outputs=("values",),
    dtype_table=(
        {
            "y": [E5M2, E4M3, HIFLOAT8, UINT8],
            "y_scale": [FLOAT32, E8M0, UINT8],
            "group_index": INDICES,
            "scale": [FLOAT32],
        },
    ),
    rule=_dequantize,
)


def group_index_ends(call: Call, group_index: list[int]) -> list[int]:
    """The row at which each group ends. Without a group_index, all rows are one group."""
    rows = prod(call.outputs[0].shape[:-1])
    if call.args.group_index is None:
        return [rows]
    other_way = "pass the number of rows in each group"
    return running_totals(call, "group_index", group_index, counts=True, rows=rows, other_way=other_way)
