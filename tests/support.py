"""Inputs and comparisons that several test files use."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

import moefuse
from moefuse.backends import BACKENDS
from moefuse.kernels.cpu.blocking import BLOCK_ROWS, STREAM_ROWS
from moefuse.kernels.cpu.targets import TARGETS, supported_targets, use_target

ROOT = Path(__file__).parents[1]
FLOATS = [torch.float16, torch.bfloat16, torch.float32]
# Every height of the direct and the register tiles, empty groups, the first with deep panels, and two row blocks.
COUNTS = [1, 2, 0, 3, 4, 5, 6, 7, 12, 13, 0, STREAM_ROWS + 1, BLOCK_ROWS + 8]


def totals(counts):
    return list(accumulate(counts))


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def scales(*shape):
    return torch.empty(shape).uniform_(0.001, 0.01)


def k_contiguous(weight):
    return weight.mT.contiguous().mT


def outputs(result):
    return list(result) if isinstance(result, tuple) else [result]


def raw(tensor):
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
    return torch.from_numpy(np.ascontiguousarray(bits).reshape(-1).view(np.uint8).copy())


def assert_same_bytes(actual, expected):
    actual, expected = ([side] if isinstance(side, torch.Tensor) else side for side in (actual, expected))
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert torch.equal(raw(got), raw(wanted))


def assert_rounds_to(actual, exact, slack=0.0):
    """`actual` is the float64 value rounded once, give or take `slack` and a few float32 roundings."""
    info = torch.finfo(actual.dtype)
    assert actual.shape == exact.shape and actual.is_contiguous()
    bound = (info.eps / 2 + 2.0**-20) * np.abs(exact) + info.smallest_normal * info.eps / 2 + slack
    assert (np.abs(actual.detach().double().numpy() - exact) <= bound).all()


def run_python(code, *, cwd=None, **environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def against_guard_page(tensor, at_end):
    """A copy that touches a page which cannot be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for start in (0, mmap.PAGESIZE + size):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), ctypes.c_size_t(mmap.PAGESIZE), 0)
            == 0
        )
    first = mmap.PAGESIZE + (size - tensor.nbytes if at_end else 0)
    return memory[first : first + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def forced(name):
    if name in BACKENDS:
        return moefuse.use_backend(name)
    # A target that this CPU lacks still runs, with its own tiles and its dot instructions spelled out.
    return use_target(TARGETS[name] if name in supported_targets() else _EMULATED[name])


_EMULATED = {name: replace(target, emulated=True) for name, target in TARGETS.items()}
