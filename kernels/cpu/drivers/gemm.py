"""The grouped GEMM's worker. Every thread walks the same list of tasks and does the ones whose number it draws."""

from ..blocking import (
    COLUMN_UNIT,
    STREAM_BYTES,
    narrowest_task,
    padded_stride,
    round_up,
    row_cost,
    task_columns,
    task_rows,
)
from ..jobs import CORRECTIONS_AT, RING_AT, SCATTER, SPLIT_K, SWIGLU
from ..tiles import WORD
from .machine import (
    NEXT_TASK,
    NEXT_WORKER,
    compiled,
    entry_point,
    fetch_add,
    invoke,
    load,
    memset,
    record_reader,
    sched_yield,
    steps,
)
from .products import JOB, PLAN, Block, Job, Plan, indexed, multiply

_job_at, _plan_at = record_reader(JOB), record_reader(PLAN)


@compiled
def _group_rows(plan: Plan, job: Job, group: int) -> tuple[int, int]:
    if plan.kind == SPLIT_K:
        return 0, plan.rows
    return load(job.ends + 8 * group - 8) if group else 0, load(job.ends + 8 * group)


@compiled
def _run_block(
    plan: Plan,
    job: Job,
    scratch: int,
    group: int,
    row: int,
    rows: int,
    column: int,
    columns: int,
    out: int,
    stride: int,
) -> None:
    """Multiplies and finishes a block. `out` is the place of its first column in the output's row 0."""
    x, weight, depth = job.x, job.weight + group * plan.expert_stride, plan.depth
    if plan.kind == SPLIT_K:
        start = load(job.ends + 8 * group - 8) if group else 0
        x, weight, depth = x + start * plan.size, weight + start * plan.row_stride, load(job.ends + 8 * group) - start
    halves = 2 if plan.kind == SWIGLU else 1
    padded = round_up(columns, COLUMN_UNIT)
    sums, sums_stride = scratch + plan.sums_at, padded_stride(halves * padded * WORD)
    # Where a task has all gate and up columns, they are one run of memory.
    parts, width, up_at = (1, halves * columns, columns) if columns == plan.columns else (halves, columns, padded)
    for part in range(parts):
        first, part_sums = column + part * plan.columns, sums + part * padded * WORD
        multiply(plan, job, scratch, Block(x, row, rows, depth, weight, first, width, part_sums, sums_stride))
    channel = group * plan.columns * halves + column
    bias, scale = job.bias + channel * plan.bias_size, job.scale + channel * plan.scale_size
    for index in range(rows):
        row_scale = job.row_scale + WORD * indexed(job.sources, row + index)
        correction = load(scratch + CORRECTIONS_AT + 8 * index)
        place = out + indexed(job.targets, row + index) * stride
        operands = (sums + index * sums_stride, columns, place, bias, scale, row_scale, correction)
        invoke(plan.finish, (*operands, up_at * WORD, plan.columns, plan.clamp_bits))


@compiled
def _scatter(plan: Plan, job: Job, address: int, scratch: int) -> None:
    """One thread adds all of a token's rows, in slot order, so the sum does not depend on the thread count."""
    width, totals = plan.scatter_columns, scratch + plan.totals_at
    stride = padded_stride(width * WORD)
    column = fetch_add(address + NEXT_TASK, width)
    while column < plan.columns:
        columns = min(width, plan.columns - column)
        memset(totals, 0, plan.out_rows * stride)
        for group in range(plan.groups):
            start, end = _group_rows(plan, job, group)
            if end > start:
                rows = task_rows(end - start)
                for row in steps(start, end, rows):
                    _run_block(plan, job, scratch, group, row, min(rows, end - row), column, columns, totals, stride)
        for token in range(plan.out_rows):
            out = job.out + (token * plan.columns + column) * plan.out_size
            invoke(plan.complete, (totals + token * stride, columns, out, 0))
        column = fetch_add(address + NEXT_TASK, width)


@compiled
def _swiglu_task(
    plan: Plan,
    job: Job,
    address: int,
    scratch: int,
    number: int,
    group: int,
    row: int,
    rows: int,
    column: int,
    columns: int,
) -> None:
    """Row block `number` gathers its activations in a slot of a ring, as its scales need whole rows."""
    slot, stride = number % plan.ring_slots, plan.columns * WORD
    turn, done = address + RING_AT + 16 * slot, address + RING_AT + 16 * slot + 8
    # Tasks are drawn in order, so the block that holds the slot is already in running threads' hands.
    while fetch_add(turn, 0) != number // plan.ring_slots:
        sched_yield()
    activations = job.scratch + slot * plan.ring_slot_size
    _run_block(
        plan, job, scratch, group, row, rows, column, columns, activations - row * stride + column * WORD, stride
    )
    if fetch_add(done, columns) + columns == plan.columns:
        for index in range(rows):
            out, scale = job.out + (row + index) * plan.columns * plan.out_size, job.out_scale + (row + index) * WORD
            invoke(plan.complete, (activations + index * stride, plan.columns, out, scale))
        fetch_add(done, -plan.columns)
        fetch_add(turn, 1)


def _worker(address: int) -> None:
    job = _job_at(address)
    plan = _plan_at(job.plan)
    ring_size = plan.ring_slots * plan.ring_slot_size
    scratch = job.scratch + ring_size + fetch_add(address + NEXT_WORKER, 1) * plan.worker_size
    if plan.kind == SCATTER:
        _scatter(plan, job, address, scratch)
        return
    later_cost, active, halves = 0, 0, 2 if plan.kind == SWIGLU else 1
    for group in range(plan.groups):
        start, end = _group_rows(plan, job, group)
        if end > start:
            later_cost, active = later_cost + row_cost(end - start), active + 1
    # Groups that all cost the same need no cutting as long as every thread gets one.
    uncut = active - active % job.threads if later_cost == active * row_cost(1) else 0
    stream_columns = COLUMN_UNIT if plan.k_contiguous else STREAM_BYTES // plan.size
    stride = plan.columns * plan.out_size
    drawn, task, number = fetch_add(address + NEXT_TASK, 1), 0, 0
    for group in range(plan.groups):
        start, end = _group_rows(plan, job, group)
        if end == start:
            continue
        step = task_rows(end - start)
        for row in steps(start, end, step):
            rows = min(step, end - row)
            later_cost = max(later_cost - row_cost(rows), 0)
            narrowest = plan.columns
            if number >= uncut:
                narrowest = narrowest_task(rows, plan.depth, plan.columns, later_cost, job.threads, stream_columns)
            column, later = 0, later_cost * plan.columns // row_cost(rows)
            while column < plan.columns:
                columns = task_columns(rows * halves, plan.columns - column, later, narrowest, job.threads)
                if task == drawn:
                    if plan.kind == SWIGLU:
                        _swiglu_task(plan, job, address, scratch, number, group, row, rows, column, columns)
                    else:
                        out = (
                            job.out
                            + column * plan.out_size
                            + (group * plan.rows * stride if plan.kind == SPLIT_K else 0)
                        )
                        _run_block(plan, job, scratch, group, row, rows, column, columns, out, stride)
                    drawn = fetch_add(address + NEXT_TASK, 1)
                task, column = task + 1, column + columns
            number += 1


def generate() -> str:
    return entry_point(_worker)
