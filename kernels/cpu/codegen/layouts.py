"""Copies between plain rows and FRACTAL_NZ."""

from moefuse.graph_ops.layouts import NZ_COLUMNS, NZ_ROWS

from ..jobs import RETILE_ROWS, RetileArguments
from ..targets import Target
from .emit import I8, Library, Span


def retile(target: Target, to_tiled: bool) -> str:
    library = Library(target)
    with library.item_loop(RetileArguments._fields, ("plain", "tiled")) as (routine, args, item):
        bands, chunks = (args.rows + RETILE_ROWS - 1) / RETILE_ROWS, (args.columns + NZ_COLUMNS - 1) / NZ_COLUMNS
        padded = (args.rows + NZ_ROWS - 1) / NZ_ROWS * NZ_ROWS
        expert = item / bands
        first = (item - expert * bands) * RETILE_ROWS
        rows = (args.rows - first).at_most(RETILE_ROWS)

        def move(span: Span) -> None:
            tile = args.tiled + ((expert * chunks + span.start / NZ_COLUMNS) * padded + first) * NZ_COLUMNS
            with routine.loop(0, rows) as row:
                plain, tiled = args.plain + (expert * args.rows + first + row) * args.columns, tile + row * NZ_COLUMNS
                tiled.store(span.load(plain, I8)) if to_tiled else span.store(plain, tiled.load(I8, NZ_COLUMNS))
            if to_tiled:
                with routine.loop(rows, (padded - first).at_most(RETILE_ROWS)) as row:
                    (tile + row * NZ_COLUMNS).store(routine.constant(0, I8, NZ_COLUMNS))

        routine.over(args.columns, NZ_COLUMNS, move)
    return str(library)
