"""The steps of moe_ffn that lie between its operators."""

import torch
from torch import Tensor
from torch.nn import functional

size = Tensor.size


def dtype(tensor: Tensor) -> torch.dtype:
    return tensor.dtype


def take(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows)


def flat_float32(tensor: Tensor) -> Tensor:
    return tensor.flatten().float()


def gated(both: Tensor, gates: Tensor, limit: float) -> Tensor:
    """SwiGLU, times each row's gate."""
    gate, up = both.float().chunk(2, -1)
    if 0 < limit <= torch.finfo().max:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (functional.silu(gate) * up * gates[:, None]).to(both.dtype)
