"""The sums of one block of the grouped GEMM: some rows of one group, times some columns of its weight."""

from typing import Annotated, Any, NamedTuple

import numba
from numba.extending import register_jitable

from .. import blocking
from ..blocking import RUN_BYTES, STREAM_ROWS, X_BYTES, block_words, ceil_div, direct_x_stride, even_part, round_up
from ..jobs import CORRECTIONS_AT, HEADER_FIELDS, GemmJob, GemmPlan
from ..tiles import AHEAD, CHUNK, DIRECT_ROWS, LINE, UNROLL, WORD, X_STRIDE
from .machine import compiled, invoke, load, memcpy, memset, record, steps, store

for _function in vars(blocking).values():
    if callable(_function):
        register_jitable(error_model="numpy", _nrt=False)(_function)


class Block(NamedTuple):
    x: int  # of row 0, at the block's first k
    first_row: int
    rows: int
    depth: int
    weight: int  # of the group
    first_column: int
    columns: int
    sums: int
    sums_stride: int


PLAN, JOB = record(GemmPlan._fields), record(HEADER_FIELDS + GemmJob._fields)
Plan = Annotated[Any, PLAN]
Job = Annotated[Any, JOB]
BlockArgument = Annotated[Block, numba.types.NamedUniTuple(numba.int64, len(Block._fields), Block)]


@compiled
def indexed(indices: int, slot: int) -> int:
    return load(indices + 8 * slot) if indices else slot


@compiled
def _weight_at(plan: Plan, block: BlockArgument, k: int, column: int) -> int:
    column += block.first_column
    row, start = (column, k * plan.size) if plan.k_contiguous else (k, column * plan.size)
    return block.weight + row * plan.row_stride + start // CHUNK * plan.chunk_stride + start % CHUNK


@compiled
def _widen(plan: Plan, job: Job, scratch: int, block: BlockArgument, k: int, depth: int, out: int, stride: int) -> None:
    for row in range(block.rows):
        source = block.x + (indexed(job.sources, block.first_row + row) * plan.depth + k) * plan.size
        correction = invoke(plan.widen_row, (source, depth, out + row * stride, int(block.rows > plan.few_rows)))
        place = scratch + CORRECTIONS_AT + 8 * row
        store(place, correction + (load(place) if k else 0))


@compiled
def _clear(block: BlockArgument) -> None:
    for row in range(block.rows):
        memset(block.sums + row * block.sums_stride, 0, block.columns * WORD)


@compiled
def _direct_along_k(plan: Plan, x: int, x_stride: int, block: BlockArgument) -> None:
    tile_rows, weight = even_part(block.rows, DIRECT_ROWS, 1), _weight_at(plan, block, 0, 0)
    length = ceil_div(block.columns, load(plan.streams + 8 * tile_rows))
    # With several tiles of rows, each column stays in the cache for all of them.
    step = length if tile_rows == block.rows else 1
    follows = plan.row_stride == block.depth * plan.size and step > 1
    ahead = AHEAD if follows else plan.row_stride
    for turn in steps(0, length, step):
        for row in steps(0, block.rows, tile_rows):
            row = min(row, block.rows - tile_rows)  # all tiles must be of one height, to share their streams
            operands = (x + row * x_stride, x_stride, weight, plan.row_stride, block.depth)
            sums = (block.sums + row * block.sums_stride, block.sums_stride, block.columns)
            invoke(load(plan.directs + 8 * tile_rows), (*operands, *sums, length, turn, turn + step, ahead))


@compiled
def _direct_along_n(plan: Plan, scratch: int, x_stride: int, block: BlockArgument) -> None:
    tile, stride, zeros = load(plan.directs + 8 * block.rows), block.sums_stride, scratch + plan.zeros_at
    operands = (scratch + plan.x_at, x_stride, _weight_at(plan, block, 0, 0), plan.row_stride, block.depth)
    memset(zeros, 0, block.columns * plan.size)
    if plan.chains == 1:  # exact sums may take any order, so each stream runs through its own part of K
        length = ceil_div(block.depth, plan.slab * plan.dot_depth)
        _clear(block)
        for k in range(length):
            invoke(
                tile,
                (
                    *operands,
                    block.sums,
                    stride,
                    block.columns,
                    zeros,
                    k,
                    length * plan.dot_depth,
                    length,
                    plan.row_stride,
                ),
            )
        return
    chains, chain_stride, word_step = scratch + plan.chains_at, block.rows * stride, plan.chains * plan.dot_depth
    memset(chains, 0, plan.chains * chain_stride)
    for first in steps(0, block.depth, plan.slab * word_step):
        for chain in range(plan.chains):
            k, sums = first + chain * plan.dot_depth, chains + chain * chain_stride
            ahead = plan.dot_depth + ((plan.slab - 1) * word_step if chain == plan.chains - 1 else 0)
            invoke(tile, (*operands, sums, stride, block.columns, zeros, k, word_step, 1, ahead * plan.row_stride))
    for row in range(block.rows):
        invoke(plan.sum_chains, (chains + row * stride, chain_stride, block.columns, block.sums + row * stride))


