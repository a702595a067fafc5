"""moe_ffn: two grouped GEMMs. One gathers its rows and one scatters them, so only SwiGLU's result is kept."""

from itertools import accumulate

from moefuse.graph_ops.dtypes import FLOAT32, INT8, INT64
from moefuse.graph_ops.swiglu import clamp_bound

from .blocking import round_up
from .gemm import Gemm, GemmShape
from .jobs import SCATTER, SWIGLU, Epilogue
from .launch import Kernel, Setting
from .matmul import weight_layout
from .operands import Sorter, row_quantiser
from .scatter import scattering
from .threads import borrow, give_back
from .tiles import LINE


def moe_ffn(setting: Setting) -> Kernel:
    args = setting.call.args
    (tokens, hidden), (experts, width, _), slots = args.x.shape, args.down.shape, args.topk_ids.elements
    dtype, quantised = args.down.dtype, args.down.dtype is INT8
    scale = FLOAT32 if quantised else None

    # A slot's factor starts as its gate, and with int8 is then multiplied by its activations' scale.
    activate = Epilogue(SWIGLU, dtype, scale=scale, row_scale=quantised, keeps_factor=quantised)
    up_shape, down_shape = (
        GemmShape(experts, slots, hidden, width, slots),
        GemmShape(experts, slots, width, hidden, tokens),
    )
    up = Gemm(
        setting.target, setting.threads, dtype, up_shape, weight_layout(setting, "gate_up"), activate, clamp_bound(args)
    )
    combine = Epilogue(SCATTER, args.x.dtype, scale=scale, row_scale=True)
    down = scattering(setting, dtype, down_shape, weight_layout(setting, "down"), combine)
    sort, quantise = Sorter(setting, experts, INT64), row_quantiser(setting, args.x) if quantised else None
    sizes = (8 * experts, 8 * slots, 4 * slots, slots * width * dtype.size, 4 * tokens, quantised * tokens * hidden)
    *offsets, size = accumulate((round_up(each, LINE) for each in (*sizes, sort.scratch_size)), initial=0)

    def run(x: int, gate_up: int, w_down: int, ids: int, weights: int, up_scale: int, down_scale: int, y: int) -> None:
        memory = borrow(size)
        ends, token_of, factors, activations, x_scale, codes, scratch = [memory.address + each for each in offsets]
        sort(ids, ends, token_of, factors, scratch, weights)
        if quantise:
            quantise(x, codes, x_scale)
        up.run(ends, codes if quantise else x, gate_up, activations, 0, up_scale, x_scale, factors, token_of)
        down(ends, activations, w_down, y, 0, down_scale, factors, 0, 0, token_of)
        give_back(memory, setting.threads)

    return run
