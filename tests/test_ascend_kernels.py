"""What is particular to the Ascend kernels. The operators' own tests run them too, on both simulated chips."""

import numpy as np
import pytest
import reference
import torch
from examples import EXAMPLES
from on_simulator import balance, launch
from support import assert_rounds_to, assert_same_bytes, int8, outputs, scales, totals

import moefuse
import moefuse.torch as moe
from moefuse.demo import MoELayer
from moefuse.graph_ops import BY_NAME, TensorSpec, dtypes
from moefuse.kernels import ascend, simulator
from moefuse.torchair import get_backend

every_chip = pytest.mark.parametrize("chip", simulator.CHIPS)
SKEWED = [0, 700, 1, 0, 129, 17, 0, 40]


def test_the_910b_refuses_low_bit_formats():
    with moefuse.use_backend("sim-910b"), pytest.raises(NotImplementedError, match="no kernel for the ascend910b"):
        moe.swiglu_group_quant(torch.ones(1, 256))


@pytest.mark.parametrize("soc", ascend.SOCS)
def test_the_kernels_do_not_know_the_simulator(soc):
    for text in ascend.kernel_sources(soc).values():
        assert "sim::" not in text
        assert {line for line in text.splitlines() if line.startswith("#if")} <= {"#if __NPU_ARCH__ == 3510"}


@every_chip
@pytest.mark.parametrize("example", EXAMPLES.values(), ids=list(EXAMPLES))
def test_no_tokens(chip, example):
    tensors = example.tensors(0)
    with moefuse.use_backend(chip):
        results = outputs(example(**tensors))
    assert_same_bytes(results, outputs(example(**tensors)))


@every_chip
def test_many_tiles_keep_every_core_busy_and_even(chip):
    x, weight, scale = int8(sum(SKEWED), 1100), int8(8, 1100, 2090), scales(8, 2090)
    (y,), cores, _ = launch(chip, "npu_quant_gmm_v2", x=x, weight=weight, scale=scale, group_list=torch.tensor(SKEWED))
    assert_same_bytes(y, moe.npu_quant_gmm_v2(x, weight, scale, group_list=SKEWED))
    assert len(cores) == 3 * simulator.CHIPS[chip].cube_cores and all(core.moved["M"] for core in cores if core.cube)
    assert balance(cores) < 1.15


@every_chip
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_split_k(chip, dtype):
    counts = [0, 300, 1, 37]
    x, other = torch.randn(340, 150).to(dtype), torch.randn(340, 270).to(dtype)
    with moefuse.use_backend(chip):
        y = torch.ops.moefuse.grouped_matmul_split_k(x, other, torch.tensor(counts), 1)
    parts = zip(*(np.split(reference.f64(side), totals(counts))[:-1] for side in (x, other)), strict=True)
    assert_rounds_to(y, np.stack([left.T @ right for left, right in parts]), 1e-4)


@every_chip
@pytest.mark.parametrize("transposed", [False, True])
def test_each_weight_byte_is_read_once_and_empty_experts_never(chip, transposed):
    counts, weight = torch.tensor([128, 0, 1, 77]), torch.randn(4, 600, 600).half()
    options = {"transpose_weight": transposed, "group_list_type": 1}
    *_, reads = launch(
        chip, "grouped_matmul", x=torch.randn(206, 600).half(), weight=weight, group_list=counts, **options
    )
    assert (reads["weight"].reshape(4, -1) == [[1], [0], [1], [1]]).all()


@pytest.mark.parametrize(("mode", "times"), [(0, 1), (1, 1), (2, 1), (3, 2)])
def test_swiglu_reads_its_input_once_or_twice(mode, times):
    options = {"quant_mode": mode, "round_scale": True, "scale": torch.ones(1)}
    *_, reads = launch("sim-950", "swiglu_group_quant", x=torch.randn(70, 8448).half(), **options)
    assert (reads["x"] == times).all()


HOSTILE = [[-5, 3, 2**62, 1], [2**63 - 1] * 4, [-(2**63)] * 4, [9, 2, 7, 3]]


