"""Chooses how a GEMM adds its rows into their tokens. Both ways add in slot order, and give the same bytes."""

from moefuse.graph_ops.dtypes import FLOAT32, DType

from .blocking import STREAM_BYTES
from .gemm import Gemm, GemmShape, WeightLayout
from .jobs import STORE, Epilogue, TokenSumArguments
from .launch import Kernel, Setting
from .threads import borrow, give_back
from .tiles import WORD

_MOST_STAGED_BYTES = 4 << 20
_MOST_STAGED_SLOTS = 1024  # each token looks through all of them


def scattering(setting: Setting, dtype: DType, shape: GemmShape, layout: WeightLayout, epilogue: Epilogue) -> Kernel:
    """Takes Gemm.run's addresses."""
    size, threads = shape.slots * shape.columns * WORD, setting.threads
    # The usual way gives each thread some columns of every expert, which cuts a [K, N] weight's rows short.
    short_runs = threads > 1 and not layout.k_contiguous and shape.columns * dtype.size < threads * STREAM_BYTES
    if not short_runs or size > _MOST_STAGED_BYTES or shape.slots > _MOST_STAGED_SLOTS:
        return Gemm(setting.target, threads, dtype, shape, layout, epilogue).run
    by_slot = shape._replace(out_rows=shape.slots), layout, epilogue._replace(kind=STORE, out=FLOAT32)
    products = Gemm(setting.target, threads, dtype, *by_slot)
    add_up = setting.item_loop(
        max(size // WORD // max(shape.out_rows, 1), 1), "codegen.routing:token_sums", epilogue.out
    )

    def run(ends: int, x: int, weight: int, out: int, *rest: int) -> None:
        rows = borrow(size + shape.columns * shape.out_rows * WORD)
        products.run(ends, x, weight, rows.address, *rest[:-1])
        last_end = ends + 8 * (shape.groups - 1)
        add_up(
            shape.out_rows, TokenSumArguments(shape.columns, last_end, rest[-1], rows.address, rows.address + size, out)
        )
        give_back(rows, threads)

    return run
