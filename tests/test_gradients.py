import pytest
import torch
from examples import EXAMPLES
from support import FLOATS, totals
from torch.autograd import forward_ad
from torch.nn import functional

import moefuse.torch as moe


def assert_gradients(function, in_float64, *leaves, order=1):
    """Compares with torch's own gradient of the same formula."""
    found = []
    for run, inputs in ((function, leaves), (in_float64, [leaf.double() for leaf in leaves])):
        inputs = [leaf.detach().requires_grad_() for leaf in inputs]
        outputs = [run(*inputs)]
        for _ in range(order):
            generator = torch.Generator().manual_seed(1)
            loss = sum((out**order * torch.randint(-3, 4, out.shape, generator=generator)).sum() for out in outputs)
            outputs = torch.autograd.grad(loss, inputs, create_graph=True)
        found.append(outputs)
    for leaf, actual, exact in zip(leaves, *found, strict=True):
        assert actual.dtype == leaf.dtype
        eps = torch.finfo(leaf.dtype).eps
        torch.testing.assert_close(actual.double(), exact, rtol=eps, atol=1e-6 * order * exact.abs().max().item())


@pytest.mark.parametrize(("dtype", "order"), [*((dtype, 1) for dtype in FLOATS), (torch.float32, 2)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("split_item", [0, 2])
def test_grouped_matmul(every_width, dtype, order, transposed, split_item):
    counts = [3, 0, 1, 300]
    owners = torch.arange(4).repeat_interleave(torch.tensor(counts))

    def fused(x, weight, bias):
        groups = counts if transposed else totals(counts)
        y = moe.grouped_matmul(x, weight, bias, groups, split_item, transposed, group_list_type=int(transposed))
        return torch.cat(y) if split_item == 0 else y

    def plain(x, weight, bias):
        return torch.einsum("mk,mkn->mn", x, (weight.mT if transposed else weight)[owners]) + bias[owners]

    weight = torch.randn((4, 21, 33) if transposed else (4, 33, 21)).to(dtype)
    assert_gradients(fused, plain, torch.randn(304, 33).to(dtype), weight, torch.randn(4, 21), order=order)


@pytest.mark.parametrize("mode", ["up", "down"])
@pytest.mark.parametrize("routing", ["sorted", "expert_ids"])
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_matmul_with_routing(mode, routing, transposed):
    ids = torch.randint(0, 4, (9, 2))
    ecounts, indices, order = moe.route(ids, 4)
    if routing == "expert_ids":
        ecounts, indices, order = ids.flatten().bincount(minlength=4), ids.flatten(), torch.arange(18)
    tokens, experts = order // 2, ids.flatten()[order]

    def fused(x, weight):
        options = {"top_k": 2, "mode": mode, "transpose_b": transposed, "routing": routing, "strict": False}
        return moe.grouped_matmul_with_routing(x, weight, ecounts, indices, **options)

    def plain(x, weight):
        rows = torch.einsum(
            "mk,mkn->mn", x[tokens] if mode == "up" else x, (weight.mT if transposed else weight)[experts]
        )
        return rows if mode == "up" else rows.new_zeros(9, 7).index_add(0, tokens, rows)

    assert_gradients(
        fused, plain, torch.randn(9 if mode == "up" else 18, 5), torch.randn((4, 7, 5) if transposed else (4, 5, 7))
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("limit", "counts"), [(-1.0, None), (1.0, [1, 3])])
def test_y_origin(dtype, limit, counts):
    def fused(x, weight):
        options = {"quant_mode": 3, "output_origin": True, "clamp_limit": limit, "group_index": counts}
        y, y_scale, origin = moe.swiglu_group_quant(x, weight=weight, **options)
        assert not y.requires_grad and not y_scale.requires_grad
        return origin

    def plain(x, weight):
        gate, up = x.chunk(2, -1)
        if counts:  # a value at the limit counts as clamped
            gate, up = torch.where(gate >= 1, 1, gate), torch.where(up.abs() >= 1, up.detach().sign(), up)
        return functional.silu(gate) * up * (weight * (torch.arange(6) < sum(counts or [6]))).view(2, 3, 1)

    x = torch.randn(2, 3, 256).to(dtype)
    x[0, 0, 0], x[0, 0, 129] = 1, -1
    assert_gradients(fused, plain, x, torch.rand(6))


@pytest.mark.parametrize(
    "name", ["quant_gmm", "swiglu_quant", "block_fp8", "down-w8a8", "dynamic_quant", "quantize_weight"]
)
def test_quantised_results_do_not_require_grad(every_backend, name):
    tensors = {key: value.requires_grad_(value.is_floating_point()) for key, value in EXAMPLES[name].tensors(4).items()}
    result = EXAMPLES[name](**tensors)
    assert not any(out.requires_grad for out in (result if isinstance(result, tuple) else [result]))


def test_forward_mode_is_refused_and_not_dropped():
    tensors = EXAMPLES["grouped_matmul"].tensors(4)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        EXAMPLES["grouped_matmul"](**{**tensors, "x": forward_ad.make_dual(tensors["x"], tensors["x"])})
