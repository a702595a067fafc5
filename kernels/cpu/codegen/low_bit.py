"""SwiGLU with FP8, FP4 and HiFloat8 quantisation, and the way back."""

from functools import reduce

import numpy as np
from llvmlite import ir

from moefuse.graph_ops.dtypes import E8M0, HIFLOAT8, DType
from moefuse.graph_ops.formats import HIFLOAT8_KEY_SHIFT, MINIFLOATS, code_values, hifloat8_codes
from moefuse.graph_ops.swiglu import BLOCK_FP8, BLOCK_SIZES, FP8_AMAX_FLOOR, HIFLOAT8_AMAX_FLOOR, HIFLOAT8_STATIC, MX

from ..jobs import DEQUANTIZE_BLOCK, SWIGLU_SEGMENT, Activation, DequantizeArguments
from ..launch import float_bits
from ..targets import Target
from .emit import F32, I8, I16, I32, I64, Library, Span, Value, Variable, concatenate, vector
from .numerics import (
    BIAS,
    EXPONENT_MASK,
    MANTISSA_BITS,
    float_from_bits,
    magnitude,
    magnitude_code,
    narrow,
    sign_bit,
    signed_bytes,
    widen,
)
from .segments import STEP, Segment, segments

_NAN_SCALE = 255


def _folded(bits: Value) -> Value:
    """The largest of each lane, over the registers that a step's values fill."""
    return reduce(Value.at_least, bits.split(bits.routine.target.lanes))


def _group_of(row: Value, ends: Value, groups: Value) -> Value:
    """By bisection. A row past the last group counts to that one; the caller clears what it gives."""
    routine = row.routine
    low, high = Variable(routine.constant(0)), Variable(groups - 1)
    with routine.loop(routine.overloaded("ctlz", groups, routine.constant(0, ir.IntType(1))), 64):
        middle = (low.get() + high.get()) >> 1
        after = ((ends + middle * 8).load(I64) < row + 1) & (middle < high.get())
        low.set(low.get().unless(after, middle + 1))
        high.set(middle.unless(after, high.get()))
    return low.get()


def _power_of_two(biased_exponent: Value) -> Value:
    return (biased_exponent << MANTISSA_BITS).view(F32)


def _fp8_scale(largest: Value, out: DType, mode: int, round_scale: bool) -> tuple[Value, Value]:
    """What y_scale holds, and the multiplier."""
    top = MINIFLOATS[out].max_value
    amax = largest.view(F32).at_least(FP8_AMAX_FLOOR)
    scale = amax * (1 / top)
    if not round_scale:
        return scale, amax.like(top) / amax
    exponent = (scale.view(I32) + ((1 << MANTISSA_BITS) - 1)) >> MANTISSA_BITS
    exponent = exponent.unless(largest > EXPONENT_MASK - 1, _NAN_SCALE)
    stored = exponent.cast("trunc", I8) if mode == MX else _power_of_two(exponent)
    return stored, _power_of_two(exponent.like(2 * BIAS) - exponent)


def _fp4_scale(largest: Value, out: DType) -> tuple[Value, Value]:
    field = largest >> MANTISSA_BITS
    exponent = (field - MINIFLOATS[out].max_exponent).at_least(0).unless(field.equals(255), _NAN_SCALE)
    multiplier = _power_of_two(exponent.like(2 * BIAS) - exponent).unless(exponent.equals(2 * BIAS), 2.0**-BIAS)
    return exponent.cast("trunc", I8), multiplier.unless(field.equals(0), 0.0)


