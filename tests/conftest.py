import os
from dataclasses import replace

import pytest
import torch
from examples import EXAMPLES, Example

import moefuse
from moefuse.backends import BACKENDS
from moefuse.kernels.cpu.targets import TARGETS, supported_targets, use_target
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


def forced(name):
    if name in BACKENDS:
        return moefuse.use_backend(name)
    # A target that this CPU lacks still runs, with its own tiles and its dot instructions spelled out.
    return use_target(TARGETS[name] if name in supported_targets() else _EMULATED[name])


_EMULATED = {name: replace(target, emulated=True) for name, target in TARGETS.items()}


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
