"""Chooses the kernels that serve CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from moefuse.graph_ops.errors import ArgumentError, either, refusal

BACKENDS = ("cpu", "portable", "sim-910b", "sim-950")
cpu_backend: ContextVar[str] = ContextVar("moefuse_backend", default="cpu")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Inside the block, this thread's calls on CPU tensors run on the tuned "cpu" kernels, on the "portable" ones,
    or on the Ascend kernels in the simulator of a chip: "sim-910b" or "sim-950".
    """
    if name not in BACKENDS:
        raise ArgumentError(refusal("use_backend", "name", f"is {name!r}", either(BACKENDS)))
    token = cpu_backend.set(name)
    try:
        yield
    finally:
        cpu_backend.reset(token)
