"""Times each case beside its fastest peer and against the machine's floor. Run it with nothing else running."""

import argparse
import logging
import re
import statistics
import time
from collections.abc import Callable, Iterable
from itertools import cycle
from pathlib import Path
from typing import Any

import cases
import ceilings
import torch
import workloads
from workloads import Workload, first

from moefuse.kernels.cpu import current_target
from moefuse.kernels.portable.bridge import own_dtype

_ROUNDS = 9
_ROUND_SECONDS = 0.03  # each contender repeats for at least this long in each round
_SMALL_SECONDS = 200e-6  # beside a peer this quick, the target is to be no slower
_FLOOR_SHARE = 0.85
_SLOWEST_MEMORY = 10e9  # bytes per second
_HOPELESS = 2  # a peer that takes so many times the fastest one's time is not timed further


def _seconds(call: Callable[[Any], Any], inputs: Iterable[Any]) -> float:
    start = time.perf_counter()
    for count, each in enumerate(inputs, 1):
        call(each)
        if (elapsed := time.perf_counter() - start) >= _ROUND_SECONDS:
            return elapsed / count
    raise ValueError("the inputs ran out")


def _serious_peers(workload: Workload) -> dict[str, Callable[[Any], Any]]:
    """Also checks them and warms them up."""
    inputs, seconds = cycle(workload.rotation), {}
    expected = first(workload.ours(workload.rotation[0]))
    for name, peer in workload.peers.items():
        try:
            result = first(peer(workload.rotation[0]))
        except torch._dynamo.exc.TorchDynamoException:
            continue
        if not workload.agrees(expected, result):
            raise SystemExit(f"moefuse and the peer '{name}' disagree")
        seconds[name] = min(_seconds(peer, inputs) for _ in range(2))
    return {name: workload.peers[name] for name in seconds if seconds[name] < _HOPELESS * min(seconds.values())}


def interleaved_seconds(
    calls: dict[str, Callable[[Any], Any]],
    rotation: list[Any],
    pause: float = 0,
    before_round: Callable[[], None] = lambda: None,
) -> dict[str, list[float]]:
    inputs, times = cycle(rotation), {name: list[float]() for name in calls}
    for _ in range(_ROUNDS):
        before_round()
        for name, call in calls.items():
            time.sleep(pause)
            times[name].append(_seconds(call, inputs))
    return times


def ratios(times: list[float], others: list[float]) -> list[float]:
    """The quartiles, round by round."""
    return statistics.quantiles(one / other for one, other in zip(times, others, strict=True))


def floor_seconds(workload: Workload) -> float:
    compute = workload.operations / ceilings.peak_rate(own_dtype(workload.dtype))
    # Measuring the bandwidth empties the caches for whoever comes next, so it is left out where it cannot decide.
    if compute * _SLOWEST_MEMORY > workload.bytes_moved:
        return compute
    return max(workload.bytes_moved / ceilings.read_bandwidth(), compute)


def _row(workload: Workload) -> tuple[str, float]:
    """Also gives the time over the target's."""
    rivals, bare = _serious_peers(workload), {"qlinear": workload.bare_gemm()} if workload.bare_gemm else {}
    floors = list[float]()  # one a round, as the bandwidth of a shared machine changes within seconds
    calls = {"moefuse": workload.ours, **rivals, **bare}
    times = interleaved_seconds(calls, workload.rotation, before_round=lambda: floors.append(floor_seconds(workload)))
    own, fastest = times["moefuse"], min(rivals, key=lambda name: statistics.median(times[name]))
    ours, share, (low, ratio, high) = statistics.median(own), ratios(floors, own)[1], ratios(times[fastest], own)
    distance = (1 if ours * ratio < _SMALL_SECONDS else workload.speed_up) / ratio
    if workload.operations and ours * ratio >= _SMALL_SECONDS:
        distance = min(distance, max(_FLOOR_SHARE / share, 1 / ratio))
    onednn = ratios(times["qlinear"], own)[1] if bare else None
    distance = max(distance, 1 / onednn) if onednn else distance
    rate = f"{workload.operations / ours / 1e9:.0f}" if workload.operations else "-"
    text = (
        f"{ours * 1e3:8.3f} {rate:>6} {workload.bytes_moved / ours / 1e9:6.1f} {share:6.0%} {ratio:6.2f}x "
        f"{f'({low:.2f}-{high:.2f})':>13} {f'{onednn:.2f}x' if onednn else '-':>7} "
        f"{'met' if distance <= 1 else f'{distance:.2f}':>6}  {fastest}"
    )
    return text, distance


def describe_machine() -> None:
    print(f"{current_target().name} kernels, {torch.get_num_threads()} threads, torch {torch.__version__}")
    dtypes = (torch.int8, torch.bfloat16, torch.float32)
    peaks = ", ".join(f"{ceilings.peak_rate(own_dtype(dtype)) / 1e9:.0f} GOP/s {own_dtype(dtype)}" for dtype in dtypes)
    print(f"Ceilings: {ceilings.read_bandwidth() / 1e9:.0f} GB/s read, {peaks}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases whose name matches this expression")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--cases", type=Path, help="a file of cases, as conformance.py takes it")
    source.add_argument("--random", type=int, metavar="COUNT", help="so many fresh shapes")
    parser.add_argument("--seed", type=int, default=time.time_ns() % 10**6)
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)  # a peer that Inductor cannot compile would fill the screen
    chosen: Iterable[cases.Case] = cases.file_cases(options.cases) if options.cases else cases.fixed_cases()
    if options.random:
        print(f"Seed {options.seed}")
        chosen = cases.random_cases(options.random, options.seed)

    describe_machine()
    print("target: met, or the time over the one that would meet it")
    columns = f"{'ms':>8} {'GOP/s':>6} {'GB/s':>6} {'floor':>6} {'vs peer':>7} {'(quartiles)':>13} {'oneDNN':>7} target"
    print(f"{'case':62}{columns}  fastest peer")
    results = []
    for case in (case for case in chosen if re.search(options.pattern, str(case))):
        text, distance = _row(workloads.build(case))
        results.append((distance, f"{case!s:62}{text}"))
        print(results[-1][1], flush=True)
    short = sorted((result for result in results if result[0] > 1), reverse=True)
    print(f"\n{len(results) - len(short)} of {len(results)} meet their targets", *(row for _, row in short), sep="\n")


if __name__ == "__main__":
    main()