@compiled
def _pack(plan: Plan, scratch: int, block: BlockArgument, k: int, depth: int, column: int) -> int:
    """Packs a strip and gives its length in words. A ragged strip is first copied into a padded one."""
    source, row_stride, chunk_stride = _weight_at(plan, block, k, column), plan.row_stride, plan.chunk_stride
    words = round_up(ceil_div(depth, plan.dot_depth), plan.lanes if plan.k_contiguous else UNROLL)
    columns, padded_depth = min(plan.strip, block.columns - column), words * plan.dot_depth
    if columns < plan.strip or depth < padded_depth:
        rows, length = (columns, depth * plan.size) if plan.k_contiguous else (depth, columns * plan.size)
        staging, stride = scratch + plan.staging_at, (padded_depth if plan.k_contiguous else plan.strip) * plan.size
        memset(staging, 0, plan.strip * padded_depth * plan.size)
        run = CHUNK if plan.chunked else length
        for row in range(rows):
            for start in steps(0, length, run):
                piece = source + row * row_stride + start // CHUNK * chunk_stride
                memcpy(staging + row * stride + start, piece, min(run, length - start))
        source, row_stride, chunk_stride = staging, stride, CHUNK
    invoke(plan.pack, (source, row_stride, chunk_stride, words, scratch + plan.panels_at))
    return words


@compiled
def _aim_prefetch(plan: Plan, cursor: int, block: BlockArgument, k: int, depth: int, column: int, columns: int) -> None:
    """Has the tiles fetch these weights, in memory order, at the pace at which they use up the present ones."""
    rows, length = (columns, depth * plan.size) if plan.k_contiguous else (depth, columns * plan.size)
    run, stride = (rows * CHUNK, plan.chunk_stride) if plan.chunked else (length, plan.row_stride)
    consumed = UNROLL * plan.dot_depth * plan.panel * plan.size
    pace = min(ceil_div(consumed, plan.prefetches * ceil_div(block.rows, plan.tile_rows)), LINE)
    exists = depth > 0 and columns > 0
    store(cursor, _weight_at(plan, block, k, column) if exists else cursor)
    store(cursor + 8, run if exists else 1)
    store(cursor + 16, run)
    store(cursor + 24, stride - run)
    store(cursor + 32, pace if exists else 0)


@compiled
def _multiply_panel(
    plan: Plan,
    cursor: int,
    block: BlockArgument,
    x: int,
    panel: int,
    words: int,
    sums: int,
    started: int,
) -> None:
    tiles = ceil_div(block.rows, plan.tile_rows)
    short, taller = divmod(block.rows, tiles)  # tiles of nearly equal height: a very low one would idle the pipes
    for rows, count in ((short + 1, taller), (short, tiles - taller)):
        if count:
            invoke(load(plan.tiles + 8 * rows), (x, count, panel, words, sums, block.sums_stride, started, cursor))
            x, sums = x + count * rows * X_STRIDE, sums + count * rows * block.sums_stride


@compiled
def _packed(plan: Plan, job: Job, scratch: int, block: BlockArgument) -> None:
    step = block_words(block.rows, plan.panel, plan.size == 1, plan.k_contiguous) * plan.dot_depth
    span = plan.strip  # columns that are prefetched together
    if not plan.k_contiguous:
        span = max(RUN_BYTES // plan.size, span) if block.rows > STREAM_ROWS else block.columns
    # Walk the weights in long runs: along K where it is contiguous, else along N.
    reach = step * max(X_BYTES // (block.rows * X_STRIDE), 1) if plan.k_contiguous else step
    for first_k in steps(0, block.depth, reach):
        depth = min(reach, block.depth - first_k)
        next_depth = min(reach, block.depth - first_k - depth)
        for column in steps(0, block.columns, plan.strip):
            after = column + span
            if column % span == 0 and after < block.columns:
                _aim_prefetch(plan, scratch, block, first_k, depth, after, min(span, block.columns - after))
            elif column % span == 0:
                _aim_prefetch(plan, scratch, block, first_k + depth, next_depth, 0, min(span, block.columns))
            for k in steps(0, depth, step):
                words = _pack(plan, scratch, block, first_k + k, min(step, depth - k), column)
                x = scratch + plan.x_at + k // step * block.rows * X_STRIDE
                if column == 0:
                    _widen(plan, job, scratch, block, first_k + k, min(step, depth - k), x, X_STRIDE)
                for part in steps(0, min(plan.strip, block.columns - column), plan.panel):
                    panel = scratch + plan.panels_at + part * (words + 1) * WORD
                    sums = block.sums + (column + part) * WORD
                    _multiply_panel(plan, scratch, block, x, panel, words, sums, first_k + k)


@compiled
def multiply(plan: Plan, job: Job, scratch: int, block: BlockArgument) -> None:
    """Fills the block's sums, and each row's correction for unsigned weights."""
    if block.depth == 0:
        _clear(block)
        memset(scratch + CORRECTIONS_AT, 0, 8 * block.rows)
    elif block.rows > plan.few_rows:
        _packed(plan, job, scratch, block)
    else:
        x_stride = direct_x_stride(block.depth, plan.dot_depth)
        _widen(plan, job, scratch, block, 0, block.depth, scratch + plan.x_at, x_stride)
        if plan.k_contiguous:
            _direct_along_k(plan, scratch + plan.x_at, x_stride, block)
        else:
            _direct_along_n(plan, scratch, x_stride, block)
