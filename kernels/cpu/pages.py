"""Advice to Linux about memory pages. None of it changes what the memory holds."""

import ctypes
import sys

from moefuse.graph_ops import Call

from .launch import Kernel

USE_HUGE_PAGES, PAGE_OUT = 14, 21  # madvise's numbers
_HUGE_PAGE = 2 << 20
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def advise(address: int, size: int, advice: int, page: int) -> None:
    """About the whole pages within a range."""
    skipped = -address % page
    if size - skipped >= page and sys.platform == "linux":
        _madvise(address + skipped, (size - skipped) // page * page, advice)


def with_huge_pages(kernel: Kernel, call: Call) -> Kernel:
    """For large outputs. Faulting in small pages can take longer than the kernel."""
    large = [
        (at, out.nbytes) for at, out in enumerate(call.outputs, -len(call.outputs)) if out.nbytes >= 2 * _HUGE_PAGE
    ]

    def run(*addresses: int) -> None:
        for at, size in large:
            advise(addresses[at], size, USE_HUGE_PAGES, _HUGE_PAGE)
        kernel(*addresses)

    return run if large else kernel