def _encode(values: Value, out: DType, finite: bool) -> Value:
    """The bytes of scaled values. Blocks known to be finite skip the cases for Inf and NaN."""
    form, bits = MINIFLOATS[out], magnitude(values)
    signs = signed_bytes(values.view(I32)) & 0x80
    if out.bits == 4:
        if not finite:
            return values.routine.constant(0, I8, values.lanes // 2)
        codes = signed_bytes(magnitude_code(bits.at_most(float_bits(form.max_value)), form))
        pairs = codes.view(I16) | signs.view(I16).shift_in_zeros(4)
        return (pairs | pairs.shift_in_zeros(4)).cast("trunc", I8)
    code = magnitude_code(bits, form)
    if finite:
        return signed_bytes(code) | signs
    code = code.unless(bits.equals(EXPONENT_MASK), form.max_code + 1) | sign_bit(values, 8)
    return code.unless(bits > EXPONENT_MASK, 0x7F).cast("trunc", I8)


def block_quantise(target: Target, activation: Activation, out: DType, mode: int, round_scale: bool) -> str:
    library, block, dtype = Library(target), BLOCK_SIZES[mode], activation.dtype
    with segments(library, activation) as segment:
        routine, args = segment.routine, segment.args
        activations = routine.stack(vector(F32, SWIGLU_SEGMENT))
        maxima, multipliers = (routine.stack(vector(kind, SWIGLU_SEGMENT // block)) for kind in (I32, F32))
        largest = Variable(routine.constant(0, I32, target.lanes))

        def activate(start: Value) -> None:
            values = segment.activations(start)
            # FP4 quantises the value as x's dtype holds it. For FP8, -0 becomes 0.
            values = widen(narrow(values, dtype), dtype) if out.bits == 4 else values + 0.0
            Span(start, STEP).store(activations, values)
            largest.set(largest.get().at_least(_folded(magnitude(values))))
            with routine.when((start + STEP & block - 1).equals(0)):
                choose_scale(start / block, largest.get().reduce("smax"))
                largest.set(largest.get().like(0))

        def choose_scale(index: Value, bits: Value) -> None:
            (maxima + index * 4).store(bits)
            decisive = Variable(bits)
            if mode == BLOCK_FP8:
                with routine.when(bits > EXPONENT_MASK - 1, likely=False):
                    decisive.set(bits.like(0))
                    with routine.loop(index * block, (index + 1) * block, STEP) as start:
                        each = magnitude(Span(start, STEP).load(activations, F32))
                        decisive.set(decisive.get().at_least(each.unless(each > EXPONENT_MASK - 1, 0).reduce("smax")))
            scale, multiplier = (
                _fp4_scale(bits, out) if out.bits == 4 else _fp8_scale(decisive.get(), out, mode, round_scale)
            )
            Span(segment.first / block + index, 1).store(args.y_scale, scale)
            (multipliers + index * 4).store(multiplier)

        def encode(start: Value) -> None:
            values = Span(start, STEP).load(activations, F32) * (multipliers + start / block * 4).load(F32)
            with routine.branch((maxima + start / block * 4).load(I32) < EXPONENT_MASK, likely=True) as branches:
                for branch, finite in zip(branches, (True, False), strict=True):
                    with branch:
                        (args.y + (segment.first + start) / (8 // out.bits)).store(_encode(values, out, finite))

        for stage in (segment.open_gates, activate, encode):
            segment.run(stage)
    return str(library)


def group_maxima(target: Target, activation: Activation) -> str:
    library = Library(target)
    with segments(library, activation) as segment:
        routine, args = segment.routine, segment.args
        place = args.per_group + _group_of(segment.row, args.ends, args.groups) * 4
        # The bound costs a fraction of the activations, and rules out most segments of a large group.
        with routine.when(segment.bound() > place.load(I32).at_most(EXPONENT_MASK - 1)):  # after Inf, NaN may come
            largest = Variable(routine.constant(0, I32, target.lanes))

            def measure(start: Value) -> None:
                largest.set(largest.get().at_least(_folded(magnitude(segment.activations(start)))))

            segment.run(segment.open_gates, measure)
            routine.builder.atomic_rmw("max", place.ir, largest.get().reduce("smax").ir, "monotonic")
    return str(library)


def _dynamic_multiplier(segment: Segment, group: Value, grouped: bool) -> Value:
    """Every segment of a group writes the same y_scale."""
    args = segment.args
    largest, top = (args.per_group + group * 4).load(F32).at_least(HIFLOAT8_AMAX_FLOOR), float_from_bits(args.top_bits)
    with segment.routine.when(segment.row < (args.ends + group * 8).load(I64)):
        (args.y_scale + group * 4).store(largest / top)
    return top / largest if grouped else top.like(1.0) / (largest / top)


def hifloat8_quantise(target: Target, activation: Activation, mode: int, grouped: bool) -> str:
    library = Library(target)
    with segments(library, activation) as segment:
        routine, args = segment.routine, segment.args
        codes, keys = routine.table("codes", hifloat8_codes().tobytes()), routine.stack(vector(I32, SWIGLU_SEGMENT))
        group = _group_of(segment.row, args.ends, args.groups)
        static = mode == HIFLOAT8_STATIC
        multiplier = (args.per_group + group * 4).load(F32) if static else _dynamic_multiplier(segment, group, grouped)

        def activate(start: Value) -> None:
            values = segment.activations(start)
            with routine.when(args.y_origin.is_given()):
                Span(segment.first + start, STEP).store(args.y_origin, narrow(values, activation.dtype))
            Span(start, STEP).store(keys, (values * multiplier).view(I32).shift_in_zeros(HIFLOAT8_KEY_SHIFT))

        def encode(start: Value) -> None:
            for index in (start + step for step in range(STEP)):
                (args.y + segment.first + index).store(codes.at((keys + index * 4).load(I32), I8))

        segment.run(segment.open_gates, activate, encode)  # the scalar look-ups run beside the vector work
    return str(library)


def dequantise(target: Target, dtype: DType, mode: int) -> str:
    library, per_byte = Library(target), 8 // dtype.bits
    with library.item_loop(DequantizeArguments._fields, ("y", "scales", "out", "ends")) as (routine, args, item):
        values = code_values(dtype)
        if per_byte == 2:
            values = np.stack([np.tile(values, 16), np.repeat(values, 16)], axis=1)
        table = routine.table("values", values.tobytes())
        powers = routine.table("powers", code_values(E8M0).tobytes())
        owner = _group_of(item / args.blocks_per_row, args.ends, args.groups) if dtype is HIFLOAT8 else item
        with routine.loop(item * DEQUANTIZE_BLOCK, (item + 1) * DEQUANTIZE_BLOCK, STEP) as first:
            if mode == MX:
                scale = powers.at((args.scales + first / STEP).load(I8), F32)
            else:
                scale = (args.scales + owner * 4).load(F32)
            for start in (first + step for step in range(0, STEP, 8)):
                codes = [(args.y + start / per_byte + byte).load(I8) for byte in range(8 // per_byte)]
                decoded = concatenate([table.at(code, F32, per_byte) for code in codes])
                (args.out + start * 4).store(decoded / scale if mode == HIFLOAT8_STATIC else decoded * scale)
    return str(library)
