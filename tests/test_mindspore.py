import inspect
import re

import mindspore as ms
import numpy as np
import pytest
import torch
from examples import EXAMPLES
from mindspore_support import Network, converted, in_mode, prepared, to_mindspore, to_torch
from support import FLOATS, assert_same_bytes, k_contiguous, run_python
from test_errors import STATIC, VALUES, cases, pattern

import moefuse
import moefuse.mindspore as moe
import moefuse.torch as torch_moe

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
every_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))
every_mode = pytest.mark.parametrize("mode", ["pynative", "graph", "jit"])


def assert_same_as_torch(actual, expected):
    actual, expected = (side if isinstance(side, (tuple, list)) else [side] for side in (actual, expected))
    wanted = [out.view(torch.uint8) if out.dtype == torch.float8_e8m0fnu else out for out in expected]
    assert_same_bytes([to_torch(out) for out in actual], wanted)


def test_the_functions_are_those_for_torch():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert moe.__all__ == torch_moe.__all__
    for name in moe.__all__:
        assert parameters(getattr(moe, name)) == parameters(getattr(torch_moe, name))


@every_example
@every_mode
@pytest.mark.parametrize("tokens", [11, 0])
def test_the_same_bytes_as_torch(example, mode, tokens):
    tensors = example.tensors(tokens)
    network, inputs = prepared(example.name, {**example.options, **tensors})
    assert_same_as_torch(in_mode(mode, network)(*inputs), example(**tensors))


@every_example
@pytest.mark.parametrize("mode", ["graph", "jit"])
def test_a_dynamic_token_dimension(example, mode):
    batches = [example.tensors(tokens) for tokens in (11, 70, 1, 6)]
    networks, inputs = zip(*(prepared(example.name, {**example.options, **batch}) for batch in batches), strict=True)
    dynamic = [
        a if a.shape == b.shape else ms.Tensor(shape=[None, *a.shape[1:]], dtype=a.dtype)
        for a, b in zip(*inputs[:2], strict=True)
    ]
    run = in_mode(mode, networks[0], dynamic)
    for batch, tensors in zip(batches, inputs, strict=True):
        assert_same_as_torch(run(*tensors), example(**batch))
    assert mode == "jit" or len(networks[0].compile_cache) == 1


@every_mode
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("as_given", [list, torch.tensor])
@pytest.mark.parametrize(("group_list", "kind"), [([0, 3, 3, 9], 0), ([2, 0, 7, 0], 1)])
def test_a_tensor_per_group(mode, dtype, as_given, group_list, kind):
    x, weight = torch.randn(9, 5).to(dtype), torch.randn(4, 5, 7).to(dtype)
    given = {"x": x, "weight": weight, "bias": None, "group_list": as_given(group_list), "group_list_type": kind}
    network, inputs = prepared("grouped_matmul", given)
    assert_same_as_torch(in_mode(mode, network)(*inputs), torch_moe.grouped_matmul(**given))


@every_mode
@pytest.mark.parametrize(
    ("dst_type", "code", "quant_mode"), [(ms.float8_e5m2, 291, 0), (ms.float8_e4m3fn, 292, 1), (ms.hifloat8, 290, 3)]
)
def test_mindspore_dtypes_as_dst_type_and_back_through_dequantize(mode, dst_type, code, quant_mode):
    class RoundTrip(ms.nn.Cell):
        def construct(self, x):
            y, y_scale, _ = moe.swiglu_group_quant(x, dst_type=dst_type, quant_mode=quant_mode, round_scale=True)
            return y, moe.dequantize(y, y_scale, dst_type=dst_type, quant_mode=quant_mode)

    x, options = torch.randn(3, 256), {"dst_type": code, "quant_mode": quant_mode}
    y, y_scale, _ = torch_moe.swiglu_group_quant(x, round_scale=True, **options)
    actual = in_mode(mode, RoundTrip())(to_mindspore(x))
    assert actual[0].dtype == dst_type
    assert_same_as_torch(actual, [y, torch_moe.dequantize(y, y_scale, **options)])


