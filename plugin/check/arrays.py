"""Tensors of every dtype as NumPy holds them, with no framework."""

from typing import NamedTuple

import numpy as np

from moefuse.graph_ops import DType, TensorSpec
from moefuse.graph_ops.dtypes import BFLOAT16, E1M2, E2M1, E4M3, E5M2, E8M0, HIFLOAT8
from moefuse.graph_ops.formats import code_values

_CODED = (E4M3, E5M2, E8M0, HIFLOAT8, E2M1, E1M2)


def storage_of(dtype: DType) -> np.dtype:
    return np.dtype(np.uint8 if dtype in _CODED else np.int16 if dtype is BFLOAT16 else dtype.name)


class Array(NamedTuple):
    stored: np.ndarray  # the bits, for a dtype that NumPy lacks
    dtype: DType

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.stored.shape, self.dtype)

    @property
    def values(self) -> np.ndarray:
        """As float64 or int64, with FP4's pairs unpacked."""
        codes = self.stored
        if self.dtype.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
        if self.dtype in _CODED:
            return code_values(self.dtype)[codes].astype(np.float64)
        if self.dtype is BFLOAT16:
            codes = (codes.astype(np.int32) << 16).view(np.float32)
        return codes.astype(np.float64 if codes.dtype.kind == "f" else np.int64)


def array(values: np.ndarray, dtype: DType) -> Array:
    """Rounds to a float or converts to an integer dtype."""
    if dtype is not BFLOAT16:
        return Array(np.asarray(values).astype(dtype.name), dtype)
    wide = np.asarray(values, np.float32)
    bits = np.where(np.isnan(wide), np.float32(np.nan), wide).view(np.int32)
    return Array(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.int16), dtype)