@every_chip
@pytest.mark.parametrize("values", HOSTILE)
@pytest.mark.parametrize(
    "name", ["grouped_matmul", "swiglu_quant", "quant_gmm-bf16", "hifloat8-static", "up", "down-w8a8"]
)
def test_hostile_lists_are_clamped_on_the_device(chip, name, values):
    """The result is that of the nearest valid list. The simulator would stop any access out of bounds."""
    example, rows = EXAMPLES[name], 16 if name in ("up", "down-w8a8") else 8
    tensors = example.tensors(8)
    (key,) = tensors.keys() & {"group_list", "group_index", "ecounts"}
    counts, ends = name in ("quant_gmm-bf16", "hifloat8-static"), [0]
    for value in values:
        ends.append(min(max(value + ends[-1] * counts, ends[-1]), rows))
    options = {option: value for option, value in example.options.items() if option != "split_item"}
    given, clamped = (
        launch(chip, example.name, **{**tensors, key: torch.tensor(each)}, **options)[0]
        for each in (values, np.diff(ends) if counts else ends[1:])
    )
    assert_same_bytes(given, clamped)


@every_chip
@pytest.mark.parametrize("name", ["up", "up-nz", "down", "down-w8a8", "route"])
def test_hostile_indices_are_clamped_on_the_device(chip, name):
    example = EXAMPLES[name]
    tensors, key = example.tensors(8), "topk_ids" if name == "route" else "indices"
    top = {"route": 4, "up-nz": 3, "down": 3}.get(name, 7)
    wild = torch.randint(-3, 12, tensors[key].shape) * torch.tensor([1, 10**8]).repeat(8).view_as(tensors[key])
    given, clamped = (
        launch(chip, example.name, **{**tensors, key: each}, **example.options)[0]
        for each in (wild, wild.clamp(0, top))
    )
    assert_same_bytes(given, clamped)


def tile(chip, name, *shapes, dtype=dtypes.INT8, **attrs):
    operator = BY_NAME[name]
    specs = [shape and (shape if isinstance(shape, TensorSpec) else TensorSpec(shape, dtype)) for shape in shapes]
    call = operator.bind(specs, [attrs.get(attr.name, attr.default) for attr in operator.attrs])
    return simulator.workspace_size(call, simulator.CHIPS[chip])


@every_chip
def test_tiling_at_the_stated_limits(chip):
    def matmul(rows, depth, columns, experts=1024):
        scale, groups = TensorSpec((experts, columns), dtypes.FLOAT32), TensorSpec((experts,), dtypes.INT64)
        return tile(chip, "npu_quant_gmm", (rows, depth), (experts, depth, columns), scale, None, None, None, groups)

    assert matmul(2**31 - 1, 65535, 2**28 - 1) == simulator.CHIPS[chip].cube_cores * 2 * 128 * 256 * 4
    assert tile(chip, "route", (2**31 - 1, 1), dtype=dtypes.INT32, num_experts=65535) == 0
    for sizes, what in (((2**31, 8, 8), "rows"), ((8, 8, 2**28), "columns")):
        with pytest.raises(moefuse.ArgumentError, match=f"npu_quant_gmm: {what}: .* allow at most"):
            matmul(*sizes)


@every_chip
def test_the_deepest_int8_sum_and_the_most_experts(chip):
    x, weight = torch.full((2, 65535), -128, dtype=torch.int8), torch.full((1, 65535, 3), -128, dtype=torch.int8)
    wide, counts = (
        (int8(700, 8), int8(1024, 8, 8), scales(1024, 8)),
        torch.randint(0, 1024, (700,)).bincount(minlength=1024),
    )
    with moefuse.use_backend(chip):
        assert moe.npu_quant_gmm(x, weight, torch.full((1, 3), 2.0**-16), group_list=[2]).eq(65535 / 4).all()
        y = moe.npu_quant_gmm_v2(*wide, group_list=counts)
    assert_same_bytes(y, moe.npu_quant_gmm_v2(*wide, group_list=counts))


@every_chip
def test_a_ge_graph_runs_on_the_simulator(chip, monkeypatch):
    layer = MoELayer(torch.randn(4, 64).half(), torch.randn(4, 96, 64), torch.randn(4, 64, 48) / 9, top_k=2)
    x, launched, run = torch.randn(9, 64).half(), [], simulator.launch.run
    monkeypatch.setattr(
        simulator.launch, "run", lambda call, *rest: (launched.append(call.operator.name), run(call, *rest))
    )
    with moefuse.use_backend(chip):
        y = torch.compile(layer, backend=get_backend(), fullgraph=True)(x)
    assert sorted(launched) == ["dynamic_quant", "grouped_matmul_swiglu_quant", "grouped_matmul_with_routing", "route"]
    assert (y - layer(x)).float().norm() < 1e-3 * y.float().norm()
