"""The inner routines of the grouped GEMM.

Every tile reads rows of x that `widen_row` has turned into words. Groups with many rows go through `pack` and the
register tile. Groups with few rows would spend longer packing than multiplying, so `direct` tiles read the weights
in place. Strides are in bytes.
"""

from moefuse.graph_ops.dtypes import DType

from ..targets import Target
from ..tiles import CHUNK, DIRECT_ROWS, LINE, SLAB, TILE_ROWS, UNROLL, WORD, Geometry
from .dots import accumulate, column_operands, operands, sum_lanes, sum_type, transpose
from .emit import I32, I64, PTR, Library, Routine, Span, Value, Variable, concatenate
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
    """Whole dot products for [N, K] weights, a few columns at a time. It may write up to three columns too many."""
    columns = 4 if rows <= geometry.vectors else 2
    kind, element, size = sum_type(geometry), STORED[geometry.dtype], geometry.dtype.size
    with library.routine(f"direct{rows}", PTR, I64, PTR, I64, I64, I64, PTR, I64) as routine:
        x, x_stride, weights, row_stride, depth, count, out, out_stride = routine.args
        with routine.loop(0, count, columns) as first:
            sources = [weights + (first + column).at_most(count - 1) * row_stride for column in range(columns)]
            sums = _zeros(routine, geometry, rows, columns)

            def step(span: Span) -> None:
                for source in sources:
                    (source + row_stride * columns + span.start * size).prefetch()
                lines = [span.readable(source, element) for source in sources]
                for k in range(0, geometry.line, geometry.piece):
                    pieces = [operands(geometry, (line + k * size).load(element, geometry.piece))[0] for line in lines]
                    words = x + span.start * (WORD // geometry.dot.depth) + k * WORD // geometry.dot.depth
                    for row in range(rows):
                        _add_products(geometry, sums[row], pieces, (words + x_stride * row).load(kind, geometry.lanes))

            routine.over(depth, geometry.line, step)
            for row in range(rows):
                (out + out_stride * row + first * WORD).store(sum_lanes([total.get() for total in sums[row]]))


def _direct_along_n(library: Library, geometry: Geometry, rows: int) -> None:
    """Adds one slab of [K, N] weights, given as row addresses, to the sums. It writes whole lines of columns."""
    kind, element, size = sum_type(geometry), STORED[geometry.dtype], geometry.dtype.size
    lanes, depth = geometry.lanes, geometry.dot.depth
    with library.routine(f"direct{rows}", PTR, I64, PTR, I64, I64, PTR, I64) as routine:
        x, x_stride, addresses, ahead, count, out, out_stride = routine.args
        sources = [(addresses + 8 * index).load(PTR) for index in range(SLAB * depth)]
        run = min(max(geometry.piece, 2 * lanes), geometry.line)

        def step(span: Span) -> None:
            for source in sources:
                (source + ahead + span.start * size).prefetch(2)
            lines = [span.readable(source, element) for source in sources]
            for first in range(0, geometry.line, run):
                places = [
                    [
                        out + out_stride * row + (span.start + column) * WORD
                        for column in range(first, first + run, lanes)
                    ]
                    for row in range(rows)
                ]
                sums = [[Variable(place.load(kind, lanes)) for place in row] for row in places]
                for word in range(SLAB):
                    stored = [(line + first * size).load(element, run) for line in lines[word * depth :][:depth]]
                    weights = column_operands(geometry, stored)
                    for row in range(rows):
                        scalar = x + x_stride * row + word * geometry.chains * WORD
                        _add_products(geometry, sums[row], weights, _broadcast(geometry, scalar))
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
