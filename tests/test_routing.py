import numpy as np
import pytest
import reference
import torch
from reference import f64
from support import FLOATS, assert_rounds_to, assert_same_bytes, int8, scales

import moefuse.torch as moe


def choices(tokens, experts, top_k):
    """Skewed: the first experts are chosen most."""
    return (torch.rand(tokens, experts) * torch.arange(1, experts + 1) ** 2).topk(top_k, largest=False).indices


def routed(ids, experts, routing):
    """ecounts and indices, then each row's token and expert in that convention's row order."""
    flat = ids.flatten().numpy()
    counts, tokens = np.bincount(flat, minlength=experts), np.arange(len(flat)) // ids.shape[1]
    if routing == "expert_ids":
        return torch.tensor(counts).int(), ids.flatten().int(), tokens, flat
    order = np.argsort(flat, kind="stable")
    return torch.tensor(counts.cumsum()).int(), torch.tensor(tokens[order]).int(), tokens[order], flat[order]


def check(mode, routing, dtype, transpose_b, sizes, weight_format="nd", out_dtype=None, strict=False):
    tokens, experts, top_k, depth, columns = sizes
    ecounts, indices, token_of, expert_of = routed(choices(tokens, experts, top_k), experts, routing)
    rows = tokens if mode == "up" else tokens * top_k
    source = token_of if mode == "up" else np.arange(rows)
    if out_dtype:
        x, weight, quantisation = (
            int8(rows, depth),
            int8(experts, depth, columns),
            (scales(experts, columns), scales(rows)),
        )
        exact = reference.products(x[source], weight, expert_of)
        exact *= f64(quantisation[0])[expert_of] * f64(quantisation[1])[source, None]
        slack = 2.0**-21 * np.abs(exact)
    else:
        x, weight, quantisation = torch.randn(rows, depth).to(dtype), torch.randn(experts, depth, columns).to(dtype), ()
        exact = reference.products(x[source], weight, expert_of)
        slack = reference.summation_slack(x[source], weight, expert_of)
    if mode == "down":
        belongs = (token_of == np.arange(tokens)[:, None]).astype(float)
        exact, slack = belongs @ exact, belongs @ slack
    stored = weight.mT.contiguous() if transpose_b else weight
    y = moe.grouped_matmul_with_routing(
        x,
        moe.to_fractal_nz(stored) if weight_format == "nz" else stored,
        ecounts,
        indices,
        *quantisation,
        top_k=top_k,
        mode=mode,
        transpose_b=transpose_b,
        out_dtype=out_dtype,
        weight_format=weight_format,
        routing=routing,
        strict=strict,
    )
    assert y.dtype == (out_dtype or dtype)
    assert_rounds_to(y, exact, slack)


ODD = (210, 11, 3, 75, 133)
both_modes = pytest.mark.parametrize("mode", ["up", "down"])
both_routings = pytest.mark.parametrize("routing", ["sorted", "expert_ids"])
both_layouts = pytest.mark.parametrize("transpose_b", [True, False])


@both_modes
@both_routings
@both_layouts
@pytest.mark.parametrize("dtype", FLOATS)
def test_plain(every_backend, mode, routing, transpose_b, dtype):
    check(mode, routing, dtype, transpose_b, ODD)


@both_modes
@both_routings
@both_layouts
@pytest.mark.parametrize(("weight_format", "out_dtype"), [("nd", torch.float16), ("nz", torch.bfloat16)])
def test_w8a8(every_kernel, mode, routing, transpose_b, weight_format, out_dtype):
    check(mode, routing, torch.int8, transpose_b, ODD, weight_format, out_dtype)


@both_modes
@both_layouts
@pytest.mark.parametrize("weight_format", ["nd", "nz"])
def test_sizes_in_atbs_ranges(mode, transpose_b, weight_format):
    widths = (1184, 192) if mode == "up" else (192, 1184)
    check(mode, "sorted", torch.int8, transpose_b, (128, 160, 6, *widths), weight_format, torch.float16, strict=True)


@both_modes
@both_routings
def test_no_tokens(every_backend, mode, routing):
    check(mode, routing, torch.float16, True, (0, 4, 2, 8, 8))


def test_down_with_more_tokens_than_a_wide_task_holds():
    check("down", "sorted", torch.float32, True, (1500, 4, 1, 3, 1600))


def test_down_adds_a_token_that_one_expert_names_twice_and_zeroes_one_that_none_names(every_backend):
    x, weight = torch.tensor([[1.0], [2], [4], [8]]), torch.tensor([[[1.0]], [[100.0]]])
    y = moe.grouped_matmul_with_routing(x, weight, [3, 4], [1, 1, 1, 1], top_k=2, mode="down", strict=False)
    assert y.tolist() == [[0], [807]]


def test_route(every_backend):
    ids = choices(50, 9, 3)
    group_list, tokens, order = moe.route(ids, 9)
    assert_same_bytes([group_list, tokens], routed(ids, 9, "sorted")[:2])
    assert_same_bytes(order, ids.flatten().argsort(stable=True).int())
    assert_same_bytes(moe.route(ids.int().tolist(), 9), [group_list, tokens, order])
    assert [part.tolist() for part in moe.route(ids[:0], 2)] == [[0, 0], [], []]


def test_choices_of_num_experts_are_skipped(every_backend):
    group_list, tokens, order = moe.route([[2, 1], [0, 2], [2, 2]], 2)
    assert (group_list.tolist(), tokens[:2].tolist(), order[:2].tolist()) == ([1, 2], [1, 0], [2, 1])
    x, weight, options = (
        torch.tensor([[1.0], [2], [4]]),
        torch.tensor([[[1.0]], [[10.0]]]),
        {"top_k": 2, "strict": False},
    )
    up = moe.grouped_matmul_with_routing(x, weight, group_list, tokens, **options)
    assert up.flatten().tolist() == [2, 10, 0, 0, 0, 0]
    down = moe.grouped_matmul_with_routing(up + 1, weight, group_list, tokens, mode="down", **options)
    assert down.flatten().tolist() == [110, 3, 0]


@pytest.mark.parametrize("shape", [(2, 16, 64), (3, 17, 33), (1, 5, 7), (0, 5, 7), (2, 531, 70), (1, 512, 32)])
def test_fractal_nz(every_backend, shape):
    experts, rows, columns = shape
    weight = int8(*shape)
    tiled = moe.to_fractal_nz(weight)
    expected = torch.zeros(experts, -(-columns // 32), -(-rows // 16) * 16, 32, dtype=torch.int8)
    for column in range(columns):
        expected[:, column // 32, :rows, column % 32] = weight[:, :, column]
    assert_same_bytes(tiled, expected)
    assert_same_bytes(moe.from_fractal_nz(tiled, rows, columns), weight)
    assert_same_bytes(moe.from_fractal_nz(tiled.unflatten(2, (-1, 16)))[:, :rows, :columns], weight)


def test_routes_results_are_never_taken_for_the_other_convention(every_backend):
    totals, tokens, _ = moe.route([[0], [2]], 2)
    y = moe.grouped_matmul_with_routing(torch.ones(2, 3), torch.ones(2, 1, 3), totals, tokens, top_k=1, strict=False)
    assert y.tolist() == [[3], [0]]
