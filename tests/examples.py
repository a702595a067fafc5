"""A valid call of every operator in every mode, for any number of tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from support import int8, scales

import moefuse.torch as moe

EXPERTS, DEPTH, COLUMNS, TOP_K = 4, 40, 48, 2


class Example(NamedTuple):
    name: str
    tensors: Callable[[int], dict]
    options: dict

    def __call__(self, **tensors):
        return getattr(moe, self.name)(**{**self.options, **tensors})


def counts(rows):
    return torch.randint(0, EXPERTS, (rows,)).bincount(minlength=EXPERTS)


def _float_matmul(dtype, transposed=False, bias=True, cumulative=True):
    return lambda rows: {
        "x": torch.randn(rows, DEPTH).to(dtype),
        "weight": torch.randn((EXPERTS, COLUMNS, DEPTH) if transposed else (EXPERTS, DEPTH, COLUMNS)).to(dtype),
        "bias": torch.randn(EXPERTS, COLUMNS) if bias else None,
        "group_list": counts(rows).cumsum(0) if cumulative else counts(rows).int(),
    }


def _int8_matmul(rows, cumulative=True):
    groups = counts(rows).cumsum(0) if cumulative else counts(rows)
    return {"x": int8(rows, DEPTH), "weight": int8(EXPERTS, DEPTH, COLUMNS), "group_list": groups}


def _routed(mode, routing, quantised=False, nz=False):
    def tensors(tokens):
        ids, rows = torch.randint(0, EXPERTS, (tokens, TOP_K)), tokens * (1 if mode == "up" else TOP_K)
        ecounts, indices, _ = moe.route(ids, EXPERTS)
        if routing == "expert_ids":
            ecounts, indices = ids.flatten().bincount(minlength=EXPERTS).int(), ids.flatten().int()
        x, weight = (
            int8(*shape) if quantised else torch.randn(shape) for shape in [(rows, DEPTH), (EXPERTS, COLUMNS, DEPTH)]
        )
        extra = {"scale": scales(EXPERTS, COLUMNS), "scale2": scales(rows)} if quantised else {}
        return {
            "x": x,
            "weight": moe.to_fractal_nz(weight) if nz else weight,
            "ecounts": ecounts,
            "indices": indices,
            **extra,
        }

    options = {"top_k": TOP_K, "mode": mode, "routing": routing, "strict": False, "weight_format": "nz" if nz else "nd"}
    return Example(
        "grouped_matmul_with_routing", tensors, {**options, "out_dtype": torch.bfloat16 if quantised else None}
    )


def _swiglu(dst_type, quant_mode, grouped=False, **options):
    def tensors(rows):
        extra = {"weight": scales(rows) * 100, "group_index": counts(rows // 2)} if grouped else {}
        static = {"scale": scales(EXPERTS if grouped else 1) * 900} if quant_mode == 2 else {}
        return {"x": torch.randn(rows, 512).to(torch.float32 if grouped else torch.bfloat16), **extra, **static}

    return Example("swiglu_group_quant", tensors, {"dst_type": dst_type, "quant_mode": quant_mode, **options})


def _dequantize(source):
    def tensors(rows):
        given = source.tensors(rows)
        y, y_scale, _ = source(**given)
        return {"y": y, "y_scale": y_scale, **{name: given[name] for name in ("group_index", "scale") if name in given}}

    return Example("dequantize", tensors, {name: source.options[name] for name in ("dst_type", "quant_mode")})


EXAMPLES = {
    "grouped_matmul": Example("grouped_matmul", _float_matmul(torch.float32), {"split_item": 2}),
    "grouped_matmul-transposed": Example(
        "grouped_matmul",
        _float_matmul(torch.bfloat16, transposed=True, bias=False, cumulative=False),
        {"split_item": 3, "transpose_weight": True, "group_list_type": 1},
    ),
    "swiglu_quant": Example(
        "grouped_matmul_swiglu_quant",
        lambda rows: {**_int8_matmul(rows), "weight_scale": scales(EXPERTS, COLUMNS), "x_scale": scales(rows)},
        {"clamp_limit": 0.7},
    ),
    "quant_gmm": Example("npu_quant_gmm", lambda rows: {**_int8_matmul(rows), "scale": scales(EXPERTS, COLUMNS)}, {}),
    "quant_gmm-bf16": Example(
        "npu_quant_gmm_v2",
        lambda rows: {
            **_int8_matmul(rows, cumulative=False),
            "scale": scales(EXPERTS, COLUMNS).bfloat16(),
            "per_token_scale": scales(rows),
            "bias": int8(EXPERTS, COLUMNS).int(),
        },
        {"output_dtype": torch.bfloat16, "act_type": 2},
    ),
    "quant_gmm-int8": Example(
        "npu_quant_gmm",
        lambda rows: {**_int8_matmul(rows), "scale": moe.pack_quant_scale(scales(EXPERTS, COLUMNS))},
        {"output_dtype": torch.int8},
    ),
    "block_fp8": _swiglu(291, 0),
    "block_fp8-grouped": _swiglu(24, 0, grouped=True, round_scale=True, clamp_limit=1.1),
    "mx_fp8": _swiglu(292, 1, round_scale=True, block_size=32),
    "mx_e2m1": _swiglu(296, 1, round_scale=True),
    "mx_e1m2": _swiglu(297, 1, grouped=True, round_scale=True),
    "hifloat8-static": _swiglu(290, 2, grouped=True, output_origin=True),
    "hifloat8-dynamic": _swiglu(291, 3, dst_type_max=56.1),
    "up": _routed("up", "sorted"),
    "up-nz": _routed("up", "expert_ids", quantised=True, nz=True),
    "down": _routed("down", "expert_ids"),
    "down-w8a8": _routed("down", "sorted", quantised=True),
    "route": Example(
        "route", lambda rows: {"topk_ids": torch.randint(0, EXPERTS, (rows, TOP_K))}, {"num_experts": EXPERTS}
    ),
    "dynamic_quant": Example("dynamic_quant", lambda rows: {"x": torch.randn(rows, DEPTH).half()}, {}),
    "quantize_weight": Example("quantize_weight", lambda rows: {"weight": torch.randn(rows, DEPTH, COLUMNS)}, {}),
    "pack_quant_scale": Example(
        "pack_quant_scale", lambda rows: {"scale": scales(rows, 3), "offset": torch.randn(3) * 9}, {}
    ),
    "to_fractal_nz": Example("to_fractal_nz", lambda rows: {"weight": int8(rows, 17, 33)}, {}),
    "from_fractal_nz": Example(
        "from_fractal_nz", lambda rows: {"weight": int8(rows, 2, 32, 32)}, {"rows": 17, "columns": 33}
    ),
}
EXAMPLES |= {
    f"dequantize-{name}": _dequantize(EXAMPLES[name]) for name in ("block_fp8", "mx_fp8", "mx_e1m2", "hifloat8-static")
}
