"""Conversions, activations and low-bit encoders on vectors."""

from llvmlite import ir

from moefuse.graph_ops import matmul
from moefuse.graph_ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, DType
from moefuse.graph_ops.formats import MINIFLOATS, Minifloat

from ..launch import float_bits
from .emit import F16, F32, I8, I16, I32, Span, Value, vector

ABS_MASK, EXPONENT_MASK = 0x7FFFFFFF, 0x7F800000
MANTISSA_BITS, BIAS = 23, 127
# Adding this to a float32 below 2^22 rounds it to an integer, which then stands in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# A least-squares fit of e^-x on [-ln 2 / 2, ln 2 / 2], highest power first.
_DECAY_SERIES = (0.00137511506, -0.00836898998, 0.0416695446, -0.166665178, 0.499999885, -1.0, 1.0)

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


def signed_bytes(values: Value) -> Value:
    """Saturates 32-bit integers."""
    routine = values.routine
    if not routine.target.is_avx2 or values.lanes != 32:
        return values.clamp(-128, 127).cast("trunc", I8)
    # Packing works within each 128 bits. LLVM would restore the order after each step; once is enough.
    a, b, c, d = values.split(8)
    halves = (routine.call("llvm.x86.avx2.packssdw", vector(I16, 16), *pair) for pair in ((a, b), (c, d)))
    packed = routine.call("llvm.x86.avx2.packsswb", vector(I8, 32), *halves)
    return packed.view(I32).shuffle([0, 4, 1, 5, 2, 6, 3, 7]).view(I8)


def magnitude_code(bits: Value, form: Minifloat) -> Value:
    """The nearest code, ties to even, for a magnitude within the format's range."""
    dropped = MANTISSA_BITS - form.mantissa_bits
    codes = 1 << form.max_code.bit_length()
    exponent = (bits & EXPONENT_MASK).at_least((form.min_exponent + BIAS) << MANTISSA_BITS)
    # Adding a number whose last place is the format's step makes the FPU round, and leaves the steps in the low bits.
    total = (bits.view(F32) + (exponent + (dropped << MANTISSA_BITS)).view(F32)).view(I32)
    first_field = (form.min_exponent + BIAS + dropped) << form.mantissa_bits
    return (total + total.shift_in_zeros(dropped) - first_field) & codes - 1


def _decay(x: Value, addend: float) -> Value:
    """e^-x + addend. e^-x is within about one unit in the last place, or zero below 2^-125. NaN gives any number."""
    # As integers, because more pipes compare those. Signed, the bits order the positive numbers; unsigned, the others.
    bits = x.view(I32).at_most(float_bits(87.5))
    x = x.routine.overloaded("umin", bits, bits.like(float_bits(-89.0))).view(F32)
    # Pinned, so that the registers of a wide vector take each step together. One after the other, each would wait.
    shifted = x.multiply_add(-1.4426950408889634, _ROUNDER + BIAS - 1).pinned()
    power = (shifted - (_ROUNDER + BIAS - 1)).pinned()
    # ln 2 in two parts, the first short enough for an exact product.
    rest = power.multiply_add(-2.12194440e-4, power.multiply_add(0.693359375, x).pinned()).pinned()
    # Twice e^-rest, to go with half of 2^power: that half is finite wherever the result is.
    series = x.like(2 * _DECAY_SERIES[0])
    for coefficient in _DECAY_SERIES[1:]:
        series = series.multiply_add(rest, 2 * coefficient).pinned()
    return series.multiply_add((shifted.view(I32) << MANTISSA_BITS).view(F32), addend)


def _gated(z: Value, gate: Value) -> Value:
    return z / _decay(gate, 1.0)


def swiglu_gate(gate: Value, limit: Value | None) -> Value:
    gate = gate.at_most(limit) if limit else gate
    return _gated(gate, gate)


def swiglu_up(up: Value, limit: Value | None) -> Value:
    return up.clamp(-limit, limit) if limit else up


def activate(z: Value, act_type: int) -> Value:
    if act_type == matmul.RELU:
        return z.at_least(0.0)
    if act_type == matmul.GELU_TANH:
        t = (z + z * z * z * 0.044715) * 1.5957691216057308
        decay = _decay(magnitude(t).view(F32), 0.0)
        return z / (decay + 1.0) * decay.unless(t > 0.0, 1.0)
    if act_type == matmul.FAST_GELU:
        return _gated(z, z * 1.702)
    return _gated(z, z) if act_type == matmul.SILU else z
