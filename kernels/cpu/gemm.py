"""Plans one grouped GEMM: picks its routines and lays out its scratch."""

import math
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from moefuse.graph_ops.dtypes import INT8, DType

from . import blocking, native
from .blocking import COLUMN_UNIT, ceil_div, padded_stride, round_up
from .jobs import HEAD_SIZE, MAX_RING_SLOTS, SCATTER, SPLIT_K, SWIGLU, Epilogue, GemmPlan
from .launch import address_of, float_bits
from .targets import Target
from .threads import Driver
from .tiles import BLOCK_WORDS, CHUNK, DIRECT_ROWS, LINE, WORD, X_STRIDE, Geometry

_RING_BYTES = 4 << 20  # beyond two slots, the ring only saves threads a short wait
_TOTALS_BYTES = 4 << 20  # of one thread's float32 token sums
_PARALLEL_WORK = 1 << 20  # multiply-adds below which waking threads costs more than it saves


class WeightLayout(NamedTuple):
    """Byte strides. A row is what lies contiguous in memory, apart from the gaps between FRACTAL_NZ's chunks."""

    k_contiguous: bool
    expert_stride: int
    row_stride: int
    chunk_stride: int = CHUNK
    chunked: bool = False


class GemmShape(NamedTuple):
    groups: int
    slots: int  # rows to multiply, over all groups; for SPLIT_K, in each
    depth: int
    columns: int  # of the output
    out_rows: int


def _scatter_columns(shape: GemmShape, threads: int, rows: int) -> int:
    fitting = max(_TOTALS_BYTES // (max(shape.out_rows, 1) * WORD * COLUMN_UNIT), 1) * COLUMN_UNIT
    columns, most = max(shape.columns, 1), min(fitting, blocking.most_columns(max(rows, 1)))
    return round_up(ceil_div(columns, round_up(ceil_div(columns, most), threads)), COLUMN_UNIT)


class Gemm:
    def __init__(
        self,
        target: Target,
        threads: int,
        dtype: DType,
        shape: GemmShape,
        layout: WeightLayout,
        epilogue: Epilogue,
        clamp: float = math.inf,
    ) -> None:
        geometry, kind = Geometry.of(target, dtype), epilogue.kind
        halves = 2 if kind == SWIGLU else 1
        work = blocking.row_cost(shape.slots) * shape.depth * shape.columns * halves
        self._threads = threads = threads if work >= _PARALLEL_WORK else 1
        self._driver = Driver("gemm")
        routines = {
            **native.load("codegen.gemm:shared_routines", target, dtype),
            **native.load("codegen.gemm:layout_routines", target, dtype, layout.k_contiguous, layout.chunked),
            **native.load("codegen.epilogues:routines", target, epilogue),
        }
        self._tiles = array("q", (routines.get(f"tile{rows}", 0) for rows in range(geometry.rows + 1)))
        self._directs = array("q", (routines.get(f"direct{rows}", 0) for rows in range(DIRECT_ROWS + 1)))
        self._streams = array("q", map(geometry.streams, range(DIRECT_ROWS + 1)))

        few_rows = 0 if layout.chunked or kind == SPLIT_K else blocking.few_rows(dtype is INT8, layout.k_contiguous)
        block_rows = min(blocking.BLOCK_ROWS, shape.slots)
        strip = geometry.strip(layout.k_contiguous)
        scatter_columns = _scatter_columns(shape, threads, min(ceil_div(shape.slots, shape.groups), block_rows))
        widest = scatter_columns if kind == SCATTER else min(round_up(shape.columns, COLUMN_UNIT), blocking.MAX_COLUMNS)
        sums_stride = padded_stride(halves * widest * WORD)
        sums_size = block_rows * sums_stride
        if kind != SCATTER:
            sums_size = min(sums_size, blocking.SUMS_BYTES + block_rows * LINE)
        ring_slot_size = round_up(block_rows * shape.columns * WORD, LINE) if kind == SWIGLU else 0
        ring_slots = max(min(_RING_BYTES // max(ring_slot_size, 1), 2 * threads, MAX_RING_SLOTS), min(threads, 2))
        direct_rows = min(few_rows, block_rows)
        regions = {
            "x_at": max(
                direct_rows * blocking.direct_x_stride(shape.depth, geometry.dot.depth),
                blocking.X_BYTES,
                block_rows * X_STRIDE,
            ),
            "sums_at": sums_size,
            "chains_at": 0 if layout.k_contiguous else geometry.chains * direct_rows * sums_stride,
            "panels_at": strip * (BLOCK_WORDS + 1) * WORD,
            "staging_at": strip * BLOCK_WORDS * WORD,
            "zeros_at": halves * widest * dtype.size,
            "totals_at": shape.out_rows * sums_stride if kind == SCATTER else 0,
        }
        *starts, worker_size = accumulate((round_up(size, LINE) for size in regions.values()), initial=HEAD_SIZE)
        plan = GemmPlan(
            kind=kind,
            groups=shape.groups,
            rows=shape.slots,
            depth=shape.depth,
            columns=shape.columns,
            out_rows=shape.out_rows,
            size=dtype.size,
            **layout._asdict(),
            out_size=epilogue.out.size,
            bias_size=epilogue.bias.size if epilogue.bias else 0,
            scale_size=epilogue.scale.size if epilogue.scale else 0,
            clamp_bits=float_bits(clamp),
            dot_depth=geometry.dot.depth,
            lanes=geometry.lanes,
            tile_rows=geometry.rows,
            panel=geometry.panel,
            strip=strip,
            chains=geometry.chains,
            prefetches=geometry.prefetches,
            slab=geometry.slab,
            streams=address_of(self._streams),
            few_rows=few_rows,
            scatter_columns=scatter_columns,
            ring_slots=ring_slots,
            ring_slot_size=ring_slot_size,
            worker_size=worker_size,
            **dict(zip(regions, starts, strict=True)),
            widen_row=routines["widen_row"],
            pack=routines["pack"],
            sum_chains=routines["sum_chains"],
            tiles=address_of(self._tiles),
            directs=address_of(self._directs),
            finish=routines["finish"],
            complete=routines.get("complete", 0),
        )
        self._plan = array("q", plan)
        self._is_empty = 0 in (shape.out_rows, shape.columns)
        self._scratch_size = ring_slots * ring_slot_size + threads * worker_size

    def run(self, *addresses: int) -> None:
        """The addresses are GemmJob's, from `ends` on. Those left out at the end are absent."""
        if not self._is_empty:
            self._driver((address_of(self._plan), *addresses), self._threads, self._scratch_size)

    def __call__(self, ends: Sequence[int], *addresses: int) -> None:
        packed_ends = array("q", ends)
        self.run(address_of(packed_ends), *addresses)
