"""The operators that prepare the matmuls' operands."""

import ctypes
from math import prod

import numpy as np

from moefuse.graph_ops import TensorSpec, int8
from moefuse.graph_ops.dtypes import INT32, DType
from moefuse.graph_ops.routing import check_ids

from .blocking import ceil_div
from .jobs import INT8_COLUMN_RUN, RETILE_ROWS, Int8Arguments, RetileArguments
from .launch import Kernel, Setting, array_at, transpose_into
from .threads import borrow, give_back


def row_quantiser(setting: Setting, x: TensorSpec) -> Kernel:
    shape, dtype = x
    rows, width = prod(shape[:-1]), shape[-1]
    quantise = setting.item_loop(width, "codegen.int8:by_row", dtype)
    return lambda x, y, scale: quantise(rows, Int8Arguments(x, y, scale, rows, width, width * dtype.size))


def dynamic_quant(setting: Setting) -> Kernel:
    return row_quantiser(setting, setting.call.args.x)


def quantize_weight(setting: Setting) -> Kernel:
    (experts, depth, columns), dtype = setting.call.args.weight
    expert_stride, k_stride, n_stride = setting.matrix_strides("weight")
    if n_stride == dtype.size:
        by_column = setting.item_loop(depth * INT8_COLUMN_RUN, "codegen.int8:by_column", dtype)
        items = experts * ceil_div(columns, INT8_COLUMN_RUN)
        return lambda weight, y, scale: by_column(
            items, Int8Arguments(weight, y, scale, depth, columns, k_stride, expert_stride)
        )
    by_row = setting.item_loop(depth, "codegen.int8:by_row", dtype)

    def run(weight: int, y: int, scale: int) -> None:
        transposed = np.empty((columns, depth), np.int8)
        for expert, out in enumerate(array_at(y, setting.call.outputs[0])):
            source, scales = weight + expert * expert_stride, scale + expert * columns * 4
            by_row(columns, Int8Arguments(source, transposed.ctypes.data, scales, columns, depth, n_stride))
            transpose_into(out, transposed)

    return run


class Sorter:
    """Sorts the call's topk_ids by expert, and picks from its topk_weights if it has those."""

    def __init__(self, setting: Setting, experts: int, out: DType) -> None:
        self._call, ids, weights = setting.call, setting.call.args.topk_ids, vars(setting.call.args).get("topk_weights")
        self._sort = setting.item_loop(1, "codegen.routing:sort", ids.dtype, out, weights and weights.dtype)
        self._sizes, self.scratch_size = (*ids.shape, experts), 8 * (experts + 1) + 4 * ids.elements

    def __call__(self, ids: int, totals: int, *addresses: int) -> None:
        """The addresses are SortArguments'."""
        self._sort(1, (*self._sizes, ids, totals, *addresses))
        if ctypes.c_int32.from_address(totals).value == -1:
            check_ids(self._call, array_at(ids, self._call.args.topk_ids).ravel(), self._sizes[-1])
            self._call.refuse("topk_ids", "changed during the call", "values that stay as they are")


def route(setting: Setting) -> Kernel:
    sort = Sorter(setting, setting.call.args.num_experts, INT32)

    def run(*addresses: int) -> None:
        scratch = borrow(sort.scratch_size)
        sort(*addresses, scratch.address)
        give_back(scratch, setting.threads)

    return run


def pack_quant_scale(setting: Setting) -> Kernel:
    args, (out,) = setting.call.args, setting.call.outputs
    pack, count = setting.item_loop(1, "codegen.int8:packed_scales"), out.elements

    def run(scale: int, offset: int, packed: int) -> None:
        pack(1, (scale, packed, count))
        if args.offset is not None:
            offsets = np.rint(np.nan_to_num(array_at(offset, args.offset))).clip(int8.OFFSET_MIN, int8.OFFSET_MAX)
            words = array_at(packed, out)
            words |= (offsets.astype(np.int64) & int8.OFFSET_MASK) << int8.OFFSET_AT

    return run


def _retiler(setting: Setting, plain: TensorSpec, to_tiled: bool) -> Kernel:
    experts, rows, columns = plain.shape
    move = setting.item_loop(RETILE_ROWS * max(columns, 1), "codegen.layouts:retile", to_tiled)
    bands = experts * ceil_div(rows, RETILE_ROWS)
    return lambda plain, tiled: move(bands, RetileArguments(plain, tiled, rows, columns))


def to_fractal_nz(setting: Setting) -> Kernel:
    return _retiler(setting, setting.call.args.weight, to_tiled=True)


def from_fractal_nz(setting: Setting) -> Kernel:
    retile = _retiler(setting, setting.call.outputs[0], to_tiled=False)
    return lambda weight, y: retile(y, weight)
