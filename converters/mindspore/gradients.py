"""The bprop of each node. MindSpore compiles these functions from their source."""

import linecache
from collections.abc import Callable
from functools import cache
from typing import Any

import mindspore as ms
from mindspore import ops

from moefuse.graph_ops import GROUPED_MATMUL, GROUPED_MATMUL_SPLIT_K, GROUPED_MATMUL_WITH_ROUTING, SWIGLU_GROUP_QUANT

from .bridge import mindspore_dtype
from .signature import Signature, decode

Bprop = Callable[..., tuple[Any, ...]]  # takes the node's operands, its output and the output's gradient


def _grouped_matmul(signature: Signature, ascend: bool, call: Callable[..., Any]) -> Bprop:
    transposed, kind = signature.attrs
    has_bias = "bias" in signature.inputs
    bias_dtype = mindspore_dtype(signature.inputs["bias"]) if has_bias else None
    groups_at = 3 if has_bias or ascend else 2

    def bprop(*args: Any) -> tuple[Any, ...]:
        x, weight, groups, grad = args[0], args[1], args[groups_at], args[-1]
        left, right = (grad, x) if transposed else (x, grad)
        found: tuple[Any, ...] = (
            call("grouped_matmul", grad, weight, None, groups, not transposed, kind),
            call("grouped_matmul_split_k", left, right, groups, kind),
        )
        if has_bias:
            ones = ops.ones((ops.shape(grad)[0], 1), ms.float32)
            sums = call("grouped_matmul_split_k", ones, ops.cast(grad, ms.float32), groups, kind)
            found += (ops.cast(ops.squeeze(sums, 1), bias_dtype),)
        return found + tuple([ops.zeros_like(rest) for rest in args[len(found) : -2]])

    return bprop


def _zeros(*args: Any) -> tuple[Any, ...]:
    return tuple([ops.zeros_like(operand) for operand in args[:-2]])


def _refused(message: str) -> Bprop:
    def bprop(*args: Any) -> tuple[Any, ...]:
        raise NotImplementedError(message)

    return bprop


def _formula(signature: Signature, ascend: bool, call: Callable[..., Any]) -> Bprop:
    """Quantised results pass no gradient on. Float results without a formula refuse, as zeros would be wrong."""
    operator = signature.operator
    if operator is GROUPED_MATMUL:
        return _grouped_matmul(signature, ascend, call)
    attrs = {attr.name: value for attr, value in zip(operator.attrs, signature.attrs, strict=True)}
    if (
        operator is GROUPED_MATMUL_SPLIT_K
        or (operator is GROUPED_MATMUL_WITH_ROUTING and attrs["out_dtype"] is None)
        or (operator is SWIGLU_GROUP_QUANT and attrs["output_origin"])
    ):
        return _refused(f"{operator.name} has no gradient in MindSpore; of moefuse's operators only grouped_matmul has")
    return _zeros


@cache
def _fixed_arity(operands: int) -> Callable[[Bprop], Bprop]:
    """MindSpore takes no *args in a bprop itself, and reads its source. So one is written for each operand count."""
    names = ", ".join([*(f"operand{index}" for index in range(operands)), "out", "dout"])
    source = f"def wrap(formula):\n    def bprop({names}):\n        return formula({names})\n    return bprop\n"
    filename, defined = f"<moefuse bprop of {operands}>", dict[str, Any]()
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), globals(), defined)
    return defined["wrap"]


@cache
def make_bprop(signature_text: str, ascend: bool, call: Callable[..., Any]) -> Bprop:
    signature = decode(signature_text.encode())
    operands = len(signature.operator.parameters if ascend else signature.inputs)
    return _fixed_arity(operands)(_formula(signature, ascend, call))