@pytest.mark.parametrize("name", ["grouped_matmul", "quant_gmm", "swiglu_quant", "up"])
def test_views(name):
    example = EXAMPLES[name]
    tensors = example.tensors(9)
    given = converted(tensors)
    given["weight"] = to_mindspore(k_contiguous(tensors["weight"]).mT).swapaxes(1, 2)
    given["x"] = to_mindspore(tensors["x"].repeat(1, 2))[:, tensors["x"].shape[1] :]
    last = list(tensors)[-1]
    given[last] = to_mindspore(torch.cat([tensors[last] * 0, tensors[last]]))[len(tensors[last]) :]
    assert_same_as_torch(getattr(moe, example.name)(**given, **converted(example.options)), example(**tensors))


@every_mode
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("transposed", "has_bias"), [(False, True), (True, False)])
def test_grouped_matmuls_bprop_gives_torchs_gradients(mode, dtype, transposed, has_bias):
    shapes = [(9, 5), (3, 7, 5) if transposed else (3, 5, 7), *[(3, 7)] * has_bias]
    leaves = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    options = {"group_list": [4, 0, 5], "split_item": 2, "transpose_weight": transposed, "group_list_type": 1}
    y = torch_moe.grouped_matmul(*leaves, *[None] * (not has_bias), **options)
    grad = torch.randn_like(y)
    network = Network("grouped_matmul", ["x", "weight", "bias"], options if has_bias else {**options, "bias": None})

    class Gradients(ms.nn.Cell):
        def construct(self, *tensors):
            return ms.ops.GradOperation(get_all=True, sens_param=True)(network)(*tensors)

    actual = in_mode(mode, Gradients())(*map(to_mindspore, [*leaves, grad]))
    assert_same_as_torch(actual, torch.autograd.grad(y, leaves, grad))


def test_the_gradient_of_a_transposed_view_through_the_split():
    x, stored = torch.randn(9, 5), torch.randn(2, 7, 5, requires_grad=True)
    torch_moe.grouped_matmul(x, stored.mT, None, [4, 9])[1].sum().backward()

    def loss(weight):
        return moe.grouped_matmul(to_mindspore(x), weight.swapaxes(1, 2), None, [4, 9])[1].sum()

    assert_same_as_torch(ms.grad(loss)(to_mindspore(stored)), stored.grad)


@every_mode
def test_other_gradients_are_zero_if_quantised_and_else_refused(mode):
    def gradient(name):
        network, inputs = prepared(EXAMPLES[name].name, {**EXAMPLES[name].options, **EXAMPLES[name].tensors(4)})

        class Gradient(ms.nn.Cell):
            def construct(self, *tensors):
                return ms.ops.GradOperation(get_all=True)(network)(*tensors)[0]

        return in_mode(mode, Gradient())(*inputs).asnumpy()

    assert not gradient("dynamic_quant").any()
    with pytest.raises(NotImplementedError, match="grouped_matmul_with_routing has no gradient in MindSpore"):
        gradient("up")


@cases([row for row in STATIC + VALUES if "meta" not in row[2]])
@pytest.mark.parametrize("mode", ["pynative", "graph"])
def test_mistakes_get_torchs_messages_before_anything_runs(mode, name, changes, message):
    example = EXAMPLES[name]
    given = {**example.options, **example.tensors(8), **changes}
    if {"ecounts", "indices"} & set(changes):
        given |= {key: np.asarray(given[key]).tolist() for key in ("ecounts", "indices")}
    network, inputs = prepared(example.name, given)
    with pytest.raises(moefuse.ArgumentError, match=pattern(name, message.replace("torch.int8", "Int8"))):
        network(*inputs) if mode == "pynative" else in_mode(mode, network.compile)(*inputs)


