"""Launches the installed package's aclnn entry points. It waits for nothing on the device."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_int, c_int64, c_uint64, c_void_p
from functools import cache
from math import prod
from typing import Any

from moefuse.graph_ops import Call, DType, Operator, TensorSpec

from . import package

_FORMAT_ND = 2
_ATTR_TYPES = {int: c_int64, DType: c_int64, float: ctypes.c_double, bool: ctypes.c_bool, str: ctypes.c_char_p}
_SIZES = POINTER(c_int64)


@cache
def _library() -> ctypes.CDLL:
    """The functions for tensors are in CANN's libnnopbase, which it links."""
    library = ctypes.CDLL(str(package.folder() / "op_api" / "lib" / "libcust_opapi.so"))
    library.aclCreateTensor.argtypes = (_SIZES, c_uint64, c_int, _SIZES, c_int64, c_int, _SIZES, c_uint64, c_void_p)
    library.aclCreateTensor.restype = c_void_p
    library.aclDestroyTensor.argtypes = (c_void_p,)
    return library


def argument_types(operator: Operator) -> list[Any]:
    """Of the entry point that tiles a call: inputs, attributes, outputs, and where its two results go."""
    attrs = [_ATTR_TYPES[attr.kind] for attr in operator.attrs]
    inputs, outputs = [c_void_p] * len(operator.inputs), [c_void_p] * len(operator.outputs)
    return [*inputs, *attrs, *outputs, POINTER(c_uint64), POINTER(c_void_p)]


@cache
def _entry_points(operator: Operator) -> tuple[Any, Any]:
    tile, run = (_library()[f"aclnn{operator.ge_type}{suffix}"] for suffix in ("GetWorkspaceSize", ""))
    tile.argtypes, run.argtypes = argument_types(operator), (c_void_p, c_uint64, c_void_p, c_void_p)
    return tile, run


def _describe(spec: TensorSpec, address: int) -> int | None:
    sizes = (c_int64 * spec.rank)(*spec.shape)
    strides = (c_int64 * spec.rank)(*(prod(spec.shape[axis + 1 :]) for axis in range(spec.rank)))
    return _library().aclCreateTensor(
        sizes, spec.rank, spec.dtype.acl, strides, 0, _FORMAT_ND, sizes, spec.rank, address
    )


def _check(function: Any, status: int) -> None:
    if status:
        raise RuntimeError(f"{function.__name__} failed with status {status}; see the error output and CANN's log")


def launch(call: Call, addresses: Sequence[int], allocate: Callable[[int], int], stream: Callable[[], int]) -> None:
    """Takes the address of each contiguous input, 0 if it is absent, and then of each output."""
    operator, count = call.operator, len(call.operator.inputs)
    tile, run = _entry_points(operator)
    specs = [*(getattr(call.args, tensor.name) for tensor in operator.inputs), *call.outputs]
    tensors = [spec and _describe(spec, address) for spec, address in zip(specs, addresses, strict=True)]
    try:
        values = [attr.to_ge(call.args) for attr in operator.attrs]
        attrs = [value.encode() if isinstance(value, str) else value for value in values]
        size, executor = c_uint64(), c_void_p()
        _check(tile, tile(*tensors[:count], *attrs, *tensors[count:], byref(size), byref(executor)))
        _check(run, run(allocate(size.value), size, executor, stream()))
    finally:
        for tensor in filter(None, tensors):
            _library().aclDestroyTensor(tensor)
