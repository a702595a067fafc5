"""Times the operators under Inductor and in TorchAir's graphs on the host, beside their eager calls."""

import argparse
import logging
import re
import statistics
from collections.abc import Callable
from typing import Any

import cases
import torch
import workloads
from run import interleaved_seconds, ratios

from moefuse.torchair import get_backend

# A case of each operator at about a millisecond or more. TorchAir would copy a transposed weight on its way in.
_DEFAULT = r"16 KN T=1x|int8 KN T=(1x8|16x2|300)|(up|down) int8 NZ|bfloat16 \[4096|dynamic_quant \[4096"


def _row(workload: workloads.Workload) -> str:
    calls: dict[str, Callable[[Any], Any]] = {"eager": workload.ours}
    for name, backend in (("inductor", "inductor"), ("torchair", get_backend())):
        calls[name] = torch.compile(workload.ours, backend=backend, fullgraph=True, dynamic=False)
        if not workload.agrees(*(workloads.first(calls[each](workload.rotation[0])) for each in ("eager", name))):
            raise SystemExit(f"{name} and eager disagree")
    times = interleaved_seconds(calls, workload.rotation)
    cells = ("{1:8.2f} ({0:.2f}-{2:.2f})".format(*ratios(times[name], times["eager"])) for name in list(calls)[1:])
    return f"{statistics.median(times['eager']) * 1e3:8.3f}{''.join(cells)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=_DEFAULT, help="an expression for run.py's cases")
    pattern = parser.parse_args().pattern
    logging.disable(logging.CRITICAL)
    print(f"\n{'case':62}{'eager ms':>8}{'Inductor / eager':>20}{'TorchAir / eager':>20}")
    for case in (case for case in cases.fixed_cases() if re.search(pattern, str(case))):
        print(f"{case!s:62}{_row(workloads.build(case, with_peers=False))}", flush=True)


if __name__ == "__main__":
    main()
