"""Conversions, activations and low-bit encoders on vectors."""

from llvmlite import ir

from moefuse.graph_ops import matmul
from moefuse.graph_ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, DType
from moefuse.graph_ops.formats import MINIFLOATS, Minifloat

from .emit import F16, F32, I8, I16, I32, Span, Value

ABS_MASK, EXPONENT_MASK = 0x7FFFFFFF, 0x7F800000
MANTISSA_BITS, BIAS = 23, 127
# Adding this to a float32 below 2^22 rounds it to an integer, which then stands in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# A least-squares fit of e^x on [-ln 2 / 2, ln 2 / 2], highest power first.
_EXP_SERIES = (0.00137511506, 0.00836898998, 0.0416695446, 0.166665178, 0.499999885, 1.0, 1.0)

STORED: dict[DType, ir.Type] = {FLOAT32: F32, FLOAT16: I16, BFLOAT16: I16, INT8: I8, INT32: I32}


def widen(stored: Value, dtype: DType) -> Value:
    if dtype is FLOAT32:
        return stored
    if dtype is BFLOAT16:
        return (stored.cast("zext", I32) << 16).view(F32)
    if stored.routine.target.converts_float16:
        return stored.view(F16).cast("fpext", F32)
    bits = stored.cast("zext", I32)
    shifted = (bits & 0x7FFF) << 13
    rebiased = (shifted + (112 << MANTISSA_BITS)).unless(shifted > (0x7C00 << 13) - 1, shifted | EXPONENT_MASK)
    subnormal = (bits & 0x3FF).cast("sitofp", F32) * 2.0**-24
    return (rebiased.unless(shifted < 0x400 << 13, subnormal.view(I32)) | (bits >> 15 << 31)).view(F32)


def narrow(value: Value, dtype: DType) -> Value:
    """Rounds to nearest, ties to even."""
    if dtype is FLOAT32:
        return value
    bits = value.view(I32)
    if dtype is BFLOAT16:
        rounded = (bits + 0x7FFF + (bits.shift_in_zeros(16) & 1)).shift_in_zeros(16)
        return rounded.unless(value.is_nan(), 0x7FC0).cast("trunc", I16)
    if value.routine.target.converts_float16:
        return value.cast("fptrunc", F16).view(I16)
    code = magnitude_code(magnitude(value).at_most((BIAS + 16) << MANTISSA_BITS), MINIFLOATS[FLOAT16])
    return (code | sign_bit(value, 16)).unless(value.is_nan(), 0x7E00).cast("trunc", I16)


def load_floats(span: Span, row: Value, dtype: DType) -> Value:
    return widen(span.load(row, STORED[dtype]), dtype)


def float_from_bits(argument: Value) -> Value:
    return argument.cast("trunc", I32).view(F32)


def magnitude(value: Value) -> Value:
    """The bits of |value|. As integers they order like the values, with NaN above Inf."""
    return value.view(I32) & ABS_MASK


def sign_bit(value: Value, code_bits: int) -> Value:
    return value.view(I32).shift_in_zeros(31) << (code_bits - 1)


def round_to_int(value: Value) -> Value:
    return (value + _ROUNDER).view(I32) - _ROUNDER_BITS


def magnitude_code(bits: Value, form: Minifloat) -> Value:
    """The nearest code, ties to even, for a magnitude within the format's range."""
    dropped = MANTISSA_BITS - form.mantissa_bits
    smallest = (form.min_exponent + BIAS) << MANTISSA_BITS
    exponent = (bits & EXPONENT_MASK).at_least(smallest)
    # Adding a number whose last place is the format's step makes the FPU do the rounding.
    rounder = exponent + (dropped << MANTISSA_BITS)
    steps = (bits.view(F32) + rounder.view(F32)).view(I32) - rounder
    return steps + (exponent - smallest).shift_in_zeros(dropped)


def exp(x: Value) -> Value:
    """Within about one unit in the last place. Results below 2^-125 may be flushed to zero."""
    x = x.clamp(-87.5, 89.0)
    shifted = x.multiply_add(1.4426950408889634, _ROUNDER + BIAS - 1)
    power = shifted - (_ROUNDER + BIAS - 1)
    # ln 2 in two parts, the first short enough for an exact product.
    rest = power.multiply_add(2.12194440e-4, power.multiply_add(-0.693359375, x))
    # Twice e^rest, to go with half of 2^power: that half is finite wherever the result is.
    series = x.like(2 * _EXP_SERIES[0])
    for coefficient in _EXP_SERIES[1:]:
        series = series.multiply_add(rest, 2 * coefficient)
    return series * (shifted.view(I32) << MANTISSA_BITS).view(F32)


def _gated(z: Value, gate: Value) -> Value:
    return z / (exp(-gate) + 1.0)


def silu_divisor(gate: Value, limit: Value) -> Value:
    return exp(-gate.at_most(limit)) + 1.0


def swiglu(gate: Value, up: Value, limit: Value, divisor: Value) -> Value:
    return gate.at_most(limit) / divisor * up.clamp(-limit, limit)


def activate(z: Value, act_type: int) -> Value:
    if act_type == matmul.RELU:
        return z.at_least(0.0)
    if act_type == matmul.GELU_TANH:
        t = (z + z * z * z * 0.044715) * 1.5957691216057308
        decay = exp(-magnitude(t).view(F32))
        return z / (decay + 1.0) * decay.unless(t > 0.0, 1.0)
    if act_type == matmul.FAST_GELU:
        return _gated(z, z * 1.702)
    return _gated(z, z) if act_type == matmul.SILU else z
