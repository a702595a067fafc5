"""What every CPU kernel is given, and its ways of reaching the caller's memory."""

import ctypes
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from moefuse.graph_ops import Call, TensorSpec
from moefuse.graph_ops.dtypes import INT32

from . import native
from .targets import Target
from .threads import Driver

# Takes the address of each input, 0 if it is absent, and then of each output.
Kernel = Callable[..., None]
# Takes the number of items and the routine's arguments.
ItemLoop = Callable[[int, Sequence[int]], None]

_PARALLEL_VALUES = 1 << 15  # below this, waking threads costs more than it saves
_TASK_VALUES = 1 << 14
_BAND_ROWS = 32


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass
class Setting:
    call: Call
    strides: dict[str, tuple[int, ...]]  # in elements, of the inputs that are not contiguous
    threads: int
    target: Target
    in_place: set[str] = field(default_factory=set)

    def matrix_strides(self, name: str) -> tuple[int, ...]:
        """Byte strides of a stack of matrices. It is read where it lies if its rows or its columns are contiguous."""
        spec, strides = getattr(self.call.args, name), self.strides.get(name)
        if strides and 1 in strides[-2:]:
            self.in_place.add(name)
        else:
            strides = contiguous_strides(spec.shape)
        return tuple(stride * spec.dtype.size for stride in strides)

    def item_loop(self, item_values: int, generator: str, *description: Hashable) -> ItemLoop:
        routine, driver = native.load(generator, self.target, *description)["items"], Driver("rows")
        grain, threads = max(_TASK_VALUES // item_values, 1), self.threads

        def run(items: int, arguments: Sequence[int]) -> None:
            driver((routine, items, grain, *arguments), threads if items * item_values >= _PARALLEL_VALUES else 1)

        return run


def float_bits(value: float) -> int:
    return ctypes.c_int32.from_buffer(ctypes.c_float(value)).value


def address_of(values: array) -> int:
    return values.buffer_info()[0]


def array_at(address: int, spec: TensorSpec, as_bits: bool = False) -> np.ndarray:
    """A view of a contiguous tensor: in its own dtype, if NumPy has that, or as unsigned integers."""
    memory = (ctypes.c_char * spec.nbytes).from_address(address)
    return np.ndarray(
        spec.shape, f"u{spec.dtype.size}" if as_bits else spec.dtype.name, memoryview(memory) if address else None
    )


def transpose_into(out: np.ndarray, matrix: np.ndarray) -> None:
    """In bands whose cache lines stay loaded, which is several times faster than all at once."""
    for row in range(0, len(matrix), _BAND_ROWS):
        out[:, row : row + _BAND_ROWS] = matrix[row : row + _BAND_ROWS].T


def list_reader(spec: TensorSpec | None) -> Callable[[int], list[int]]:
    """Copies a group list, so that what is checked is what is used. An absent one reads as empty."""
    if spec is None:
        return lambda _: []
    kind = (ctypes.c_int32 if spec.dtype is INT32 else ctypes.c_int64) * spec.shape[0]
    return lambda address: kind.from_address(address)[:]


def zero_rows(address: int, spec: TensorSpec, rows: int, first: int) -> None:
    """Clears an output that consists of `rows` rows, from row `first` on."""
    if first < rows:
        row_size = spec.nbytes // rows
        ctypes.memset(address + first * row_size, 0, (rows - first) * row_size)
