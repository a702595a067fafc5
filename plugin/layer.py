"""moe_ffn as a sequence of the operators, for graphs, gradients and every back end but the tuned one.

MindSpore compiles this from its source. `moe` is the framework's module of operators, and `plain` has the few steps
between them.
"""

from typing import Any


def expert_layer(moe: Any, plain: Any, inputs: Any, clamp_limit: float) -> Any:
    x, gate_up, down, topk_ids, topk_weights, gate_up_scale, down_scale = inputs
    totals, tokens, order = moe.route(topk_ids, plain.size(down, 0))
    gates = plain.take(plain.flat_float32(topk_weights), order)
    routed = {"top_k": plain.size(topk_weights, 1), "transpose_b": False, "strict": False}
    if gate_up_scale is None:
        both = moe.grouped_matmul_with_routing(x, gate_up, totals, tokens, **routed)
        hidden = plain.gated(both, gates, clamp_limit)
        return moe.grouped_matmul_with_routing(hidden, down, totals, tokens, mode="down", **routed)
    codes, scale = moe.dynamic_quant(x)
    hidden, scale = moe.grouped_matmul_swiglu_quant(
        plain.take(codes, tokens), gate_up, gate_up_scale, plain.take(scale, tokens), totals, clamp_limit=clamp_limit
    )
    # Each row's gate rides on its scale, so the down projection's sum is the weighted one.
    operands = (hidden, down, totals, tokens, down_scale, scale * gates)
    return moe.grouped_matmul_with_routing(*operands, mode="down", out_dtype=plain.dtype(x), **routed)
