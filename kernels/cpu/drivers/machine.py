"""Raw memory, atomics and calls through addresses, for Numba. Addresses are plain integers."""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..codegen.emit import I64
from ..jobs import HEADER_FIELDS

# Nothing here allocates or raises, so the code runs without Numba's runtime and without the GIL.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def compiled(function: Callable[..., Any]) -> Any:
    """Compiles once, for the annotated types. Left to itself, Numba compiles again for each literal argument."""
    hints = [hint for name, hint in get_type_hints(function, include_extras=True).items() if name != "return"]
    signature = tuple(types.int64 if hint is int else hint.__metadata__[0] for hint in hints)
    return numba.njit([signature], no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def record(fields: Sequence[str]) -> Any:
    return numba.from_dtype(np.dtype([(name, np.int64) for name in fields]))


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


def record_reader(kind: Any) -> Any:
    """Makes a function that views an address as a record."""

    @intrinsic
    def view(_: Any, address: Any) -> Any:
        return kind(types.int64), lambda context, builder, _, args: builder.inttoptr(
            args[0], context.get_value_type(kind)
        )

    return view


@intrinsic
def load(_: Any, address: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.load(_word(builder, args[0]))


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        builder.store(args[1], _word(builder, args[0]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _word(builder, args[0]), args[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def invoke(_: Any, routine: Any, arguments: Any) -> Any:
    """Calls the routine at an address with a tuple of integers."""
    count = len(arguments)

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        function = builder.inttoptr(args[0], ir.FunctionType(I64, [I64] * count).as_pointer())
        return builder.call(function, [builder.extract_value(args[1], index) for index in range(count)])

    return types.int64(types.int64, types.UniTuple(types.int64, count)), emit


memcpy = types.ExternalFunction("memcpy", types.int64(types.int64, types.int64, types.int64))
memset = types.ExternalFunction("memset", types.int64(types.int64, types.int64, types.int64))
sched_yield = types.ExternalFunction("sched_yield", types.int32())


@compiled
def steps(start: int, stop: int, step: int) -> range:
    """range, without the exception that a step of 0 would raise."""
    return range(start, stop, max(step, 1))


NEXT_WORKER, NEXT_TASK = (8 * HEADER_FIELDS.index(name) for name in ("next_worker", "next_task"))


def entry_point(worker: Callable[[int], None]) -> str:
    """IR that exports `worker`, with all it calls, as `run`."""
    function = numba.cfunc(types.void(types.int64), **_OPTIONS)(worker)
    module = llvm.parse_assembly(function.inspect_llvm())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == function.native_name:
            symbol.name = "run"
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    return str(module)
