"""All that a CPU node must know but its inputs' shapes, as text. Exported models store it."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from moefuse.graph_ops import BY_NAME, Call, DType, Operator, TensorSpec
from moefuse.graph_ops.dtypes import DTYPES

from .bridge import own_shape

_VERSION = 1
_DTYPES = {dtype.name: dtype for dtype in DTYPES}


class Signature(NamedTuple):
    operator: Operator
    inputs: dict[str, DType]  # those that are present, in order
    attrs: tuple[Any, ...]
    outputs: list[DType]

    def bind(self, shapes: Sequence[Sequence[int]]) -> Call:
        given = zip(self.inputs.items(), shapes, strict=True)
        specs = {name: TensorSpec(own_shape(shape), dtype) for (name, dtype), shape in given}
        return self.operator.bind([specs.get(tensor.name) for tensor in self.operator.inputs], self.attrs)


def encode(call: Call) -> str:
    """MindSpore would round float attributes to float32; JSON keeps them whole."""
    operator, args = call.operator, vars(call.args)
    fields = {
        "version": _VERSION,
        "operator": operator.name,
        "inputs": {tensor.name: args[tensor.name].dtype for tensor in operator.inputs if args[tensor.name]},
        "attrs": {attr.name: args[attr.name] for attr in operator.attrs},
        "outputs": [out.dtype for out in call.outputs],
    }
    return json.dumps(fields, default=lambda dtype: dtype.name)


@cache
def decode(text: bytes) -> Signature:
    fields = json.loads(text)
    if fields["version"] > _VERSION:
        raise ValueError("this model was exported with a newer moefuse")
    operator, attrs = BY_NAME[fields["operator"]], []
    for attr in operator.attrs:
        value = fields["attrs"].get(attr.name, attr.default)
        attrs.append(_DTYPES[value] if attr.kind is DType and value else value)
    inputs = {name: _DTYPES[dtype] for name, dtype in fields["inputs"].items()}
    outputs = [_DTYPES[dtype] for dtype in fields["outputs"]]
    return Signature(operator, inputs, tuple(attrs), outputs)
