"""Times each case beside its fastest peer and against the machine's floor. Run it with nothing else running."""

import argparse
import logging
import re
import statistics
import time
from collections.abc import Callable
from itertools import cycle
from typing import Any

import ceilings
import torch
import workloads
from cases import all_cases

from moefuse.kernels.cpu import current_target
from moefuse.kernels.portable.bridge import own_dtype

_ROUNDS = 9
_ROUND_SECONDS = 0.03  # each contender repeats for at least this long in each round


def _first(result: Any) -> torch.Tensor:
    return result[0] if isinstance(result, tuple) else result


def _checked_peers(workload: workloads.Workload) -> dict[str, Callable[[Any], Any]]:
    """Also warms them up."""
    inputs, usable = workload.rotation[0], {}
    expected = _first(workload.ours(inputs))
    for name, peer in workload.peers.items():
        try:
            result = _first(peer(inputs))
        except torch._dynamo.exc.TorchDynamoException:
            print(f"  (the peer '{name}' does not compile)")
            continue
        if not workload.agrees(expected, result):
            raise SystemExit(f"moefuse and the peer '{name}' disagree")
        usable[name] = peer
    return usable


def interleaved_seconds(
    calls: dict[str, Callable[[Any], Any]], rotation: list[Any], pause: float = 0
) -> dict[str, list[float]]:
    inputs, times = cycle(rotation), {name: list[float]() for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            time.sleep(pause)
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS or not count:
                call(next(inputs))
                count += 1
            times[name].append(elapsed / count)
    return times


def _row(workload: workloads.Workload) -> str:
    rivals = _checked_peers(workload)
    times = interleaved_seconds({"moefuse": workload.ours, **rivals}, workload.rotation)
    ours, fastest = statistics.median(times["moefuse"]), min(rivals, key=lambda name: statistics.median(times[name]))
    low, ratio, high = statistics.quantiles(
        peer / own for peer, own in zip(times[fastest], times["moefuse"], strict=True)
    )
    compute = workload.operations / ceilings.peak_rate(own_dtype(workload.dtype))
    floor = max(workload.bytes_moved / ceilings.read_bandwidth(), compute)
    rate = f"{workload.operations / ours / 1e9:.0f}" if workload.operations else "-"
    return (
        f"{ours * 1e3:8.3f} {rate:>6} {workload.bytes_moved / ours / 1e9:6.1f} {floor / ours:6.0%} "
        f"{ratio:6.2f}x {f'({low:.2f}-{high:.2f})':>13}  {fastest}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases whose name matches this expression")
    logging.disable(logging.CRITICAL)  # a peer that Inductor cannot compile would fill the screen
    cases = [case for case in all_cases() if re.search(parser.parse_args().pattern, str(case))]
    print(f"{current_target().name} kernels, {torch.get_num_threads()} threads, torch {torch.__version__}")
    dtypes = (torch.int8, torch.bfloat16, torch.float32)
    peaks = ", ".join(f"{ceilings.peak_rate(own_dtype(dtype)) / 1e9:.0f} GOP/s {own_dtype(dtype)}" for dtype in dtypes)
    print(f"Ceilings: {ceilings.read_bandwidth() / 1e9:.0f} GB/s read, {peaks}\n")
    print(
        f"{'case':62}{'ms':>8} {'GOP/s':>6} {'GB/s':>6} {'floor':>6} {'vs peer':>7} {'(quartiles)':>13}  fastest peer"
    )
    for case in cases:
        row = _row(workloads.build(case))
        print(f"{case!s:62}{row}", flush=True)


if __name__ == "__main__":
    main()
