"""The float64 reference for torch tensors, and low-bit casts from ml_dtypes and en_dtypes."""

import en_dtypes
import ml_dtypes
import numpy as np
import torch

from moefuse.check import reference
from moefuse.check.reference import activation, experts_of, requantise, swiglu  # noqa: F401

FORMATS = {
    290: en_dtypes.hifloat8,
    291: ml_dtypes.float8_e5m2,
    292: ml_dtypes.float8_e4m3fn,
    296: ml_dtypes.float4_e2m1fn,
    297: en_dtypes.float4_e1m2,
}
_FP8_MAX = {291: 57344, 292: 448}
_FP8_RECIPROCAL = {291: 0x37924925, 292: 0x3B124925}
_NUMPY = {torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16, torch.float32: np.float32}


def f64(tensor):
    return tensor.detach().double().numpy()


def products(x, weight, experts):
    return reference.products(*(side if isinstance(side, np.ndarray) else f64(side) for side in (x, weight)), experts)


def summation_slack(x, weight, experts):
    return reference.summation_slack(f64(x), f64(weight), experts)


def int8_rows(values):
    """Before rounding, and the scales."""
    scale = reference.int8_scale(np.abs(values))
    return values / scale[..., None], scale


def encode(values, dst_type):
    """Codes of float32 values. FP4 and HiFloat8 saturate."""
    top = {290: 32768, 296: 6, 297: 1.75}.get(dst_type, np.inf)
    values = np.where(np.isfinite(values), np.clip(values, -top, top), values).astype(np.float32)
    with np.errstate(invalid="ignore"):
        codes = values.astype(FORMATS[dst_type]).view(np.uint8)
    return codes | (np.signbit(values).astype(np.uint8) << 3) if dst_type in (296, 297) else codes


def decode(codes, dst_type):
    return codes.view(FORMATS[dst_type]).astype(np.float32)


def unpack(pairs):
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)


def quantise_blocks(values, dst_type, mode, round_scale, dtype=torch.float32):
    """Of finite float32 values: one code per value, and the scales as y_scale holds them."""
    blocks = values.reshape(-1, 32 if mode else 128)
    if dst_type in (296, 297):
        blocks = blocks.astype(_NUMPY[dtype]).astype(np.float32)
        field = (blocks.view(np.uint32) >> 23 & 255).max(-1, keepdims=True).astype(int)
        byte = np.maximum(field - (2 if dst_type == 296 else 0), 0)
        scaled, scales = blocks * np.where(field, 2.0 ** (127 - byte), 0), byte.astype(np.uint8)
    else:
        blocks = blocks + np.float32(0)
        largest = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-4))
        scales = largest * np.uint32(_FP8_RECIPROCAL[dst_type]).view(np.float32)
        scaled = blocks * (np.float32(_FP8_MAX[dst_type]) / largest)
        if round_scale:
            power = np.ceil(np.log2(scales.astype(np.float64)))
            scaled, scales = blocks * 2.0**-power, (power + 127).astype(np.uint8) if mode else np.float32(2.0**power)
    return encode(scaled, dst_type).reshape(values.shape), scales.ravel()
