"""Times MindSpore's graph and PyNative calls beside the torch eager call, and beside plain MindSpore operators."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
import torch
from mindspore import Parameter, Tensor, ops
from run import interleaved_seconds, ratios

import moefuse.mindspore as for_mindspore
import moefuse.torch as for_torch

_ROTATED_BYTES, _MOST_LAYERS = 512 << 20, 16
_SPIN_SECONDS = 0.05  # each framework's idle threads spin for a while, at the other's cost


class Case(NamedTuple):
    name: str
    x: np.ndarray
    held: list[np.ndarray]  # what a network keeps as Parameters
    fused: Callable[..., Any]  # takes a moefuse module, x and those
    plain: Callable[..., Any]  # takes x and those


def _plain_products(x: Tensor, weight: Tensor, rows: int) -> Tensor:
    """[E, rows, N]. The groups are of equal size, so that one batched matmul can do them."""
    return ops.bmm(ops.cast(x, ms.float32).reshape(weight.shape[0], rows, -1), ops.cast(weight, ms.float32))


def _plain_swiglu(values: Tensor) -> Tensor:
    gate, up = ops.chunk(ops.cast(values, ms.float32), 2, -1)
    return gate * ops.sigmoid(gate) * up


def _matmul(quantised: bool, rows: int, experts: int, depth: int, columns: int) -> Case:
    random, ends = np.random.default_rng(0), np.arange(1, experts + 1) * rows
    x, weight = (random.integers(-128, 128, shape, np.int8) for shape in ((ends[-1], depth), (experts, depth, columns)))
    sizes = f"M={len(x)} E={experts} K={depth} N={columns}"

    def float_fused(moe: Any, x: Any, weight: Any, ends: Any) -> Any:
        return moe.grouped_matmul(x, weight, None, ends, 2)

    def float_plain(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        return _plain_products(x, weight, rows).reshape(-1, columns)

    def int8_fused(moe: Any, x: Any, weight: Any, scale: Any, x_scale: Any, ends: Any) -> Any:
        return moe.grouped_matmul_swiglu_quant(x, weight, scale, x_scale, ends)[0]

    def int8_plain(x: Tensor, weight: Tensor, scale: Tensor, x_scale: Tensor, ends: Tensor) -> Tensor:
        hidden = _plain_swiglu(_plain_products(x, weight, rows) * x_scale.reshape(experts, rows, 1) * scale[:, None])
        quantised = ops.round(hidden / (ops.amax(ops.abs(hidden), -1, True) / 127))
        return ops.cast(quantised, ms.int8).reshape(-1, columns // 2)

    if not quantised:
        return Case(
            f"grouped_matmul float32 {sizes}", x.astype("f"), [weight.astype("f"), ends], float_fused, float_plain
        )
    scales = [random.random(shape, np.float32) * 0.01 for shape in ((experts, columns), (len(x),))]
    return Case(f"swiglu_quant int8 {sizes}", x, [weight, *scales, ends], int8_fused, int8_plain)


def _block_fp8(rows: int, width: int) -> Case:
    def fused(moe: Any, x: Any) -> Any:
        return moe.swiglu_group_quant(x, dst_type=292)[1]

    def plain(x: Tensor) -> Tensor:
        """Only the scales: MindSpore cannot cast to FP8 on the CPU."""
        return ops.amax(ops.abs(_plain_swiglu(x)).reshape(rows, -1, 128), -1) / 448

    x = np.random.default_rng(0).normal(size=(rows, width)).astype(np.float16)
    return Case(f"swiglu_group_quant block-fp8 [{rows}, {width}]", x, [], fused, plain)


def _cases() -> Iterator[Case]:
    yield _matmul(True, 2, 2, 256, 256)
    yield _matmul(True, 1, 24, 1024, 1024)
    yield _matmul(False, 1, 8, 2048, 1536)
    yield _matmul(True, 2, 18, 7168, 4096)  # a weight of 528 MB
    yield _matmul(True, 128, 8, 1024, 1024)
    yield _matmul(False, 128, 8, 1024, 1024)
    yield _block_fp8(4096, 4096)


class Network(ms.nn.Cell):
    """Applies the operator to each input in turn, as a model's layers would, each with Parameters of its own."""

    def __init__(self, function: Callable[..., Any], held: list[list[Parameter]], fused: bool) -> None:
        super().__init__()
        self.function, self.fused, self.each = function, fused, len(held[0])
        self.held = ms.ParameterTuple([parameter for layer in held for parameter in layer])

    def construct(self, *inputs: Tensor) -> list[Tensor]:
        results = []
        for layer in range(len(inputs)):
            held = self.held[layer * self.each : (layer + 1) * self.each]
            results.append(
                self.function(for_mindspore, inputs[layer], *held)
                if self.fused
                else self.function(inputs[layer], *held)
            )
        return results


def _as_graph(network: Network) -> Callable[..., list[Tensor]]:
    def run(*inputs: Tensor) -> list[Tensor]:
        return network(*inputs)

    return ms.jit(run)


def _finished(network: Callable[..., list[Tensor]], inputs: list[Tensor], _: None) -> np.ndarray:
    """Reading the last result waits for the graph with the caller asleep. MindSpore's other waits spin on a core."""
    return network(*inputs)[-1].asnumpy()


def _row(case: Case) -> str:
    layers = min(max(_ROTATED_BYTES // sum(array.nbytes for array in (case.x, *case.held)), 1), _MOST_LAYERS)
    # Both frameworks read the very same memory.
    arrays = [[array.copy() for array in (case.x, *case.held)] for _ in range(layers)]
    inputs = [Tensor.from_numpy(layer[0]) for layer in arrays]
    held = [
        [Parameter(Tensor.from_numpy(array), f"held{at}.{index}", False) for index, array in enumerate(layer[1:])]
        for at, layer in enumerate(arrays)
    ]
    in_torch = [[torch.from_numpy(array) for array in layer] for layer in arrays]
    fused, plain = Network(case.fused, held, True), Network(case.plain, held, False)
    networks: dict[str, Any] = {
        "graph": _as_graph(fused),
        "pynative": fused,
        "plain graph": _as_graph(plain),
        "plain": plain,
    }
    calls: dict[str, Callable[[Any], Any]] = {name: partial(_finished, run, inputs) for name, run in networks.items()}
    expected = case.fused(for_torch, *in_torch[-1]).numpy().astype(float)
    for name, call in calls.items():
        if np.linalg.norm(call(None) - expected) > 0.01 * np.linalg.norm(expected):
            raise SystemExit(f"{case.name}: '{name}' and torch disagree")
    calls["torch"] = lambda _: [case.fused(for_torch, *layer) for layer in in_torch]
    times = interleaved_seconds(calls, [None], pause=_SPIN_SECONDS)
    median = {name: 1e3 * statistics.median(values) / layers for name, values in times.items()}
    low, ratio, high = ratios(times["graph"], times["torch"])
    return (
        f"{case.name:50}{layers:6}{median['torch']:8.3f}{median['graph']:8.3f}{median['pynative']:9.3f}"
        f"{min(median['plain'], median['plain graph']):9.2f}{ratio:8.2f} ({low:.2f}-{high:.2f})"
    )


def main() -> None:
    print(
        f"\nMindSpore {ms.__version__}, ms a layer. 'plain' is the faster of its own operators in a graph and eagerly"
    )
    print(f"{'case':50}{'layers':>6}{'torch':>8}{'graph':>8}{'PyNative':>9}{'plain':>9}  graph / torch (quartiles)")
    for case in _cases():
        print(_row(case), flush=True)


if __name__ == "__main__":
    main()
