import numpy as np
import pytest
import reference
import torch
from reference import f64
from support import COUNTS, assert_rounds_to, assert_same_bytes, int8, k_contiguous, raw, scales, totals

import moefuse.torch as moe

ROWS, EXPERTS = sum(COUNTS), len(COUNTS)
OWNERS = reference.experts_of(COUNTS)


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 3), (64, 128), (517, 131), (2100, 70)])
@pytest.mark.parametrize("layout", [torch.clone, k_contiguous])
def test_sums_are_exact(every_kernel, depth, columns, layout):
    """A bias takes off the first row's true sum, so an error of one in it would show."""
    x, weight = int8(ROWS, depth), int8(EXPERTS, depth, columns)
    x[:] = x[np.searchsorted(OWNERS, OWNERS)]
    x[:, 0] = int8(ROWS) // 32
    sums, bias = reference.products(x, weight, OWNERS), np.zeros((EXPERTS, columns))
    bias[OWNERS] = -sums
    options = {"bias": torch.tensor(bias).int(), "group_list": totals(COUNTS)}
    y = moe.npu_quant_gmm(x, layout(weight), torch.ones(EXPERTS, columns), **options)
    np.testing.assert_array_equal(f64(y), sums + bias[OWNERS])


@pytest.mark.parametrize("layout", [torch.clone, k_contiguous])
def test_extreme_values_at_the_largest_depth(every_kernel, layout):
    depth = 65535
    x = torch.full((15, depth), -128, dtype=torch.int8)
    weight = torch.tensor([-128, 127], dtype=torch.int8).repeat(2, depth, 1)
    bias = torch.tensor([[1 - 128 * 128 * depth, 128 * 127 * depth - 1]] * 2).int()
    y = moe.npu_quant_gmm(x, layout(weight), torch.ones(2, 2), bias=bias, group_list=[1, 15])
    assert y.tolist() == [[1, -1]] * 15


@pytest.mark.parametrize("act_type", [0, 1, 2, 4, 5])
@pytest.mark.parametrize(("output_dtype", "extras"), [(None, False), (torch.float16, True), (torch.bfloat16, True)])
def test_float_outputs(every_width, output_dtype, extras, act_type):
    x, weight = int8(ROWS, 70), int8(EXPERTS, 70, 45)
    scale = (scales(EXPERTS, 45) * (1 if extras else 0.01)).to(
        torch.bfloat16 if output_dtype == torch.bfloat16 else torch.float32
    )
    optional = (
        {"bias": torch.randint(-9999, 9999, (EXPERTS, 45)).int(), "per_token_scale": scales(ROWS)} if extras else {}
    )
    options = {"output_dtype": output_dtype, "act_type": act_type, **optional}
    y = moe.npu_quant_gmm(x, weight, scale, group_list=totals(COUNTS), **options)
    z = reference.products(x, weight, OWNERS)
    if extras:
        z = (z + f64(optional["bias"])[OWNERS]) * f64(optional["per_token_scale"])[:, None]
    assert y.dtype == (output_dtype or torch.float16)
    assert_rounds_to(y, reference.activation(z * f64(scale)[OWNERS], act_type), slack=1e-7)
    assert_same_bytes(moe.npu_quant_gmm_v2(x, weight, scale, group_list=COUNTS, **options), y)


def test_int8_output_follows_every_field_of_the_packed_scale(every_width):
    counts, columns = [3, 20], 75
    x, weight, bias = int8(23, 33), int8(2, 33, columns), torch.randint(-9999, 9999, (2, columns)).int()
    multipliers = (torch.randn(2, columns) * 0.01).view(torch.int32).long() & 0xFFFFFFFF
    words = multipliers | torch.randint(0, 1 << 15, (2, columns)) << 32
    y = moe.npu_quant_gmm_v2(x, weight, words, bias=bias, group_list=counts, output_dtype=torch.int8)
    owners = reference.experts_of(counts)
    sums = (reference.products(x, weight, owners) + f64(bias)[owners]).astype(int)
    expected = reference.requantise(sums, words[owners].numpy())
    assert y.dtype == torch.int8 and y.tolist() == expected.tolist()


def test_pack_quant_scale(every_backend):
    scale = torch.tensor([1.0, -0.1, 1.0, 1.0])
    signed, tenth = 1 << 46, 0xBDCCC000
    assert moe.pack_quant_scale(scale).tolist() == [
        signed | bits for bits in (0x3F800000, tenth, 0x3F800000, 0x3F800000)
    ]
    offsets = moe.pack_quant_scale(scale, torch.tensor([2.5, -1.0, 999.0, -999.0])) >> 37 & 511
    assert offsets.tolist() == [2, 511, 255, 256]
    assert (moe.pack_quant_scale(scale.view(2, 2), torch.tensor([7])) >> 37 & 511).tolist() == [[7, 7], [7, 7]]


