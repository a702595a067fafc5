"""A whole expert layer. It is no GE operator: graphs get it as several of the others."""

from .definition import Attr, Call, Input, Operator, TensorSpec
from .dtypes import FLOAT32, FLOATS, INDICES, INT8, INT64
from .matmul import MAX_INT8_DEPTH
from .routing import MAX_ROUTED_EXPERTS, choice_dims
from .swiglu import check_clamp_limit


def _moe_ffn(call: Call) -> tuple[TensorSpec, ...]:
    args = call.args
    check_clamp_limit(call)
    call.dtypes()
    tokens, hidden = call.dims("x", "T", "H")
    experts, _, columns = call.dims("gate_up", "E", "H", "2I")
    call.shape("gate_up", **{"E": experts, "H": hidden, "2I": columns})
    if experts < 1 or experts > MAX_ROUTED_EXPERTS or hidden < 1 or columns % 2 != 0 or columns < 2:
        fits = f"[E, H, 2I] with 1 to {MAX_ROUTED_EXPERTS} experts and H and I of at least 1: gate, then up columns"
        call.refuse_shape("gate_up", fits)
    call.shape("down", E=experts, I=columns // 2, H=hidden)
    _, top_k = choice_dims(call)
    call.shape("topk_ids", T=tokens, top_k=top_k)
    call.shape("topk_weights", T=tokens, top_k=top_k)
    if args.gate_up.dtype == INT8:
        if hidden > MAX_INT8_DEPTH or columns // 2 > MAX_INT8_DEPTH:
            call.refuse_shape("gate_up", f"H and I of at most {MAX_INT8_DEPTH}")
        for name in ("gate_up_scale", "down_scale"):
            if getattr(args, name) is None:
                call.refuse(name, "is None", "a float32 scale per output channel, as the weights are int8")
        call.shape("gate_up_scale", **{"E": experts, "2I": columns})
        call.shape("down_scale", E=experts, H=hidden)
    return (TensorSpec((tokens, hidden), args.x.dtype),)


_CHOICES = {"topk_ids": INDICES, "topk_weights": FLOATS}
MOE_FFN = Operator(
    "moe_ffn",
    "",
    inputs=(
        Input("x"),
        Input("gate_up"),
        Input("down"),
        Input("topk_ids", listable=INT64),
        Input("topk_weights"),
        Input("gate_up_scale", optional=True),
        Input("down_scale", optional=True),
    ),
    attrs=(Attr("clamp_limit", float, -1.0),),
    outputs=("y",),
    dtype_table=tuple(
        {
            "x": (x,),
            "gate_up": (weights,),
            "down": (weights,),
            "gate_up_scale": (scales,),
            "down_scale": (scales,),
            **_CHOICES,
        }
        for x in FLOATS
        for weights, scales in ((x, None), (INT8, FLOAT32))
    ),
    rule=_moe_ffn,
)
