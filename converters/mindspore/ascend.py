"""The Custom primitives for Ascend. They name the GE operator types, and serve both the aclnn and the GE backend."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mindspore import ops
from mindspore.ops import CustomRegOp, DataType

from moefuse.graph_ops import DType, Operator

from .bridge import mindspore_dtype, mindspore_shape
from .signature import decode

_ATTR_TYPES = {int: "int", float: "float", bool: "bool", str: "str", DType: "int"}


def registration(operator: Operator) -> dict[str, Any]:
    info = CustomRegOp(operator.ge_type)
    for index, tensor in enumerate(operator.inputs):
        info.input(index, tensor.name, "optional" if tensor.optional else "required")
    for index, name in enumerate(operator.outputs):
        info.output(index, name, "required")
    for attr in operator.attrs:
        info.attr(attr.name, "required", _ATTR_TYPES[attr.kind], "all")
    # Any dtypes: the definition has judged them before a node is made.
    info.dtype_format(*[DataType.None_Default] * (len(operator.inputs) + len(operator.outputs)))
    return info.target("Ascend").get_op_info()


@cache
def ascend_primitive(signature_text: str, bprop: Callable[..., Any]) -> Any:
    """Takes every input, an absent one as a tensor of shape [0], and then the attributes with GE's values."""
    signature = decode(signature_text.encode())
    operator = signature.operator

    def unwrapped(outputs: list[Any]) -> Any:
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def shapes(*given: Any) -> Any:
        present = [
            shape for tensor, shape in zip(operator.inputs, given, strict=False) if tensor.name in signature.inputs
        ]
        return unwrapped([mindspore_shape(out) for out in signature.bind(present).outputs])

    dtypes = unwrapped([mindspore_dtype(dtype) for dtype in signature.outputs])
    primitive = ops.Custom(operator.ge_type, shapes, dtypes, "aot", bprop, registration(operator))
    # MindSpore reuses the inferred outputs of primitives with equal attributes.
    return primitive.add_prim_attr("moefuse_signature", signature_text)
