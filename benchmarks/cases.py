"""The benchmark's cases."""

from collections.abc import Iterator
from typing import NamedTuple

import torch


class Matmul(NamedTuple):
    operator: str  # grouped_matmul, quant_gmm, swiglu_quant, up or down
    dtype: torch.dtype
    layout: str  # KN, NK or NZ
    tokens: int
    top_k: int
    experts: int
    depth: int
    columns: int
    skew: float = 0.0  # expert e is chosen in proportion to 1 / (e + 1) ** skew

    def __str__(self) -> str:
        dtype, routing = str(self.dtype).removeprefix("torch."), " skewed" if self.skew else ""
        sizes = f"T={self.tokens}x{self.top_k} E={self.experts} K={self.depth} N={self.columns}"
        return f"{self.operator} {dtype} {self.layout} {sizes}{routing}"


class Swiglu(NamedTuple):
    form: str  # a key of SWIGLU_OPTIONS
    rows: int
    width: int

    def __str__(self) -> str:
        return f"swiglu_group_quant {self.form} [{self.rows}, {self.width}]"


SWIGLU_OPTIONS: dict[str, dict] = {
    "block-fp8": {"dst_type": 292, "quant_mode": 0},
    "mx-fp8": {"dst_type": 292, "quant_mode": 1, "round_scale": True},
    "mx-fp4": {"dst_type": 296, "quant_mode": 1, "round_scale": True},
    "hifloat8-static": {"dst_type": 290, "quant_mode": 2, "scale": torch.tensor([1.5])},
    "hifloat8-dynamic": {"dst_type": 290, "quant_mode": 3},
}

# top_k, experts, K, N
_GRANITE_GATE_UP = (8, 32, 1024, 1024)
_QWEN3_GATE_UP = (8, 16, 2048, 1536)  # 16 of its 128 experts
_DEEPSEEK_GATE_UP = (2, 8, 7168, 4096)  # 8 of its 256 experts
_ODD = (2, 7, 1031, 1498)
_ATB_UP, _ATB_DOWN = (6, 160, 5120, 192), (6, 160, 192, 5120)


def all_cases() -> Iterator[Matmul | Swiglu]:
    for layout in ("KN", "NK"):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            yield Matmul("grouped_matmul", dtype, layout, 1, *_QWEN3_GATE_UP)
            yield Matmul("grouped_matmul", dtype, layout, 512, *_GRANITE_GATE_UP, skew=1)
        for dtype in (torch.bfloat16, torch.float32):
            yield Matmul("grouped_matmul", dtype, layout, 32, *_ODD, skew=1)
        yield Matmul("quant_gmm", torch.int8, layout, 1, *_QWEN3_GATE_UP)
        yield Matmul("quant_gmm", torch.int8, layout, 300, *_ODD)
        yield Matmul("swiglu_quant", torch.int8, layout, 1, *_GRANITE_GATE_UP)
        yield Matmul("swiglu_quant", torch.int8, layout, 16, *_DEEPSEEK_GATE_UP)
        yield Matmul("swiglu_quant", torch.int8, layout, 512, *_GRANITE_GATE_UP, skew=1)
        yield Matmul("swiglu_quant", torch.int8, layout, 512, *_DEEPSEEK_GATE_UP)
    for operator, sizes in (("up", _ATB_UP), ("down", _ATB_DOWN)):
        for dtype, layout in ((torch.float16, "NK"), (torch.int8, "NK"), (torch.int8, "NZ")):
            yield Matmul(operator, dtype, layout, 128, *sizes)
    for form in SWIGLU_OPTIONS:
        yield Swiglu(form, 8, 4096)
        yield Swiglu(form, 4096, 4096)
