"""A valid call of every operator in every mode, at any size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from moefuse.graph_ops import BY_NAME, DST_TYPES, Call, DType
from moefuse.graph_ops.dtypes import BFLOAT16, E8M0, FLOAT16, FLOAT32, HIFLOAT8, INT8, INT32, INT64, UINT8
from moefuse.graph_ops.formats import code_values
from moefuse.graph_ops.layouts import nz_shape

from .arrays import Array, array
from .reference import packed_scale, tiled

Tensors = dict[str, Array | None]


class Draw(NamedTuple):
    """Random operands of these sizes."""

    random: np.random.Generator
    rows: int
    experts: int = 4
    depth: int = 40
    columns: int = 48
    top_k: int = 2

    def floats(self, *shape: int, dtype: DType = FLOAT32, spread: float = 1) -> Array:
        return array(self.random.standard_normal(shape, np.float32) * spread, dtype)

    def int8(self, *shape: int, dtype: DType = INT8) -> Array:
        return array(self.random.integers(-128, 128, shape, np.int8), dtype)

    def scales(self, *shape: int, dtype: DType = FLOAT32, top: float = 0.01) -> Array:
        return array(self.random.uniform(top / 10, top, shape), dtype)

    def groups(self, rows: int, counts: bool, dtype: DType = INT64) -> Array:
        sizes = np.bincount(self.random.integers(0, self.experts, rows), minlength=self.experts)
        return array(sizes if counts else sizes.cumsum(), dtype)

    def ids(self) -> np.ndarray:
        return self.random.integers(0, self.experts, (self.rows, self.top_k))


class Case(NamedTuple):
    name: str  # the operator's
    tensors: Callable[[Draw], Tensors]
    options: dict[str, Any]  # those that do not depend on the sizes

    def arguments(self, draw: Draw) -> tuple[Tensors, dict[str, Any]]:
        sized = {
            "route": {"num_experts": draw.experts},
            "grouped_matmul_with_routing": {"top_k": draw.top_k},
            "from_fractal_nz": {"rows": draw.depth, "columns": draw.columns},
        }
        return self.tensors(draw), {**self.options, **sized.get(self.name, {})}


def bind(name: str, tensors: Tensors, options: dict[str, Any]) -> Call:
    operator = BY_NAME[name]
    specs = [given and given.spec for given in (tensors.get(tensor.name) for tensor in operator.inputs)]
    return operator.bind(specs, [options.get(attr.name, attr.default) for attr in operator.attrs])


def _float_matmul(dtype: DType, transposed: bool = False, split_item: int = 2) -> Case:
    """The transposed form also has counts and no bias."""

    def tensors(draw: Draw) -> Tensors:
        stored = (draw.columns, draw.depth) if transposed else (draw.depth, draw.columns)
        return {
            "x": draw.floats(draw.rows, draw.depth, dtype=dtype),
            "weight": draw.floats(draw.experts, *stored, dtype=dtype),
            "bias": None if transposed else draw.floats(draw.experts, draw.columns),
            "group_list": draw.groups(draw.rows, transposed, INT32 if transposed else INT64),
        }

    options = {"transpose_weight": True, "group_list_type": 1} if transposed else {}
    return Case("grouped_matmul", tensors, {"split_item": split_item, **options})


def _int8_matmul(name: str, rest: Callable[[Draw], Tensors], **options: Any) -> Case:
    def tensors(draw: Draw) -> Tensors:
        x, weight = draw.int8(draw.rows, draw.depth), draw.int8(draw.experts, draw.depth, draw.columns)
        return {"x": x, "weight": weight, "group_list": draw.groups(draw.rows, name.endswith("v2")), **rest(draw)}

    return Case(name, tensors, options)


def _routed(mode: str, routing: str, dtype: DType = FLOAT32, nz: bool = False) -> Case:
    def tensors(draw: Draw) -> Tensors:
        ids, rows = draw.ids().ravel(), draw.rows * (1 if mode == "up" else draw.top_k)
        counts, tokens = np.bincount(ids, minlength=draw.experts), ids.argsort(kind="stable") // draw.top_k
        ecounts, indices = (counts.cumsum(), tokens) if routing == "sorted" else (counts, ids)
        operand = draw.int8 if dtype is INT8 else draw.floats
        x, weight = operand(rows, draw.depth, dtype=dtype), operand(draw.experts, draw.columns, draw.depth, dtype=dtype)
        scales = {"scale": draw.scales(draw.experts, draw.columns), "scale2": draw.scales(rows)}
        return {
            "x": x,
            "weight": Array(tiled(weight.stored), INT8) if nz else weight,
            "ecounts": array(ecounts, INT32),
            "indices": array(indices, INT32),
            **(scales if dtype is INT8 else {}),
        }

    options = {"mode": mode, "routing": routing, "strict": False, "weight_format": "nz" if nz else "nd"}
    return Case("grouped_matmul_with_routing", tensors, {**options, "out_dtype": BFLOAT16 if dtype is INT8 else None})


def _width(draw: Draw) -> int:
    return 128 * (1 + draw.columns // 40)


def _grouping(draw: Draw, mode: int, grouped: bool) -> Tensors:
    static = {"scale": draw.scales(draw.experts if grouped else 1, top=9)} if mode == 2 else {}
    return {**({"group_index": draw.groups(draw.rows // 2, counts=True)} if grouped else {}), **static}


def _swiglu(dst_type: int, quant_mode: int, grouped: bool = False, **options: Any) -> Case:
    def tensors(draw: Draw) -> Tensors:
        x = draw.floats(draw.rows, 2 * _width(draw), dtype=FLOAT32 if grouped else BFLOAT16)
        weight = {"weight": draw.scales(draw.rows, top=1)} if grouped else {}
        return {"x": x, **weight, **_grouping(draw, quant_mode, grouped)}

    return Case("swiglu_group_quant", tensors, {"dst_type": dst_type, "quant_mode": quant_mode, **options})


def _dequantize(dst_type: int, mode: int, grouped: bool = False) -> Case:
    def tensors(draw: Draw) -> Tensors:
        dtype, rows, width = DST_TYPES[dst_type], draw.rows, _width(draw)
        codes = np.arange(256) if dtype.bits == 4 else np.flatnonzero(np.isfinite(code_values(dtype)))
        y = draw.random.choice(codes, (rows, width * dtype.bits // 8)).astype(np.uint8)
        if mode == 1:
            y_scale = Array(draw.random.integers(110, 140, (rows, width // 64, 2), np.uint8), E8M0)
        else:
            y_scale = draw.scales(*{0: (rows, width // 128), 2: (0,), 3: (draw.experts if grouped else 1,)}[mode])
        held_as = UINT8 if dtype is HIFLOAT8 or dtype.bits == 4 else dtype
        return {"y": Array(y, held_as), "y_scale": y_scale, **_grouping(draw, mode, grouped)}

    return Case("dequantize", tensors, {"dst_type": dst_type, "quant_mode": mode})


def _layer(dtype: DType, weights: DType, **options: Any) -> Case:
    def tensors(draw: Draw) -> Tensors:
        experts, hidden, width = draw.experts, draw.depth, (draw.columns + 1) // 2
        shapes = {"gate_up": (experts, hidden, 2 * width), "down": (experts, width, hidden)}
        found: Tensors = {"x": draw.floats(draw.rows, hidden, dtype=dtype)}
        for name, shape in shapes.items():
            if weights is INT8:
                found |= {name: draw.int8(*shape), f"{name}_scale": draw.scales(experts, shape[2], top=0.004)}
            else:
                found[name] = draw.floats(*shape, dtype=dtype, spread=shape[1] ** -0.5)
        ids = array(draw._replace(experts=experts + 1).ids(), INT64)
        return {**found, "topk_ids": ids, "topk_weights": draw.scales(draw.rows, draw.top_k, dtype=dtype, top=1)}

    return Case("moe_ffn", tensors, options)


# Each of these is one operator, and so one node of a graph.
CASES = {
    "grouped_matmul": _float_matmul(FLOAT32),
    "grouped_matmul-fp16": _float_matmul(FLOAT16),
    "grouped_matmul-transposed": _float_matmul(BFLOAT16, transposed=True, split_item=3),
    "swiglu_quant": _int8_matmul(
        "grouped_matmul_swiglu_quant",
        lambda draw: {"weight_scale": draw.scales(draw.experts, draw.columns), "x_scale": draw.scales(draw.rows)},
        clamp_limit=0.7,
    ),
    "quant_gmm": _int8_matmul("npu_quant_gmm", lambda draw: {"scale": draw.scales(draw.experts, draw.columns)}),
    "quant_gmm-bf16": _int8_matmul(
        "npu_quant_gmm_v2",
        lambda draw: {
            "scale": draw.scales(draw.experts, draw.columns, dtype=BFLOAT16),
            "per_token_scale": draw.scales(draw.rows),
            "bias": draw.int8(draw.experts, draw.columns, dtype=INT32),
        },
        output_dtype=BFLOAT16,
        act_type=2,
    ),
    "quant_gmm-int8": _int8_matmul(
        "npu_quant_gmm",
        lambda draw: {"scale": Array(packed_scale(draw.scales(draw.experts, draw.columns).values), INT64)},
        output_dtype=INT8,
    ),
    "block_fp8": _swiglu(291, 0),
    "block_fp8-grouped": _swiglu(24, 0, grouped=True, round_scale=True, clamp_limit=1.1),
    "mx_fp8": _swiglu(292, 1, round_scale=True, block_size=32),
    "mx_e2m1": _swiglu(296, 1, round_scale=True),
    "mx_e1m2": _swiglu(297, 1, grouped=True, round_scale=True),
    "hifloat8-static": _swiglu(290, 2, grouped=True, output_origin=True),
    "hifloat8-dynamic": _swiglu(291, 3, dst_type_max=56.1),
    "up": _routed("up", "sorted"),
    "up-nz": _routed("up", "expert_ids", INT8, nz=True),
    "down": _routed("down", "expert_ids"),
    "down-w8a8": _routed("down", "sorted", INT8),
    "route": Case("route", lambda draw: {"topk_ids": array(draw.ids(), INT64)}, {}),
    "dynamic_quant": Case("dynamic_quant", lambda draw: {"x": draw.floats(draw.rows, draw.depth, dtype=FLOAT16)}, {}),
    "quantize_weight": Case(
        "quantize_weight", lambda draw: {"weight": draw.floats(draw.rows, draw.depth, draw.columns)}, {}
    ),
    "pack_quant_scale": Case(
        "pack_quant_scale", lambda draw: {"scale": draw.scales(draw.rows, 3), "offset": draw.floats(3, spread=9)}, {}
    ),
    "to_fractal_nz": Case("to_fractal_nz", lambda draw: {"weight": draw.int8(draw.rows, draw.depth, draw.columns)}, {}),
    "from_fractal_nz": Case(
        "from_fractal_nz", lambda draw: {"weight": draw.int8(*nz_shape(draw.rows, draw.depth, draw.columns))}, {}
    ),
    "dequantize-block_fp8": _dequantize(291, 0),
    "dequantize-mx_fp8": _dequantize(292, 1),
    "dequantize-mx_e1m2": _dequantize(297, 1, grouped=True),
    "dequantize-hifloat8-static": _dequantize(290, 2, grouped=True),
    "dequantize-hifloat8-dynamic": _dequantize(290, 3, grouped=True),
}
LAYER_CASES = {
    "moe_ffn-float32": _layer(FLOAT32, FLOAT32, clamp_limit=0.9),
    "moe_ffn-float16": _layer(FLOAT16, FLOAT16),
    "moe_ffn-bfloat16": _layer(BFLOAT16, BFLOAT16),
    "moe_ffn-w8a8": _layer(BFLOAT16, INT8),
    "moe_ffn-w8a8-float32": _layer(FLOAT32, INT8, clamp_limit=0.9),
}
ALL_CASES = CASES | LAYER_CASES
