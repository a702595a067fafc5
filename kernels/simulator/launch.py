"""Takes a checked call through tiling and its kernel, on a simulated chip."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moefuse.graph_ops import ArgumentError, Call
from moefuse.graph_ops.dtypes import NO_DTYPE
from moefuse.graph_ops.values import check_values
from moefuse.kernels.ascend import KERNELS
from moefuse.kernels.cpu.launch import Kernel, array_at

from .chips import Chip, library

PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")
_INPUT, _OUTPUT, _ATTRIBUTE = range(3)
_DONE, _REFUSED = range(2)


class SimulatorFault(RuntimeError):
    """A kernel broke one of the chip's rules."""


class CoreCounts(NamedTuple):
    cube: bool
    moved: dict[str, int]  # bytes by pipe; for M, multiply-adds with their padding
    cycles: dict[str, int]  # estimated, like elapsed
    elapsed: int


# These three mirror model/library.h.
class _Parameter(ctypes.Structure):
    _fields_ = (
        *(("role", ctypes.c_int64), ("name", ctypes.c_char_p), ("type", ctypes.c_int64), ("rank", ctypes.c_int64)),
        *(("shape", ctypes.POINTER(ctypes.c_int64)), ("bytes", ctypes.c_int64), ("data", ctypes.c_void_p)),
        *(("reads", ctypes.c_void_p), ("number", ctypes.c_int64), ("real", ctypes.c_double)),
        ("text", ctypes.c_char_p),
    )


class _Counts(ctypes.Structure):
    _fields_ = (
        *(("bytes", ctypes.c_int64 * len(PIPES)), ("cycles", ctypes.c_int64 * len(PIPES))),
        *(("elapsed", ctypes.c_int64), ("cube", ctypes.c_int64)),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        *(("name", ctypes.c_char_p), ("parameters", ctypes.POINTER(_Parameter)), ("parameter_count", ctypes.c_int64)),
        *(("cube_cores", ctypes.c_int64), ("workspace", ctypes.c_void_p), ("counts", ctypes.POINTER(_Counts))),
        *(("workspace_size", ctypes.c_int64), ("blocks", ctypes.c_int64), ("tiling_data", ctypes.c_int64 * 64)),
        *(("cores", ctypes.c_int64), ("message", ctypes.c_char * 1024)),
    )


def _parameters(call: Call) -> list[_Parameter]:
    operator = call.operator
    tensors = [(_INPUT, tensor.name, getattr(call.args, tensor.name)) for tensor in operator.inputs]
    tensors += [(_OUTPUT, name, spec) for name, spec in zip(operator.outputs, call.outputs, strict=True)]
    found = []
    for role, name, spec in tensors:
        shape = (ctypes.c_int64 * len(spec.shape))(*spec.shape) if spec else None
        described = (spec.dtype.ge, len(spec.shape), shape, spec.nbytes) if spec else (NO_DTYPE,)
        found.append(_Parameter(role, name.encode(), *described))
    for attr in operator.attrs:
        value = attr.to_ge(call.args)
        given = {"text": value.encode()} if attr.kind is str else {"real" if attr.kind is float else "number": value}
        found.append(_Parameter(_ATTRIBUTE, attr.name.encode(), **given))
    return found


def _perform(function: str, launch: _Launch, chip: Chip) -> None:
    status = getattr(library(chip), function)(ctypes.byref(launch))
    if status != _DONE:
        error = ArgumentError if status == _REFUSED else SimulatorFault
        raise error(f"{launch.name.decode()}: {launch.message.decode()}")


def _tiled(call: Call, chip: Chip) -> _Launch:
    if chip.soc not in KERNELS[call.operator.name].socs:
        raise NotImplementedError(f"{call.operator.name} has no kernel for the {chip.soc}, which lacks its formats")
    parameters = _parameters(call)
    array = (_Parameter * len(parameters))(*parameters)
    launch = _Launch(call.operator.name.encode(), array, len(parameters), chip.cube_cores)
    _perform("moefuse_tile", launch, chip)
    return launch


def workspace_size(call: Call, chip: Chip) -> int:
    """Runs only the tiling, which refuses what does not fit the chip."""
    return _tiled(call, chip).workspace_size


def run(
    call: Call, addresses: Sequence[int], chip: Chip, reads: Mapping[str, np.ndarray] | None = None
) -> list[CoreCounts]:
    """Takes the address of each contiguous input, 0 if it is absent, and then of each output.

    As on an NPU, values are clamped, not checked. `reads` has, for some inputs, a uint8 counter for each byte.
    """
    launch = _tiled(call, chip)
    for index, address in enumerate(addresses):
        launch.parameters[index].data = address
    for name, counters in (reads or {}).items():
        launch.parameters[call.operator.parameters.index(name)].reads = counters.ctypes.data
    workspace = np.empty(launch.workspace_size, np.uint8)
    launch.workspace, launch.counts = workspace.ctypes.data, (_Counts * (3 * chip.cube_cores))()
    _perform("moefuse_run", launch, chip)
    return [
        CoreCounts(
            bool(core.cube),
            dict(zip(PIPES, core.bytes, strict=True)),
            dict(zip(PIPES, core.cycles, strict=True)),
            core.elapsed,
        )
        for core in launch.counts[: launch.cores]
    ]


def prepare(call: Call, chip: Chip) -> Kernel:
    """A kernel that refuses bad group lists and indices, as every back end on the host does."""
    call.check_limits()
    workspace_size(call, chip)

    def kernel(*addresses: int) -> None:
        inputs = (
            (tensor, getattr(call.args, tensor.name), at)
            for tensor, at in zip(call.operator.inputs, addresses, strict=False)
        )
        check_values(call, {tensor.name: array_at(at, spec) for tensor, spec, at in inputs if tensor.listable and spec})
        run(call, addresses, chip)

    return kernel
