"""What this machine can do at best: read bandwidth, and the peak rate of each element type's dot instruction."""

import time
from functools import cache

import torch

from moefuse.graph_ops import DType
from moefuse.kernels.cpu import current_target, native
from moefuse.kernels.cpu.codegen.dots import zeros
from moefuse.kernels.cpu.codegen.emit import I32, Library, Variable
from moefuse.kernels.cpu.codegen.register_tile import add_trip
from moefuse.kernels.cpu.threads import Driver
from moefuse.kernels.cpu.tiles import UNROLL, WORD, Geometry

_ITEM_BYTES = (4 << 20) + 5 * 512  # no power of two, at which the streams would share cache sets
_ITEMS = 128
_WORDS = 64
_REPEATS = 2000


def _linked(library: Library) -> int:
    return native.link(native.build(str(library), library.target))["items"]


def _best_seconds(routine: int, items: int, memory: torch.Tensor, repeats: int) -> float:
    job, driver, times = (routine, items, 1, memory.data_ptr()), Driver("rows"), []
    for _ in range(repeats):
        start = time.perf_counter()
        driver(job, torch.get_num_threads())
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def _reader(streams: int) -> int:
    library, part = Library(current_target()), _ITEM_BYTES // streams
    with library.item_loop(["memory"], ["memory"]) as (routine, args, item):
        total = Variable(routine.constant(0, I32, 16))
        with routine.loop(0, part, 64) as offset:
            for stream in range(streams):
                line = args.memory + item * _ITEM_BYTES + stream * part + offset
                total.set(total.get() | line.load(I32, 16))
        routine.result.set(routine.result.get() + total.get().reduce("add").cast("sext", item.element))
    return _linked(library)


@cache
def _far_more_than_the_caches() -> torch.Tensor:
    return torch.ones(_ITEMS * _ITEM_BYTES, dtype=torch.uint8)


def read_bandwidth() -> float:
    """Bytes per second, with the best number of streams. On a shared machine it changes from minute to minute."""
    memory = _far_more_than_the_caches()
    return len(memory) / min(_best_seconds(_reader(streams), _ITEMS, memory, 3) for streams in (4, 8))


@cache
def peak_rate(dtype: DType) -> float:
    """Operations per second of the register tile alone, on operands in the first-level cache."""
    library, geometry = Library(current_target()), Geometry.of(current_target(), dtype)
    with library.item_loop(["memory"], ["memory"]) as (routine, args, _):
        sums = zeros(routine, geometry, geometry.rows, geometry.vectors)
        with routine.loop(0, _REPEATS * _WORDS, UNROLL) as step:
            offset = (step & _WORDS - 1) * WORD
            add_trip(geometry, sums, args.memory + offset, args.memory + offset * geometry.panel)
        for index, total in enumerate(total for totals in sums for total in totals):
            (args.memory + 32768 + 64 * index).store(total.get())
    memory, items = torch.zeros(65536, dtype=torch.uint8), 64 * torch.get_num_threads()
    operations = 2 * items * _REPEATS * _WORDS * geometry.rows * geometry.panel * geometry.dot.depth
    return operations / _best_seconds(_linked(library), items, memory, 10)
