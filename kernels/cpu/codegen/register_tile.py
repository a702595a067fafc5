"""The register tile: a few rows of x times one packed panel of weights.

A crossed tile uses Winograd's inner product, x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1, which is exact in
integers. It trades half of the multiplications for additions, which more of a CPU's pipes can do. `widen_row` gives
each row's sum of x0 x1 as its correction, and a panel starts with its columns' sums of -w0 w1.
"""

from ..tiles import LINE, UNROLL, WORD, X_STRIDE, Geometry
from .dots import accumulate, add_products, broadcast, sum_type, zeros
from .emit import I16, I32, I64, PTR, Library, Value, Variable


def _panel_line(geometry: Geometry, panel: Value, word: Value | int) -> list[Value]:
    """Word -1 is what the sums start from."""
    line = panel + geometry.panel * WORD + word * (geometry.panel * WORD)
    return [
        (line + n * WORD).load(sum_type(geometry), geometry.lanes) for n in range(0, geometry.panel, geometry.lanes)
    ]


def add_trip(geometry: Geometry, sums: list[list[Variable]], x: Value, panel: Value) -> None:
    """The next UNROLL words."""
    if not geometry.crossed:
        for word in range(UNROLL):
            weights = _panel_line(geometry, panel, word)
            for row, totals in enumerate(sums):
                add_products(geometry, totals, weights, broadcast(geometry, x + row * X_STRIDE + word * WORD))
        return
    for word in range(0, UNROLL, 2):
        w0, w1 = _panel_line(geometry, panel, word), _panel_line(geometry, panel, word + 1)
        for row, totals in enumerate(sums):
            x0, x1 = (broadcast(geometry, x + row * X_STRIDE + (word + half) * WORD).view(I16) for half in (0, 1))
            # Stage by stage: with each step right after the one that it waits for, the tile is 5% slower.
            lefts, rights = ([(x + w.view(I16)).view(I32).pinned() for w in ws] for x, ws in ((x0, w1), (x1, w0)))
            products = [
                accumulate(geometry, left.like(0), left, right) for left, right in zip(lefts, rights, strict=True)
            ]
            for total, product in zip(totals, products, strict=True):
                total.set((total.get() + product).pinned())


def tiles(library: Library, geometry: Geometry, rows: int) -> None:
    """Adds `count` tiles of rows to their sums, or starts those. Meanwhile it prefetches the weights that come next."""
    with library.routine(f"tile{rows}", PTR, I64, PTR, I64, PTR, I64, I64, PTR) as routine:
        x, count, panel, words, all_sums, stride, started, cursor = routine.args
        address, left = Variable(cursor.load(PTR)), Variable((cursor + 8).load(I64))
        run, jump, pace = ((cursor + 8 * field).load(I64) for field in (2, 3, 4))
        with routine.loop(0, count * rows, rows) as first_row:
            outs = [all_sums + (first_row + row) * stride for row in range(rows)]
            for out in outs:
                for offset in range(0, geometry.panel * WORD, LINE):
                    (out + offset).prefetch()
            sums = zeros(routine, geometry, rows, geometry.vectors)
            for totals in sums if geometry.crossed else ():
                for total, start in zip(totals, _panel_line(geometry, panel, -1), strict=True):
                    total.set(start)
            next_x = Variable(x + first_row * X_STRIDE)
            with routine.loop(0, words, UNROLL) as word:
                for _ in range(geometry.prefetches):
                    address.get().prefetch(2)
                    address.set(address.get() + pace)
                left.set(left.get() - pace * geometry.prefetches)
                ended = left.get() < 1
                address.set(address.get().unless(ended, address.get() + left.get() + jump))
                left.set(left.get().unless(ended, run))
                add_trip(geometry, sums, next_x.get(), panel + word * (geometry.panel * WORD))
                next_x.set((next_x.get() + UNROLL * WORD).pinned())  # loads with an index register are slower
            places = [
                (out + index * geometry.lanes * WORD, total)
                for out, totals in zip(outs, sums, strict=True)
                for index, total in enumerate(totals)
            ]
            with routine.when(started > 0):
                for place, total in places:
                    total.set(place.load(sum_type(geometry), geometry.lanes) + total.get())
            for place, total in places:
                place.store(total.get())
        cursor.store(address.get())
        (cursor + 8).store(left.get())
