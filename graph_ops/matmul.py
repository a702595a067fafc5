"""The grouped matmuls whose rows are already sorted by expert."""

from dataclasses import replace

from .definition import Attr, Call, Input, Operator, TensorSpec
from .dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INDICES, INT8, INT32, INT64, DType
from .groups import running_totals
from .swiglu import check_clamp_limit

MAX_INT8_DEPTH = 65535  # the vendor's limit; it also keeps every sum inside int32
MAX_QUANT_GMM_EXPERTS = 1024
NO_ACTIVATION, RELU, GELU_TANH, FAST_GELU, SILU = ACTIVATIONS = (0, 1, 2, 4, 5)

GROUP_LIST = Input("group_list", listable=INT64)
GROUP_LIST_TYPE = Attr("group_list_type", int, 0)


def expert_dims(call: Call, transposed: bool, depth: int) -> tuple[int, int]:
    """E and N of a weight whose K must be `depth`."""
    if transposed:
        experts, columns, _ = call.dims("weight", "E", "N", "K")
        call.shape("weight", E=experts, N=columns, K=depth)
    else:
        experts, _, columns = call.dims("weight", "E", "K", "N")
        call.shape("weight", E=experts, K=depth, N=columns)
    if experts < 1:
        call.refuse_shape("weight", "at least one expert")
    return experts, columns


def row_dims(call: Call) -> tuple[int, int]:
    rows, depth = call.dims("x", "M", "K")
    if call.args.x.dtype == INT8 and depth > MAX_INT8_DEPTH:
        call.refuse_shape("x", f"K of at most {MAX_INT8_DEPTH}")
    return rows, depth


def _dims(call: Call, transposed: bool = False) -> tuple[int, int, int]:
    rows, depth = row_dims(call)
    experts, columns = expert_dims(call, transposed, depth)
    call.shape("group_list", E=experts)
    return rows, experts, columns


def _grouped_matmul(call: Call) -> tuple[TensorSpec, ...]:
    call.choice("group_list_type", (0, 1))
    call.dtypes()
    rows, experts, columns = _dims(call, call.args.transpose_weight)
    call.shape("bias", E=experts, N=columns)
    return (TensorSpec((rows, columns), call.args.x.dtype),)


def _split_k(call: Call) -> tuple[TensorSpec, ...]:
    call.choice("group_list_type", (0, 1))
    call.dtypes()
    depth, rows = call.dims("x", "M", "K")
    _, columns = call.dims("other", "M", "N")
    call.shape("other", M=depth, N=columns)
    (groups,) = call.dims("group_list", "E")
    if groups < 1:
        call.refuse_shape("group_list", "at least one group")
    return (TensorSpec((groups, rows, columns), call.args.x.dtype),)


