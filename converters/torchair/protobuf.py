"""Reads GE's protobuf messages. Attributes number dtypes by ge::DataType; tensor descriptors have their own numbers."""

from functools import cache
from importlib import import_module
from typing import Any

import torch

from moefuse.graph_ops.dtypes import DTYPES, E2M1
from moefuse.kernels.portable.bridge import torch_dtype

# By ge::DataType.
TORCH_DTYPES = {
    **{dtype.ge: torch_dtype(dtype) for dtype in DTYPES},
    E2M1.ge: torch.float4_e2m1fn_x2,
    6: torch.int16,
    11: torch.float64,
    12: torch.bool,
}


def schema() -> Any:
    return import_module("torchair._ge_concrete_graph.ge_ir_pb2")


@cache
def _descriptor_dtypes() -> dict[int, int]:
    """The two numberings share their names."""
    numbers, descriptors = vars(import_module("torchair.ge").DataType), dict(schema().DataType.items())
    return {numbers[name]: number for name, number in descriptors.items() if name in numbers}


def descriptor_dtype(ge_dtype: int) -> int:
    if ge_dtype not in _descriptor_dtypes():
        raise RuntimeError(f"this TorchAir has no GE DataType {ge_dtype}; the low-bit types need a newer torch_npu")
    return _descriptor_dtypes()[ge_dtype]


def ge_dtype(descriptor: Any) -> int:
    return next(number for number, other in _descriptor_dtypes().items() if other == descriptor.dtype)


def _constant(message: Any) -> torch.Tensor:
    dtype, shape = TORCH_DTYPES[ge_dtype(message.desc)], torch.Size(message.desc.shape.dim)
    if not shape.numel():
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(message.data), dtype=dtype, count=shape.numel()).view(shape)


def attributes(node: Any) -> dict[str, Any]:
    """As Python values, without the ones that TorchAir adds for itself."""
    found = {}
    for name, attr in node.attr.items():
        kind = attr.WhichOneof("value")
        if name.startswith("_") or kind is None:
            continue
        value = getattr(attr, kind)
        if kind == "list":
            value = [*value.i, *value.f, *value.b, *value.s]
        found[name] = value.decode() if kind == "s" else _constant(value) if kind == "t" else value
    return found