def check_swiglu_quant(counts, depth, columns, layout=torch.clone, clamp_limit=-1.0):
    x, weight, owners = int8(sum(counts), depth), int8(len(counts), depth, columns), reference.experts_of(counts)
    weight_scale, x_scale = scales(len(counts), columns), scales(len(x))
    y, y_scale = moe.grouped_matmul_swiglu_quant(
        x, layout(weight), weight_scale, x_scale, counts, group_list_type=1, clamp_limit=clamp_limit
    )
    dequantised = reference.products(x, weight, owners) * f64(x_scale)[:, None] * f64(weight_scale)[owners]
    unrounded, scale = reference.int8_rows(reference.swiglu(dequantised, clamp_limit))
    np.testing.assert_allclose(f64(y_scale), scale, rtol=1e-5)
    assert y.dtype == torch.int8 and np.abs(f64(y) - unrounded).max() <= 0.501


@pytest.mark.parametrize("layout", [torch.clone, k_contiguous])
@pytest.mark.parametrize(("depth", "columns", "clamp_limit"), [(5, 2, -1.0), (300, 262, -1.0), (300, 128, 1.5)])
def test_swiglu_quant(every_kernel, layout, depth, columns, clamp_limit):
    check_swiglu_quant(COUNTS, depth, columns, layout, clamp_limit)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_swiglu_quant_with_many_row_blocks_and_column_tasks(set_threads, threads):
    set_threads(threads)
    check_swiglu_quant([700, 1, 0, 30, *[3] * 40], 40, 9000)


def test_a_zero_row_has_a_subnormal_scale(every_backend):
    y, y_scale = moe.grouped_matmul_swiglu_quant(int8(2, 8) * 0, int8(1, 8, 6), scales(1, 6), scales(2), [2])
    assert not y.any() and y_scale.tolist() == [np.float32(2.0**-126 / 127)] * 2


def test_rows_past_the_last_group_are_zero(every_backend):
    x, weight, scale, x_scale = int8(8, 16), int8(2, 16, 6), scales(2, 6), scales(8)
    for call in (
        lambda rows, ends: moe.grouped_matmul_swiglu_quant(x[:rows], weight, scale, x_scale[:rows], ends),
        lambda rows, ends: [moe.npu_quant_gmm(x[:rows], weight, scale, group_list=ends)],
    ):
        for ends in ([2, 5], [0, 0]):
            outputs = call(8, ends)
            assert_same_bytes([out[: ends[-1]] for out in outputs], call(ends[-1], ends))
            assert not any(raw(out[ends[-1] :]).any() for out in outputs)


def test_autocast_does_not_lower_the_portable_sums(every_backend):
    x, weight, scale = int8(8, 500), int8(1, 500, 6), scales(1, 6)
    expected = moe.npu_quant_gmm(x, weight, scale, group_list=[8])
    with torch.autocast("cpu"):
        assert_same_bytes(moe.npu_quant_gmm(x, weight, scale, group_list=[8]), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1,), (3, 77), (2, 70, 1000), (0, 5)])
def test_dynamic_quant(every_width, dtype, shape):
    x = torch.randn(shape).to(dtype)
    y, scale = moe.dynamic_quant(x)
    unrounded, exact_scale = reference.int8_rows(f64(x))
    assert_rounds_to(scale, exact_scale)
    assert y.dtype == torch.int8 and y.shape == shape and (np.abs(f64(y) - unrounded) <= 0.5001).all()


def test_dynamic_quant_reports_non_finite_rows_in_their_scale(every_backend):
    y, scale = moe.dynamic_quant(torch.tensor([[1, torch.nan], [1, torch.inf], [0, 0], [0.5, -1]]))
    assert y.tolist() == [[0, 0], [0, 0], [0, 0], [64, -127]]
    assert scale[0].isnan() and scale[1].isinf() and scale[2] > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [torch.clone, k_contiguous])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 601), (2, 5, 0)])
def test_quantize_weight_is_dynamic_quant_of_each_channel(every_width, dtype, layout, shape):
    weight = torch.randn(shape).to(dtype)
    y, scale = moe.quantize_weight(layout(weight))
    by_row, row_scale = moe.dynamic_quant(weight.mT)
    assert y.is_contiguous()
    assert_same_bytes([y, scale], [by_row.mT, row_scale])
