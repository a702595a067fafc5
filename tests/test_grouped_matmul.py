import numpy as np
import pytest
import reference
import torch
from support import COUNTS, FLOATS, assert_rounds_to, assert_same_bytes, k_contiguous, totals

import moefuse.torch as moe


def operands(dtype, depth, columns, counts=COUNTS):
    shapes = (sum(counts), depth), (len(counts), depth, columns), (len(counts), columns)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def check(y, x, weight, bias, counts):
    experts = reference.experts_of(counts)
    exact = reference.products(x, weight, experts) + (0 if bias is None else reference.f64(bias)[experts])
    assert y.dtype == x.dtype
    assert_rounds_to(y, exact, reference.summation_slack(x, weight, experts))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (7, 3), (64, 128), (517, 131), (1100, 70)])
def test_both_layouts_match_float64_and_each_other(every_kernel, dtype, depth, columns):
    x, weight, bias = operands(dtype, depth, columns)
    y = moe.grouped_matmul(x, weight, bias, totals(COUNTS), 2)
    check(y, x, weight, bias, COUNTS)
    assert_same_bytes(moe.grouped_matmul(x, weight.mT.contiguous(), bias, totals(COUNTS), 2, True), y)
    assert_same_bytes(moe.grouped_matmul(x, k_contiguous(weight), bias, totals(COUNTS), 2), y)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bias_dtype", [None, torch.float32])
def test_bias_is_optional_and_may_be_float32(every_backend, dtype, bias_dtype):
    x, weight, _ = operands(dtype, 40, 50)
    bias = bias_dtype and torch.randn(len(COUNTS), 50)
    check(moe.grouped_matmul(x, weight, bias, totals(COUNTS), 3), x, weight, bias, COUNTS)


@pytest.mark.parametrize("transposed", [False, True])
def test_more_columns_than_one_task_takes(transposed):
    counts = [2, 190, 9]
    x, weight, bias = operands(torch.bfloat16, 130, 9001, counts)
    y = moe.grouped_matmul(x, k_contiguous(weight) if transposed else weight, bias, totals(counts), 2)
    check(y, x, weight, bias, counts)


@pytest.mark.parametrize("counts", [[1] * 8, [2, 0, 4, 1, 3, 1, 0], [1, 9, 1], [300, 40, 0, 1], [260]])
def test_every_way_of_cutting_tasks_gives_the_same_bytes(set_threads, counts):
    x, weight, bias = operands(torch.float32, 300, 1500, counts)
    set_threads(1)
    alone = moe.grouped_matmul(x, weight, bias, totals(counts), 2)
    check(alone, x, weight, bias, counts)
    for threads in (2, 3, 4, 11):
        set_threads(threads)
        assert_same_bytes(moe.grouped_matmul(x, weight, bias, totals(counts), 2), alone)


@pytest.mark.parametrize("split_item", [0, 1, 2, 3])
@pytest.mark.parametrize("as_given", [list, tuple, np.array, torch.tensor, lambda v: torch.tensor(v).int()])
@pytest.mark.parametrize("group_list_type", [0, 1])
def test_split_item_and_forms_of_group_list(split_item, as_given, group_list_type):
    counts = [3, 0, 5]
    x, weight, bias = operands(torch.float16, 8, 6, counts)
    whole = moe.grouped_matmul(x, weight, bias, totals(counts), 2)
    groups = as_given(counts if group_list_type else totals(counts))
    y = moe.grouped_matmul(x, weight, bias, groups, split_item, group_list_type=group_list_type)
    assert isinstance(y, list if split_item < 2 else torch.Tensor)
    assert_same_bytes(y, whole.split(counts) if split_item < 2 else whole)
    if not isinstance(groups, np.ndarray):
        listed = torch.ops.moefuse.grouped_matmul(x, weight, bias, groups, split_item, group_list_type=group_list_type)
        assert_same_bytes(listed, y)


@pytest.mark.parametrize(("counts", "depth", "columns"), [([0, 0], 8, 6), ([2, 9], 0, 6), ([2, 9], 8, 0)])
def test_empty_sizes(every_backend, counts, depth, columns):
    x, weight, bias = operands(torch.float32, depth, columns, counts)
    check(moe.grouped_matmul(x, weight, bias, totals(counts), 2), x, weight, bias, counts)


@pytest.mark.parametrize("dtype", FLOATS)
def test_inf_and_nan_reach_only_their_own_rows_and_columns(every_kernel, dtype):
    x, weight, bias = operands(dtype, 37, 21)
    x[0, -1], x[20, 0], weight[3, -1, -1], weight[-1, -1, 0] = torch.inf, torch.nan, -torch.inf, torch.inf
    with np.errstate(invalid="ignore"):
        exact = reference.products(x, weight, reference.experts_of(COUNTS))
    for layout in (weight, k_contiguous(weight)):
        y = reference.f64(moe.grouped_matmul(x, layout, bias, totals(COUNTS), 2))
        np.testing.assert_array_equal(np.where(np.isfinite(y), 0, y), np.where(np.isfinite(exact), 0, exact))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_exactly_and_results_round_like_torch(every_width, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[~((values != 0) & (values.abs().float() < 2.0**-125))]  # the bf16 dot instruction flushes these
    one = torch.ones(1, 1, dtype=dtype)
    y = moe.grouped_matmul(one, values.view(1, 1, -1), None, [1], 2)
    torch.testing.assert_close(y[0], values, rtol=0, atol=0, equal_nan=True)

    finite = values[values.isfinite()].float().unique()
    ties = finite[:-1] / 2 + finite[1:] / 2
    sums = torch.cat([ties, ties.nextafter(finite[1:]), ties.nextafter(finite[:-1]), torch.tensor([65520.0, -3.4e38])])
    y = moe.grouped_matmul(one, torch.zeros(1, 1, len(sums), dtype=dtype), sums[None], [1], 2)
    assert torch.equal(y[0], sums.to(dtype))
