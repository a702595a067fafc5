"""Judges the operators on a file of cann-bench cases, by that benchmark's accuracy rule.

Each line of the file is JSON: "op", "case", and the inputs' "shapes", "dtypes" and value "ranges", then "attrs".
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from peers import swiglu, to_int8
from torch import Tensor

import moefuse
import moefuse.torch as moe
from moefuse.backends import BACKENDS

# The relative threshold; where values count as small, and their absolute threshold; where cancellation ends.
_LIMITS = {
    torch.float16: (2.0**-10, 2.0**-11, 2.0**-16, 2.0**-5),
    torch.bfloat16: (2.0**-7, 2.0**-8, 2.0**-16, 2.0**-3),
    torch.float32: (2.0**-13, 2.0**-14, 2.0**-30, 2.0**-8),
}


def _draw(shape: list[int], dtype: torch.dtype, low: Any, high: Any) -> Tensor:
    if not dtype.is_floating_point:
        return torch.randint(low, high + 1, shape, dtype=dtype)
    if not isinstance(low, str):
        return torch.empty(shape).uniform_(low, high).to(dtype)
    values, chance = torch.empty(shape).uniform_(-1, 1), torch.rand(shape)
    special = (
        torch.where(chance < 0.5, torch.nan, values)
        if low == "nan"
        else torch.where(chance < 0.1, values * torch.inf, values)
    )
    return special.to(dtype)


def read_cases(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def draw_inputs(case: dict[str, Any]) -> list[Tensor]:
    described = zip(case["shapes"], case["dtypes"], case["ranges"], strict=False)
    return [_draw(shape, getattr(torch, dtype), *bounds) for shape, dtype, bounds in described]


def _errors(out: Tensor, golden: Tensor) -> tuple[Tensor, Tensor]:
    """Absolute and relative. An Inf that stands alone counts as the largest finite value."""
    top = torch.finfo(golden.dtype).max
    out, golden = (side.double().nan_to_num(0, top, -top) for side in (out, golden))
    return (out - golden).abs(), (out - golden).abs() / (golden.abs() + 1e-7)


def passes(out: Tensor, golden: Tensor, native: Tensor, threshold: float | None = None) -> bool:
    """`golden` is the reference, rounded to the output's dtype. `native` is plain torch at the case's precision."""
    if out.shape != golden.shape or out.dtype != golden.dtype or not out.is_contiguous():
        return False
    if not out.is_floating_point():
        return bool(((out.int() - golden.int()).abs() <= 1).all())
    if not torch.equal(out.isnan(), golden.isnan()) or (out.isinf() & golden.isinf() & (out != golden)).any():
        return False
    default, small_below, small_error, cancelled_below = _LIMITS[out.dtype]
    threshold, relative = threshold or default, _errors(out, golden)[1]
    if relative.mean() < threshold and relative.max() < 10 * threshold:
        return True

    def bad_counts(values: Tensor) -> list[int]:
        absolute, relative = _errors(values, golden)
        small, far = golden.abs() < small_below, relative > 10 * threshold
        cancelled = ~small & (golden.abs() < cancelled_below) & (values.abs() < cancelled_below)
        return [
            int(bad.sum()) for bad in (small & (absolute > small_error), cancelled & far, ~small & ~cancelled & far)
        ]

    counts = zip(bad_counts(out), bad_counts(native), (1, 1, 0), strict=True)
    return all(own <= 2 * max(theirs, least) for own, theirs, least in counts)


def _groups(ends: list[int]) -> list[slice]:
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _grouped_matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attrs: Any) -> bool:
    def plain(precision: torch.dtype) -> Tensor:
        matrices = (weight.mT if attrs["transpose_weight"] else weight).to(precision)
        parts = (
            x[rows].to(precision) @ matrices[expert] + (0 if bias is None else bias[expert].to(precision))
            for expert, rows in enumerate(_groups(attrs["group_list"]))
        )
        return torch.cat(list(parts)).to(x.dtype)

    result, golden, native = moe.grouped_matmul(x, weight, bias, **attrs), plain(torch.float64), plain(torch.float32)
    if attrs["split_item"] >= 2:
        return passes(result, golden, native)
    parts = zip(result, _groups(attrs["group_list"]), strict=True)
    return all(
        passes(part, golden[rows], native[rows]) if part.numel() else part.shape == golden[rows].shape
        for part, rows in parts
    )


def _swiglu_quant(x: Tensor, weight: Tensor, weight_scale: Tensor, x_scale: Tensor, group_list: list[int]) -> bool:
    parts = [
        x[rows].float() @ weight[expert].float() * x_scale[rows, None] * weight_scale[expert]
        for expert, rows in enumerate(_groups(group_list))
    ]
    golden, golden_scale = to_int8(swiglu(torch.cat(parts)))
    y, y_scale = moe.grouped_matmul_swiglu_quant(x, weight, weight_scale, x_scale, group_list)
    return passes(y, golden, golden) and passes(y_scale, golden_scale, golden_scale, threshold=1e-3)


def judge(case: dict[str, Any], seed: int) -> bool:
    torch.manual_seed(seed)
    run: Any = {"grouped_matmul": _grouped_matmul, "grouped_matmul_swiglu_quant": _swiglu_quant}[case["op"]]
    return run(*draw_inputs(case), **case["attrs"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=BACKENDS, default="cpu")
    options = parser.parse_args()
    verdicts = []
    for case in read_cases(options.cases):
        with moefuse.use_backend(options.backend):
            verdicts.append(judge(case, options.seed))
        print(f"{case['op']} {case['case']}: {'pass' if verdicts[-1] else 'FAIL'}", flush=True)
    print(f"{sum(verdicts)} of {len(verdicts)} cases pass")
    return 0 if verdicts and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
