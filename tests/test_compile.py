import pytest
import torch
from examples import EXAMPLES, EXPERTS
from support import assert_same_bytes
from torch._dynamo.testing import CompileCounterWithBackend

import moefuse.torch as moe
from moefuse.graph_ops import OPERATORS
from moefuse.kernels.portable.bridge import op_name
from moefuse.torchair import get_backend, record_graphs

every_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))
every_compiler = pytest.mark.parametrize("compiler", ["inductor", "torchair"])
GE_TYPES = {operator.name: operator.ge_type for operator in OPERATORS}


def backend(compiler):
    return get_backend() if compiler == "torchair" else compiler


def test_the_examples_cover_every_public_operator():
    assert {example.name for example in EXAMPLES.values()} | {"moe_ffn"} == set(moe.__all__)


@every_example
@every_compiler
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_calls_give_eagers_bytes_from_one_graph(example, compiler, dynamic):
    counter = CompileCounterWithBackend(backend(compiler))
    compiled = torch.compile(lambda tensors: example(**tensors), backend=counter, fullgraph=True, dynamic=dynamic)
    compilations = set()
    with record_graphs() as graphs:
        for tokens in (11, 70, 6) if dynamic else (11, 11):
            tensors = example.tensors(tokens)
            actual, expected = compiled(tensors), example(**tensors)
            if compiler == "torchair" and example.options.get("dst_type") == 296:
                expected = (expected[0].view(torch.float4_e2m1fn_x2), *expected[1:])
            assert_same_bytes(actual, expected)
            compilations.add(counter.frame_count)
    assert len(compilations) == 1, "a later call compiled again"
    if compiler == "torchair":
        (graph,) = graphs
        assert [node.type for node in graph.op if node.type.startswith("Moefuse")] == [GE_TYPES[example.name]]


@every_example
@every_compiler
@pytest.mark.parametrize("tokens", [0, 1])
def test_batches_of_no_token_and_of_one(example, compiler, tokens):
    tensors = example.tensors(tokens)
    actual = torch.compile(lambda tensors: example(**tensors), backend=backend(compiler), fullgraph=True)(tensors)
    expected = example(**tensors)
    if example.options.get("dst_type") == 296:
        actual = (actual[0].view(torch.uint8), *actual[1:])
    assert_same_bytes(actual, expected)


@every_compiler
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("split_item", [0, 2])
def test_a_python_group_list(compiler, dynamic, split_item):
    compiled = torch.compile(moe.grouped_matmul, backend=backend(compiler), fullgraph=True, dynamic=dynamic)
    weight = torch.randn(3, 5, 7)
    for ends in ([2, 2, 9], [3, 6, 13]):
        x = torch.randn(ends[-1], 5)
        assert_same_bytes(
            compiled(x, weight, None, ends, split_item), moe.grouped_matmul(x, weight, None, ends, split_item)
        )


def test_splitting_by_a_tensor_compiles_with_inductor_and_is_explained_for_torchair():
    tensors = EXAMPLES["grouped_matmul"].tensors(9)
    assert_same_bytes(torch.compile(moe.grouped_matmul, fullgraph=True)(**tensors), moe.grouped_matmul(**tensors))
    with pytest.raises(Exception, match=r"grouped_matmul: split_item .* 2 or 3 inside a GE graph"):
        torch.compile(moe.grouped_matmul, backend=get_backend(), fullgraph=True)(**tensors)


@every_compiler
def test_transposed_views_of_weights(compiler):
    def layer(x, weight, group_list):
        return moe.grouped_matmul(x, weight.mT, None, group_list, 2), moe.grouped_matmul(
            x, outside, None, group_list, 2
        )

    x, weight, group_list = torch.randn(20, 300), torch.randn(2, 7, 300), torch.tensor([3, 20])
    outside = weight.mT
    assert_same_bytes(
        torch.compile(layer, backend=backend(compiler), fullgraph=True)(x, weight, group_list),
        layer(x, weight, group_list),
    )


@every_compiler
@pytest.mark.parametrize("name", ["mx_fp8", "mx_e2m1", "mx_e1m2", "hifloat8-dynamic"])
def test_low_bit_results_feed_later_nodes(compiler, name):
    example = EXAMPLES[name]
    options = {key: example.options[key] for key in ("dst_type", "quant_mode")}

    def round_trip(tensors):
        y, y_scale, _ = example(**tensors)
        return moe.dequantize(y, y_scale, **options), y.float()

    tensors = example.tensors(5)
    assert_same_bytes(
        torch.compile(round_trip, backend=backend(compiler), fullgraph=True)(tensors), round_trip(tensors)
    )


@every_compiler
@pytest.mark.parametrize("name", ["grouped_matmul", "grouped_matmul-transposed", "up", "down", "hifloat8-static"])
def test_compiled_gradients(compiler, name):
    example = EXAMPLES[name]
    tensors = example.tensors(11)
    leaves = [tensors[key].requires_grad_() for key in ("x", "weight", "bias") if tensors.get(key) is not None]

    def last_output(tensors):
        result = example(**tensors)
        return result[-1] if isinstance(result, tuple) else result

    expected = last_output(tensors)
    grad = torch.randn_like(expected)
    actual = torch.compile(last_output, backend=backend(compiler), fullgraph=True)(tensors)
    torch.testing.assert_close(torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, leaves, grad))


def schema_arguments(example, tensors):
    operator = next(operator for operator in OPERATORS if operator.name == example.name)
    given = {**tensors, **example.options}
    values = tuple(
        given.get(name, default) for name, default in zip(operator.parameters, operator.defaults, strict=True)
    )
    return getattr(torch.ops.moefuse, op_name(operator)).default, values


@every_example
def test_opcheck(example):
    tensors = example.tensors(9)
    for name in {"y", "y_scale"} & set(tensors):
        if tensors[name].itemsize == 1:  # opcheck cannot compare float8 inputs
            tensors[name] = tensors[name].view(torch.uint8)
    op, arguments = schema_arguments(example, tensors)
    torch.library.opcheck(op, arguments)
    for tensor in tensors.values():
        if tensor is not None and tensor.is_floating_point():
            tensor.requires_grad_()
    # Nor can it add a uint8 output to a float one for a loss. test_compiled_gradients covers that case.
    only = {"test_utils": "test_autograd_registration"} if example.options.get("output_origin") else {}
    torch.library.opcheck(op, arguments, **only)


def test_opcheck_of_the_operators_without_a_public_function():
    x, weight = torch.randn(9, 5, requires_grad=True), torch.randn(EXPERTS, 5, 7, requires_grad=True)
    ends, other = [2, 2, 5, 9], torch.randn(9, 3, requires_grad=True)
    torch.library.opcheck(torch.ops.moefuse.grouped_matmul_split_k.default, (x, other, torch.tensor([1, 4])))
    torch.library.opcheck(torch.ops.moefuse.grouped_matmul.default, (x, weight, None, torch.tensor(ends), 2))
    torch.library.opcheck(torch.ops.moefuse.grouped_matmul.List, (x, weight, None, ends))
