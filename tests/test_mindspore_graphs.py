"""What MindSpore's compiler makes of the operators, and what survives an export."""

import re

import mindspore as ms
import numpy as np
import pytest
from mindspore_support import in_mode
from support import ROOT, run_python

import moefuse.mindspore as moe
from moefuse.converters.mindspore import signature
from moefuse.kernels.cpu.gemm import Gemm

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

SAMPLE_LAYER = f"""
    import sys
    sys.modules["torch"] = None  # any import of it fails
    sys.path.insert(0, {str(ROOT / "samples")!r})
    import mindspore as ms, numpy as np, mindspore_moe

    def draw(*shape):
        return np.random.default_rng(0).normal(size=shape).astype(np.float32)

    layer = mindspore_moe.MoELayer(draw(16, 4), draw(4, 16, 24), draw(4, 12, 16), top_k=2)
"""


def test_the_sample_runs_without_torch():
    errors = re.findall(r"error (.*)%", run_python(SAMPLE_LAYER + "    mindspore_moe.main()"))
    assert len(errors) == 3 and all(float(error) < 3 for error in errors)


def test_the_compiled_graph_has_one_node_per_operator(tmp_path):
    code = SAMPLE_LAYER + "    ms.set_context(mode=ms.GRAPH_MODE); layer(ms.Tensor(draw(5, 16))).asnumpy()"
    run_python(code, MS_DEV_SAVE_GRAPHS=1, MS_DEV_SAVE_GRAPHS_PATH=tmp_path)
    (final,) = tmp_path.rglob("*_validate_*.ir")
    assert re.findall(r'= Custom\(.*reg_op_name: "(\w+)"', final.read_text()) == [
        "MoefuseRoute",
        "MoefuseDynamicQuant",
        "MoefuseGroupedMatmulSwigluQuant",
        "MoefuseGroupedMatmulWithRouting",
    ]


@pytest.mark.parametrize(("declared", "batches"), [(5, [5]), (None, [5, 33, 1])], ids=["static", "dynamic"])
def test_mindir_runs_in_another_process(declared, batches):
    run_python(f"""{SAMPLE_LAYER}
    for tokens in {batches}:
        np.savez(f"{{tokens}}.npz", x=draw(tokens, 16), y=layer(ms.Tensor(draw(tokens, 16))).asnumpy())
    example = ms.Tensor(draw(5, 16)) if {declared} else ms.Tensor(shape=[None, 16], dtype=ms.float32)
    ms.export(layer, example, file_name="layer", file_format="MINDIR")
    """)
    run_python(f"""
    import mindspore as ms, numpy as np, moefuse.mindspore
    ms.set_context(mode=ms.GRAPH_MODE)
    layer = ms.nn.GraphCell(ms.load("layer.mindir"))
    for tokens in {batches}:
        saved = np.load(f"{{tokens}}.npz")
        assert saved["y"].any() and np.array_equal(layer(ms.Tensor(saved["x"])).asnumpy(), saved["y"])
    """)


def test_signatures_of_version_1_stay_readable():
    stored = (
        b'{"version": 1, "operator": "npu_quant_gmm", "inputs": {"x": "int8", "weight": "int8", "scale": "bfloat16", '
        b'"group_list": "int64"}, "attrs": {"output_dtype": "bfloat16", "act_type": 5}, "outputs": ["bfloat16"]}'
    )
    call = signature.decode(stored).bind([(-1, 4), (2, 4, 6), (2, 6), (2,)])
    assert (str(call.outputs), call.args.act_type) == ("(TensorSpec(shape=(?, 6), dtype=bfloat16),)", 5)
    with pytest.raises(ValueError, match="exported with a newer moefuse"):
        signature.decode(stored.replace(b'"version": 1', b'"version": 2'))


@pytest.mark.parametrize(
    ("mode", "transposed"), [("pynative", False), ("pynative", True), ("graph", False), ("jit", False)]
)
def test_the_kernel_reads_the_parameter_where_it_lies(mode, transposed, monkeypatch):
    seen, launch = [], Gemm.__call__
    monkeypatch.setattr(Gemm, "__call__", lambda *args: (seen.append(args[3]), launch(*args)))

    class Layer(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight = ms.Parameter(ms.Tensor(np.ones((2, 64, 64), np.int8)), requires_grad=False)
            self.scale = ms.Tensor(np.ones((2, 64), np.float32))

        def construct(self, x):
            weight = self.weight.swapaxes(1, 2) if transposed else self.weight
            return moe.npu_quant_gmm(x, weight, self.scale, group_list=[1, 3])

    layer = Layer()
    run = in_mode(mode, layer)
    for _ in range(2):
        assert (run(ms.Tensor(np.ones((3, 64), np.int8))).asnumpy() == 64).all()
    assert seen == [layer.weight.data_ptr()] * 2


def test_a_gradient_as_a_processs_first_call():
    run_python("""
        import mindspore as ms, numpy as np, moefuse.mindspore as moe
        x, weight, bias = (ms.Tensor(np.ones(shape, np.float32)) for shape in [(4, 8), (2, 8, 1), (2, 1)])
        grad = ms.grad(lambda bias: moe.grouped_matmul(x, weight, bias, [1, 4], 2))(bias)
        assert grad.asnumpy().tolist() == [[1], [3]]
    """)
