"""What Python hands to the drivers. Plans and jobs are 64-bit integers; an address of 0 is an absent tensor."""

from typing import NamedTuple

from moefuse.graph_ops.dtypes import DType

from .blocking import BLOCK_ROWS
from .tiles import LINE

# Each block of work starts with these. Threads count on them to number themselves and to claim tasks.
HEADER_FIELDS = ("next_worker", "next_task", "threads", "scratch")
# Two counters for each slot of the SwiGLU ring follow the job.
RING_AT, MAX_RING_SLOTS = 256, 48
JOB_SIZE = RING_AT + 16 * MAX_RING_SLOTS
# A worker's scratch starts with the prefetch cursor and a correction per row.
CORRECTIONS_AT = LINE
HEAD_SIZE = CORRECTIONS_AT + 8 * BLOCK_ROWS

# How a GEMM's tasks relate to its output.
STORE = 0  # each task finishes its own block
SWIGLU = 1  # a task pairs gate and up columns; the last one done with a row block quantises it
SCATTER = 2  # a task takes some columns through every group and adds rows into their tokens
SPLIT_K = 3  # groups divide K, and each has an output of its own


class Epilogue(NamedTuple):
    """Describes the routine that finishes a row of sums. A dtype of None stands for an absent tensor."""

    kind: int
    out: DType
    bias: DType | None = None
    scale: DType | None = None
    row_scale: bool = False
    act_type: int = 0
    keeps_factor: bool = False  # SWIGLU multiplies what stands in a row's output scale, in place of replacing it


class GemmPlan(NamedTuple):
    """All that stays the same between calls with the same shapes. Strides and offsets are in bytes."""

    kind: int
    groups: int
    rows: int  # of x, for SPLIT_K
    depth: int
    columns: int  # of the output
    out_rows: int
    size: int  # of an element of x and of the weight
    k_contiguous: int
    chunked: int
    expert_stride: int
    row_stride: int
    chunk_stride: int
    out_size: int
    bias_size: int
    scale_size: int
    clamp_bits: int

    # The target's geometry
    dot_depth: int
    lanes: int
    tile_rows: int
    panel: int
    strip: int
    chains: int
    prefetches: int
    slab: int
    streams: int  # a table, by row count

    # Blocking
    few_rows: int
    scatter_columns: int
    ring_slots: int
    ring_slot_size: int

    # A worker's scratch
    worker_size: int
    x_at: int
    sums_at: int
    chains_at: int
    panels_at: int
    staging_at: int
    zeros_at: int
    totals_at: int

    # Routines
    widen_row: int
    pack: int
    sum_chains: int
    tiles: int  # tables of addresses, by row count
    directs: int
    finish: int
    complete: int


class GemmJob(NamedTuple):
    plan: int
    ends: int  # int64 [groups]
    x: int
    weight: int
    out: int
    bias: int
    scale: int
    row_scale: int
    out_scale: int
    sources: int  # int64 [slots]
    targets: int


class RowsJob(NamedTuple):
    """Calls routine(arguments, first, last) on runs of `grain` items."""

    routine: int
    items: int
    grain: int


class Activation(NamedTuple):
    """Describes the routine that computes swiglu_group_quant's values."""

    dtype: DType
    clamped: bool
    weighted: bool


class SwigluArguments(NamedTuple):
    """An item is one segment of a row."""

    width: int  # of a row of y, in values
    segments: int
    clamp_bits: int
    x: int
    weight: int
    y: int
    y_scale: int
    # For HiFloat8
    y_origin: int = 0
    ends: int = 0  # int64 [groups]
    groups: int = 0
    per_group: int = 0  # float32: the static multipliers, or the largest magnitudes
    top_bits: int = 0  # dst_type_max


class DequantizeArguments(NamedTuple):
    """An item is one block of 128 values."""

    y: int
    scales: int
    out: int
    blocks_per_row: int
    ends: int  # int64 [groups]
    groups: int


class Int8Arguments(NamedTuple):
    """An item is one row, or one expert's run of columns. Strides are in bytes."""

    source: int
    y: int
    scale: int
    rows: int
    columns: int
    row_stride: int
    expert_stride: int = 0


class SortArguments(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    ids: int
    totals: int
    token_of: int
    picked: int  # for each slot, its choice's weight as float32, or without weights that choice's place
    scratch: int
    weights: int = 0


class TokenSumArguments(NamedTuple):
    """An item is one token."""

    columns: int
    slots: int  # the address of their number
    token_of: int
    rows: int  # float32, one per slot
    totals: int  # float32 scratch, one per token
    out: int


RETILE_ROWS = 256  # many tiles, so that the runs on the tiled side are long enough to prefetch


class RetileArguments(NamedTuple):
    """An item is a band of RETILE_ROWS rows of one expert."""

    plain: int
    tiled: int
    rows: int
    columns: int


SWIGLU_SEGMENT = 2048  # values; their float32 activations stay in the first-level cache
DEQUANTIZE_BLOCK = 128
INT8_COLUMN_RUN = 2048  # shorter runs of a row read memory slowly
