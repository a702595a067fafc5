"""Runs a driver on several threads, and gives it scratch memory."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numpy as np

from . import native
from .jobs import HEADER_FIELDS, JOB_SIZE
from .tiles import LINE

_KEPT_BYTES_PER_THREAD = 8 << 20  # larger scratch is freed after the call
_openmp: Any = None
_idle: list["_Memory"] = []  # not per thread: a framework's threads lose their Python state after each call


def share_openmp_threads(library_path: str) -> None:
    """Runs kernels on the OpenMP threads of a loaded library, if it has any.

    Those threads spin for a while after each of that library's operations. Threads of our own would compete with them.
    """
    global _openmp
    _openmp = getattr(ctypes.CDLL(library_path), "GOMP_parallel", None)
    if _openmp is not None:
        _openmp.argtypes, _openmp.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="moefuse")


def _forget_threads() -> None:
    """A forked child has none of its parent's threads, and OpenMP would wait for them forever."""
    global _openmp
    _openmp = None
    _pool.cache_clear()


os.register_at_fork(after_in_child=_forget_threads)


def _run_on_pool(run: Callable[[int], None], memory: "_Memory", threads: int) -> None:
    # The lambda keeps the scratch alive for as long as a helper may touch it.
    helpers = [_pool().submit(lambda: run(memory.address)) for _ in range(threads - 1)]
    try:
        run(memory.address)
    finally:
        wait([helper for helper in helpers if not helper.cancel()])


class _Memory:
    def __init__(self, size: int) -> None:
        self.size, block = size, np.empty(size + LINE, np.uint8)
        aligned = block[-block.ctypes.data % LINE :]
        self.bytes, self.address = aligned.data, aligned.ctypes.data


def borrow(size: int) -> _Memory:
    try:
        memory = _idle.pop()
    except IndexError:
        return _Memory(size)
    return memory if memory.size >= size else _Memory(size)


def give_back(memory: _Memory, threads: int) -> None:
    if memory.size <= _KEPT_BYTES_PER_THREAD * threads:
        _idle.append(memory)


@cache
def _job_layout(fields: int) -> struct.Struct:
    """Zeros follow the fields."""
    count = len(HEADER_FIELDS) + fields
    return struct.Struct(f"{count}q{JOB_SIZE - 8 * count}x")


class Driver:
    def __init__(self, name: str) -> None:
        self._address = native.load(f"drivers.{name}:generate", None)["run"]
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._address)

    def __call__(self, job: Sequence[int], threads: int, scratch_size: int = 0) -> None:
        memory = borrow(JOB_SIZE + scratch_size)
        _job_layout(len(job)).pack_into(memory.bytes, 0, 0, 0, threads, memory.address + JOB_SIZE, *job)
        if threads == 1:
            self._run(memory.address)
        elif _openmp is not None:
            _openmp(self._address, memory.address, threads, 0)
        else:
            _run_on_pool(self._run, memory, threads)
        give_back(memory, threads)
