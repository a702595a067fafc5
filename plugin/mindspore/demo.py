"""The demo where torch is not installed: one W8A8 MoE layer, in PyNative mode and as a graph."""

import mindspore as ms
import numpy as np

import moefuse.mindspore as moe
from moefuse.check import try_case
from moefuse.check.cases import LAYER_CASES, Draw
from moefuse.check.routes import mindspore_routes


def run_demo() -> bool:
    route, case, right = next(mindspore_routes()), LAYER_CASES["moe_ffn-w8a8-float32"], True
    print("32 experts, top 8, hidden 1024, expert width 512, W8A8")
    for mode, function in (("PyNative", moe.moe_ffn), ("graph", ms.jit(moe.moe_ffn))):
        for tokens in (1, 256):
            draw = Draw(np.random.default_rng(0), tokens, experts=32, depth=1024, columns=1024, top_k=8)
            fault, seconds = try_case(route._replace(function={case.name: function}.__getitem__), case, draw, repeats=9)
            print(f"{mode:>8}, {tokens:3} tokens: {seconds * 1e3:7.2f} ms, {fault or 'agrees with float64'}")
            right &= fault is None
    return right
