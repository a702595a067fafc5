"""The instruction sets that kernels are generated for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from moefuse.graph_ops.dtypes import BFLOAT16, INT8, DType
from moefuse.graph_ops.errors import either


class Dot(NamedTuple):
    """One multiply-accumulate step. Each 32-bit lane of its operands, a word, holds `depth` neighbours along K."""

    name: str
    depth: int
    unsigned_weights: bool = False  # the weights get 128 added, and 128 times each row's sum is taken off again


FMA = Dot("fma", 1)
BF16_DOT = Dot("dpbf16ps", 2)
INT16_DOT = Dot("pmaddwd", 2)
VNNI_DOT = Dot("dpbusd", 4, unsigned_weights=True)
ARM_DOT = Dot("sdot", 4)


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    lanes: int  # 32-bit lanes in a vector
    registers: int
    features: tuple[str, ...]
    int8_dot: Dot = INT16_DOT
    bfloat16_dot: Dot = FMA
    crosses_int8: bool = False  # see codegen/register_tile.py
    triple: str = llvm.get_process_triple()
    # Keeps the tiles and the arithmetic but spells dot instructions out, so that any CPU can check them.
    emulated: bool = False

    def dot(self, dtype: DType) -> Dot:
        return self.int8_dot if dtype is INT8 else self.bfloat16_dot if dtype is BFLOAT16 else FMA

    @property
    def has_x86_vectors(self) -> bool:
        return "avx2" in self.features and not self.emulated

    @property
    def is_avx2(self) -> bool:
        return self.has_x86_vectors and self.lanes == 8

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_float16(self) -> bool:
        return self.has_x86_vectors or self.is_arm


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Fastest first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512-bf16", 16, 32, (*_AVX512, "avx512vnni", "avx512bf16"), VNNI_DOT, BF16_DOT),
        Target("avx512-vnni", 16, 32, (*_AVX512, "avx512vnni"), VNNI_DOT),
        Target("avx512", 16, 32, _AVX512),
        Target("avx2-vnni", 8, 16, (*_AVX2, "avxvnni"), VNNI_DOT),
        Target("avx2", 8, 16, _AVX2, crosses_int8=True),
        Target("arm-dotprod", 4, 32, ("dotprod",), ARM_DOT),
        Target("generic", 4, 16, ()),
    )
}


@cache
def supported_targets() -> tuple[str, ...]:
    host = llvm.get_host_cpu_features()
    return tuple(name for name, target in TARGETS.items() if all(host.get(feature) for feature in target.features))


def host_description() -> str:
    host = llvm.get_host_cpu_features()
    used = dict.fromkeys(feature for target in TARGETS.values() for feature in target.features if host.get(feature))
    return f"{llvm.get_host_cpu_name()}, {os.cpu_count()} cores, with {' '.join(used) or 'no vector extension in use'}"


@cache
def _default_target() -> Target:
    name = os.environ.get("MOEFUSE_CPU_TARGET") or supported_targets()[0]
    if name not in supported_targets():
        raise ValueError(f"MOEFUSE_CPU_TARGET is {name!r}; this CPU runs {either(supported_targets())}")
    return TARGETS[name]


_forced: ContextVar[Target | None] = ContextVar("moefuse_cpu_target", default=None)


def current_target() -> Target:
    return _forced.get() or _default_target()


@contextmanager
def use_target(target: Target) -> Iterator[None]:
    if not target.emulated and target.name not in supported_targets():
        raise ValueError(f"this CPU cannot run {target.name!r}; it runs {either(supported_targets())}")
    token = _forced.set(target)
    try:
        yield
    finally:
        _forced.reset(token)
