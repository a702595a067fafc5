"""Operators that make the int8 matmuls' operands."""

from .definition import Call, Input, Operator, TensorSpec
from .dtypes import FLOAT32, FLOATS, INDICES, INT8, INT64

INT8_AMAX_FLOOR = 2.0**-126

# Fields of npu_quant_gmm's packed int64 scale.
MULTIPLIER_MASK = 0xFFFFE000  # the top 19 bits of a float32
SHIFT_AT, SHIFT_ON_AT, OFFSET_AT, SIGNED_AT = 32, 36, 37, 46
OFFSET_MIN, OFFSET_MAX, OFFSET_MASK = -256, 255, 0x1FF


def _dynamic_quant(call: Call) -> tuple[TensorSpec, ...]:
    call.dtypes()
    shape = call.args.x.shape
    if not shape or shape[-1] < 1:
        call.refuse_shape("x", "[..., K] with K of at least 1")
    return TensorSpec(shape, INT8), TensorSpec(shape[:-1], FLOAT32)


def _quantize_weight(call: Call) -> tuple[TensorSpec, ...]:
    call.dtypes()
    experts, depth, columns = call.dims("weight", "E", "K", "N")
    if depth < 1:
        call.refuse_shape("weight", "[E, K, N] with K of at least 1")
    return TensorSpec((experts, depth, columns), INT8), TensorSpec((experts, columns), FLOAT32)


def _pack_quant_scale(call: Call) -> tuple[TensorSpec, ...]:
    call.dtypes()
    shape, offset = call.args.scale.shape, call.args.offset
    if offset is not None:
        pairs = zip(reversed(offset.shape), reversed(shape), strict=False)
        if len(offset.shape) > len(shape) or any((size != wanted) & (size != 1) for size, wanted in pairs):
            call.refuse_shape("offset", f"a shape that broadcasts to scale's {list(shape)}")
    return (TensorSpec(shape, INT64),)


DYNAMIC_QUANT = Operator(
    "dynamic_quant",
    "MoefuseDynamicQuant",
    inputs=(Input("x"),),
    attrs=(),
    outputs=("y", "scale"),
    dtype_table=({"x": FLOATS},),
    rule=_dynamic_quant,
)

QUANTIZE_WEIGHT = Operator(
    "quantize_weight",
    "MoefuseQuantizeWeight",
    inputs=(Input("weight"),),
    attrs=(),
    outputs=("y", "scale"),
    dtype_table=({"weight": FLOATS},),
    rule=_quantize_weight,
)

PACK_QUANT_SCALE = Operator(
    "pack_quant_scale",
    "MoefusePackQuantScale",
    inputs=(Input("scale"), Input("offset", optional=True)),
    attrs=(),
    outputs=("packed",),
    dtype_table=({"scale": [FLOAT32], "offset": [FLOAT32, *INDICES]},),
    rule=_pack_quant_scale,
)
