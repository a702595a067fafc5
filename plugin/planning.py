"""Prepares a kernel for tensors in host memory: a tuned one, or under `use_backend` a simulated chip's."""

from collections.abc import Sequence

from moefuse.graph_ops import Call
from moefuse.kernels import cpu, simulator

from .backends import cpu_backend

Target = cpu.Target | simulator.Chip


def current_target() -> Target:
    return simulator.CHIPS.get(cpu_backend.get()) or cpu.current_target()


def prepare(
    call: Call, strides: Sequence[tuple[int, ...] | None], threads: int, target: Target
) -> tuple[cpu.Kernel, set[int]]:
    """As `cpu.prepare`."""
    if isinstance(target, simulator.Chip):
        return simulator.prepare(call, target), {place for place, given in enumerate(strides) if given}
    return cpu.prepare(call, strides, threads, target)
