"""The Custom primitives for the CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mindspore import ops

from .signature import decode
from .trampoline import load_library


@cache
def cpu_primitive(signature_text: str, bprop: Callable[..., Any]) -> Any:
    """Takes the inputs that are present, in any shapes that the definition accepts."""
    signature = decode(signature_text.encode())
    several = len(signature.outputs) > 1
    function = f"{load_library()._name}:Moefuse{'Several' if several else 'One'}"
    primitive = ops.Custom(function, func_type="aot", bprop=bprop)
    primitive.add_prim_attr("reg_op_name", signature.operator.ge_type)
    primitive.add_prim_attr("multi_output", several)
    primitive.add_prim_attr("moefuse_signature", signature_text)
    return primitive
