"""The inner routines of the grouped GEMM.

Every tile reads rows of x that `widen_row` has turned into words. Groups with many rows go through `pack` and the
register tile. Groups with few rows would spend longer packing than multiplying, so `direct` tiles read the weights
in place. Strides are in bytes.
"""

from itertools import product

from llvmlite import ir

from moefuse.graph_ops.dtypes import DType

from ..targets import Target
from ..tiles import CHUNK, DIRECT_ROWS, STREAMS, WORD, Geometry
from .dots import accumulate, add_products, broadcast, column_operands, operands, sum_lanes, sum_type, transpose, zeros
from .emit import I32, I64, PTR, Library, Span, Value, Variable, concatenate, vector
from .numerics import STORED
from .register_tile import tiles


def _widen_row(library: Library, geometry: Geometry) -> None:
    """Pads with zeros to a whole line of elements. Returns what unsigned weights or a crossed tile add to its sums."""
    with library.routine("widen_row", PTR, I64, PTR, I64) as routine:
        source, count, words, for_tile = routine.args
        total = Variable(routine.constant(0, I32, geometry.lanes))

        def convert(span: Span) -> None:
            (source + (span.start + count) * geometry.dtype.size).prefetch(2)  # the next call on this row
            stored = span.load(source, STORED[geometry.dtype])
            for index, operand in enumerate(operands(geometry, stored, are_weights=False)):
                (words + (span.start / geometry.dot.depth + index * geometry.lanes) * WORD).store(operand)
                if geometry.dot.unsigned_weights:
                    total.set(accumulate(geometry, total.get(), operand.like(0x80808080), operand))
                elif geometry.crossed:
                    total.set(
                        accumulate(geometry, total.get(), operand.view(I64).shift_in_zeros(32).view(I32), operand)
                    )

        routine.over(count, geometry.line, convert)
        correction = total.get().reduce("add").cast("sext", I64)
        routine.result.set(correction * for_tile if geometry.crossed else correction)


def _pack(library: Library, geometry: Geometry, k_contiguous: bool, chunked: bool) -> None:
    """Turns one strip of weights into panels, each [1 + words, panel columns]."""
    with library.routine("pack", PTR, I64, I64, I64, PTR) as routine:
        weights, row_stride, chunk_stride, words, panels = routine.args
        size, element, lanes, depth = geometry.dtype.size, STORED[geometry.dtype], geometry.lanes, geometry.dot.depth
        step, strip = geometry.panel * WORD, geometry.strip(k_contiguous)

        def load(row: Value, start: Value, count: int) -> Value:
            if not chunked:
                return (weights + row * row_stride + start * size).load(element, count)
            first = weights + row * row_stride + start / CHUNK * chunk_stride + (start & CHUNK - 1)
            run = min(count, CHUNK)
            return concatenate([(first + chunk_stride * chunk).load(element, run) for chunk in range(count // run)])

        def line_at(word: Value | int, column: int) -> Value:
            panel, within = divmod(column, geometry.panel)
            return panels + ((words + 1) * panel + word + 1) * step + within * WORD

        def put(word: Value, column: int, neighbours: list[Value]) -> None:
            """The same columns of words that follow each other."""
            for index, operand in enumerate(neighbours):
                line_at(word + index, column).store(operand)
                if geometry.crossed and index % 2:
                    total = crossings[column // lanes]
                    total.set(accumulate(geometry, total.get(), neighbours[index - 1], operand))

        def across(word: Value, column: int) -> list[Value]:
            rows = [load(word * depth + k, routine.constant(column), geometry.piece) for k in range(depth)]
            return column_operands(geometry, rows)

        (crossings,) = zeros(routine, geometry, 1, strip // lanes)
        if k_contiguous:
            for column in range(0, strip, lanes):
                with routine.loop(0, words, lanes) as word:
                    rows = [load(routine.constant(column + n), word * depth, geometry.piece) for n in range(lanes)]
                    put(word, column, transpose([operands(geometry, row)[0] for row in rows]))
        else:
            with routine.loop(0, words, 2) as word:
                for column in range(0, strip, geometry.piece):
                    for index, pair in enumerate(zip(across(word, column), across(word + 1, column), strict=True)):
                        put(word, column + index * lanes, list(pair))
        for index, total in enumerate(crossings if geometry.crossed else ()):
            line_at(-1, index * lanes).store(total.get() * -1)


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
            sums = zeros(routine, geometry, rows, streams)

            def step(span: Span) -> None:
                for source in sources:
                    (source + ahead + span.start * size).prefetch()
                lines = [span.readable(source, element) for source in sources]
                for k in range(0, geometry.line, geometry.piece):
                    pieces = [operands(geometry, (line + k * size).load(element, geometry.piece))[0] for line in lines]
                    words = x + span.start * (WORD // geometry.dot.depth) + k * WORD // geometry.dot.depth
                    for row in range(rows):
                        add_products(geometry, sums[row], pieces, (words + x_stride * row).load(kind, geometry.lanes))

            routine.over(depth, geometry.line, step)
            for row in range(rows):
                totals = sum_lanes([sums[row][stream % streams].get() for stream in range(STREAMS)])
                for stream, column in enumerate(columns):
                    (out + out_stride * row + column * WORD).store(totals.shuffle([stream]))


def _direct_along_n(library: Library, geometry: Geometry, rows: int) -> None:
    """Adds one slab of [K, N] weights to the sums. It writes whole lines of columns.

    The slab's rows start at `first_k`, with a step between words and one within them. Those past K read `blank`.
    """
    kind, element, size = sum_type(geometry), STORED[geometry.dtype], geometry.dtype.size
    lanes, depth, slab = geometry.lanes, geometry.dot.depth, geometry.slab
    with library.routine(f"direct{rows}", PTR, I64, PTR, I64, I64, PTR, I64, I64, PTR, I64, I64, I64, I64) as routine:
        x, x_stride, weights, row_stride, total_depth, out, out_stride, count, blank, *steps = routine.args
        first_k, word_step, row_step, ahead = steps
        ks = [first_k + word_step * word + row_step * within for word in range(slab) for within in range(depth)]
        sources = [blank.unless(k < total_depth, weights + k * row_stride) for k in ks]
        part, words = ir.IntType(8 * WORD // depth), routine.stack(vector(kind, rows * slab))
        for at, (row, k) in enumerate(product(range(rows), ks)):
            value = (x + x_stride * row).at(k.at_most(total_depth - 1), part)
            (words + at * WORD // depth).store(value.like(0).unless(k < total_depth, value))
        run = min(max(geometry.piece, 2 * lanes), geometry.line)

        def step(span: Span) -> None:
            # One row of floats leaves the CPU so little to do that it reads ahead faster by itself.
            for source in sources if rows > 1 or kind is I32 else ():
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
                        add_products(
                            geometry, sums[row], weights, broadcast(geometry, words + (row * slab + word) * WORD)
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
    for rows in range(1, geometry.rows + 1):
        tiles(library, geometry, rows)
    return str(library)


def layout_routines(target: Target, dtype: DType, k_contiguous: bool, chunked: bool) -> str:
    library, geometry = Library(target), Geometry.of(target, dtype)
    _pack(library, geometry, k_contiguous, chunked)
    if not chunked:
        for rows in range(1, DIRECT_ROWS + 1):
            (_direct_along_k if k_contiguous else _direct_along_n)(library, geometry, rows)
    return str(library)
