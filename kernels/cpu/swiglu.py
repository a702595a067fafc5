"""swiglu_group_quant and dequantize."""

from collections.abc import Hashable
from math import prod

import numpy as np

from moefuse.graph_ops.swiglu import (
    BLOCK_SIZES,
    HIFLOAT8_AMAX_FLOOR,
    HIFLOAT8_STATIC,
    clamp_bound,
    group_index_ends,
    quantised_dtype,
)

from .blocking import ceil_div
from .gemm import float_bits
from .jobs import DEQUANTIZE_BLOCK, SWIGLU_SEGMENT, DequantizeArguments, SwigluArguments
from .launch import ItemLoop, Kernel, Setting, array_at, list_reader, zero_rows


def _per_row(per_group: np.ndarray, ends: list[int], rows: int) -> np.ndarray:
    """Rows past the last group get 0."""
    values = np.zeros(rows, np.float32)
    values[: ends[-1]] = per_group.repeat([end - start for start, end in zip([0, *ends], ends, strict=False)])
    return values


def _dynamic_scales(maxima: np.ndarray, ends: list[int], top: float, grouped: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each group's y_scale and multiplier, from the maxima of its rows' segments."""
    starts = np.array([0, *ends[:-1]])
    filled = starts < ends
    largest = np.zeros(len(ends), np.float32)
    if ends[-1]:
        largest[filled] = np.maximum.reduceat(maxima[: ends[-1]].ravel(), starts[filled] * maxima.shape[1])
    largest = np.maximum(largest, HIFLOAT8_AMAX_FLOOR)
    with np.errstate(all="ignore"):
        scales = largest / top
        return scales * filled, top / largest if grouped else 1 / scales


def swiglu_group_quant(setting: Setting) -> Kernel:
    call, args, (y_spec, scale_spec, _) = setting.call, setting.call.args, setting.call.outputs
    rows, width, mode = prod(y_spec.shape[:-1]), y_spec.shape[-1], args.quant_mode
    segments = ceil_div(width, SWIGLU_SEGMENT)
    fixed, read = (width, segments, float_bits(clamp_bound(args))), list_reader(args.group_index)

    def item_loop(generator: str, *description: Hashable) -> ItemLoop:
        return setting.item_loop(width // segments, f"codegen.low_bit:{generator}", args.x.dtype, *description)

    if mode in BLOCK_SIZES:
        quantise = item_loop("block_quantise", y_spec.dtype, mode, args.round_scale)

        def run_blocks(x: int, weight: int, group_index: int, _: int, y: int, y_scale: int, __: int) -> None:
            active = group_index_ends(call, read(group_index))[-1]
            quantise(active * segments, SwigluArguments(*fixed, x, weight, y, y_scale, 0))
            zero_rows(y, y_spec, rows, active)
            zero_rows(y_scale, scale_spec, rows, active)

        return run_blocks

    quantise = item_loop("hifloat8_quantise")
    measure = None if mode == HIFLOAT8_STATIC else item_loop("segment_maxima")

    def run(x: int, weight: int, group_index: int, scale: int, y: int, y_scale: int, y_origin: int) -> None:
        ends = group_index_ends(call, read(group_index))
        if measure is None:
            multipliers = array_at(scale, args.scale)
        else:
            maxima = np.empty((rows, segments), np.float32)
            measure(ends[-1] * segments, SwigluArguments(*fixed, x, weight, 0, maxima.ctypes.data, 0))
            scales, multipliers = _dynamic_scales(maxima, ends, args.dst_type_max, args.group_index is not None)
            array_at(y_scale, scale_spec)[:] = scales
        per_row, y_origin = _per_row(multipliers, ends, rows), y_origin if args.output_origin else 0
        arguments = SwigluArguments(*fixed, x, weight, y, per_row.ctypes.data, y_origin)
        quantise((rows if y_origin else ends[-1]) * segments, arguments)
        zero_rows(y, y_spec, rows, ends[-1])

    return run


def dequantize(setting: Setting) -> Kernel:
    call, args, (out,) = setting.call, setting.call.args, setting.call.outputs
    rows, blocks, mode = prod(out.shape[:-1]), out.shape[-1] // DEQUANTIZE_BLOCK, args.quant_mode
    decode = setting.item_loop(DEQUANTIZE_BLOCK, "codegen.low_bit:dequantise", quantised_dtype(args), mode)
    read = list_reader(args.group_index)

    def run(y: int, y_scale: int, group_index: int, scale: int, values: int) -> None:
        ends = group_index_ends(call, read(group_index))
        if mode not in BLOCK_SIZES:
            per_group = array_at(scale, args.scale) if mode == HIFLOAT8_STATIC else array_at(y_scale, args.y_scale)
            per_row = _per_row(per_group, ends, rows)
            y_scale = per_row.ctypes.data
        decode(ends[-1] * blocks, DequantizeArguments(y, y_scale, blocks, values))
        zero_rows(values, out, rows, ends[-1])

    return run
