"""The grouped matmul that gathers or scatters its rows, and the operator that sorts tokens by expert."""

from typing import NamedTuple

import numpy as np

from .definition import Attr, Call, Input, Operator, TensorSpec, differs
from .dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INDICES, INT8, INT32, INT64, DType
from .groups import running_totals
from .layouts import check_nz_shape
from .matmul import expert_dims, row_dims

_BAD_PARAM = " [ERROR_INVALID_PARAM]"
_BAD_COUNT = " [ERROR_INVALID_IN_TENSOR_NUM]"
_BAD_DTYPE = " [ERROR_INVALID_TENSOR_INI_MATCH]"
_BAD_DIM = " [ERROR_INVALID_TENSOR_DIM]"
_LIFTED = ". That is ATB's limit, which strict=False lifts"

# ATB's ranges, both ends included.
_TOP_K, _EXPERTS, _TOKENS, _HIDDEN, _EXPERT_WIDTH = (2, 10), (128, 256), (128, 512), (32, 5120), (32, 256)
_ALIGNMENT = 32
_INT32_MAX = 2**31 - 1
MAX_ROUTED_EXPERTS = 65535  # ids are sorted as 16-bit keys


def _check_parameters(call: Call) -> None:
    args, parameters = call.args, call.noting(_BAD_PARAM)
    parameters.choice("mode", ("up", "down"))
    parameters.choice("routing", ("sorted", "expert_ids"))
    parameters.choice("weight_format", ("nd", "nz"))
    parameters.choice("out_dtype", (None, *FLOATS))
    if args.strict:
        call.noting(_LIFTED + _BAD_PARAM).choice("out_dtype", (None, FLOAT16, BFLOAT16))
    if args.strict and not _TOP_K[0] <= args.top_k <= _TOP_K[1]:
        call.noting(_LIFTED + _BAD_PARAM).refuse("top_k", f"is {args.top_k}", f"{_TOP_K[0]} to {_TOP_K[1]}")
    if args.top_k < 1:
        parameters.refuse("top_k", f"is {args.top_k}", "at least 1")

    for name in ("scale", "scale2"):
        given = getattr(args, name) is not None
        if given and args.out_dtype is None:
            call.noting(_BAD_COUNT).refuse(name, "is given", "None, or an out_dtype of float16 or bfloat16 for W8A8")
        if not given and args.out_dtype is not None:
            call.noting(_BAD_COUNT).refuse(name, "is None", "a float32 tensor: out_dtype selects W8A8")


def _check_dtypes(call: Call) -> None:
    args, dtypes = call.args, call.noting(_BAD_DTYPE)
    dtypes.dtypes()
    if args.x.dtype != INT8:
        dtypes.choice("weight_format", ("nd",), "unless the weight is int8")
    if args.strict:
        atb = {"x": [FLOAT16, BFLOAT16, INT8], "ecounts": [INT32], "indices": [INT32]}
        call.noting(_LIFTED + _BAD_DTYPE).dtypes([atb])


def _check_ranges(call: Call, tokens: int, experts: int, depth: int, columns: int) -> None:
    depth_range, column_range = (_HIDDEN, _EXPERT_WIDTH) if call.args.mode == "up" else (_EXPERT_WIDTH, _HIDDEN)
    for argument, what, size, (low, high), multiple in (
        ("x", "tokens", tokens, _TOKENS, 1),
        ("weight", "experts", experts, _EXPERTS, 1),
        ("weight", "input channels", depth, depth_range, _ALIGNMENT),
        ("weight", "output channels", columns, column_range, _ALIGNMENT),
    ):
        if size < low or size > high or size % multiple != 0:
            step = f", a multiple of {multiple}" if multiple > 1 else ""
            call.refuse(argument, f"has {size} {what}", f"{low} to {high}{step}")


