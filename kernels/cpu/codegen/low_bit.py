"""SwiGLU with FP8, FP4 and HiFloat8 quantisation, and the way back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from moefuse.graph_ops.dtypes import E8M0, HIFLOAT8, DType
from moefuse.graph_ops.formats import HIFLOAT8_KEY_SHIFT, MINIFLOATS, code_values, hifloat8_codes
from moefuse.graph_ops.swiglu import BLOCK_FP8, BLOCK_SIZES, FP8_AMAX_FLOOR, HIFLOAT8_AMAX_FLOOR, HIFLOAT8_STATIC, MX

from ..jobs import DEQUANTIZE_BLOCK, SWIGLU_SEGMENT, DequantizeArguments, SwigluArguments
from ..targets import Target
from ..tiles import LINE
from .emit import F32, I8, I16, I32, I64, Library, Routine, Span, Value, Variable, concatenate, vector
from .numerics import (
    BIAS,
    EXPONENT_MASK,
    MANTISSA_BITS,
    float_from_bits,
    load_floats,
    magnitude,
    magnitude_code,
    narrow,
    sign_bit,
    silu_divisor,
    swiglu,
    widen,
)

_STEP = BLOCK_SIZES[MX]  # values handled at a time
_NAN_SCALE = 255


class _Segment(NamedTuple):
    routine: Routine
    args: Any
    row: Value
    first: Value  # index in all of y
    length: Value
    activations: Callable[[Value], Value]  # of the values from this index in the segment on


def _may_raise_maximum(
    args: Any, row: Value, gates: Value, ups: Value, weight: Value, count: Value, dtype: DType
) -> Value:
    """|gate * up| bounds an activation at a fraction of its cost, and rules out most segments of a large group."""
    bound = Variable(row.routine.constant(0, I32, _STEP))
    with row.routine.loop(0, count, _STEP) as start:
        gate, up = (load_floats(Span(start, _STEP), half, dtype) for half in (gates, ups))
        bound.set(bound.get().at_least(magnitude(gate * up * weight)))
    known = (args.per_group + _group_of(row, args.ends, args.groups) * 4).load(I32)
    return bound.get().reduce("smax") > known.at_most(EXPONENT_MASK - 1)  # after Inf, NaN may still come


@contextmanager
def _segments(library: Library, dtype: DType, only_maxima: bool = False) -> Iterator[_Segment]:
    pointers = ("x", "weight", "y", "y_scale", "y_origin", "ends", "per_group")
    with library.item_loop(SwigluArguments._fields, pointers) as (routine, args, item), ExitStack() as scope:
        row = item / args.segments
        column = (item - row * args.segments) * SWIGLU_SEGMENT
        count, limit = (args.width - column).at_most(SWIGLU_SEGMENT), float_from_bits(args.clamp_bits)
        weight = Variable(routine.constant(1.0, F32))
        with routine.when(args.weight.is_given()):
            weight.set((args.weight + row * 4).load(F32))
        gates = args.x + (row * args.width * 2 + column) * dtype.size
        ups = gates + args.width * dtype.size
        if only_maxima:
            scope.enter_context(routine.when(_may_raise_maximum(args, row, gates, ups, weight.get(), count, dtype)))
        # The exponentials get a loop of their own: in one long chain of operations, the CPU could overlap few values.
        divisors = routine.stack(vector(F32, SWIGLU_SEGMENT))
        with routine.loop(0, count, _STEP) as start:
            span = Span(start, _STEP)
            for offset in range(0, _STEP * dtype.size, LINE):
                (ups + start * dtype.size + offset).prefetch(2)
            span.store(divisors, silu_divisor(load_floats(span, gates, dtype), limit))

        def activations(start: Value) -> Value:
            span = Span(start, _STEP)
            gate, up = (load_floats(span, half, dtype) for half in (gates, ups))
            return swiglu(gate, up, limit, span.load(divisors, F32)) * weight.get()

        yield _Segment(routine, args, row, row * args.width + column, count, activations)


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
    if out.bits == 4:
        if not finite:
            return values.routine.constant(0, I8, values.lanes // 2)
        saturated = bits.at_most(int(np.float32(form.max_value).view(np.int32)))
        pairs = (magnitude_code(saturated, form) | sign_bit(values, 4)).cast("trunc", I8).view(I16)
        return (pairs | pairs.shift_in_zeros(4)).cast("trunc", I8)
    code = magnitude_code(bits, form)
    if finite:
        return (code | sign_bit(values, 8)).cast("trunc", I8)
    code = code.unless(bits.equals(EXPONENT_MASK), form.max_code + 1) | sign_bit(values, 8)
    return code.unless(bits > EXPONENT_MASK, 0x7F).cast("trunc", I8)


def block_quantise(target: Target, dtype: DType, out: DType, mode: int, round_scale: bool) -> str:
    library, block = Library(target), BLOCK_SIZES[mode]
    with _segments(library, dtype) as segment:
        routine, args = segment.routine, segment.args
        activations = routine.stack(vector(F32, SWIGLU_SEGMENT))
        maxima = routine.stack(vector(I32, SWIGLU_SEGMENT // block))

        def largest_of(first: Value, magnitudes: Callable[[Value], Value]) -> Value:
            largest = Variable(routine.constant(0, I32, _STEP))
            with routine.loop(0, block, _STEP) as offset:
                largest.set(largest.get().at_least(magnitudes(first + offset)))
            return largest.get().reduce("smax")

        def activate(start: Value) -> Value:
            values = segment.activations(start)
            # FP4 quantises the value as x's dtype holds it. For FP8, -0 becomes 0.
            values = widen(narrow(values, dtype), dtype) if out.bits == 4 else values + 0.0
            (activations + start * 4).store(values)
            return magnitude(values)

        def finite_magnitudes(start: Value) -> Value:
            bits = magnitude((activations + start * 4).load(F32, _STEP))
            return bits.unless(bits > EXPONENT_MASK - 1, 0)

        def quantise(first: Value, largest: Value, finite: bool) -> None:
            if mode == BLOCK_FP8 and not finite:
                largest = largest_of(first, finite_magnitudes)
            scale, multiplier = (
                _fp4_scale(largest, out) if out.bits == 4 else _fp8_scale(largest, out, mode, round_scale)
            )
            Span((segment.first + first) / block, 1).store(args.y_scale, scale)
            with routine.loop(0, block, _STEP) as offset:
                values = (activations + (first + offset) * 4).load(F32, _STEP) * multiplier
                (args.y + (segment.first + first + offset) / (8 // out.bits)).store(_encode(values, out, finite))

        # Two loops, so that no block waits for its own maximum.
        with routine.loop(0, segment.length, block) as first:
            (maxima + first / block * 4).store(largest_of(first, activate))
        with routine.loop(0, segment.length, block) as first:
            largest = (maxima + first / block * 4).load(I32)
            with routine.branch(largest < EXPONENT_MASK, likely=True) as (usual, unusual):
                with usual:
                    quantise(first, largest, finite=True)
                with unusual:
                    quantise(first, largest, finite=False)
    return str(library)


def group_maxima(target: Target, dtype: DType) -> str:
    library = Library(target)
    with _segments(library, dtype, only_maxima=True) as segment:
        routine, args = segment.routine, segment.args
        largest = Variable(routine.constant(0, I32, _STEP))
        with routine.loop(0, segment.length, _STEP) as start:
            largest.set(largest.get().at_least(magnitude(segment.activations(start))))
        place, bits = args.per_group + _group_of(segment.row, args.ends, args.groups) * 4, largest.get().reduce("smax")
        routine.builder.atomic_rmw("max", place.ir, bits.ir, "monotonic")
    return str(library)


def _dynamic_multiplier(segment: _Segment, group: Value, grouped: bool) -> Value:
    """Every segment of a group writes the same y_scale."""
    args = segment.args
    largest, top = (args.per_group + group * 4).load(F32).at_least(HIFLOAT8_AMAX_FLOOR), float_from_bits(args.top_bits)
    with segment.routine.when(segment.row < (args.ends + group * 8).load(I64)):
        (args.y_scale + group * 4).store(largest / top)
    return top / largest if grouped else top.like(1.0) / (largest / top)


def hifloat8_quantise(target: Target, dtype: DType, mode: int, grouped: bool) -> str:
    library = Library(target)
    with _segments(library, dtype) as segment:
        routine, args = segment.routine, segment.args
        codes, keys = routine.table("codes", hifloat8_codes().tobytes()), routine.stack(vector(I32, SWIGLU_SEGMENT))
        group = _group_of(segment.row, args.ends, args.groups)
        static = mode == HIFLOAT8_STATIC
        multiplier = (args.per_group + group * 4).load(F32) if static else _dynamic_multiplier(segment, group, grouped)
        with routine.loop(0, segment.length, _STEP) as start:
            values = segment.activations(start)
            with routine.when(args.y_origin.is_given()):
                Span(segment.first + start, _STEP).store(args.y_origin, narrow(values, dtype))
            (keys + start * 4).store((values * multiplier).view(I32).shift_in_zeros(HIFLOAT8_KEY_SHIFT))
        with routine.loop(0, segment.length, 8) as start:
            for index in (start + step for step in range(8)):
                (args.y + segment.first + index).store(codes.at((keys + index * 4).load(I32), I8))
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
        with routine.loop(item * DEQUANTIZE_BLOCK, (item + 1) * DEQUANTIZE_BLOCK, _STEP) as first:
            if mode == MX:
                scale = powers.at((args.scales + first / _STEP).load(I8), F32)
            else:
                scale = (args.scales + owner * 4).load(F32)
            for start in (first + step for step in range(0, _STEP, 8)):
                codes = [(args.y + start / per_byte + byte).load(I8) for byte in range(8 // per_byte)]
                decoded = concatenate([table.at(code, F32, per_byte) for code in codes])
                (args.out + start * 4).store(decoded / scale if mode == HIFLOAT8_STATIC else decoded * scale)
    return str(library)
