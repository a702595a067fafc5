import pytest
import torch
import torchair_blocks
from examples import EXAMPLES
from support import assert_same_bytes, run_python

import moefuse.torch as moe
from moefuse.converters.torchair.install import torchair_folder
from moefuse.converters.torchair.runner import HostGraph
from moefuse.demo import MoELayer
from moefuse.graph_ops import DST_TYPES
from moefuse.kernels.portable.bridge import torch_dtype
from moefuse.torchair import get_backend, record_graphs


def compile_and_run(function, *args, dynamic=False):
    with record_graphs() as graphs:
        result = torch.compile(function, backend=get_backend(), fullgraph=True, dynamic=dynamic)(*args)
    return result, graphs[0]


def fused_node(graph):
    (node,) = (node for node in graph.op if node.type.startswith("Moefuse"))
    return node


@pytest.mark.parametrize(
    ("code", "mode", "attribute", "descriptor", "scale_descriptor", "in_torch"),
    [
        (23, 0, 35, 34, 1, torch.float8_e5m2),
        (291, 1, 35, 34, 36, torch.float8_e5m2),
        (24, 1, 36, 35, 36, torch.float8_e4m3fn),
        (292, 0, 36, 35, 1, torch.float8_e4m3fn),
        (290, 3, 34, 33, 1, torch.uint8),
        (296, 1, 40, 39, 36, torch.float4_e2m1fn_x2),
        (297, 1, 41, 40, 36, torch.uint8),
    ],
)
def test_dtype_numbers_in_the_protobuf(code, mode, attribute, descriptor, scale_descriptor, in_torch):
    def call(x):
        return moe.swiglu_group_quant(x, dst_type=code, quant_mode=mode, round_scale=True)

    (y, _, _), graph = compile_and_run(call, torch.randn(3, 256).half())
    node = fused_node(graph)
    assert (node.type, node.attr["dst_type"].i, node.attr["quant_mode"].i) == (
        "MoefuseSwigluGroupQuant",
        attribute,
        mode,
    )
    assert [desc.dtype for desc in node.output_desc] == [descriptor, scale_descriptor, 2]
    assert [desc.name for desc in node.input_desc] == ["x", "weight", "group_index", "scale"]
    assert list(node.input)[1:] == ["", "", ""]
    assert y.dtype == in_torch
    assert (DST_TYPES[code].ge, DST_TYPES[code].acl) == (attribute, attribute)
    assert torch_dtype(DST_TYPES[code]) == (torch.uint8 if code == 296 else in_torch)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hifloat8-dynamic", {"dst_type": 34}),
        ("quant_gmm", {"output_dtype": -1, "act_type": 0}),
        ("quant_gmm-bf16", {"output_dtype": 27, "act_type": 2}),
        ("quant_gmm-int8", {"output_dtype": 2}),
        ("down-w8a8", {"out_dtype": 27, "top_k": 2}),
    ],
)
def test_integer_attributes(name, expected):
    node = fused_node(compile_and_run(lambda tensors: EXAMPLES[name](**tensors), EXAMPLES[name].tensors(5))[1])
    assert {key: node.attr[key].i for key in expected} == expected