def _swiglu_quant(call: Call) -> tuple[TensorSpec, ...]:
    call.choice("group_list_type", (0, 1))
    check_clamp_limit(call)
    call.dtypes()
    rows, experts, columns = _dims(call)
    if columns % 2 != 0 or columns < 2:
        call.refuse_shape("weight", "[E, K, N] with N even and positive: gate columns, then up columns")
    call.shape("weight_scale", E=experts, N=columns)
    call.shape("x_scale", M=rows)
    return TensorSpec((rows, columns // 2), INT8), TensorSpec((rows,), FLOAT32)


def _quant_gmm(call: Call) -> tuple[TensorSpec, ...]:
    args = call.args
    if args.offset is not None:
        call.refuse("offset", "is given", "None: it is reserved. pack_quant_scale packs an offset into the scale")
    if args.group_list is None:
        call.refuse("group_list", "is None", "one entry per expert")
    call.dtypes()
    call.choice("act_type", ACTIVATIONS)
    if args.output_dtype is INT8:
        call.choice("act_type", (NO_ACTIVATION,), "when output_dtype is int8")
    rows, experts, columns = _dims(call)
    if experts > MAX_QUANT_GMM_EXPERTS:
        call.refuse_shape("weight", f"at most {MAX_QUANT_GMM_EXPERTS} experts")
    call.shape("scale", E=experts, N=columns)
    call.shape("bias", E=experts, N=columns)
    call.shape("per_token_scale", M=rows)
    return (TensorSpec((rows, columns), args.output_dtype or FLOAT16),)


GROUPED_MATMUL = Operator(
    "grouped_matmul",
    "MoefuseGroupedMatmul",
    inputs=(Input("x"), Input("weight"), Input("bias", optional=True), GROUP_LIST),
    attrs=(Attr("transpose_weight", bool, False), GROUP_LIST_TYPE),
    outputs=("y",),
    dtype_table=tuple({"x": [t], "weight": [t], "bias": [t, FLOAT32], "group_list": INDICES} for t in FLOATS),
    rule=_grouped_matmul,
)

# y[g] = x[rows of g].T @ other[rows of g]: the gradient of grouped_matmul's weight and bias.
GROUPED_MATMUL_SPLIT_K = Operator(
    "grouped_matmul_split_k",
    "MoefuseGroupedMatmulSplitK",
    inputs=(Input("x"), Input("other"), GROUP_LIST),
    attrs=(GROUP_LIST_TYPE,),
    outputs=("y",),
    dtype_table=tuple({"x": [t], "other": [t], "group_list": INDICES} for t in FLOATS),
    rule=_split_k,
)

GROUPED_MATMUL_SWIGLU_QUANT = Operator(
    "grouped_matmul_swiglu_quant",
    "MoefuseGroupedMatmulSwigluQuant",
    inputs=(Input("x"), Input("weight"), Input("weight_scale"), Input("x_scale"), GROUP_LIST),
    attrs=(GROUP_LIST_TYPE, Attr("clamp_limit", float, -1.0)),
    outputs=("y", "y_scale"),
    dtype_table=(
        {"x": [INT8], "weight": [INT8], "weight_scale": [FLOAT32], "x_scale": [FLOAT32], "group_list": INDICES},
    ),
    rule=_swiglu_quant,
)

_QUANT_GMM_OPERANDS = {"x": (INT8,), "weight": (INT8,), "bias": (INT32,), "group_list": INDICES}
QUANT_GMM = Operator(
    "npu_quant_gmm",
    "MoefuseQuantGmm",
    inputs=(
        Input("x"),
        Input("weight"),
        Input("scale"),
        Input("offset", optional=True),
        Input("per_token_scale", optional=True),
        Input("bias", optional=True),
        replace(GROUP_LIST, optional=True),
    ),
    attrs=(Attr("output_dtype", DType, None), Attr("act_type", int, NO_ACTIVATION)),
    outputs=("y",),
    dtype_table=(
        {**_QUANT_GMM_OPERANDS, "output_dtype": [FLOAT16, None], "scale": [FLOAT32], "per_token_scale": [FLOAT32]},
        {**_QUANT_GMM_OPERANDS, "output_dtype": [BFLOAT16], "scale": [BFLOAT16], "per_token_scale": [FLOAT32]},
        {**_QUANT_GMM_OPERANDS, "output_dtype": [INT8], "scale": [INT64], "per_token_scale": [None]},
    ),
    rule=_quant_gmm,
)
QUANT_GMM_V2 = replace(QUANT_GMM, name="npu_quant_gmm_v2", ge_type="MoefuseQuantGmmV2")


def group_ends(call: Call, group_list: list[int]) -> list[int]:
    """The row at which each group ends, for any operator of this module."""
    operator = call.operator
    if operator in (QUANT_GMM, QUANT_GMM_V2):
        counts = operator is QUANT_GMM_V2
        other_way = "call npu_quant_gmm" if counts else "call npu_quant_gmm_v2"
    else:
        counts = call.args.group_list_type == 1
        other_way = "pass group_list_type=0" if counts else "pass group_list_type=1"
    rows, exact = call.args.x.shape[0], operator is GROUPED_MATMUL
    return running_totals(call, "group_list", group_list, counts=counts, rows=rows, exact=exact, other_way=other_way)