def _with_routing(call: Call) -> tuple[TensorSpec, ...]:
    _check_parameters(call)
    _check_dtypes(call)
    call, args = call.noting(_BAD_DIM), call.args
    rows, depth = row_dims(call)
    if args.weight_format == "nz":
        experts, columns = call.dims("scale", "E", "N")  # the padded weight no longer tells N
        check_nz_shape(call, (experts, columns, depth) if args.transpose_b else (experts, depth, columns))
    else:
        experts, columns = expert_dims(call, args.transpose_b, depth)
    if args.mode == "down" and rows % args.top_k != 0:
        call.refuse_shape("x", f"top_k = {args.top_k} rows for each token")
    tokens, slots = (rows, rows * args.top_k) if args.mode == "up" else (rows // args.top_k, rows)
    call.shape("ecounts", E=experts)
    call.shape("indices", **{"tokens * top_k": slots})
    call.shape("scale", E=experts, N=columns)
    if args.scale2 is not None and differs(args.scale2, (rows,)) and differs(args.scale2, (rows, 1)):
        call.refuse_shape("scale2", f"[{rows}] or [{rows}, 1], one scale per row of x")
    if args.strict:
        _check_ranges(call.noting(_LIFTED + _BAD_DIM), tokens, experts, depth, columns)
    if experts < 1 or experts > MAX_ROUTED_EXPERTS:
        call.refuse_shape("weight", f"1 to {MAX_ROUTED_EXPERTS} experts")
    return (TensorSpec((slots if args.mode == "up" else tokens, columns), args.out_dtype or args.x.dtype),)


def choice_dims(call: Call) -> tuple[int, int]:
    tokens, top_k = call.dims("topk_ids", "T", "top_k")
    if top_k < 1 or tokens * top_k > _INT32_MAX:
        call.refuse_shape("topk_ids", f"[T, top_k] with top_k of at least 1 and at most {_INT32_MAX} ids")
    return tokens, top_k


def _route(call: Call) -> tuple[TensorSpec, ...]:
    call.dtypes()
    tokens, top_k = choice_dims(call)
    experts = call.args.num_experts
    if not 1 <= experts <= MAX_ROUTED_EXPERTS:
        call.refuse("num_experts", f"is {experts}", f"1 to {MAX_ROUTED_EXPERTS}")
    slots = TensorSpec((tokens * top_k,), INT32)
    return TensorSpec((experts,), INT32), slots, slots


_ROUTING_DTYPES = {"ecounts": INDICES, "indices": INDICES, "scale": (FLOAT32,), "scale2": (FLOAT32,)}
GROUPED_MATMUL_WITH_ROUTING = Operator(
    "grouped_matmul_with_routing",
    "MoefuseGroupedMatmulWithRouting",
    inputs=(
        Input("x"),
        Input("weight"),
        Input("ecounts", listable=INT32),
        Input("indices", listable=INT32),
        Input("scale", optional=True),
        Input("scale2", optional=True),
    ),
    attrs=(
        Attr("top_k", int, 0),
        Attr("mode", str, "up"),
        Attr("transpose_b", bool, True),
        Attr("out_dtype", DType, None),
        Attr("weight_format", str, "nd"),
        Attr("routing", str, "sorted"),
        Attr("strict", bool, True),
    ),
    outputs=("y",),
    dtype_table=(
        *({"out_dtype": (None,), "x": (t,), "weight": (t,), **_ROUTING_DTYPES} for t in FLOATS),
        {"out_dtype": FLOATS, "x": [INT8], "weight": [INT8], **_ROUTING_DTYPES},
    ),
    rule=_with_routing,
)

ROUTE = Operator(
    "route",
    "MoefuseRoute",
    inputs=(Input("topk_ids", listable=INT64),),
    attrs=(Attr("num_experts", int),),
    outputs=("group_list", "token_indices", "order"),
    dtype_table=({"topk_ids": INDICES},),
    rule=_route,
)


def _stray(ids: np.ndarray, limit: int) -> int | None:
    """An id outside 0 to limit - 1, if there is one."""
    if not ids.size:
        return None
    # Read as unsigned, negative ids are the largest.
    stray = ids.item(ids.view(f"u{ids.itemsize}").argmax())
    return None if 0 <= stray < limit else stray


def _expert_order(ids: np.ndarray) -> np.ndarray:
    return ids.astype(np.uint16).argsort(kind="stable")  # NumPy sorts 16-bit keys in linear time


def check_ids(call: Call, ids: np.ndarray, experts: int) -> None:
    if (stray := _stray(ids, experts + 1)) is not None:
        call.refuse("topk_ids", f"holds {stray}", f"0 to {experts - 1}, or {experts} for a choice to skip")


def sort_by_expert(call: Call, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """route's outputs for flattened ids."""
    check_ids(call, ids, experts := call.args.num_experts)
    order = _expert_order(ids)
    return np.bincount(ids, minlength=experts)[:experts].cumsum(), order // call.args.topk_ids.shape[1], order


class Slots(NamedTuple):
    """A routing in expert order. Slot p reads row sources[p] of x, for row targets[p] of y. None stands for p."""

    ends: list[int]
    sources: np.ndarray | None
    targets: np.ndarray | None


def _are_expert_ids(ecounts: list[int], indices: np.ndarray) -> bool:
    experts = len(ecounts)
    if sum(ecounts) != indices.size or _stray(indices, experts) is not None:
        return False
    return np.bincount(indices, minlength=experts).tolist() == ecounts


def routed_slots(call: Call, ecounts: list[int], indices: np.ndarray) -> Slots:
    """Checks the values of grouped_matmul_with_routing's routing tensors, and reads them by its convention."""
    args, slots = call.args, indices.size
    tokens, up = slots // args.top_k, args.mode == "up"
    if args.routing == "sorted":
        stray = _stray(indices, tokens)
        # route's results with skipped choices pass for expert ids only in this one form. There the caller's word holds.
        ambiguous = len(ecounts) == tokens and ecounts == [args.top_k] * tokens
        if (ecounts[-1] != slots or stray is not None) and not ambiguous and _are_expert_ids(ecounts, indices):
            came = "and indices hold a count per expert and expert ids"
            call.refuse("ecounts", came, 'running totals and token numbers. They fit routing="expert_ids"')
        ends = running_totals(call, "ecounts", ecounts, counts=False, rows=slots)
        if stray is not None:
            call.refuse("indices", f"holds {stray}", f"token numbers from 0 to {tokens - 1}")
        return Slots(ends, indices, None) if up else Slots(ends, None, indices)

    if not _are_expert_ids(ecounts, indices):
        if ecounts[-1] == slots and ecounts == sorted(ecounts) and _stray(indices, tokens) is None:
            came = "and indices hold running totals and token numbers"
            call.refuse("ecounts", came, 'a count per expert and expert ids. They fit routing="sorted"')
        if (stray := _stray(indices, len(ecounts))) is not None:
            call.refuse("indices", f"holds {stray}", f"expert ids from 0 to {len(ecounts) - 1}")
        actual = np.bincount(indices, minlength=len(ecounts))
        expert = int(np.flatnonzero(actual != ecounts)[0])
        call.refuse("ecounts", f"gives expert {expert} {ecounts[expert]} rows", f"{actual[expert]}, as in indices")
    order = _expert_order(indices)
    ends = running_totals(call, "ecounts", ecounts, counts=True, rows=slots)
    return Slots(ends, order // args.top_k, order) if up else Slots(ends, order, order // args.top_k)
