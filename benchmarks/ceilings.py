"""What this machine can do at best: read bandwidth, and the peak rate of each element type's dot instruction."""

import time
from functools import cache

import torch

from moefuse.graph_ops import DType
from moefuse.kernels.cpu import current_target, native
from moefuse.kernels.cpu.codegen.dots import accumulate, sum_type
from moefuse.kernels.cpu.codegen.emit import I32, Library, Variable
from moefuse.kernels.cpu.threads import Driver
from moefuse.kernels.cpu.tiles import TILE_ROWS, Geometry

_ITEM_BYTES = 4 << 20
_STREAMS = 8  # several at once read faster than one
_WORDS = 64
_REPEATS = 2000


def _best_seconds(library: Library, items: int, *arguments: int) -> float:
    job = (native.link(native.build(str(library), library.target))["items"], items, 1, *arguments)
    driver, times = Driver("rows"), []
    for _ in range(10):
        start = time.perf_counter()
        driver(job, torch.get_num_threads())
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def read_bandwidth() -> float:
    """Bytes per second, over far more memory than the caches hold."""
    memory, library, part = torch.ones(1 << 30, dtype=torch.uint8), Library(current_target()), _ITEM_BYTES // _STREAMS
    with library.item_loop(["memory"], ["memory"]) as (routine, args, item):
        total = Variable(routine.constant(0, I32, 16))
        with routine.loop(0, part, 64) as offset:
            for stream in range(_STREAMS):
                line = args.memory + item * _ITEM_BYTES + stream * part + offset
                total.set(total.get() | line.load(I32, 16))
        routine.result.set(routine.result.get() + total.get().reduce("add").cast("sext", item.element))
    return len(memory) / _best_seconds(library, len(memory) // _ITEM_BYTES, memory.data_ptr())


@cache
def peak_rate(dtype: DType) -> float:
    """Operations per second of the register tile alone, on operands in the first-level cache."""
    library, geometry = Library(current_target()), Geometry.of(current_target(), dtype)
    kind, lanes = sum_type(geometry), geometry.lanes
    with library.item_loop(["memory"], ["memory"]) as (routine, args, _):
        sums = [[Variable(routine.constant(0, kind, lanes)) for _ in range(geometry.vectors)] for _ in range(TILE_ROWS)]
        with routine.loop(0, _REPEATS * _WORDS, 2) as step:
            for half in range(2):
                line = args.memory + (step & _WORDS - 1) * 256 + half * 256
                weights = [(line + 4 * lanes * v).load(kind, lanes) for v in range(geometry.vectors)]
                for row, totals in enumerate(sums):
                    x = (line + 4 * row + 256).load(kind).splat(lanes)
                    for total, weight in zip(totals, weights, strict=True):
                        total.set(accumulate(geometry, total.get(), weight, x))
        for index, total in enumerate(total for totals in sums for total in totals):
            (args.memory + 32768 + 64 * index).store(total.get())
    memory, items = torch.zeros(65536, dtype=torch.uint8), 64 * torch.get_num_threads()
    operations = 2 * items * _REPEATS * _WORDS * TILE_ROWS * geometry.panel * geometry.dot.depth
    return operations / _best_seconds(library, items, memory.data_ptr())
