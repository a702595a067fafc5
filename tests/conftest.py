import os

import pytest
import torch
from examples import EXAMPLES, Example
from support import against_guard_page, forced

import moefuse
from moefuse.backends import BACKENDS
from moefuse.kernels.cpu import threads
from moefuse.kernels.cpu.targets import TARGETS
from moefuse.kernels.simulator import CHIPS


def pytest_configure(config):
    os.environ["MOEFUSE_CACHE_DIR"] = str(config.cache.mkdir("moefuse"))


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def pytest_collection_modifyitems(items):
    """The 910B has no low-bit formats. That it refuses them is a test of its own."""

    def lacking(item):
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        given = [EXAMPLES.get(value, value) if isinstance(value, str) else value for value in given]
        names = {getattr(value, "name", value) for value in given if isinstance(value, str | Example)}
        low_bit = item.get_closest_marker("low_bit") or names & {"swiglu_group_quant", "dequantize"}
        return low_bit and "sim-910b" in names

    items[:] = [item for item in items if not lacking(item)]


@pytest.fixture(params=[*TARGETS, "portable", *CHIPS])
def every_kernel(request):
    with forced(request.param):
        yield


@pytest.fixture(params=["avx512-bf16", "avx2", "generic", "portable", *CHIPS])
def every_width(request):
    """For code that depends on the vector width but not on the dot instruction."""
    with forced(request.param):
        yield


@pytest.fixture(params=BACKENDS)
def every_backend(request):
    with moefuse.use_backend(request.param):
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _dirty_outputs(monkeypatch):
    """Fresh memory is often zero, which would hide bytes that a kernel leaves unwritten."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MindSpore writes files there when a compilation fails


@pytest.fixture(params=[False, True], ids=["start", "end"])
def guarded(request, monkeypatch):
    """Puts outputs and scratch against guard pages, and gives a function that does so for an input."""
    empty = torch.empty

    def guard(tensor):
        return against_guard_page(tensor, request.param) if tensor.numel() else tensor

    def guarded_scratch(memory, size):
        block = guard(torch.full((size,), 255, dtype=torch.uint8)).numpy()
        memory.size, memory.bytes, memory.address = 0, block.data, block.ctypes.data

    monkeypatch.setattr(torch, "empty", lambda *args, **options: guard(empty(*args, **options)))
    monkeypatch.setattr(threads._Memory, "__init__", guarded_scratch)
    monkeypatch.setattr(threads, "_idle", [])
    return guard
