"""moe_ffn: two grouped GEMMs. One gathers its rows and one scatters them, so only SwiGLU's result is kept."""

import numpy as np

from moefuse.graph_ops.dtypes import BFLOAT16, FLOAT32, INT8
from moefuse.graph_ops.routing import sort_by_expert
from moefuse.graph_ops.swiglu import clamp_bound

from .gemm import Gemm, GemmShape
from .jobs import SCATTER, SWIGLU, Epilogue
from .launch import Kernel, Setting, array_at
from .matmul import weight_layout
from .operands import row_quantiser


def moe_ffn(setting: Setting) -> Kernel:
    call, args = setting.call, setting.call.args
    (tokens, hidden), (experts, width, _), slots = args.x.shape, args.down.shape, args.topk_ids.elements
    dtype = args.down.dtype
    scale = FLOAT32 if dtype is INT8 else None

    def gemm(weight: str, shape: GemmShape, epilogue: Epilogue) -> Gemm:
        layout = weight_layout(setting, weight)
        return Gemm(setting.target, setting.threads, dtype, shape, layout, epilogue, clamp_bound(args))

    gate = Epilogue(SWIGLU, dtype, scale=scale, row_scale=dtype is INT8)
    up = gemm("gate_up", GemmShape(experts, slots, hidden, width, slots), gate)
    combine = Epilogue(SCATTER, args.x.dtype, scale=scale, row_scale=True)
    down = gemm("down", GemmShape(experts, slots, width, hidden, tokens), combine)
    quantise = row_quantiser(setting, args.x) if dtype is INT8 else None
    as_bits = args.topk_weights.dtype is BFLOAT16

    def run(
        x: int, gate_up: int, down_weight: int, ids: int, weights: int, up_scale: int, down_scale: int, y: int
    ) -> None:
        totals, token_of, order = sort_by_expert(call, array_at(ids, args.topk_ids).ravel(), experts)
        ends, token_at = totals.tolist(), token_of.ctypes.data
        gates = array_at(weights, args.topk_weights, as_bits).take(order)
        gates = (gates.astype(np.uint32) << 16).view(np.float32) if as_bits else gates.astype(np.float32, copy=False)
        activations = np.empty(slots * width * dtype.size, np.uint8)
        activations_at = activations.ctypes.data
        if quantise:
            scales, codes = np.zeros(slots + tokens, np.float32), np.empty(tokens * hidden, np.int8)
            scales_at, codes_at = scales.ctypes.data, codes.ctypes.data
            quantise(x, codes_at, scales_at + 4 * slots)
            up(ends, codes_at, gate_up, activations_at, 0, up_scale, scales_at + 4 * slots, scales_at, token_at)
            with np.errstate(all="ignore"):
                gates *= scales[:slots]
        else:
            up(ends, x, gate_up, activations_at, 0, 0, 0, 0, token_at)
        down(ends, activations_at, down_weight, y, 0, down_scale, gates.ctypes.data, 0, 0, token_at)

    return run
