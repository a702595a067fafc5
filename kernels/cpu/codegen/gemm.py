"""The inner routines of the grouped GEMM.

Every tile reads rows of x that `widen_row` has turned into words. Groups with many rows go through `pack` and the
register tile. Groups with few rows would spend longer packing than multiplying, so `direct` tiles read the weights
in place. Strides are in bytes.
"""

from itertools import product

from llvmlite import ir

from moefuse.graph_ops.dtypes import DType

from ..targets import Target
from ..tiles import CHUNK, DIRECT_ROWS, LINE, STREAMS, TILE_ROWS, UNROLL, WORD, Geometry
from .dots import accumulate, column_operands, operands, sum_lanes, sum_type, transpose
from .emit import I32, I64, PTR, Library, Routine, Span, Value, Variable, concatenate, vector
from .numerics import STORED


def _zeros(routine: Routine, geometry: Geometry, rows: int, columns: int) -> list[list[Variable]]:
    zero = routine.constant(0, sum_type(geometry), geometry.lanes)
    return [[Variable(zero) for _ in range(columns)] for _ in range(rows)]


def _add_products(geometry: Geometry, sums: list[Variable], weights: list[Value], x: Value) -> None:
    for total, weight in zip(sums, weights, strict=True):
        total.set(accumulate(geometry, total.get(), weight, x))


def _broadcast(geometry: Geometry, word: Value) -> Value:
    return word.load(sum_type(geometry)).splat(geometry.lanes)


def _widen_row(library: Library, geometry: Geometry) -> None:
    """Pads with zeros to a whole line of elements. Returns what unsigned weights add to the row's sums."""
    with library.routine("widen_row", PTR, I64, PTR) as routine:
        source, count, words = routine.args
        total = Variable(routine.constant(0, I32, geometry.lanes))

        def convert(span: Span) -> None:
            (source + (span.start + count) * geometry.dtype.size).prefetch(2)  # the next call on this row
            stored = span.load(source, STORED[geometry.dtype])
            for index, operand in enumerate(operands(geometry, stored, are_weights=False)):
                (words + (span.start / geometry.dot.depth + index * geometry.lanes) * WORD).store(operand)
                if geometry.dot.unsigned_weights:
                    total.set(accumulate(geometry, total.get(), operand.like(0x80808080), operand))

        routine.over(count, geometry.line, convert)
        routine.result.set(total.get().reduce("add").cast("sext", I64))


