"""Symmetric quantisation to int8, by row and by column, and the packed scale."""

from moefuse.graph_ops.dtypes import DType
from moefuse.graph_ops.int8 import INT8_AMAX_FLOOR, MULTIPLIER_MASK, SIGNED_AT

from ..jobs import INT8_COLUMN_RUN, Int8Arguments
from ..targets import Target
from .emit import F32, I32, I64, Library, Routine, Span, Value, Variable, vector
from .numerics import load_floats, magnitude, round_to_int, signed_bytes

_POINTERS = ("source", "y", "scale")


def _scale(largest: Value) -> Value:
    """From the bits of the largest magnitude."""
    return largest.view(F32).at_least(INT8_AMAX_FLOOR) / 127.0


def _to_int8(values: Value, scale: Value) -> Value:
    scaled = values / scale
    return signed_bytes(round_to_int(scaled.unless(scaled.is_nan(), 0.0)))


def quantise_row(routine: Routine, row: Value, dtype: DType, count: Value, out: Value) -> Value:
    """Gives the scale."""
    lanes = 4 * routine.target.lanes
    largest = Variable(routine.constant(0, I32, lanes))
    routine.over(
        count, lanes, lambda span: largest.set(largest.get().at_least(magnitude(load_floats(span, row, dtype))))
    )
    scale = _scale(largest.get().reduce("smax"))
    routine.over(count, lanes, lambda span: span.store(out, _to_int8(load_floats(span, row, dtype), scale)))
    return scale


def by_row(target: Target, dtype: DType) -> str:
    library = Library(target)
    with library.item_loop(Int8Arguments._fields, _POINTERS) as (routine, args, row):
        source = args.source + row * args.row_stride
        (args.scale + row * 4).store(quantise_row(routine, source, dtype, args.columns, args.y + row * args.columns))
    return str(library)


def by_column(target: Target, dtype: DType) -> str:
    library, lanes = Library(target), 4 * target.lanes
    with library.item_loop(Int8Arguments._fields, _POINTERS) as (routine, args, item):
        runs = (args.columns + INT8_COLUMN_RUN - 1) / INT8_COLUMN_RUN
        expert = item / runs
        first = (item - expert * runs) * INT8_COLUMN_RUN
        count = (args.columns - first).at_most(INT8_COLUMN_RUN)
        source = args.source + expert * args.expert_stride + first * dtype.size
        scales = args.scale + (expert * args.columns + first) * 4
        largest = routine.stack(vector(I32, INT8_COLUMN_RUN))
        routine.over(count, lanes, lambda span: span.store(largest, routine.constant(0, I32, lanes)))

        def measure(span: Span) -> None:
            values = load_floats(span, source + row * args.row_stride, dtype)
            span.store(largest, span.load(largest, I32).at_least(magnitude(values)))

        def quantise(span: Span) -> None:
            values = load_floats(span, source + row * args.row_stride, dtype)
            out = args.y + (expert * args.rows + row) * args.columns + first
            span.store(out, _to_int8(values, span.load(scales, F32)))

        with routine.loop(0, args.rows) as row:
            routine.over(count, lanes, measure)
        routine.over(count, lanes, lambda span: span.store(scales, _scale(span.load(largest, I32))))
        with routine.loop(0, args.rows) as row:
            routine.over(count, lanes, quantise)
    return str(library)


def packed_scales(target: Target) -> str:
    """Without offsets. Its one item is the whole tensor."""
    library = Library(target)
    with library.item_loop(("scale", "packed", "count"), ("scale", "packed")) as (routine, args, _):

        def pack(span: Span) -> None:
            span.store(args.packed, (span.load(args.scale, I32) & MULTIPLIER_MASK).cast("zext", I64) | 1 << SIGNED_AT)

        routine.over(args.count, target.lanes, pack)
    return str(library)
