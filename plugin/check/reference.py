"""The operators' arithmetic in NumPy float64. It shares no code with any kernel."""

from collections.abc import Callable

import numpy as np

Floats = np.ndarray


def experts_of(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def products(x: Floats, weight: Floats, experts: np.ndarray) -> Floats:
    """x[i] @ weight[experts[i]]. Exact for int8."""
    out = np.zeros((len(experts), weight.shape[2]))
    for expert in set(experts.tolist()):
        rows = np.flatnonzero(experts == expert)
        out[rows] = x[rows].astype(np.float64) @ weight[expert].astype(np.float64)
    return out


def summation_slack(x: Floats, weight: Floats, experts: np.ndarray) -> Floats:
    """Far below one misplaced product, well above what float32 sums of a few thousand terms lose."""
    return 2.0**-21 * products(np.abs(x), np.abs(weight), experts)


def sigmoid(z: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-z))


# Each of these activations is z * sigmoid(slope(z)).
SLOPES: dict[int, Callable[[Floats], Floats]] = {
    2: lambda z: np.sqrt(8 / np.pi) * (z + 0.044715 * z**3),
    4: lambda z: 1.702 * z,
    5: lambda z: z,
}


def activation(z: Floats, act_type: int) -> Floats:
    return z * sigmoid(SLOPES[act_type](z)) if act_type in SLOPES else np.maximum(z, 0) if act_type else z


def swiglu(values: Floats, clamp_limit: float = -1.0) -> Floats:
    gate, up = np.split(values, 2, axis=-1)
    if clamp_limit > 0:
        gate, up = np.minimum(gate, clamp_limit), np.clip(up, -clamp_limit, clamp_limit)
    return gate * sigmoid(gate) * up


def int8_scale(magnitudes: Floats) -> Floats:
    return np.maximum(magnitudes.max(-1), 2.0**-126) / 127


def requantise(sums: np.ndarray, words: np.ndarray) -> np.ndarray:
    """npu_quant_gmm's int8 output, from int64 sums and packed scales."""
    sums = np.where(words >> 36 & 1, np.clip(sums >> (words >> 32 & 15) + 1, -32768, 32767), sums)
    multiplier = (words >> 13 << 13).astype(np.uint32).view(np.float32)
    offset = words >> 37 & 511
    rounded = np.clip(np.rint(np.nan_to_num(sums.astype(np.float32) * multiplier)), -256, 255).astype(np.int64)
    value = rounded + offset - 512 * (offset > 255)
    return np.where(words >> 46 & 1, np.clip(value, -128, 127), np.clip(value, 0, 255)).astype(np.int8)


def packed_scale(scale: Floats, offset: Floats | None = None) -> np.ndarray:
    steps = np.clip(np.rint(np.nan_to_num(0 if offset is None else offset)), -256, 255).astype(np.int64)
    return scale.astype(np.float32).view(np.uint32).astype(np.int64) >> 13 << 13 | steps % 512 << 37 | 1 << 46


def tiled(weight: np.ndarray) -> np.ndarray:
    """FRACTAL_NZ."""
    padded = np.pad(weight, [(0, 0), (0, -weight.shape[1] % 16), (0, -weight.shape[2] % 32)])
    experts, rows, columns = padded.shape
    return padded.reshape(experts, rows, columns // 32, 32).swapaxes(1, 2).copy()


def untiled(weight: np.ndarray, rows: int, columns: int) -> np.ndarray:
    row, column = np.indices((rows, columns))
    flat = weight.reshape(*weight.shape[:2], int(np.prod(weight.shape[2:-1])), 32)
    return flat[:, column // 32, row, column % 32]
