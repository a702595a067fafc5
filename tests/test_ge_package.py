"""The generated host code, compiled against a stand-in for GE's headers."""

import ctypes
import json
import math
import random
import re

import cann
import pytest
import torch
from examples import EXAMPLES, draw
from test_torchair import compile_and_run, fused_node

from moefuse.check.cases import CASES, bind
from moefuse.converters.mindspore.ascend import registration
from moefuse.converters.torchair.protobuf import attributes
from moefuse.graph_ops import DST_TYPES, OPERATORS, REQUIRED, ArgumentError, DType, TensorSpec
from moefuse.graph_ops.definition import MAX_RANK, UNKNOWN
from moefuse.graph_ops.dtypes import DTYPES
from moefuse.graph_ops.ge import placeholder_dtype
from moefuse.kernels.ascend import aclnn
from moefuse.kernels.ascend.project import project_files
from moefuse.kernels.portable.bridge import op_name

SOC = "ascend950"
SIZES = [0, 1, 2, 3, 16, 32, 33, 64, 128, 256, 512, 1025, 5120, 65536, 2**31, UNKNOWN, UNKNOWN]
VALUES = {
    int: [-2, -1, 0, 1, 2, 3, 4, 5, 10, 11, 32, 128, 65535, 65536],
    float: [-2.0, -1.0, 0.0, 0.5, 15.0, math.inf, math.nan],
    bool: [False, True],
    str: ["up", "down", "nd", "nz", "sorted", "expert_ids", "other"],
    DType: [None, *DTYPES],
}


def request(operator, specs, attrs):
    words = [operator.ge_type]
    for spec in specs:
        words += [spec.dtype.ge, spec.rank, *(-1 if size is UNKNOWN else size for size in spec.shape)] if spec else [-1]
    for attr, value in zip(operator.attrs, attrs, strict=True):
        if attr.holds_dtype:
            value = -1 if value is None else DST_TYPES.get(value, value).ge
        words.append(int(value) if attr.kind is bool else value)
    return " ".join(map(str, words))


def infer(operator, specs, attrs):
    return json.loads(cann.host(SOC).infer(request(operator, specs, attrs).encode()))


def by_python(operator, specs, attrs):
    try:
        outputs = operator.bind(specs, attrs).outputs
    except ArgumentError:
        return None
    return [[out.dtype.ge for out in outputs], [[-1 if n is UNKNOWN else n for n in out.shape] for out in outputs]]


def arguments_of(case, **sizes):
    call = bind(case.name, *case.arguments(draw(**sizes)))
    values, count = list(vars(call.args).values()), len(call.operator.inputs)
    return call.operator, values[:count], values[count:]


def mutate(chance, operator, specs, attrs):
    """Changes one thing, or one size wherever it occurs, which often keeps the call valid."""
    at, kind = chance.randrange(len(specs)), chance.randrange(7)
    shape, dtype = specs[at] or TensorSpec(
        (chance.choice(SIZES),), placeholder_dtype(operator, operator.parameters[at])
    )
    axis, size = chance.randrange(len(shape) + 1), chance.choice(SIZES)
    if kind < 2 and axis < len(shape):
        old = shape[axis]
        specs[:] = [s and s._replace(shape=tuple(size if n == old else n for n in s.shape)) for s in specs]
    elif kind == 2:
        specs[at] = TensorSpec((*shape[:axis], size, *shape[axis + chance.randrange(2) :])[:MAX_RANK], dtype)
    elif kind == 3:
        specs[at] = chance.choice([None, TensorSpec(shape[:axis], dtype), TensorSpec(shape, dtype)])
    elif kind == 4:
        specs[at] = TensorSpec(shape, chance.choice(DTYPES))
    elif attrs:
        attr = operator.attrs[at := chance.randrange(len(attrs))]
        attrs[at] = chance.choice(list(DST_TYPES) if attr.name == "dst_type" else VALUES[attr.kind])


def generated_calls(name, count):
    chance = random.Random(name)
    operator, valid_specs, valid_attrs = arguments_of(CASES[name], rows=6)
    for _ in range(count):
        specs, attrs = list(valid_specs), list(valid_attrs)
        for _ in range(chance.randrange(4)):
            mutate(chance, operator, specs, attrs)
        if not any(t.optional and spec and spec.shape == (0,) for t, spec in zip(operator.inputs, specs, strict=True)):
            yield operator, specs, attrs


@pytest.mark.parametrize("name", CASES)
def test_inference_agrees_with_the_python_rule(name):
    refused = 0
    for call in generated_calls(name, 1500):
        expected, inferred = by_python(*call), infer(*call)
        refused += expected is None
        # Without shapes, the inference of dtypes cannot see every fault.
        assert inferred == expected if expected else inferred[1] is None, request(*call)
    assert 100 < refused < 1400


def test_atbs_ranges_are_inferred_alike():
    operator, specs, attrs = arguments_of(CASES["up-nz"], rows=128, experts=128, depth=32, columns=32)
    attrs[-1], chance = True, random.Random(0)
    assert infer(operator, specs, attrs) == [[27], [[256, 32]]]
    for _ in range(1500):
        call = operator, list(specs), list(attrs)
        mutate(chance, *call)
        if all(spec is None or spec.shape != (0,) for spec in call[1]):
            assert infer(*call)[1] == (by_python(*call) or [None, None])[1]


