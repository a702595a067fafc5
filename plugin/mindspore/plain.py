"""The steps of moe_ffn that lie between its operators. They use no method of a tensor: see lowering.py."""

import mindspore as ms
from mindspore import Tensor, ops

dtype = ops.dtype


def size(tensor: Tensor, axis: int) -> int:
    return ops.shape(tensor)[axis]


def take(tensor: Tensor, rows: Tensor) -> Tensor:
    return ops.gather(tensor, rows, 0)


def flat_float32(tensor: Tensor) -> Tensor:
    return ops.reshape(ops.cast(tensor, ms.float32), (-1,))


def gated(both: Tensor, gates: Tensor, limit: float) -> Tensor:
    """SwiGLU, times each row's gate."""
    wide, width = ops.cast(both, ms.float32), ops.shape(both)[1] // 2
    gate, up = wide[:, :width], wide[:, width:]
    if limit > 0:
        gate, up = ops.clamp(gate, max=limit), ops.clamp(up, -limit, limit)
    return ops.cast(gate * ops.sigmoid(gate) * up * ops.expand_dims(gates, 1), ops.dtype(both))
