"""The operators that prepare the matmuls' operands."""

import torch
from torch import Tensor

from moefuse.graph_ops import Call, int8
from moefuse.graph_ops.layouts import NZ_COLUMNS, nz_shape
from moefuse.graph_ops.routing import sort_by_expert

from .swiglu import divide


def quantise_last_dim(values: Tensor) -> tuple[Tensor, Tensor]:
    values = values.float()
    scale = divide(values.abs().amax(-1).clamp(min=int8.INT8_AMAX_FLOOR), 127, values.device)
    return (values / scale[..., None]).nan_to_num().round().clamp(-128, 127).to(torch.int8), scale


def dynamic_quant(call: Call, x: Tensor) -> list[Tensor]:
    return list(quantise_last_dim(x))


def quantize_weight(call: Call, weight: Tensor) -> list[Tensor]:
    y, scale = (
        weight.new_empty(weight.shape, dtype=torch.int8),
        weight.new_empty(call.outputs[1].shape, dtype=torch.float32),
    )
    for expert, matrix in enumerate(weight):  # one at a time, to keep the float32 image small
        y.mT[expert], scale[expert] = quantise_last_dim(matrix.T)
    return [y, scale]


def route(call: Call, topk_ids: Tensor) -> list[Tensor]:
    results = sort_by_expert(call, topk_ids.cpu().numpy().ravel())
    return [torch.tensor(result, dtype=torch.int32, device=topk_ids.device) for result in results]


def pack_quant_scale(call: Call, scale: Tensor, offset: Tensor | None) -> list[Tensor]:
    words = scale.view(torch.int32).long() & int8.MULTIPLIER_MASK | 1 << int8.SIGNED_AT
    if offset is not None:
        offsets = offset.nan_to_num().round().clamp(int8.OFFSET_MIN, int8.OFFSET_MAX).long()
        words |= (offsets & int8.OFFSET_MASK) << int8.OFFSET_AT
    return [words]


def to_fractal_nz(call: Call, weight: Tensor) -> list[Tensor]:
    experts, chunks, rows, _ = call.outputs[0].shape
    padded = weight.new_zeros(experts, rows, chunks * NZ_COLUMNS)
    padded[:, : weight.shape[1], : weight.shape[2]] = weight
    return [padded.view(experts, rows, chunks, NZ_COLUMNS).transpose(1, 2)]


def untile(weight: Tensor, rows: int, columns: int) -> Tensor:
    return weight.reshape(nz_shape(len(weight), rows, columns)).transpose(1, 2).flatten(2)[:, :rows, :columns]


def from_fractal_nz(call: Call, weight: Tensor) -> list[Tensor]:
    return [untile(weight, *call.outputs[0].shape[1:]).clone()]
