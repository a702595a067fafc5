"""Times the operators under Inductor and in TorchAir's graphs on the host, beside their eager calls."""

import argparse
import logging
import re
import statistics
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import cases
import torch
import workloads
from run import interleaved_seconds, ratios

from moefuse.torchair import get_backend

# A case of each operator at about a millisecond or more. TorchAir would copy a transposed weight on its way in.
_DEFAULT = r"16 KN T=1x|int8 KN T=(1x8|16x2|300)|(up|down) int8 NZ|bfloat16 \[4096|dynamic_quant \[4096"
_MOST_LAYERS = 8


def _row(workload: workloads.Workload, layers: int) -> str:
    """Of a graph that calls the operator so many times, each on inputs of its own."""
    operator, turns = workload.ours, cycle(workload.rotation)
    rotation = [[*islice(turns, layers)] for _ in range(-(-len(workload.rotation) // layers))]
    calls: dict[str, Callable[[Any], Any]] = {"eager": lambda inputs: [operator(each) for each in inputs]}
    for name, backend in (("inductor", "inductor"), ("torchair", get_backend())):
        calls[name] = torch.compile(calls["eager"], backend=backend, fullgraph=True, dynamic=False)
        for inputs in rotation:  # all of them, as layers that share a weight compile apart from those that do not
            if not workload.agrees(*(workloads.first(calls[each](inputs)[-1]) for each in ("eager", name))):
                raise SystemExit(f"{name} and eager disagree")
    times = interleaved_seconds(calls, rotation)
    cells = ("{1:8.2f} ({0:.2f}-{2:.2f})".format(*ratios(times[name], times["eager"])) for name in list(calls)[1:])
    return f"{layers:6}{statistics.median(times['eager']) * 1e3 / layers:9.3f}{''.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=_DEFAULT, help="an expression for run.py's cases")
    pattern = parser.parse_args().pattern
    logging.disable(logging.CRITICAL)
    print(f"\n{'case':62}{'layers':>6}{'eager ms':>9}{'Inductor / eager':>20}{'TorchAir / eager':>20}")
    for case in (case for case in cases.fixed_cases() if re.search(pattern, str(case))):
        workload = workloads.build(case, with_peers=False)
        for layers in (1, min(len(workload.rotation), _MOST_LAYERS)):
            torch.compiler.reset()
            print(f"{case!s:62}{_row(workload, layers)}", flush=True)


if __name__ == "__main__":
    main()
