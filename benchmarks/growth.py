"""The first call with a cold and a warm compile cache, and how time and memory grow with ten times the tokens."""

import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc

import cases
import torch
import workloads
from run import interleaved_seconds

from moefuse.kernels.cpu import threads

_FIRST_CALL = """
import time, torch, moefuse.torch as moe
x, weight = torch.ones(4, 64, dtype=torch.int8), torch.ones(2, 64, 64, dtype=torch.int8)
start = time.perf_counter()
moe.grouped_matmul_swiglu_quant(x, weight, torch.ones(2, 64), torch.ones(4), [1, 4])
print(time.perf_counter() - start)
"""
_SIZES = (512, 8, 32, 1024, 1024)


def _first_calls() -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "MOEFUSE_CACHE_DIR": folder}
        return [float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment)) for _ in range(2)]


def _measure(case: cases.Case) -> tuple[float, int]:
    """Seconds, and the most bytes beyond the inputs: the kernels' scratch, which NumPy holds, and the first output."""
    workload = workloads.build(case, with_peers=False)
    threads._idle.clear()
    tracemalloc.start()
    memory = workloads.first(workload.ours(workload.rotation[0])).nbytes + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(interleaved_seconds({"": workload.ours}, workload.rotation)[""]), memory


def main() -> None:
    print("\nFirst call: {:.1f} s with a cold cache, {:.3f} s with a warm one".format(*_first_calls()))
    print(f"{'case':62}{'ms':>8}{'MB':>7}   at ten times the tokens: time, memory")
    floats = (cases.Matmul(name, torch.bfloat16, "NK", *_SIZES) for name in ("grouped_matmul", "down", "moe_ffn"))
    int8 = (cases.Matmul(name, torch.int8, "NK", *_SIZES) for name in ("quant_gmm", "swiglu_quant", "up", "moe_ffn"))
    pairs: list[tuple[cases.Case, cases.Case]] = [(c, c._replace(tokens=10 * c.tokens)) for c in (*floats, *int8)]
    for usual, larger in (*pairs, (cases.Swiglu("mx-fp8", 4096, 4096), cases.Swiglu("mx-fp8", 40960, 4096))):
        (seconds, memory), (longer, more) = _measure(usual), _measure(larger)
        print(
            f"{usual!s:62}{seconds * 1e3:8.1f}{memory / 1e6:7.1f}{longer / seconds:32.1f}x{more / memory:7.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