@every_mode
def test_a_bad_group_list_tensor_raises_and_the_process_goes_on(mode):
    example = EXAMPLES["swiglu_quant"]
    tensors = example.tensors(8)
    network, inputs = prepared(example.name, {**example.options, **tensors, "group_list": torch.tensor([1, 2, 3, 99])})
    error = moefuse.ArgumentError if mode == "pynative" else RuntimeError
    with pytest.raises(error, match="grouped_matmul_swiglu_quant: group_list ends at 99; expected at most 8"):
        in_mode(mode, network)(*inputs)[0].asnumpy()
    network, inputs = prepared(example.name, {**example.options, **tensors})
    assert_same_as_torch(in_mode(mode, network)(*inputs), example(**tensors))


def test_sizes_that_are_unknown_at_compile_time_are_checked_when_they_come():
    example = EXAMPLES["swiglu_quant"]
    tensors = example.tensors(8)
    network, inputs = prepared(example.name, {**example.options, **tensors, "x_scale": torch.ones(7)})
    dynamic = [ms.Tensor(shape=[None, *t.shape[1:]], dtype=t.dtype) if len(t) > 4 else t for t in inputs]
    with pytest.raises(RuntimeError, match=re.escape("x_scale has shape [7]; expected [M] = [8]")):
        in_mode("graph", network, dynamic)(*inputs)[0].asnumpy()


def test_the_portable_back_end_is_refused():
    with moefuse.use_backend("portable"), pytest.raises(NotImplementedError, match="no MindSpore kernels"):
        moe.dynamic_quant(ms.Tensor([1.0]))


def test_torch_alone_needs_neither_mindspore_nor_a_compiler(tmp_path):
    code = """
        import sys
        sys.modules["mindspore"] = None
        import torch, moefuse.torch as moe
        assert moe.dynamic_quant(torch.ones(2))[0].tolist() == [127, 127]
    """
    run_python(code, PATH="", MOEFUSE_CACHE_DIR=tmp_path)


def test_without_a_compiler_the_import_says_so(tmp_path):
    code = """
        import os, mindspore
        os.environ["PATH"] = ""
        try:
            import moefuse.mindspore
        except ImportError as error:
            print(error)
    """
    assert "needs g++" in run_python(code, MOEFUSE_CACHE_DIR=tmp_path)


def test_pynative_calls_are_ordered_with_mindspores_own_and_with_lazy_parameters():
    weight = ms.Parameter(ms.common.initializer.initializer("ones", (1, 512, 512), ms.float32))
    x = ms.ops.zeros((64, 512))

    @ms.jit
    def slowly_the_same(x):
        return moe.grouped_matmul(x, weight, None, [64], 2) / 512

    for step in range(1, 20):
        x += 1
        assert (
            moe.grouped_matmul(
                (slowly_the_same if step % 2 else ms.ops.abs)(x @ ms.ops.eye(512)), weight, None, [64], 2
            )
            + 1
        ).asnumpy().min() == 512 * step + 1


@every_example
def test_the_custom_primitive_gives_the_same_bytes_while_pynative_records_gradients(example):
    tensors, results = example.tensors(11), []
    network, inputs = prepared(example.name, {**example.options, **tensors})

    def recorded(other):
        results.append(network(*inputs))
        return other * 2

    ms.grad(recorded)(ms.Tensor(1.0))
    assert_same_as_torch(results[0], example(**tensors))


def test_lazy_tensors_are_filled_and_symbolic_ones_refused():
    for wrap in (lambda tensor: tensor, ms.Parameter):
        lazy = wrap(ms.common.initializer.initializer("ones", (2, 3), ms.float32))
        assert (moe.dynamic_quant(lazy)[0].asnumpy() == 127).all()
    with pytest.raises(ValueError, match="need real tensors"):
        moe.dynamic_quant(ms.Tensor(shape=[None, 3], dtype=ms.float32))


def test_results_are_ordinary_tensors():
    y, scale = moe.dynamic_quant(ms.Tensor([[1.0, -2.0]]))
    held = ms.Parameter(scale)

    def back(y):
        return y * held

    for result in (back(y), ms.jit(back)(y), y.copy() * scale):
        np.testing.assert_allclose(result.asnumpy(), [[1, -2]], rtol=0.01)
