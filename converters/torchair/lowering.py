"""An FX-to-GE converter for every definition. Import it after TorchAir has been loaded."""

import warnings
from typing import Any

import torch
import torchair
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torchair import ge

from moefuse.graph_ops import OPERATORS, ArgumentError, DType, Operator
from moefuse.graph_ops.dtypes import E2M1, UINT8
from moefuse.graph_ops.errors import refusal
from moefuse.kernels.ascend import package
from moefuse.kernels.portable.bridge import bind, op_name, spec_of, split_arguments

from .install import has_torch_npu
from .protobuf import descriptor_dtype

_ATTR_TYPES = {int: ge.attr.Int, float: ge.attr.Float, bool: ge.attr.Bool, str: ge.attr.Str, DType: ge.attr.Int}


def _declare(tensor: Any, dtype: DType) -> Any:
    tensor.desc.dtype = descriptor_dtype(dtype.ge)
    return tensor


def _builtin(ge_type: str, inputs: dict[str, Any], **attrs: Any) -> Any:
    return ge.custom_op(ge_type, inputs=inputs, outputs=["y"], attrs=attrs)


def _as_bytes(tensor: Any, dtype: DType, rank: int) -> Any:
    """Gives later nodes the uint8 tensor that torch sees, for a type that torch lacks."""
    uint8 = ge.attr.DataType(UINT8.ge)
    if dtype.bits == 8:
        return _declare(_builtin("Bitcast", {"x": tensor}, type=uint8), UINT8)
    int64 = ge.DataType.DT_INT64
    shape = _builtin("Shape", {"x": tensor}, dtype=ge.attr.Int(int64))
    halved = _builtin("FloorDiv", {"x1": shape, "x2": ge.Const([1] * (rank - 1) + [2], int64)})
    pairs = _declare(_builtin("Reshape", {"x": tensor, "shape": ge.Const([-1, 2], int64)}), dtype)
    packed = _declare(_builtin("Bitcast", {"x": pairs}, type=uint8), UINT8)
    # The declared type decides what a graph returns: float4_e2m1fn_x2 where torch has it.
    return _declare(_builtin("Reshape", {"x": packed, "shape": halved}), dtype if dtype is E2M1 else UINT8)


def _register(operator: Operator) -> None:
    @torchair.register_fx_node_ge_converter(getattr(torch.ops.moefuse, op_name(operator)).default)
    def convert(*args: Any, **kwargs: Any) -> Any:
        named = zip(operator.parameters[len(args) :], operator.defaults[len(args) :], strict=True)
        tensors, attrs = split_arguments(operator, (*args, *(kwargs.get(name, default) for name, default in named)))
        if has_torch_npu():
            package.require(operator, torch.get_device_module("npu").get_device_name())
        # Constants and empty tensors arrive as torch tensors.
        call = bind(operator, [spec_of(getattr(tensor, "meta", tensor)) for tensor in tensors], attrs)
        inputs = [ge.Const(tensor) if isinstance(tensor, torch.Tensor) else tensor for tensor in tensors]
        node = ge.custom_op(
            operator.ge_type,
            inputs={definition.name: tensor for definition, tensor in zip(operator.inputs, inputs, strict=True)},
            outputs=list(operator.outputs),
            attrs={attr.name: _ATTR_TYPES[attr.kind](attr.to_ge(call.args)) for attr in operator.attrs},
        )
        results = []
        for tensor, out in zip(node if len(call.outputs) > 1 else [node], call.outputs, strict=True):
            _declare(tensor, out.dtype)
            results.append(_as_bytes(tensor, out.dtype, len(out.shape)) if out.dtype.storage else tensor)
        return tuple(results) if len(results) > 1 else results[0]


def register_converters() -> None:
    # TorchAir tries to derive shape inference by calling an operator on uninitialised tensors. The package has its own.
    warnings.filterwarnings("ignore", "infer and generate sym shape failed.* op: moefuse")
    for operator in OPERATORS:
        _register(operator)


def refuse_data_dependent_splits(graph: torch.fx.Graph) -> None:
    """TorchAir cannot compile a size that depends on a tensor's values, and its own error does not say where."""
    matmul = torch.ops.moefuse.grouped_matmul_unsplit.default
    for split in graph.find_nodes(op="call_method", target="split_with_sizes"):
        if split.all_input_nodes[0].target is matmul and free_unbacked_symbols(split.meta["example_value"]):
            came, fits = (
                "is 0 or 1 with a tensor group_list",
                "2 or 3 inside a GE graph, or a Python list as group_list",
            )
            raise ArgumentError(refusal("grouped_matmul", "split_item", came, fits))
