"""swiglu_group_quant and dequantize. Codes are made with integer operations, which every device has."""

import numpy as np
import torch
from torch import Tensor

from moefuse.graph_ops import Call, DType
from moefuse.graph_ops.dtypes import E8M0
from moefuse.graph_ops.formats import HIFLOAT8_KEY_SHIFT, MINIFLOATS, code_values, hifloat8_codes
from moefuse.graph_ops.swiglu import (
    BLOCK_FP8,
    BLOCK_SIZES,
    FP8_AMAX_FLOOR,
    HIFLOAT8_AMAX_FLOOR,
    HIFLOAT8_STATIC,
    MX,
    clamp_bound,
    group_index_ends,
    quantised_dtype,
)

from .bridge import torch_dtype


def swiglu(x: Tensor, limit: float) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    gate = gate.clamp(max=limit)
    return gate / (1 + (-gate).exp()) * up.clamp(-limit, limit)


def divide(values: Tensor | float, divisor: Tensor | float, device: torch.device) -> Tensor:
    """With a Python number on either side, torch multiplies by a reciprocal, which rounds differently."""
    left, right = (torch.as_tensor(side, dtype=torch.float32, device=device) for side in (values, divisor))
    return left / right


def _look_up(table: np.ndarray, indices: Tensor) -> Tensor:
    return torch.tensor(table, device=indices.device)[indices.long()]


def _power_of_two(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32)


def _encode(values: Tensor, dtype: DType) -> Tensor:
    """Nearest, ties to even. Inf and all that overflows get the code after the largest finite one."""
    form = MINIFLOATS[dtype]
    exponent = (values.abs().view(torch.int32) >> 23).clamp(min=form.min_exponent + 127)
    steps = (values.abs() / _power_of_two(exponent - form.mantissa_bits)).nan_to_num(posinf=0).round().int()
    codes = (steps + (exponent - 127 - form.min_exponent << form.mantissa_bits)).clamp(max=form.max_code + 1)
    if dtype.bits == 4:
        codes = codes.clamp(max=form.max_code)
    return (codes | values.signbit().int() << dtype.bits - 1).masked_fill(values.isnan(), 0x7F).to(torch.uint8)


def _fp8_blocks(blocks: Tensor, dtype: DType, mode: int, round_scale: bool) -> tuple[Tensor, Tensor]:
    blocks, top = blocks + 0.0, MINIFLOATS[dtype].max_value
    magnitudes = blocks.abs().nan_to_num(0, 0) if mode == BLOCK_FP8 else blocks.abs()
    largest = magnitudes.amax(-1, keepdim=True).clamp(min=FP8_AMAX_FLOOR)
    scale = largest * (1 / top)
    if not round_scale:
        return _encode(blocks * divide(top, largest, blocks.device), dtype), scale
    exponent = (scale.view(torch.int32) + 0x7FFFFF >> 23).masked_fill(~largest.isfinite(), 255)
    codes = _encode(blocks * _power_of_two(254 - exponent), dtype)
    return codes, exponent.to(torch.uint8) if mode == MX else _power_of_two(exponent)


def _fp4_blocks(blocks: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    field = (blocks.view(torch.int32) >> 23 & 255).amax(-1, keepdim=True)
    exponent = (field - MINIFLOATS[dtype].max_exponent).clamp(min=0).masked_fill(field == 255, 255)
    multiplier = _look_up(code_values(E8M0), 254 - exponent).masked_fill(field == 0, 0)
    codes = _encode(blocks * multiplier, dtype).masked_fill(field == 255, 0)
    return codes[..., ::2] | codes[..., 1::2] << 4, exponent.to(torch.uint8)


def _group_of_rows(call: Call, group_index: Tensor | None, device: torch.device) -> Tensor:
    """The group of each row that has one."""
    ends = group_index_ends(call, [] if group_index is None else group_index.tolist())
    return torch.tensor(np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0)), device=device)


def _as_output(call: Call, index: int, rows: Tensor) -> Tensor:
    """Pads the first rows of an output with zeros."""
    out = call.outputs[index]
    padded = rows.new_zeros(out.stored_shape)
    padded.view(-1)[: rows.numel()] = rows.flatten()
    return padded.view(torch_dtype(out.dtype))


def swiglu_group_quant(
    call: Call, x: Tensor, weight: Tensor | None, group_index: Tensor | None, scale: Tensor | None
) -> list[Tensor]:
    args, mode, dtype = call.args, call.args.quant_mode, call.outputs[0].dtype
    groups = _group_of_rows(call, group_index, x.device)
    values = swiglu(x.reshape(-1, x.shape[-1]), clamp_bound(args))
    if weight is not None:
        values = values * weight.reshape(-1, 1)
    origin = _as_output(call, 2, values.to(x.dtype)) if args.output_origin else x.new_empty(0)
    values = values[: len(groups)]
    if mode in BLOCK_SIZES:
        blocks = values.reshape(-1, BLOCK_SIZES[mode])
        if dtype.bits == 4:
            codes, scales = _fp4_blocks(blocks.to(x.dtype).float(), dtype)
        else:
            codes, scales = _fp8_blocks(blocks, dtype, mode, args.round_scale)
        return [_as_output(call, 0, codes), _as_output(call, 1, scales), origin]

    if mode == HIFLOAT8_STATIC and scale is not None:
        multipliers, scales = scale, scale.new_empty(0)
    else:
        largest = values.new_zeros(call.outputs[1].shape)
        largest.scatter_reduce_(0, groups, values.abs().amax(-1).clamp(min=HIFLOAT8_AMAX_FLOOR), "amax")
        scales = divide(largest, args.dst_type_max, x.device)
        multipliers = scales.reciprocal() if group_index is None else divide(args.dst_type_max, largest, x.device)
    keys = (values * multipliers[groups, None]).view(torch.int32) >> HIFLOAT8_KEY_SHIFT  # negative ones wrap
    return [_as_output(call, 0, _look_up(hifloat8_codes(), keys)), scales, origin]


def dequantize(
    call: Call, y: Tensor, y_scale: Tensor, group_index: Tensor | None, scale: Tensor | None
) -> list[Tensor]:
    mode, dtype, width = call.args.quant_mode, quantised_dtype(call.args), call.outputs[0].shape[-1]
    groups, codes = _group_of_rows(call, group_index, y.device), y.view(torch.uint8)
    if dtype.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1)
    values = _look_up(code_values(dtype), codes).reshape(-1, width)[: len(groups)]
    if mode in BLOCK_SIZES:
        scales = _look_up(code_values(E8M0), y_scale.view(torch.uint8)) if mode == MX else y_scale
        blocks = values.reshape(-1, BLOCK_SIZES[mode])
        values = blocks * scales.reshape(-1, 1)[: len(blocks)]
    elif mode == HIFLOAT8_STATIC and scale is not None:
        values = values / scale[groups, None]
    else:
        values = values * y_scale[groups, None]
    return [_as_output(call, 0, values)]