def _pack(library: Library, geometry: Geometry, k_contiguous: bool, chunked: bool) -> None:
    """Turns one strip of weights into panels, each [words, panel columns]."""
    with library.routine("pack", PTR, I64, I64, I64, PTR) as routine:
        weights, row_stride, chunk_stride, words, panels = routine.args
        size, element, lanes, depth = geometry.dtype.size, STORED[geometry.dtype], geometry.lanes, geometry.dot.depth
        step = geometry.panel * WORD

        def load(row: Value, start: Value, count: int) -> Value:
            if not chunked:
                return (weights + row * row_stride + start * size).load(element, count)
            first = weights + row * row_stride + start / CHUNK * chunk_stride + (start & CHUNK - 1)
            run = min(count, CHUNK)
            return concatenate([(first + chunk_stride * chunk).load(element, run) for chunk in range(count // run)])

        if k_contiguous:
            with routine.loop(0, geometry.panel, lanes) as column, routine.loop(0, words, lanes) as word:
                rows = [operands(geometry, load(column + n, word * depth, geometry.piece))[0] for n in range(lanes)]
                for index, operand in enumerate(transpose(rows)):
                    (panels + (word + index) * step + column * WORD).store(operand)
            return
        strip, count = geometry.strip(k_contiguous), geometry.piece
        with routine.loop(0, words) as word:
            for first in range(0, strip, count):
                rows = [load(word * depth + k, routine.constant(first), count) for k in range(depth)]
                for index, operand in enumerate(column_operands(geometry, rows)):
                    panel, within = divmod(first + index * lanes, geometry.panel)
                    (panels + (words * panel + word) * step + within * WORD).store(operand)


def _tile(library: Library, geometry: Geometry, rows: int) -> None:
    """Adds rows x one panel to the sums, or starts them. Meanwhile it prefetches the weights that come next."""
    with library.routine(f"tile{rows}", PTR, I64, PTR, I64, PTR, I64, I64, PTR) as routine:
        x, x_stride, panel, words, out, out_stride, started, cursor = routine.args
        kind, vector_size = sum_type(geometry), geometry.lanes * WORD
        address, left = Variable(cursor.load(PTR)), Variable((cursor + 8).load(I64))
        run, jump, pace = ((cursor + 8 * field).load(I64) for field in (2, 3, 4))
        for row in range(rows):
            for offset in range(0, geometry.panel * WORD, LINE):
                (out + out_stride * row + offset).prefetch()
        sums = _zeros(routine, geometry, rows, geometry.vectors)
        with routine.loop(0, words, UNROLL) as first:
            for _ in range(geometry.prefetches):
                address.get().prefetch(2)
                address.set(address.get() + pace)
                left.set(left.get() - pace)
            ended = left.get() < 1
            address.set(address.get().unless(ended, address.get() + left.get() + jump))
            left.set(left.get().unless(ended, run))
            for word in (first + step for step in range(UNROLL)):
                line = panel + word * (geometry.panel * WORD)
                weights = [(line + v * vector_size).load(kind, geometry.lanes) for v in range(geometry.vectors)]
                for row in range(rows):
                    _add_products(geometry, sums[row], weights, _broadcast(geometry, x + x_stride * row + word * WORD))
        cursor.store(address.get())
        (cursor + 8).store(left.get())
        places = [
            (out + out_stride * row + v * vector_size, total)
            for row in range(rows)
            for v, total in enumerate(sums[row])
        ]
        with routine.when(started > 0):
            for place, total in places:
                total.set(place.load(kind, geometry.lanes) + total.get())
        for place, total in places:
            place.store(total.get())


def _direct_along_k(library: Library, geometry: Geometry, rows: int) -> None:
    """Whole dot products for [N, K] weights. The `count` columns are cut into streams of `length`, and it takes the
    next column of each at a time, from `first` to `last`.
    """
    streams = geometry.streams(rows)
    kind, element, size = sum_type(geometry), STORED[geometry.dtype], geometry.dtype.size
    with library.routine(f"direct{rows}", PTR, I64, PTR, I64, I64, PTR, I64, I64, I64, I64, I64, I64) as routine:
        x, x_stride, weights, row_stride, depth, out, out_stride, count, length, first, last, ahead = routine.args
        with routine.loop(first, last) as turn:
            columns = [(turn + length * stream).at_most(count - 1) for stream in range(streams)]
            sources = [weights + column * row_stride for column in columns]
            sums = _zeros(routine, geometry, rows, streams)

            def step(span: Span) -> None:
                for source in sources:
                    (source + ahead + span.start * size).prefetch()
                lines = [span.readable(source, element) for source in sources]
                for k in range(0, geometry.line, geometry.piece):
                    pieces = [operands(geometry, (line + k * size).load(element, geometry.piece))[0] for line in lines]
                    words = x + span.start * (WORD // geometry.dot.depth) + k * WORD // geometry.dot.depth
                    for row in range(rows):
                        _add_products(geometry, sums[row], pieces, (words + x_stride * row).load(kind, geometry.lanes))

            routine.over(depth, geometry.line, step)
            for row in range(rows):
                totals = sum_lanes([sums[row][stream % streams].get() for stream in range(STREAMS)])
                for stream, column in enumerate(columns):
                    (out + out_stride * row + column * WORD).store(totals.shuffle([stream]))


def _direct_along_n(library: Library, geometry: Geometry, rows: int) -> None:
    """Adds one slab of [K, N] weights to the sums. It writes whole lines of columns.

    The slab's rows start at `first_k`, with a step between words and one within them. Those past K read `zeros`.
    """
    kind, element, size = sum_type(geometry), STORED[geometry.dtype], geometry.dtype.size
    lanes, depth, slab = geometry.lanes, geometry.dot.depth, geometry.slab
    with library.routine(f"direct{rows}", PTR, I64, PTR, I64, I64, PTR, I64, I64, PTR, I64, I64, I64, I64) as routine:
        x, x_stride, weights, row_stride, total_depth, out, out_stride, count, zeros, *steps = routine.args
        first_k, word_step, row_step, ahead = steps
        ks = [first_k + word_step * word + row_step * within for word in range(slab) for within in range(depth)]
        sources = [zeros.unless(k < total_depth, weights + k * row_stride) for k in ks]
        part, words = ir.IntType(8 * WORD // depth), routine.stack(vector(kind, rows * slab))
        for at, (row, k) in enumerate(product(range(rows), ks)):
            value = (x + x_stride * row).at(k.at_most(total_depth - 1), part)
            (words + at * WORD // depth).store(value.like(0).unless(k < total_depth, value))
        run = min(max(geometry.piece, 2 * lanes), geometry.line)

        def step(span: Span) -> None:
            for source in sources:
                (source + ahead + span.start * size).prefetch(2)
            lines = [span.readable(source, element) for source in sources]
            for first in range(0, geometry.line, run):
                columns = range(first, first + run, lanes)
                places = [[out + out_stride * row + (span.start + n) * WORD for n in columns] for row in range(rows)]
                sums = [[Variable(place.load(kind, lanes)) for place in row] for row in places]
                for word in range(slab):
                    stored = [(line + first * size).load(element, run) for line in lines[word * depth :][:depth]]
                    weights = column_operands(geometry, stored)
                    for row in range(rows):
                        _add_products(
                            geometry, sums[row], weights, _broadcast(geometry, words + (row * slab + word) * WORD)
                        )
                for row in range(rows):
                    for place, total in zip(places[row], sums[row], strict=True):
                        place.store(total.get())

        routine.over(count, geometry.line, step)


def _sum_chains(library: Library, geometry: Geometry) -> None:
    """Adds a row's partial sums, in the order of sum_lanes."""
    with library.routine("sum_chains", PTR, I64, I64, PTR) as routine:
        chains, chain_stride, count, out = routine.args
        with routine.loop(0, count * WORD, geometry.lanes * WORD) as offset:
            parts = [
                (chains + chain_stride * chain + offset).load(sum_type(geometry), geometry.lanes)
                for chain in range(geometry.chains)
            ]
            while half := len(parts) // 2:
                parts = [low + high for low, high in zip(parts[:half], parts[half:], strict=True)]
            (out + offset).store(parts[0])


def shared_routines(target: Target, dtype: DType) -> str:
    library, geometry = Library(target), Geometry.of(target, dtype)
    _widen_row(library, geometry)
    _sum_chains(library, geometry)
    for rows in range(1, TILE_ROWS + 1):
        _tile(library, geometry, rows)
    return str(library)


def layout_routines(target: Target, dtype: DType, k_contiguous: bool, chunked: bool) -> str:
    library, geometry = Library(target), Geometry.of(target, dtype)
    _pack(library, geometry, k_contiguous, chunked)
    if not chunked:
        for rows in range(1, DIRECT_ROWS + 1):
            (_direct_along_k if k_contiguous else _direct_along_n)(library, geometry, rows)
    return str(library)
