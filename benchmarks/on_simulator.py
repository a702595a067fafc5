"""Counts what the Ascend kernels move and compute on the simulated chips. Cycles are estimates at assumed rates."""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from conformance import draw_inputs, read_cases
from torch import Tensor

from moefuse.graph_ops import BY_NAME
from moefuse.kernels import simulator
from moefuse.kernels.portable.bridge import bind, spec_of, torch_dtype

_ONE_PASS_ROWS = 128
_LARGE = 2 * 10**9  # multiply-adds from which every core has many tiles
_MOST_IMBALANCE = 1.15
_LEAST_OVERLAP = 1.25  # of the pipes' cycles laid end to end, over the elapsed ones


def launch(chip: str, name: str, **arguments: Any) -> tuple[list[Tensor], list[simulator.CoreCounts], dict[str, Any]]:
    """As on an NPU, with no check of values. Gives the outputs, the counts, and how often each input byte was read."""
    operator = BY_NAME[name]
    tensors = [arguments.get(tensor.name) for tensor in operator.inputs]
    call = bind(operator, [*map(spec_of, tensors)], [arguments.get(attr.name, attr.default) for attr in operator.attrs])
    outputs = [torch.empty(out.stored_shape, dtype=torch_dtype(out.dtype)) for out in call.outputs]
    reads = {key: np.zeros(value.nbytes, np.uint8) for key, value in arguments.items() if key in ("x", "weight")}
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *outputs)]
    return outputs, simulator.run(call, addresses, simulator.CHIPS[chip], reads), reads


def balance(cores: Sequence[simulator.CoreCounts]) -> float:
    """The busiest Cube core's work over the mean. A core's work is the cycles of its busiest pipe."""
    work = [max(core.cycles.values()) for core in cores if core.cube]
    return max(work) / statistics.mean(work)


def _own_cases() -> Iterator[dict[str, Any]]:
    for name, counts in (("decode", [3, 0, 1, 128, 0, 9, 40, 75]), ("skewed", [1500, 0, 300, 129, 64, 33, 20, 2])):
        ends, rows = np.cumsum(counts).tolist(), sum(counts)
        shapes = [[rows, 2048], [8, 2048, 1536], [8, 1536], [rows]]
        common = {"case": name, "shapes": shapes, "ranges": [[-100, 100]] * 2 + [[0.001, 0.01]] * 2}
        yield {**common, "op": "grouped_matmul", "dtypes": ["bfloat16"] * 2, "attrs": {"group_list": ends}}
        dtypes = ["int8", "int8", "float32", "float32"]
        yield {**common, "op": "grouped_matmul_swiglu_quant", "dtypes": dtypes, "attrs": {"group_list": ends}}


def _matmul_row(chip: str, case: dict[str, Any]) -> bool:
    tensors = dict(zip(BY_NAME[case["op"]].parameters, draw_inputs(case), strict=False))
    ends = case["attrs"]["group_list"]
    _, cores, reads = launch(chip, case["op"], **tensors, **{**case["attrs"], "group_list": torch.tensor(ends)})
    counts, by_expert = np.diff([0, *ends]), reads["weight"].reshape(len(ends), -1)
    few = [expert for expert, rows in enumerate(counts) if 0 < rows <= _ONE_PASS_ROWS]
    once = all(by_expert[expert].min() == by_expert[expert].max() == 1 for expert in few)
    unread = not by_expert[counts == 0].any()
    cubes, vectors = ([core for core in cores if core.cube is kind] for kind in (True, False))
    serial = statistics.mean(sum(core.cycles.values()) for core in cubes)
    serial += statistics.mean(sum(core.cycles.values()) for core in vectors)
    overlap, products = serial / max(core.elapsed for core in cores), [core.moved["M"] for core in cubes]
    large = ends[-1] * tensors["weight"][0].numel() >= _LARGE
    holds = once and unread and (not large or (balance(cores) <= _MOST_IMBALANCE and overlap >= _LEAST_OVERLAP))
    print(
        f"{chip:9}{case['op'] + ' ' + str(case['case']):36}{'large' * large:6}"
        f"{('once' if once else 'NO') if few else '-':>8}{('never' if unread else 'READ') if 0 in counts else '-':>7}"
        f"{balance(cores):9.2f}{max(products) / statistics.mean(products):10.2f}{overlap:9.2f}"
        f"  {'ok' if holds else 'MISSED'}",
        flush=True,
    )
    return holds


def _swiglu_row(mode: int) -> bool:
    x, options = torch.randn(512, 4096).bfloat16(), {"round_scale": True, "scale": torch.ones(1)}
    reads = launch("sim-950", "swiglu_group_quant", x=x, quant_mode=mode, **options)[2]["x"]
    print(f"sim-950  swiglu_group_quant mode {mode} reads each byte of x {reads.min()} to {reads.max()} times")
    return bool(reads.max() <= (2 if mode == 3 else 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, help="a file of cases, as conformance.py takes it")
    parser.add_argument("--chip", choices=simulator.CHIPS, action="append")
    options = parser.parse_args()
    cases = read_cases(options.cases) if options.cases else list(_own_cases())
    print(f"weights: reads in groups of at most {_ONE_PASS_ROWS} rows. empty: reads of empty experts' weights.")
    print("busiest, products: the busiest Cube core over the mean, by its busiest pipe's cycles and by multiply-adds.")
    print("overlap: a Cube core's and a vector core's pipes laid end to end, over the elapsed cycles.\n")
    print(f"{'':51}{'weights':>8}{'empty':>7}{'busiest':>9}{'products':>10}{'overlap':>9}")
    verdicts = [_matmul_row(chip, case) for chip in options.chip or simulator.CHIPS for case in cases]
    verdicts += map(_swiglu_row, range(4))
    print(f"{sum(verdicts)} of {len(verdicts)} rows meet their targets")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
