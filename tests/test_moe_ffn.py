import mindspore as ms
import numpy as np
import pytest
import torch
from examples import draw
from mindspore_support import in_mode, prepared, to_torch
from support import assert_same_bytes, k_contiguous

import moefuse
import moefuse.torch as moe
from moefuse.check import try_case
from moefuse.check.bounds import first_fault
from moefuse.check.cases import LAYER_CASES, bind
from moefuse.check.routes import from_torch, torch_routes
from moefuse.check.routes import to_torch as as_torch
from moefuse.torchair import get_backend, record_graphs

every_case = pytest.mark.parametrize("case", LAYER_CASES.values(), ids=list(LAYER_CASES))


class Layer:
    def __init__(self, case, rows, **sizes):
        self.tensors, options = case.arguments(draw(rows, **sizes))
        self.call = bind(case.name, self.tensors, options)
        self.given = {name: as_torch(value) for name, value in {**self.tensors, **options}.items()}

    def check(self, y):
        assert first_fault(self.call, self.tensors, [from_torch(y, self.call.outputs[0].dtype)]) is None


@every_case
@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 8, 8), (1, 131, 70), (9, 64, 2), (260, 67, 150)])
def test_against_the_reference(every_width, case, rows, depth, columns):
    sizes = draw(rows, depth=depth, columns=columns, top_k=3)
    assert try_case(next(torch_routes()), case, sizes)[0] is None


@every_case
def test_layouts_and_threads_give_the_same_bytes(case, set_threads):
    given = Layer(case, 300, depth=200, columns=260).given
    expected = moe.moe_ffn(**given)
    set_threads(3)
    assert_same_bytes(
        moe.moe_ffn(**{**given, **{name: k_contiguous(given[name]) for name in ("gate_up", "down")}}), expected
    )


def test_skipped_choices_add_nothing_whatever_their_weights(every_backend):
    given = Layer(LAYER_CASES["moe_ffn-float32"], 3).given
    weights = torch.tensor([[torch.nan, torch.inf], [0.5, torch.nan], [0.5, 0.0]])
    given["x"][2] = given["x"][1]
    y = moe.moe_ffn(**{**given, "topk_ids": [[4, 4], [1, 4], [1, 2]], "topk_weights": weights})
    assert not y[0].any() and y[1].any() and torch.allclose(y[1], y[2], atol=1e-5)


@every_case
@pytest.mark.parametrize("backend", ["inductor", "torchair"])
def test_one_graph_serves_any_token_count(case, backend):
    compiled = torch.compile(
        moe.moe_ffn, backend=get_backend() if backend == "torchair" else backend, fullgraph=True, dynamic=True
    )
    with record_graphs() as graphs:
        for turn, layer in enumerate([Layer(case, 7), Layer(case, 30)]):
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                layer.check(y := compiled(**layer.given))
    if "w8a8" in next(name for name, each in LAYER_CASES.items() if each is case):
        assert_same_bytes(y, moe.moe_ffn(**layer.given))
    if backend == "torchair":
        assert {"MoefuseRoute", "MoefuseGroupedMatmulWithRouting"} <= {node.type for node in graphs[0].op}


@pytest.mark.parametrize("name", ["moe_ffn-bfloat16", "moe_ffn-w8a8"])
def test_a_ge_graph_on_the_simulator(name):
    layer = Layer(LAYER_CASES[name], 7)
    with moefuse.use_backend("sim-910b"):
        layer.check(torch.compile(moe.moe_ffn, backend=get_backend(), fullgraph=True)(**layer.given))


@every_case
@pytest.mark.parametrize("mode", ["pynative", "graph", "jit", "simulator"])
def test_in_mindspore(case, mode, in_scratch_folder):
    layer = Layer(case, 7)
    network, inputs = prepared("moe_ffn", layer.given)
    with moefuse.use_backend("sim-950" if mode == "simulator" else "cpu"):
        layer.check(to_torch(in_mode(mode.replace("simulator", "pynative"), network)(*inputs)))


def test_a_mindspore_graph_with_a_dynamic_token_count(in_scratch_folder):
    layers = [Layer(LAYER_CASES["moe_ffn-w8a8"], rows) for rows in (3, 11)]
    network, inputs = prepared("moe_ffn", layers[0].given)
    by_token = [name in ("x", "topk_ids", "topk_weights") for name in network.tensor_names]
    shapes = [
        ms.Tensor(shape=(None, *t.shape[1:]), dtype=t.dtype) if rows else t
        for t, rows in zip(inputs, by_token, strict=True)
    ]
    run = in_mode("graph", network, shapes)
    for layer in layers:
        assert_same_bytes(to_torch(run(*prepared("moe_ffn", layer.given)[1])), moe.moe_ffn(**layer.given))


def test_gradients():
    given = Layer(LAYER_CASES["moe_ffn-float32"], 9).given
    leaves = [given[name].requires_grad_() for name in ("x", "gate_up", "down", "topk_weights")]
    (x, gate_up, down, weights), ids, limit = (
        (each.double() for each in leaves),
        given["topk_ids"],
        given["clamp_limit"],
    )
    gate, up = torch.einsum("th,tkhn->tkn", x, gate_up[ids.clamp(max=3)]).chunk(2, -1)
    hidden = (
        torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) * (weights * (ids < 4))[..., None]
    )
    exact, grad = torch.einsum("tki,tkih->th", hidden, down[ids.clamp(max=3)]), torch.randn(9, 40)
    pairs = zip(
        torch.autograd.grad(moe.moe_ffn(**given), leaves, grad), torch.autograd.grad(exact, leaves, grad), strict=True
    )
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 3, 40)}, r"x has shape \[2, 3, 40\]; expected \[T, H\]"),
        ({"gate_up": torch.ones(4, 48, 40, dtype=torch.int8)}, r"gate_up .* expected \[E, H, 2I\] = \[4, 40, 40\]"),
        ({"down": torch.ones(4, 40, 24, dtype=torch.int8)}, r"down .* expected \[E, I, H\] = \[4, 24, 40\]"),
        ({"down": torch.ones(4, 24, 40)}, "down is float32; expected int8"),
        ({"down_scale": None}, "down_scale is None; expected a float32 scale"),
        ({"topk_weights": torch.ones(5, 3)}, r"topk_weights .* expected \[T, top_k\] = \[5, 2\]"),
        ({"topk_ids": [[0, 5]] * 5}, "topk_ids holds 5; expected 0 to 3, or 4 for a choice to skip"),
        ({"topk_ids": [[0, -1]] * 5}, "topk_ids holds -1"),
    ],
)
def test_errors(every_backend, change, message):
    with pytest.raises(moefuse.ArgumentError, match=message):
        moe.moe_ffn(**{**Layer(LAYER_CASES["moe_ffn-w8a8"], 5).given, **change})
