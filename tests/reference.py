"""The operators in NumPy float64, sharing no code with moefuse. Low-bit casts come from ml_dtypes and en_dtypes."""

import en_dtypes
import ml_dtypes
import numpy as np
import torch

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


def experts_of(counts):
    return np.repeat(np.arange(len(counts)), counts)


def products(x, weight, experts):
    """x[i] @ weight[experts[i]]. Exact for int8."""
    x, weight = (side if isinstance(side, np.ndarray) else f64(side) for side in (x, weight))
    out = np.zeros((len(experts), weight.shape[2]))
    for expert in set(experts.tolist()):
        rows = np.flatnonzero(experts == expert)
        out[rows] = x[rows] @ weight[expert]
    return out


def summation_slack(x, weight, experts):
    """Far below one misplaced product, well above what float32 sums of these lengths lose."""
    return 2.0**-21 * products(np.abs(f64(x)), np.abs(f64(weight)), experts)


def sigmoid(z):
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-z))


ACTIVATIONS = {
    0: lambda z: z,
    1: lambda z: np.maximum(z, 0),
    2: lambda z: z * sigmoid(np.sqrt(8 / np.pi) * (z + 0.044715 * z**3)),
    4: lambda z: z * sigmoid(1.702 * z),
    5: lambda z: z * sigmoid(z),
}


def swiglu(values, clamp_limit=-1.0):
    gate, up = np.split(values, 2, axis=-1)
    if clamp_limit > 0:
        gate, up = np.minimum(gate, clamp_limit), np.clip(up, -clamp_limit, clamp_limit)
    return gate * sigmoid(gate) * up


def int8_rows(values):
    """Before rounding, and the scales."""
    scale = np.maximum(np.abs(values).max(-1), 2.0**-126) / 127
    return values / scale[..., None], scale


def requantise(sums, word):
    """One element, in Python integers."""
    if word >> 36 & 1:
        sums = min(max(sums >> (word >> 32 & 15) + 1, -32768), 32767)
    multiplier = np.uint32(word >> 13 << 13 & 0xFFFFFFFF).view(np.float32)
    offset = word >> 37 & 511
    value = min(max(round(float(np.float32(sums) * multiplier)), -256), 255) + offset - 512 * (offset > 255)
    return (min(max(value, -128), 127) if word >> 46 & 1 else min(max(value, 0), 255)) % 256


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
