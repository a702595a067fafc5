"""The benchmark's cases: a fixed list, fresh random shapes, or those of a file."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from conformance import read_cases


class Matmul(NamedTuple):
    operator: str  # grouped_matmul, quant_gmm, swiglu_quant, up, down, or moe_ffn with its gate_up's sizes
    dtype: torch.dtype
    layout: str  # KN, NK or NZ
    tokens: int
    top_k: int
    experts: int
    depth: int
    columns: int
    skew: float = 0.0  # expert e is chosen in proportion to 1 / (e + 1) ** skew
    counts: tuple[int, ...] = ()  # of each expert's rows, in place of a random choice

    def __str__(self) -> str:
        dtype, routing = str(self.dtype).removeprefix("torch."), " skewed" if self.skew else ""
        sizes = f"T={self.tokens}x{self.top_k} E={self.experts} K={self.depth} N={self.columns}"
        return f"{self.operator} {dtype} {self.layout} {sizes}{routing}"


class Swiglu(NamedTuple):
    form: str  # a key of SWIGLU_OPTIONS
    rows: int
    width: int
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"swiglu_group_quant {self.form} {str(self.dtype).removeprefix('torch.')} [{self.rows}, {self.width}]"


class Helper(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of its first input

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)}"


Case = Matmul | Swiglu | Helper

SWIGLU_OPTIONS: dict[str, dict] = {
    "block-fp8": {"dst_type": 292, "quant_mode": 0},
    "mx-fp8": {"dst_type": 292, "quant_mode": 1, "round_scale": True},
    "mx-fp4": {"dst_type": 296, "quant_mode": 1, "round_scale": True},
    "hifloat8-static": {"dst_type": 290, "quant_mode": 2, "scale": torch.tensor([1.5])},
    "hifloat8-dynamic": {"dst_type": 290, "quant_mode": 3},
}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)

# top_k, experts, K, N
_GRANITE_GATE_UP, _GRANITE_DOWN = (8, 32, 1024, 1024), (8, 32, 512, 1024)
_QWEN3_GATE_UP = (8, 16, 2048, 1536)  # 16 of its 128 experts
_QWEN3_DOWN = (8, 128, 768, 2048)
_DEEPSEEK_GATE_UP = (2, 8, 7168, 4096)  # 8 of its 256 experts
_MIXTRAL_DOWN = (2, 3, 14336, 4096)  # 3 of its 8 experts
_MANY = (8, 256, 1024, 512)
_ODD = (2, 7, 1031, 1498)
_TINY = (2, 8, 128, 256)
_ATB_UP, _ATB_DOWN = (6, 160, 5120, 192), (6, 160, 192, 5120)


def _matmuls(layout: str) -> Iterator[Matmul]:
    for dtype in _FLOATS:
        yield Matmul("grouped_matmul", dtype, layout, 1, *_QWEN3_GATE_UP)
        yield Matmul("grouped_matmul", dtype, layout, 512, *_GRANITE_GATE_UP, skew=1)
    for dtype in (torch.bfloat16, torch.float32):
        yield Matmul("grouped_matmul", dtype, layout, 32, *_ODD, skew=1)
        yield Matmul("grouped_matmul", dtype, layout, 4, *_TINY)
    yield Matmul("grouped_matmul", torch.bfloat16, layout, 4, *_MIXTRAL_DOWN)
    yield Matmul("grouped_matmul", torch.bfloat16, layout, 32, *_GRANITE_DOWN)
    yield Matmul("quant_gmm", torch.int8, layout, 1, *_QWEN3_DOWN)
    yield Matmul("quant_gmm", torch.int8, layout, 64, *_MANY, skew=1.5)
    yield Matmul("quant_gmm", torch.int8, layout, 300, *_ODD)
    yield Matmul("swiglu_quant", torch.int8, layout, 4, *_TINY)
    yield Matmul("swiglu_quant", torch.int8, layout, 1, *_GRANITE_GATE_UP)
    yield Matmul("swiglu_quant", torch.int8, layout, 16, *_DEEPSEEK_GATE_UP)
    yield Matmul("swiglu_quant", torch.int8, layout, 512, *_GRANITE_GATE_UP, skew=1)
    yield Matmul("swiglu_quant", torch.int8, layout, 256, *_DEEPSEEK_GATE_UP)


def fixed_cases() -> Iterator[Case]:
    for layout in ("KN", "NK"):
        yield from _matmuls(layout)
    for operator, sizes in (("up", _ATB_UP), ("down", _ATB_DOWN)):
        for dtype, layout in ((torch.float16, "NK"), (torch.int8, "NK"), (torch.int8, "NZ")):
            yield Matmul(operator, dtype, layout, 128, *sizes)
    for dtype in (torch.bfloat16, torch.int8):
        yield from (Matmul("moe_ffn", dtype, "NK", tokens, *_GRANITE_GATE_UP) for tokens in (1, 512))
    for form in SWIGLU_OPTIONS:
        yield Swiglu(form, 8, 4096)
        yield Swiglu(form, 4096, 4096)
    yield Swiglu("block-fp8", 700, 1536, torch.float16)
    yield Swiglu("mx-fp8", 700, 1536, torch.float32)
    for tokens in (1, 4096):
        yield Helper("route", (tokens, 8))
        yield from (Helper(name, (tokens, 2048)) for name in ("dynamic_quant", "dequantize"))
    yield from (Helper(name, (8, 2048, 1536)) for name in ("quantize_weight", "to_fractal_nz", "from_fractal_nz"))
    yield Helper("pack_quant_scale", (32, 1024))


def random_cases(count: int, seed: int) -> Iterator[Case]:
    chance = random.Random(seed)

    def size(low: int, high: int, multiple: int = 1) -> int:
        return max(round(low * (high / low) ** chance.random() / multiple), 1) * multiple

    while count:
        operator = chance.choice(["grouped_matmul", "quant_gmm", "swiglu_quant", "up", "down", "swiglu"])
        dtypes = {"grouped_matmul": _FLOATS, "up": (*_FLOATS, torch.int8), "down": (*_FLOATS, torch.int8)}
        depth, columns = (size(256, 8192, chance.choice([2, 128])) for _ in "KN")
        dtype, layout = chance.choice(dtypes.get(operator, [torch.int8])), chance.choice(["KN", "NK"])
        case = Matmul(
            operator, dtype, layout, size(1, 1024), size(1, 8), size(8, 256), depth, columns, chance.choice([0, 1])
        )
        if operator == "swiglu":
            yield Swiglu(
                chance.choice(list(SWIGLU_OPTIONS)), size(1, 8192), size(256, 8192, 256), chance.choice(_FLOATS)
            )
        elif case.depth * case.columns * max(case.experts * dtype.itemsize, case.tokens * case.top_k / 20) < 2**29:
            yield case
        else:
            continue  # too much memory or time
        count -= 1


def file_cases(path: Path) -> Iterator[Matmul]:
    """Their shapes and groups, without their biases."""
    for case in read_cases(path):
        (rows, depth), (experts, *matrix) = case["shapes"][:2]
        operator, dtype = case["op"].removeprefix("grouped_matmul_"), getattr(torch, case["dtypes"][0])
        counts = tuple(np.diff(case["attrs"]["group_list"], prepend=0).tolist())
        layout, columns = ("NK", matrix[0]) if case["attrs"].get("transpose_weight") else ("KN", matrix[1])
        yield Matmul(operator, dtype, layout, rows, 1, experts, depth, columns, counts=counts)
