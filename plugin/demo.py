"""One W8A8 MoE layer: eagerly, as a GE graph, and beside plain torch."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import moefuse.torch as moe
from moefuse.kernels.cpu import current_target


class MoELayer(nn.Module):
    """Takes float weights as torch.nn.Linear stores them: router [E, H], gate_up [E, 2I, H], down [E, H, I]."""

    def __init__(self, router: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> None:
        super().__init__()
        self.router, self.top_k = router, top_k
        self.gate_up, self.gate_up_scale = moe.quantize_weight(gate_up.mT)
        self.down, self.down_scale = moe.quantize_weight(down.mT)

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, ids = functional.linear(x, self.router).float().topk(self.top_k)
        return logits.softmax(-1), ids

    def forward(self, x: Tensor) -> Tensor:
        gates, ids = self.choose(x)
        return moe.moe_ffn(
            x, self.gate_up, self.down, ids, gates, gate_up_scale=self.gate_up_scale, down_scale=self.down_scale
        )


def _plain_torch(layer: MoELayer, gate_up: Tensor, down: Tensor, x: Tensor) -> Tensor:
    gates, ids = layer.choose(x)
    experts, order = ids.flatten().sort(stable=True)
    totals, tokens = experts.bincount(minlength=len(down)).cumsum(0).int(), order // layer.top_k
    gate, up = torch._grouped_mm(x[tokens].to(down.dtype), gate_up.mT, totals).chunk(2, -1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, totals) * gates.flatten()[order, None]
    return torch.zeros(x.shape).index_add_(0, tokens, rows)


def _median_milliseconds(runs: dict[str, Callable[[Tensor], Tensor]], batches: list[Tensor]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for batch in batches:
        for name, run in runs.items():
            start = time.perf_counter()
            run(batch)
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


@torch.no_grad()
def show_layer(router: Tensor, gate_up: Tensor, down: Tensor, top_k: int, x: Tensor) -> bool:
    """Prints the graph, the errors and the times for tokens x [T, H]. Returns whether graph and eager agree."""
    from moefuse.torchair import get_backend, record_graphs

    layer = MoELayer(router, gate_up, down, top_k)
    print(f"{len(router)} experts, top {top_k}, hidden {x.shape[1]}, expert width {down.shape[2]}, {x.dtype}")
    print(f"CPU kernels: {current_target().name}, {torch.get_num_threads()} threads")

    compiled = torch.compile(layer, backend=get_backend(), fullgraph=True, dynamic=False)
    with record_graphs() as graphs:
        from_graph = compiled(x)
    print("\nGE graph from TorchAir, run on the host (Data and Const nodes left out):")
    for node in (node for graph in graphs for node in graph.op if node.type not in ("Data", "Const")):
        print(f"  {node.type}")

    eager, in_float32 = layer(x), partial(_plain_torch, layer, gate_up.float(), down.float())
    agree, exact = torch.equal(from_graph, eager), in_float32(x)
    print(f"\nGE graph against eager: {'the same bytes' if agree else 'DIFFERENT'}")
    print(f"W8A8 against float32 torch: relative error {(eager - exact).norm() / exact.norm():.2%}")

    stored = str(down.dtype).removeprefix("torch.")
    plain = {f"torch {stored}": partial(_plain_torch, layer, gate_up, down), "torch float32": in_float32}
    runs: dict[str, Callable[[Tensor], Tensor]] = {"eager": layer, "GE graph": compiled, **plain}
    print(
        f"\nMedian ms; plain torch is torch._grouped_mm\n{'tokens':>6}", *(f"{name:>15}" for name in runs), "  speed-up"
    )
    for batches in (list(x[:32].split(1)), [x] * 3):
        compiled(batches[0])
        times = _median_milliseconds(runs, batches)
        speed_up = min(times[name] for name in plain) / times["eager"]
        print(f"{len(batches[0]):6}", *(f"{value:15.2f}" for value in times.values()), f"{speed_up:9.1f}x")
    return agree


def run_demo() -> bool:
    experts, hidden, width, top_k, tokens = 32, 1024, 512, 8, 256
    generator = torch.Generator().manual_seed(0)

    def weights(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).bfloat16()

    x = torch.randn(tokens, hidden, generator=generator).bfloat16()
    return show_layer(
        weights(experts, hidden), weights(experts, 2 * width, hidden), weights(experts, hidden, width), top_k, x
    )
