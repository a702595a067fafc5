"""Faults reported against similar libraries, on every back end."""

import numpy as np
import pytest
import torch
from examples import EXAMPLES
from support import assert_same_bytes, int8, outputs, raw

import moefuse
import moefuse.torch as moe

MATMULS = ["grouped_matmul", "swiglu_quant", "quant_gmm", "quant_gmm-int8"]
FORMATS = ["block_fp8", "block_fp8-grouped", "mx_fp8", "mx_e2m1", "mx_e1m2", "hifloat8-static", "hifloat8-dynamic"]


def with_experts(name, experts, group_list, **options):
    tensors = EXAMPLES[name].tensors(8)
    by_expert = {key: tensors[key][:experts] for key in tensors.keys() & {"weight", "weight_scale", "scale", "bias"}}
    return EXAMPLES[name](**{**tensors, **by_expert, "group_list": group_list}, **options)


@pytest.mark.parametrize("name", MATMULS)
def test_rows_past_the_last_group_are_zero_in_dirty_memory(every_backend, name):
    assert torch.empty(4, dtype=torch.int8).all()
    if name == "grouped_matmul":
        with pytest.raises(moefuse.ArgumentError, match="ends at 5; expected exactly 8"):
            with_experts(name, 2, [2, 5])
        return
    for out in outputs(with_experts(name, 2, [2, 5])):
        assert raw(out[:5]).any() and not raw(out[5:]).any()


@pytest.mark.parametrize("name", ["grouped_matmul", "swiglu_quant"])
@pytest.mark.parametrize(("group_list", "given", "fitting"), [([2, 5, 8], 1, 0), ([3, 1, 4], 0, 1)])
def test_the_other_group_list_type_is_suggested(every_backend, name, group_list, given, fitting):
    with pytest.raises(moefuse.ArgumentError, match=f"pass group_list_type={fitting}"):
        with_experts(name, 3, torch.tensor(group_list), group_list_type=given)


@pytest.mark.parametrize(
    ("name", "group_list", "other"), [("quant_gmm", [3, 1, 4], "_v2"), ("quant_gmm-bf16", [2, 5, 8], "")]
)
def test_the_other_int8_operator_is_suggested(every_backend, name, group_list, other):
    with pytest.raises(moefuse.ArgumentError, match=f"call npu_quant_gmm{other}$"):
        with_experts(name, 3, group_list)


@pytest.mark.parametrize("name", MATMULS)
def test_a_group_list_for_other_weights_names_both_sizes(every_backend, name):
    with pytest.raises(moefuse.ArgumentError, match=r"group_list has shape \[8\]; expected \[E\] = \[4\]"):
        with_experts(name, 4, list(range(1, 9)))


CLAMPED = 10 / (1 + np.exp(-10))


def test_the_matmuls_clamp_the_gate(every_backend):
    ones, weight = torch.ones(1, 1), torch.tensor([[[50, 1]]], dtype=torch.int8)
    y, scale = moe.grouped_matmul_swiglu_quant(ones.char(), weight, torch.ones(1, 2), ones[0], [1], clamp_limit=10)
    floats = moe.moe_ffn(ones, weight.float(), ones[None], [[0]], ones, clamp_limit=10)
    scales = {"gate_up_scale": torch.ones(1, 2), "down_scale": ones}
    w8a8 = moe.moe_ffn(ones, weight, ones[None].char(), [[0]], ones, **scales, clamp_limit=10)
    np.testing.assert_allclose([(y * scale).item(), floats.item(), w8a8.item()], CLAMPED, rtol=1e-6)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_clamps_the_gate(every_backend, name):
    tensors = EXAMPLES[name].tensors(2)
    results = []
    for gate, limit in ((50, 10), (10, -1)):
        tensors["x"][:, :256], tensors["x"][:, 256:] = gate, 1
        results.append(EXAMPLES[name](**tensors, clamp_limit=limit))
    assert_same_bytes(*results)


@pytest.mark.parametrize("name", [*FORMATS, "swiglu_quant", "dynamic_quant", "quantize_weight"])
def test_zeros_give_zeros_and_a_finite_scale(every_backend, name):
    tensors = EXAMPLES[name].tensors(8)
    tensors["weight" if name == "quantize_weight" else "x"].zero_()
    y, scale, *_ = EXAMPLES[name](**tensors)
    assert not raw(y).any() and scale.float().isfinite().all()


@pytest.mark.parametrize("shape", [(4, 48, 40), (4, 2, 40, 32), (4, 48, 2, 32)])
def test_a_weight_that_is_not_in_nz_gets_the_layout_explained(every_backend, shape):
    with pytest.raises(moefuse.ArgumentError, match=r"expected \[4, 2, 48, 32\], the FRACTAL_NZ form of \[4, 48, 40\]"):
        EXAMPLES["up-nz"](**{**EXAMPLES["up-nz"].tensors(8), "weight": int8(*shape)})


def mostly_zeros(last, count):
    """`count` items, of which only the last ones take memory."""
    tensor = torch.from_numpy(np.zeros((count, last[0].nbytes), np.uint8)).view(last.dtype).view(count, *last.shape[1:])
    tensor[-len(last) :] = last
    assert tensor.numel() > 2**31
    return tensor


@pytest.mark.slow
def test_more_than_two_billion_elements():
    rows, x, weight, scale = 2**21 + 8, int8(8, 1024), int8(2, 1024, 2), torch.rand(2, 2)
    found = moe.npu_quant_gmm(mostly_zeros(x, rows), weight, scale / 99, group_list=[rows - 3, rows])
    assert_same_bytes(found[-8:], moe.npu_quant_gmm(x, weight, scale / 99, group_list=[5, 8]))

    weight, scale, ones = int8(1, 1024, 1024), torch.rand(2049, 1024) / 99, torch.ones(8)
    found = moe.grouped_matmul_swiglu_quant(x, mostly_zeros(weight, 2049), scale, ones, [0] * 2048 + [8])
    assert_same_bytes(found, moe.grouped_matmul_swiglu_quant(x, weight, scale[-1:], ones, [8]))

    x, weight, packed = int8(rows, 2), int8(1, 2, 1024), moe.pack_quant_scale(scale[:1])
    found, expected = (
        moe.npu_quant_gmm(t, weight, packed, group_list=[len(t)], output_dtype=torch.int8)[-8:].clone()
        for t in (x, x[-8:])
    )
    assert_same_bytes(found, expected)

    x = torch.randn(8, 1024).half()
    for function in (moe.dynamic_quant, moe.swiglu_group_quant):
        assert_same_bytes([out[-8:].clone() for out in function(mostly_zeros(x, rows))[:2]], function(x)[:2])