def test_keyword_arguments_of_torch_ops_and_torchairs_own_backend():
    import torchair

    def model(x):
        return torch.ops.moefuse.swiglu_group_quant(x, dst_type=291, quant_mode=0, block_size=128)[:2]

    x = torch.randn(8, 512).half()
    assert_same_bytes(torch.compile(model, backend=torchair.get_npu_backend(), dynamic=False)(x), model(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_layer(dynamic):
    layer = MoELayer(*(torch.randn(shape).bfloat16() for shape in [(5, 24), (5, 40, 24), (5, 24, 20)]), top_k=2)
    compiled = torch.compile(layer, backend=get_backend(), fullgraph=True, dynamic=dynamic)
    with record_graphs() as graphs:
        for tokens in (9, 33, 7) if dynamic else (9, 9):
            x = torch.randn(tokens, 24).bfloat16()
            assert_same_bytes(compiled(x), layer(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("block", torchair_blocks.BLOCKS, ids=lambda block: block.__name__)
def test_ordinary_nodes_match_eager(block, dynamic):
    x, weight, rows = torch.randn(6, 16), torch.randn(8, 16), torch.randint(0, 6, (12,))
    actual, _ = compile_and_run(block, x, weight, rows, dynamic=dynamic)
    torch.testing.assert_close(actual, block(x, weight, rows))


def test_a_missing_node_type_is_named_before_anything_runs(monkeypatch):
    monkeypatch.delattr(HostGraph, "run")
    with pytest.raises(NotImplementedError, match="no kernel for these GE node types: Cos, Sin"):
        compile_and_run(lambda x: x.sin().cos() + 1, torch.ones(3))


def test_a_changed_input_is_written_back_and_outputs_share_no_memory():
    def update(x, y):
        x.mul_(2)
        return y.clone(), torch.tensor([1.0, 2.0])

    x, y = torch.ones(2), torch.ones(2)
    compiled = torch.compile(update, backend=get_backend(), fullgraph=True)
    for output in compiled(x, y):
        output.zero_()
    assert [output.tolist() for output in compiled(x, y)] == [[1, 1], [1, 2]] and x.tolist() == [4, 4]


def test_a_miswired_dtype_is_caught(monkeypatch):
    monkeypatch.setattr(
        "moefuse.converters.torchair.lowering.descriptor_dtype", lambda ge_dtype: ge_dtype
    )  # the other numbering
    with pytest.raises(RuntimeError, match=r"MoefuseSwigluGroupQuant\w* has output dtypes"):
        compile_and_run(lambda x: moe.swiglu_group_quant(x, dst_type=292)[1], torch.ones(2, 256))


def test_a_bad_group_list_raises_and_the_graph_still_works():
    example = EXAMPLES["grouped_matmul"]
    tensors, compiled = example.tensors(9), torch.compile(lambda tensors: example(**tensors), backend=get_backend())
    with pytest.raises(ValueError, match="grouped_matmul: group_list ends at 10"):
        compiled({**tensors, "group_list": tensors["group_list"] + 1})
    assert_same_bytes(compiled(tensors), example(**tensors))


def test_importing_keeps_signal_handlers_and_leaves_torch_npu_out():
    run_python("""
        import signal, sys
        signal.signal(signal.SIGTERM, mine := lambda *_: None)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import moefuse.torchair
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) is mine
        assert "torch_npu" not in sys.modules
    """)


def test_without_torchair_the_import_names_the_command(tmp_path):
    code = """
        try:
            import moefuse.torchair
        except ImportError as error:
            print(error)
    """
    assert "moefuse install-torchair" in run_python(code, MOEFUSE_DATA_DIR=tmp_path)


def test_with_torch_npu_nothing_is_replaced(tmp_path):
    """A stand-in torch_npu brings TorchAir with a native module of its own, as the real one does."""
    (tmp_path / "torchair").symlink_to(torchair_folder())
    (tmp_path / "torch_npu.py").write_text(
        "import sys, unittest.mock\n"
        "native = sys.modules['torchair.core._torchair'] = unittest.mock.MagicMock(TorchNpuGraphBase=object)\n"
        "del sys.modules[__name__]\n"
        "sys.modules[__name__] = unittest.mock.MagicMock(native=native, __version__='2.13.0', __spec__=__spec__)\n"
    )
    code = """
        import sys, torch, moefuse.torchair, torch_npu, torchair
        assert sys.modules["torchair.core._torchair"] is torch_npu.native
        assert torchair.core._backend.TorchNpuGraph.__mro__[1] is object
        assert torch.ops.moefuse.swiglu_group_quant.default._ge_converter
    """
    run_python(code, PYTHONPATH=tmp_path, MOEFUSE_DATA_DIR=tmp_path / "unused")
