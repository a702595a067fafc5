"""The range in which each value of a right result lies.

It is the reference's value, give or take what float32 may lose, with each end rounded to the output's format.
Codes are judged by the scales that came with them, as a scale on a rounding boundary may go either way.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Literal, NamedTuple

import numpy as np

from moefuse.graph_ops import Call, DType, TensorSpec
from moefuse.graph_ops.dtypes import BFLOAT16, E2M1, E4M3, FLOAT16, FLOAT32, HIFLOAT8, INT8
from moefuse.graph_ops.formats import code_values
from moefuse.graph_ops.swiglu import quantised_dtype

from . import reference
from .arrays import Array, array
from .reference import Floats, experts_of, products, summation_slack

_ROUNDINGS = 2.0**-20  # a few in float32
_FLUSHED = 2.0**-119  # what an exp that overflows or flushes may cost


class Range(NamedTuple):
    """NaN at an end asks for NaN. The whole number line admits anything."""

    low: np.ndarray
    high: np.ndarray

    def through(self, rising: Callable[[Floats], Floats]) -> "Range":
        return Range(rising(self.low), rising(self.high))

    def times(self, factor: Floats | float) -> "Range":
        low, high = self.low * factor, self.high * factor
        return Range(_around(np.minimum(low, high)).low, _around(np.maximum(low, high)).high)

    def rounded(self, dtype: DType) -> "Range":
        return self.through(lambda end: array(end, dtype).values)

    def magnitudes(self) -> "Range":
        return Range(np.maximum(np.maximum(self.low, -self.high), 0), np.maximum(-self.low, self.high))

    def anything_where(self, condition: np.ndarray) -> "Range":
        return Range(np.where(condition, -np.inf, self.low), np.where(condition, np.inf, self.high))

    def padded(self, rows: int) -> "Range":
        """Rows past the last group are zero."""
        return self.through(lambda end: np.concatenate([end, np.zeros((rows - len(end), *end.shape[1:]))]))


def _around(exact: Floats, slack: Floats | float = 0) -> Range:
    slack = np.where(
        np.isfinite(exact), np.nan_to_num(slack, nan=np.inf, posinf=np.inf) + _ROUNDINGS * np.abs(exact), 0
    )
    return Range(exact - slack, exact + slack)


def _exactly(values: np.ndarray) -> Range:
    return Range(values, values)


def _gated(exact: Floats, slope: Floats, factor: Floats | float = 0) -> Range:
    """exp multiplies the error of a large argument."""
    lost = _ROUNDINGS * np.abs(exact) * np.clip(-slope, 0, 128) + np.where(
        slope < -64, _FLUSHED * (1 + np.abs(factor)), 0
    )
    return _around(exact, lost)


def _experts(group_list: np.ndarray, counts: bool) -> np.ndarray:
    return experts_of(group_list if counts else np.diff(group_list, prepend=0))


def _grouped_matmul(call: Call, args: SimpleNamespace, _: object) -> list[Range]:
    weight = args.weight.swapaxes(1, 2) if args.transpose_weight else args.weight
    experts = _experts(args.group_list, args.group_list_type)
    bias = 0 if args.bias is None else args.bias[experts]
    sums = _around(products(args.x, weight, experts) + bias, summation_slack(args.x, weight, experts))
    return [sums.rounded(call.outputs[0].dtype)]


def _int8_rows(values: Range, scale: Floats) -> list[Range]:
    codes = values.times(1 / scale[..., None]).through(lambda end: np.clip(np.rint(np.nan_to_num(end)), -128, 127))
    return [codes, values.magnitudes().through(reference.int8_scale).times(1).rounded(FLOAT32)]


def _swiglu(values: Floats, clamp_limit: float, weight: Floats | float = 1) -> Range:
    gate, up = np.split(values, 2, axis=-1)
    up = np.minimum(np.abs(up), clamp_limit) if clamp_limit > 0 else up
    return _gated(reference.swiglu(values, np.float32(clamp_limit).item()) * weight, gate, up * weight)


def _swiglu_quant(call: Call, args: SimpleNamespace, got: Sequence[Floats]) -> list[Range]:
    experts = _experts(args.group_list, args.group_list_type)
    sums = products(args.x, args.weight, experts) * args.x_scale[: len(experts), None] * args.weight_scale[experts]
    return [each.padded(len(args.x)) for each in _int8_rows(_swiglu(sums, args.clamp_limit), got[1][: len(experts)])]


def _quant_gmm(call: Call, args: SimpleNamespace, _: object) -> list[Range]:
    experts, dtype = _experts(args.group_list, call.operator.name.endswith("v2")), call.outputs[0].dtype
    sums = products(args.x, args.weight, experts) + (0 if args.bias is None else args.bias[experts])
    if dtype is INT8:
        return [_exactly(reference.requantise(sums.astype(np.int64), args.scale[experts])).padded(len(args.x))]
    z = sums * args.scale[experts] * (1 if args.per_token_scale is None else args.per_token_scale[: len(experts), None])
    slope = reference.SLOPES[args.act_type](z) if args.act_type in reference.SLOPES else np.zeros(())
    return [_gated(reference.activation(z, args.act_type), slope, z).rounded(dtype).padded(len(args.x))]


def _with_routing(call: Call, args: SimpleNamespace, _: object) -> list[Range]:
    (out,), weight = call.outputs, args.weight
    if args.weight_format == "nz":
        weight = reference.untiled(weight, *(args.x.shape[1], out.shape[1])[:: -1 if args.transpose_b else 1])
    weight = weight.swapaxes(1, 2) if args.transpose_b else weight
    experts = _experts(args.ecounts, False) if args.routing == "sorted" else args.indices
    slots = np.arange(len(experts))
    tokens = args.indices[slots] if args.routing == "sorted" else slots // args.top_k
    sources, targets = (tokens, slots) if args.mode == "up" else (slots, tokens)
    rows, slack = products(args.x[sources], weight, experts), summation_slack(args.x[sources], weight, experts)
    if args.scale is not None:
        rows = rows * args.scale[experts] * args.scale2.reshape(-1, 1)[sources]
        slack = _ROUNDINGS * np.abs(rows)
    return [_summed(rows, slack, targets, out)]


def _summed(rows: Floats, slack: Floats, targets: np.ndarray, out: TensorSpec) -> Range:
    sums = np.zeros((out.shape[0], 2, out.shape[1]))
    np.add.at(sums, targets, np.stack([rows, slack], 1))
    return _around(sums[:, 0], sums[:, 1]).rounded(out.dtype)


def _steps(dtype: DType) -> Floats:
    return np.unique(code_values(dtype)[np.isfinite(code_values(dtype))]).astype(np.float64)


def _moe_ffn(call: Call, args: SimpleNamespace, _: object) -> list[Range]:
    (out,), chosen = call.outputs, np.flatnonzero(args.topk_ids < len(args.down))
    experts, tokens = args.topk_ids.ravel()[chosen], chosen // args.topk_ids.shape[1]
    gates = args.topk_weights.reshape(-1, 1)[chosen]
    if args.gate_up_scale is None:
        # In a graph, the results on both sides of SwiGLU are rounded to x's dtype.
        both = _around(
            products(args.x[tokens], args.gate_up, experts), summation_slack(args.x[tokens], args.gate_up, experts)
        )
        middle, ends = (both.low + both.high) / 2, both.rounded(out.dtype)
        (gate, up), (gate_lost, up_lost) = (
            np.split(each, 2, -1) for each in (middle, np.maximum(ends.high - middle, middle - ends.low))
        )
        exact = reference.swiglu(middle, args.clamp_limit)
        lost = 1.1 * gate_lost * (np.abs(up) + up_lost) + np.abs(gate) * up_lost + _ROUNDINGS * np.abs(exact)
        rounding, smallest = {FLOAT16: (2.0**-11, 2.0**-25), BFLOAT16: (2.0**-8, 0)}.get(out.dtype, (0, 0))
        hidden, lost = (
            exact * gates,
            (lost + rounding * (np.abs(exact) + lost)) * np.abs(gates) + smallest * (1 + np.abs(gates)),
        )
        down = args.down
    else:
        x_scale = reference.int8_scale(np.abs(args.x)).astype(np.float32)[:, None]
        codes = np.rint(np.nan_to_num(args.x.astype(np.float32) / x_scale))[tokens]
        values = _swiglu(
            products(codes, args.gate_up, experts) * x_scale[tokens] * args.gate_up_scale[experts], args.clamp_limit
        )
        scale = reference.int8_scale(np.abs(values.low + values.high) / 2)[:, None]
        (low, high), scales = _int8_rows(values.times(1), scale[:, 0])
        hidden = (low + high) / 2 * scale * gates
        scale_lost = np.maximum((scales.high - scales.low)[:, None] / 2 / scale, 4 * _ROUNDINGS)
        lost = (high - low) / 2 * np.abs(scale * gates) + scale_lost * np.abs(hidden)
        down = args.down * args.down_scale[:, None]
    slack = products(lost, np.abs(down), experts) + summation_slack(hidden, down, experts)
    sums = _summed(products(hidden, down, experts), slack, tokens, out)
    return [sums.anything_where(np.isinf(sums.low))]  # an activation that rounds to 0 turns an Inf into NaN


def _nearest(values: Range, dtype: DType) -> Range:
    """Finite values saturate. On a tie either neighbour is right."""
    steps = _steps(dtype)

    def end(value: Floats, side: Literal["left", "right"]) -> Floats:
        nearest = steps[np.searchsorted((steps[1:] + steps[:-1]) / 2, value, side)]
        return np.where(np.isfinite(value), nearest, np.nan if dtype is E4M3 else value)

    return Range(end(values.low, "left"), end(values.high, "right"))


def _blocks(call: Call, values: Range, scales: Floats) -> list[Range]:
    """One row per block."""
    dtype, mx = call.outputs[0].dtype, call.args.quant_mode == 1
    values = values.rounded(call.args.x.dtype) if dtype.bits == 4 else values
    finite = np.isfinite(values.low) & np.isfinite(values.high)
    largest = values.magnitudes().through(lambda end: np.where(finite | mx, end, 0).max(-1, keepdims=True))
    codes = _nearest(values.times(1 / scales), dtype)
    if dtype.bits == 4:
        wanted = largest.through(
            lambda end: np.maximum(2.0 ** np.floor(np.log2(end)) / (4 if dtype is E2M1 else 1), 2.0**-127)
        )
        codes = codes.through(lambda end: np.where(np.isnan(scales) | (largest.high < 2.0**-126), 0, end))
    else:
        wanted = largest.through(lambda end: np.maximum(end, 1e-4)).times(1 / _steps(dtype)[-1])
        wanted = wanted.through(lambda end: 2.0 ** np.ceil(np.log2(end))) if call.args.round_scale else wanted
        codes = codes.anything_where(np.isnan(scales))
    return [codes, wanted.through(lambda end: np.where(np.isfinite(end), end, np.nan))]


def _groups(args: SimpleNamespace, rows: int) -> np.ndarray:
    return experts_of(np.array([rows]) if args.group_index is None else args.group_index)


def _swiglu_group_quant(call: Call, args: SimpleNamespace, got: Sequence[Floats]) -> list[Range]:
    x = args.x.reshape(-1, args.x.shape[-1])
    every = _swiglu(x, args.clamp_limit, 1 if args.weight is None else args.weight.reshape(-1, 1))
    groups, width = _groups(args, len(x)), x.shape[1] // 2
    values = every.through(lambda end: end[: len(groups)])
    origin = every.rounded(call.args.x.dtype) if args.output_origin else _exactly(np.zeros(0))
    if args.quant_mode < 2:
        size = 32 if args.quant_mode else 128
        scales = got[1].reshape(-1, 1)[: values.low.size // size]
        codes, wanted = _blocks(call, values.through(lambda end: end.reshape(-1, size)), scales)
        unused = 2.0**-127 if args.quant_mode else 0  # byte 0
        wanted = wanted.through(lambda end: np.append(end, np.full(got[1].size - end.size, unused)))
        return [codes.padded(len(x) * width // size), wanted, origin]
    if args.quant_mode == 2:
        multipliers, wanted = args.scale, _exactly(np.zeros(0))
    else:
        of_rows = values.magnitudes().through(lambda end: np.maximum(end.max(-1), 1e-8))
        largest = of_rows.through(lambda end: np.array([end[groups == g].max(initial=0) for g in range(len(got[1]))]))
        multipliers, wanted = 1 / got[1], largest.times(1 / args.dst_type_max)
    return [_nearest(values.times(multipliers[groups, None]), HIFLOAT8).padded(len(x)), wanted, origin]


def _dequantize(call: Call, args: SimpleNamespace, _: object) -> list[Range]:
    shape = call.outputs[0].shape
    values = args.y.reshape(-1, shape[-1])
    groups = _groups(args, len(values))
    if args.quant_mode < 2:
        factors = args.y_scale.repeat(32 if args.quant_mode else 128).reshape(values.shape)[: len(groups)]
    else:
        factors = (1 / args.scale if args.quant_mode == 2 else args.y_scale)[groups, None]
    return [_around(values[: len(groups)] * factors).rounded(FLOAT32).padded(len(values))]


def _route(call: Call, args: SimpleNamespace, _: object) -> list[Range]:
    ids = args.topk_ids.ravel()
    order = np.lexsort([np.arange(ids.size), ids])
    totals = np.searchsorted(ids[order], np.arange(args.num_experts), "right")
    return [*map(_exactly, (totals, order // args.topk_ids.shape[1], order))]


def _quantize_weight(call: Call, args: SimpleNamespace, got: Sequence[Floats]) -> list[Range]:
    codes, scales = _int8_rows(_exactly(args.weight.swapaxes(1, 2)), got[1])
    return [codes.through(lambda end: end.swapaxes(1, 2)), scales]


_RANGES: dict[str, Callable[[Call, SimpleNamespace, Sequence[Floats]], list[Range]]] = {
    "grouped_matmul": _grouped_matmul,
    "grouped_matmul_swiglu_quant": _swiglu_quant,
    "npu_quant_gmm": _quant_gmm,
    "npu_quant_gmm_v2": _quant_gmm,
    "grouped_matmul_with_routing": _with_routing,
    "swiglu_group_quant": _swiglu_group_quant,
    "dequantize": _dequantize,
    "moe_ffn": _moe_ffn,
    "route": _route,
    "dynamic_quant": lambda _, args, got: _int8_rows(_exactly(args.x), got[1]),
    "quantize_weight": _quantize_weight,
    "pack_quant_scale": lambda _, args, __: [_exactly(reference.packed_scale(args.scale, args.offset))],
    "to_fractal_nz": lambda _, args, __: [_exactly(reference.tiled(args.weight))],
    "from_fractal_nz": lambda call, args, _: [_exactly(reference.untiled(args.weight, *call.outputs[0].shape[1:]))],
}


def first_fault(call: Call, tensors: Mapping[str, Array | None], outputs: Sequence[np.ndarray]) -> str | None:
    """Takes each output as Array stores it."""
    operator, got = call.operator, []
    for name, stored, spec in zip(operator.outputs, outputs, call.outputs, strict=True):
        if stored.shape != spec.stored_shape:
            return f"{name} has shape {list(stored.shape)}, not {list(spec.stored_shape)}"
        got.append(Array(stored, spec.dtype).values)
    if operator.name == "dequantize" and tensors["y"]:
        tensors = {**tensors, "y": tensors["y"]._replace(dtype=quantised_dtype(call.args))}
    with np.errstate(all="ignore"):
        args = SimpleNamespace(**{**vars(call.args), **{name: each and each.values for name, each in tensors.items()}})
        ranges = _RANGES[operator.name](call, args, got)
    for name, values, ends in zip(operator.outputs, got, ranges, strict=True):
        low, high = (end.reshape(values.shape) for end in ends)
        nan_is_right = np.isnan(low) | np.isnan(high) | ((low == -np.inf) & (high == np.inf))
        wrong = np.argwhere(~np.where(np.isnan(values), nan_is_right, (low <= values) & (values <= high)))
        if len(wrong):
            at = tuple(wrong[0].tolist())
            first = f"{list(at)} is {values[at]}, not {low[at]} to {high[at]}"
            return f"{len(wrong)} of {values.size} in {name} are wrong; {first}"
    return None