@pytest.mark.parametrize("name", CASES)
def test_unknown_ranks_give_shapes_that_the_true_ones_fit(name):
    operator, specs, attrs = arguments_of(CASES[name], rows=6)
    dtypes, shapes = by_python(operator, specs, attrs)
    for hidden in (*([at] for at in range(len(specs))), range(len(specs))):
        vague = [spec._replace(shape=(-2,)) if spec and at in hidden else spec for at, spec in enumerate(specs)]
        inferred = infer(operator, vague, attrs)
        assert inferred[0] == dtypes
        for loose, true in zip(inferred[1], shapes, strict=True):
            assert loose == [-2] or all(size in (-1, real) for size, real in zip(loose, true, strict=True))


def test_an_unknown_rank_keeps_what_is_known():
    operator, (x, *rest), attrs = arguments_of(CASES["grouped_matmul"], rows=6)
    assert infer(operator, [x._replace(shape=(-2,)), *rest], attrs)[1] == [[-1, 48]]
    operator, (x, *rest), attrs = arguments_of(CASES["mx_e2m1"], rows=6)
    assert infer(operator, [x._replace(shape=(-2,)), *rest], attrs) == [[40, 37, 27], [[-2], [-2], [0]]]


@pytest.mark.parametrize("rows", [0, 6])
@pytest.mark.parametrize("name", CASES)
def test_an_input_of_shape_0_may_stand_for_an_absent_one(name, rows):
    operator, specs, attrs = arguments_of(CASES[name], rows=rows)
    pairs = zip(operator.inputs, specs, strict=True)
    filled = [spec or TensorSpec((0,), placeholder_dtype(operator, tensor.name)) for tensor, spec in pairs]
    assert infer(operator, filled, attrs) == by_python(operator, specs, attrs)


def test_a_refusal_has_the_python_rules_words(capfd):
    operator, (x, weight, *rest), attrs = arguments_of(CASES["grouped_matmul"], rows=6)
    infer(operator, [x._replace(shape=(UNKNOWN, 41)), weight, *rest], attrs)
    message = "grouped_matmul: weight has shape [4, 40, 48]; expected [E, K, N] = [4, 41, 48]\n"
    assert capfd.readouterr().err == message


_CTYPES = {"int64_t": ctypes.c_int64, "double": ctypes.c_double, "bool": ctypes.c_bool, "char *": ctypes.c_char_p}


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_the_op_def_mindspore_aclnn_and_torchair_agree(operator):
    op_def, info = cann.op_def(SOC, operator.ge_type), registration(operator)
    inputs, outputs, attrs = ([each["name"] for each in op_def[role]] for role in ("inputs", "outputs", "attrs"))
    assert op_def["soc"] == SOC

    assert [[each["name"] for each in info[role]] for role in ("inputs", "outputs", "attr")] == [inputs, outputs, attrs]
    assert [each["paramType"] == "optional" for each in info["inputs"]] == [e["optional"] for e in op_def["inputs"]]
    assert [each["type"] for each in info["attr"]] == [each["kind"] for each in op_def["attrs"]]

    declared = [_CTYPES[cann.C_TYPES[each["kind"]][0]] for each in op_def["attrs"]]
    pointers = [[ctypes.c_void_p] * len(names) for names in (inputs, outputs)]
    assert aclnn.argument_types(operator)[:-2] == [*pointers[0], *declared, *pointers[1]]

    op = getattr(torch.ops.moefuse, op_name(operator)).default
    schema = {argument.name: argument for argument in op._schema.arguments}
    assert list(schema) == inputs + attrs
    for attr, each in zip(operator.attrs, op_def["attrs"], strict=True):
        assert each["optional"] == schema[attr.name].has_default_value() == (attr.default is not REQUIRED)
        assert not each["optional"] or attr.from_ge(each["default"]) == schema[attr.name].default_value

    if operator.name == "grouped_matmul_split_k":
        node = fused_node(compile_and_run(lambda x, ends: op(x, x, ends), torch.ones(3, 2), torch.tensor([1, 3]))[1])
    else:
        example = next(each for each in EXAMPLES.values() if each.name == operator.name)
        node = fused_node(compile_and_run(lambda tensors: example(**tensors), example.tensors(5))[1])
    assert [[desc.name for desc in descs] for descs in (node.input_desc, node.output_desc)] == [inputs, outputs]
    kinds = {name: type(value).__name__ for name, value in attributes(node).items()}
    assert kinds == {each["name"]: each["kind"] for each in op_def["attrs"]}


def test_the_910b_has_no_low_bit_operators():
    added = set(re.findall(r"^OP_ADD\((\w+)\)", "".join(project_files("ascend910b").values()), re.MULTILINE))
    assert {operator.ge_type for operator in OPERATORS} - added == {"MoefuseSwigluGroupQuant", "MoefuseDequantize"}
