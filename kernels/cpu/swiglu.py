"""swiglu_group_quant and dequantize."""

from array import array
from collections.abc import Hashable
from math import inf, prod

from moefuse.graph_ops.swiglu import (
    BLOCK_SIZES,
    HIFLOAT8_STATIC,
    clamp_bound,
    group_index_ends,
    quantised_dtype,
)

from .blocking import ceil_div
from .jobs import DEQUANTIZE_BLOCK, SWIGLU_SEGMENT, Activation, DequantizeArguments, SwigluArguments
from .launch import ItemLoop, Kernel, Setting, address_of, float_bits, list_reader, zero_rows


def swiglu_group_quant(setting: Setting) -> Kernel:
    call, args, (y_spec, scale_spec, _) = setting.call, setting.call.args, setting.call.outputs
    rows, width, mode = prod(y_spec.shape[:-1]), y_spec.shape[-1], args.quant_mode
    segments = ceil_div(width, SWIGLU_SEGMENT)
    fixed, read = (width, segments, float_bits(clamp_bound(args))), list_reader(args.group_index)
    activation = Activation(args.x.dtype, clamp_bound(args) < inf, args.weight is not None)

    def item_loop(generator: str, *description: Hashable) -> ItemLoop:
        return setting.item_loop(width // segments, f"codegen.low_bit:{generator}", activation, *description)

    if mode in BLOCK_SIZES:
        quantise = item_loop("block_quantise", y_spec.dtype, mode, args.round_scale)

        def run_blocks(x: int, weight: int, group_index: int, _: int, y: int, y_scale: int, __: int) -> None:
            active = group_index_ends(call, read(group_index))[-1]
            quantise(active * segments, SwigluArguments(*fixed, x, weight, y, y_scale))
            zero_rows(y, y_spec, rows, active)
            zero_rows(y_scale, scale_spec, rows, active)

        return run_blocks

    static = mode == HIFLOAT8_STATIC
    quantise = item_loop("hifloat8_quantise", mode, args.group_index is not None)
    measure, top_bits = None if static else item_loop("group_maxima"), float_bits(args.dst_type_max)

    def run(x: int, weight: int, group_index: int, scale: int, y: int, y_scale: int, y_origin: int) -> None:
        ends = array("q", group_index_ends(call, read(group_index)))
        maxima, y_origin = array("f", bytes(scale_spec.nbytes)), y_origin if args.output_origin else 0
        groups = address_of(ends), len(ends), scale if static else address_of(maxima)
        arguments = SwigluArguments(*fixed, x, weight, y, y_scale, y_origin, *groups, top_bits)
        if measure is not None:
            zero_rows(y_scale, scale_spec, 1, 0)  # an empty group's stays so
            measure(ends[-1] * segments, arguments)
        quantise((rows if y_origin else ends[-1]) * segments, arguments)
        zero_rows(y, y_spec, rows, ends[-1])

    return run


def dequantize(setting: Setting) -> Kernel:
    call, args, (out,) = setting.call, setting.call.args, setting.call.outputs
    rows, blocks, mode = prod(out.shape[:-1]), out.shape[-1] // DEQUANTIZE_BLOCK, args.quant_mode
    decode = setting.item_loop(DEQUANTIZE_BLOCK, "codegen.low_bit:dequantise", quantised_dtype(args), mode)
    read = list_reader(args.group_index)

    def run(y: int, y_scale: int, group_index: int, scale: int, values: int) -> None:
        ends, scales = (
            array("q", group_index_ends(call, read(group_index))),
            scale if mode == HIFLOAT8_STATIC else y_scale,
        )
        decode(ends[-1] * blocks, DequantizeArguments(y, scales, values, blocks, address_of(ends), len(ends)))
        zero_rows(values, out, rows, ends[-1])

    return run
