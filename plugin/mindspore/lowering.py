"""Turns a call into one Custom node, in PyNative mode and in graphs.

MindSpore compiles `call`, the split and the gradients from their source. They use no method or attribute of a float
tensor: beside NumPy 2, it cannot compile those for bfloat16.
"""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor
from mindspore._c_expression import MSContext
from mindspore.common.dtype import Type
from mindspore.graph.api import _pynative_executor

from moefuse.arguments import LISTS, Types, check_types, integer_array
from moefuse.backends import cpu_backend
from moefuse.converters.mindspore.ascend import ascend_primitive
from moefuse.converters.mindspore.bridge import bind
from moefuse.converters.mindspore.cpu import cpu_primitive
from moefuse.converters.mindspore.gradients import make_bprop
from moefuse.converters.mindspore.signature import encode
from moefuse.graph_ops import (
    BY_NAME,
    MOE_FFN,
    Call,
    Operator,
)
from moefuse.graph_ops.ge import placeholder_dtype
from moefuse.graph_ops.values import check_values
from moefuse.kernels.ascend import package
from moefuse.kernels.cpu import PLANS

from .cpu_calls import run_on_cpu
from .folding import Folded, Traced

Integers = Tensor | Sequence[int] | np.ndarray

TYPES = Types(Tensor, Type)
_EMPTY = Tensor(np.empty(0, np.float32))


class _Node(NamedTuple):
    call: Call
    primitive: Any
    attrs: tuple[Any, ...] | None  # on Ascend, where they follow the inputs


def on_ascend() -> bool:
    return ms.get_context("device_target") == "Ascend"


def ascend_name() -> str:
    return MSContext.get_instance().get_ascend_soc_version()


@lru_cache(PLANS)
def _node(operator: Operator, layouts: tuple[Any, ...], attrs: tuple[Any, ...], ascend: bool) -> _Node:
    bound = bind(operator, layouts, attrs)
    signature = encode(bound)
    bprop = make_bprop(signature, ascend, call)
    if ascend:
        package.require(operator, ascend_name())
        return _Node(
            bound, ascend_primitive(signature, bprop), tuple(attr.to_ge(bound.args) for attr in operator.attrs)
        )
    return _Node(bound, cpu_primitive(signature, bprop), None)


def _require_default_backend(operator: Operator) -> None:
    """A node runs on MindSpore's threads, and outlives the block that chose a back end."""
    if cpu_backend.get() != "cpu":
        name = cpu_backend.get()
        where = "" if name == "portable" else " for graphs and gradients"
        raise NotImplementedError(f"{operator.name}: the {name!r} back end has no MindSpore kernels{where}")


def _with_tensors(operator: Operator, args: Sequence[Any]) -> tuple[list[Any], dict[str, np.ndarray]]:
    """Also gives the values of the inputs that came as lists."""
    pairs = zip(operator.inputs, args, strict=False)
    lists = {
        t.name: integer_array(operator, t, values) for t, values in pairs if t.listable and isinstance(values, LISTS)
    }
    args = [Tensor(lists[name]) if name in lists else arg for name, arg in zip(operator.parameters, args, strict=True)]
    check_types(operator, args, TYPES)
    return args, lists


def _layouts(tensors: Sequence[Tensor | Traced | None]) -> tuple[Any, ...]:
    return tuple(None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors)


@cache
def _absent(operator: Operator, name: str) -> Tensor:
    """MindSpore's aclnn launcher fails on None."""
    return Tensor(np.empty(0, placeholder_dtype(operator, name).name))


def _operands(node: _Node, inputs: Sequence[Any]) -> list[Any]:
    if node.attrs is None:
        return [tensor for tensor in inputs if tensor is not None]
    operator = node.call.operator
    pairs = zip(operator.inputs, inputs, strict=True)
    return [*(_absent(operator, tensor.name) if given is None else given for tensor, given in pairs), *node.attrs]


@cache
def _in_graph(primitive: Any, attrs: tuple[Any, ...]) -> Callable[..., Any]:
    """On Ascend, PyNative mode refuses a Custom primitive's scalar arguments."""

    def run(*tensors: Any) -> Any:
        return primitive(*tensors, *attrs)

    return ms.jit(run)


@cache
def _get_past_numpy_probe() -> None:
    """Beside NumPy 2, the first operator for which MindSpore looks up NumPy's C API fails. No later one does."""
    with suppress(SystemError), redirect_stderr(io.StringIO()):
        ms.ops.ones((1,), ms.float32)


def _run_now(operator: Operator, given: Sequence[Any]) -> Any:
    if not (ascend := on_ascend()):
        _get_past_numpy_probe()
    (args, known), count = _with_tensors(operator, given), len(operator.inputs)
    inputs, attrs = args[:count], tuple(args[count:])
    if not ascend and not _pynative_executor.requires_grad() and cpu_backend.get() != "portable":
        return run_on_cpu(operator, inputs, attrs)
    _require_default_backend(operator)
    node = _node(operator, _layouts(inputs), attrs, ascend)
    if not ascend:  # where reading them costs no device sync
        pairs = zip(operator.inputs, inputs, strict=True)
        known = {tensor.name: value.asnumpy() for tensor, value in pairs if tensor.listable and value is not None}
    check_values(node.call, known)
    operands = _operands(node, inputs)
    return node.primitive(*operands) if node.attrs is None else _in_graph(node.primitive, node.attrs)(*operands[:count])


def _lower_now(name: str, *args: Any) -> tuple[Any, ...]:
    return _run_now, (len(args) + 1, len(args) + 2), (BY_NAME[name], args)


def _taken(operator: Operator, given: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...], dict[str, np.ndarray]]:
    """The inputs, the attributes and the known values of a call that may be in a graph."""
    count = len(operator.inputs)
    args, known = _with_tensors(operator, [_EMPTY if isinstance(arg, Traced) else arg for arg in given])
    inputs = [arg if isinstance(arg, Traced) else args[at] for at, arg in enumerate(given[:count])]
    return inputs, tuple(args[count:]), known


def _lower_in_graph(name: str, *given: Any) -> tuple[Any, ...]:
    operator = BY_NAME[name]
    _require_default_backend(operator)
    inputs, attrs, known = _taken(operator, given)
    node = _node(operator, _layouts(inputs), attrs, on_ascend())
    check_values(node.call, known)
    picks, constants = [], list[Any]()
    for operand in _operands(node, inputs):
        picks.append(operand.place if isinstance(operand, Traced) else 1 + len(given) + len(constants))
        constants += [] if isinstance(operand, Traced) else [operand]
    return node.primitive, tuple(picks), tuple(constants)


# Gives a function, where to pick its arguments from the call's and the constants, and those constants.
_lower = Folded("MoefuseLower", _lower_now, _lower_in_graph)


def _check_layer(*given: Any) -> bool:
    inputs, attrs, known = _taken(MOE_FFN, given)
    check_values(bind(MOE_FFN, _layouts(inputs), attrs), known)
    return False


def _layer_is_direct(*given: Any) -> bool:
    direct = not on_ascend() and not _pynative_executor.requires_grad() and cpu_backend.get() == "cpu"
    return direct or _check_layer(*given)


# Whether moe_ffn runs as one tuned kernel. If not, its arguments have been checked.
runs_fused = Folded("MoefuseRunsFused", _layer_is_direct, _check_layer)


def call(*name_and_args: Any) -> Any:
    function, picks, constants = _lower(*name_and_args)
    pool = name_and_args + constants
    return function(*[pool[pick] for pick in picks])
