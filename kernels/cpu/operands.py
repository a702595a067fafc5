"""The operators that prepare the matmuls' operands."""

from math import prod

import numpy as np

from moefuse.graph_ops import TensorSpec, int8
from moefuse.graph_ops.layouts import NZ_COLUMNS, nz_shape
from moefuse.graph_ops.routing import sort_by_expert

from .blocking import ceil_div
from .jobs import INT8_COLUMN_RUN, Int8Arguments
from .launch import Kernel, Setting, array_at, transpose_into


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


def route(setting: Setting) -> Kernel:
    call = setting.call

    def run(topk_ids: int, *outputs: int) -> None:
        results = sort_by_expert(call, array_at(topk_ids, call.args.topk_ids).ravel(), call.args.num_experts)
        for address, spec, result in zip(outputs, call.outputs, results, strict=True):
            array_at(address, spec)[:] = result

    return run


def pack_quant_scale(setting: Setting) -> Kernel:
    args, (out,) = setting.call.args, setting.call.outputs

    def run(scale: int, offset: int, packed: int) -> None:
        words = array_at(packed, out)
        words[...] = array_at(scale, args.scale).view(np.uint32) & int8.MULTIPLIER_MASK
        words |= 1 << int8.SIGNED_AT
        if args.offset is not None:
            offsets = np.rint(np.nan_to_num(array_at(offset, args.offset))).clip(int8.OFFSET_MIN, int8.OFFSET_MAX)
            words |= (offsets.astype(np.int64) & int8.OFFSET_MASK) << int8.OFFSET_AT

    return run


def _nz_parts(plain: np.ndarray, tiled: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Views of the same elements in both layouts: the whole chunks, and the last one if it is ragged."""
    experts, rows, columns = plain.shape
    whole, rest = divmod(columns, NZ_COLUMNS)
    by_row = tiled.reshape(nz_shape(experts, rows, columns))[:, :, :rows].swapaxes(1, 2)
    parts = [(plain[..., : whole * NZ_COLUMNS].reshape(experts, rows, whole, NZ_COLUMNS), by_row[:, :, :whole])]
    return [*parts, (plain[..., -rest:], by_row[:, :, whole, :rest])] if rest else parts


def to_fractal_nz(setting: Setting) -> Kernel:
    def run(weight: int, y: int) -> None:
        plain, tiled = array_at(weight, setting.call.args.weight), array_at(y, setting.call.outputs[0])
        if tiled.size != plain.size:
            tiled.fill(0)
        for source, destination in _nz_parts(plain, tiled):
            destination[...] = source

    return run


def from_fractal_nz(setting: Setting) -> Kernel:
    def run(weight: int, y: int) -> None:
        plain, tiled = array_at(y, setting.call.outputs[0]), array_at(weight, setting.call.args.weight)
        for destination, source in _nz_parts(plain, tiled):
            destination[...] = source

    return run
