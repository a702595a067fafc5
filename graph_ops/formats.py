"""What each code of the low-bit formats means."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from .dtypes import E1M2, E2M1, E4M3, E5M2, E8M0, FLOAT16, HIFLOAT8, DType


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a mantissa, with subnormals."""

    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    max_code: int  # of the largest finite value
    has_inf: bool = False

    @property
    def max_exponent(self) -> int:
        return (self.max_code >> self.mantissa_bits) - 1 + self.min_exponent

    @property
    def max_value(self) -> float:
        return self.magnitude(self.max_code)

    def magnitude(self, code: int) -> float:
        if code > self.max_code:
            return np.inf if self.has_inf and code == self.max_code + 1 else np.nan
        field, mantissa = divmod(code, 1 << self.mantissa_bits)
        return (min(field, 1) + mantissa / 2**self.mantissa_bits) * 2.0 ** (max(field, 1) - 1 + self.min_exponent)


MINIFLOATS = {
    E4M3: Minifloat(3, -6, 0x7E),
    E5M2: Minifloat(2, -14, 0x7B, has_inf=True),
    E2M1: Minifloat(1, 0, 7),
    E1M2: Minifloat(2, 0, 7),
    FLOAT16: Minifloat(10, -14, 0x7BFF, has_inf=True),
}

_HIFLOAT8_INF = 0x6F
_HIFLOAT8_NAN = 0x80
# First code of a range, exponent bits, smallest |exponent|, mantissa bits.
_HIFLOAT8_RANGES = ((0x60, 4, 8, 1), (0x40, 3, 4, 2), (0x20, 2, 2, 3), (0x10, 1, 1, 3), (0x08, 0, 0, 3))
# Ties round away from zero, so a float32's sign, exponent and top four mantissa bits decide its HiFloat8 code.
HIFLOAT8_KEY_SHIFT = 19


def _hifloat8_magnitude(code: int) -> float:
    if code == _HIFLOAT8_INF:
        return np.inf
    for first, exponent_bits, smallest, mantissa_bits in _HIFLOAT8_RANGES:
        if code >= first:
            field, mantissa = divmod(code - first, 1 << mantissa_bits)
            negative, offset = divmod(field, 1 << max(exponent_bits - 1, 0))
            return (1 + mantissa / 2**mantissa_bits) * 2.0 ** ((-1) ** negative * (smallest + offset))
    return 2.0 ** (code - 23) if code else 0.0


@cache
def code_values(dtype: DType) -> np.ndarray:
    """The float32 value of every code, indexed by code."""
    if dtype is E8M0:
        return np.array([2.0 ** (code - 127) for code in range(255)] + [np.nan], np.float32)
    magnitude = _hifloat8_magnitude if dtype is HIFLOAT8 else MINIFLOATS[dtype].magnitude
    positive = np.array([magnitude(code) for code in range(1 << (dtype.bits - 1))], np.float32)
    values = np.concatenate([positive, -positive])
    if dtype is HIFLOAT8:
        values[_HIFLOAT8_NAN] = np.nan
    return values


@cache
def hifloat8_codes() -> np.ndarray:
    """The HiFloat8 code of a float32, indexed by its bits shifted right by HIFLOAT8_KEY_SHIFT."""
    values = code_values(HIFLOAT8)[:128]
    ascending = np.argsort(values)[:-1]  # without Inf, so that finite overflow saturates
    midpoints = (values[ascending[:-1]] + values[ascending[1:]]) / 2
    keys = np.arange(1 << (31 - HIFLOAT8_KEY_SHIFT), dtype=np.int32) << HIFLOAT8_KEY_SHIFT
    codes = ascending[np.searchsorted(midpoints.view(np.int32), keys, side="right")]
    inf = np.float32(np.inf).view(np.int32)
    codes[keys == inf] = _HIFLOAT8_INF
    codes[keys > inf] = _HIFLOAT8_NAN
    return np.concatenate([codes, np.where(codes == 0, 0, codes | 0x80)]).astype(np.uint8)
