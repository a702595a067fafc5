"""What holds for every operator."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from examples import EXAMPLES
from support import assert_same_bytes, int8, k_contiguous, outputs, raw, scales, totals
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import moefuse
import moefuse.torch as moe
from moefuse.kernels.cpu import threads

every_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))


def changed(tensors, change):
    return {
        name: tensor if tensor is None or not tensor.numel() else change(tensor) for name, tensor in tensors.items()
    }


def spread_out(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def inside_larger(tensor):
    larger = torch.zeros([size + 3 for size in tensor.shape], dtype=tensor.dtype)
    return larger[tuple(slice(1, size + 1) for size in tensor.shape)].copy_(tensor)


def reversed_dims(tensor):
    order = tuple(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def last_two_swapped(tensor):
    return k_contiguous(tensor) if tensor.dim() > 1 else tensor


@every_example
@pytest.mark.parametrize("view", [spread_out, inside_larger, reversed_dims, last_two_swapped])
def test_views_give_the_same_bytes_and_inputs_stay_as_they_are(every_backend, example, view):
    tensors = example.tensors(21)
    views = changed(tensors, view)
    results = outputs(example(**views))
    assert_same_bytes(results, outputs(example(**tensors)))
    assert all(result.is_contiguous() for result in results)
    assert all(torch.equal(raw(views[name]), raw(tensor)) for name, tensor in tensors.items() if tensor is not None)


def test_expanded_and_lazily_negated_inputs(every_backend):
    x, weight = torch.randn(9, 5), torch.randn(1, 5, 7).expand(2, 5, 7)
    expected = moe.grouped_matmul(x, weight.contiguous(), None, [2, 9], 2)
    assert_same_bytes(moe.grouped_matmul(torch._neg_view(-x), weight, None, [2, 9], 2), expected)


@every_example
def test_no_tokens(example):
    tensors = example.tensors(0)
    with moefuse.use_backend("portable"):
        expected = outputs(example(**tensors))
    assert_same_bytes(outputs(example(**tensors)), expected)
    assert any(out.numel() == 0 for out in expected)


@every_example
@pytest.mark.parametrize("openmp", [True, False])
def test_results_do_not_depend_on_the_threads(example, openmp, set_threads, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", None)
    tensors = example.tensors(1500)
    set_threads(1)
    expected = outputs(example(**tensors))
    for count in (2, 5):
        set_threads(count)
        assert_same_bytes(outputs(example(**tensors)), expected)


def test_kernels_follow_torchs_thread_count(set_threads, monkeypatch):
    teams, start = [], threads._openmp
    monkeypatch.setattr(threads, "_openmp", lambda *args: (teams.append(args[2]), start(*args)))
    tensors = EXAMPLES["grouped_matmul"].tensors(1500)
    for count in (3, 1, 2):
        set_threads(count)
        EXAMPLES["grouped_matmul"](**tensors)
    assert teams == [3, 2]


def test_calls_from_several_python_threads():
    calls = [(example, example.tensors(700)) for example in EXAMPLES.values()] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call[0](**call[1]), calls))
    for (example, tensors), result in zip(calls, results, strict=True):
        assert_same_bytes(outputs(result), outputs(example(**tensors)))


@every_example
def test_no_access_outside_the_tensors(example, guarded):
    tensors = example.tensors(13)
    assert_same_bytes(outputs(example(**changed(tensors, guarded))), outputs(example(**tensors)))


@pytest.mark.parametrize("rows", [1, 4, 11, 30])
@pytest.mark.parametrize("transposed", [False, True])
def test_no_access_outside_ragged_weights(every_kernel, guarded, rows, transposed):
    def place(weight):
        return guarded(weight.mT.contiguous()).mT if transposed else guarded(weight)

    ends = totals([rows, rows])
    for depth, columns in ((3, 1), (131, 67)):
        x, weight, scale = int8(2 * rows, depth), int8(2, depth, columns), scales(2, columns)
        expected = moe.npu_quant_gmm(x, weight, scale, group_list=ends)
        assert_same_bytes(moe.npu_quant_gmm(guarded(x), place(weight), guarded(scale), group_list=ends), expected)
        x, weight = x.bfloat16(), weight.bfloat16()
        expected = moe.grouped_matmul(x, weight, None, ends, 2)
        assert_same_bytes(moe.grouped_matmul(guarded(x), place(weight), None, ends, 2), expected)


def test_modes_and_the_profiler_see_the_torch_operator():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    x = torch.ones(2, 2)
    for mode in (Functions(), Dispatches()):
        with mode:
            moe.dynamic_quant(x)
    assert seen == [torch.ops.moefuse.dynamic_quant.default] * 2
    with torch.profiler.profile() as profile:
        moe.dynamic_quant(x)
    assert "moefuse::dynamic_quant" in [event.name for event in profile.events()]


@every_example
def test_meta_tensors_give_the_shapes(example):
    tensors = example.tensors(5)
    results = outputs(
        example(**{name: tensor if tensor is None else tensor.to("meta") for name, tensor in tensors.items()})
    )
    assert [(out.shape, out.dtype) for out in results] == [
        (out.shape, out.dtype) for out in outputs(example(**tensors))
    ]
