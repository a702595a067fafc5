import pickle
import re

import pytest
import torch
from examples import EXAMPLES
from support import int8, scales

import moefuse
import moefuse.torch as moe
from moefuse.torchair import get_backend

ones = torch.ones
# Example, what is changed in its call of 8 tokens, and the message after the operator's name.
STATIC = [
    ("grouped_matmul", {"x": ones(8, 40).double()}, "x is float64; expected float16, bfloat16 or float32"),
    ("grouped_matmul", {"x": ones(8, 40).half()}, "weight is float32; expected float16 when x is float16"),
    ("grouped_matmul", {"x": ones(2, 4, 40)}, "x has shape [2, 4, 40]; expected [M, K]"),
    ("grouped_matmul", {"x": ones(8, 41)}, "weight has shape [4, 40, 48]; expected [E, K, N] = [4, 41, 48]"),
    ("grouped_matmul", {"transpose_weight": True}, "weight has shape [4, 40, 48]; expected [E, N, K] = [4, 40, 40]"),
    ("grouped_matmul", {"weight": ones(0, 40, 48)}, "weight has shape [0, 40, 48]; expected at least one expert"),
    ("grouped_matmul", {"bias": ones(48)}, "bias has shape [48]; expected [E, N] = [4, 48]"),
    ("grouped_matmul", {"group_list": ones(8).long()}, "group_list has shape [8]; expected [E] = [4]"),
    ("grouped_matmul", {"group_list": ones(4)}, "group_list is float32; expected int32 or int64"),
    ("grouped_matmul", {"group_list": []}, "group_list has shape [0]; expected [E] = [4]"),
    ("grouped_matmul", {"group_list": None}, "group_list is None; expected a tensor"),
    ("grouped_matmul", {"group_list": "1234"}, "group_list is of type str; expected a tensor or a list"),
    ("grouped_matmul", {"x": None}, "x is None; expected a tensor"),
    ("grouped_matmul", {"weight": [ones(40, 48)]}, "weight is of type list; expected a tensor"),
    ("grouped_matmul", {"weight": ones(4, 40, 48, device="meta")}, "weight is on meta; expected cpu, where x is"),
    ("grouped_matmul", {"split_item": 4}, "split_item is 4; expected 0 or 1 for a tensor per group, 2 or 3"),
    ("grouped_matmul", {"group_list_type": 2}, "group_list_type is 2; expected 0 or 1"),
    ("grouped_matmul", {"group_list_type": 0.5}, "group_list_type is of type float; expected an integer"),
    ("swiglu_quant", {"weight": int8(4, 40, 47)}, "weight has shape [4, 40, 47]; expected [E, K, N] with N even"),
    ("swiglu_quant", {"weight_scale": ones(4, 24)}, "weight_scale has shape [4, 24]; expected [E, N] = [4, 48]"),
    ("swiglu_quant", {"x_scale": ones(7)}, "x_scale has shape [7]; expected [M] = [8]"),
    ("swiglu_quant", {"clamp_limit": 0.0}, "clamp_limit is 0.0; expected a positive limit, or -1 for none"),
    ("swiglu_quant", {"clamp_limit": None}, "clamp_limit is of type NoneType; expected a number"),
    ("swiglu_quant", {"x": int8(1, 65536)}, "x has shape [1, 65536]; expected K of at most 65535"),
    ("quant_gmm", {"x": ones(8, 40)}, "x is float32; expected int8"),
    ("quant_gmm", {"offset": ones(4, 48)}, "offset is given; expected None"),
    ("quant_gmm", {"group_list": None}, "group_list is None; expected one entry per expert"),
    ("quant_gmm", {"act_type": 3}, "act_type is 3; expected 0, 1, 2, 4 or 5"),
    ("quant_gmm", {"output_dtype": torch.float32}, "output_dtype is float32; expected float16, None, bfloat16 or int8"),
    ("quant_gmm", {"output_dtype": "float16"}, "output_dtype is of type str; expected a dtype or None"),
    (
        "quant_gmm",
        {"output_dtype": torch.bfloat16},
        "scale is float32; expected bfloat16 when output_dtype is bfloat16",
    ),
    ("quant_gmm", {"scale": ones(48)}, "scale has shape [48]; expected [E, N] = [4, 48]"),
    (
        "quant_gmm",
        {"weight": int8(1025, 40, 1), "group_list": [0] * 1025},
        "weight has shape [1025, 40, 1]; expected at most",
    ),
    ("quant_gmm-bf16", {"bias": ones(4, 48)}, "bias is float32; expected int32"),
    ("quant_gmm-bf16", {"per_token_scale": ones(9)}, "per_token_scale has shape [9]; expected [M] = [8]"),
    (
        "quant_gmm-int8",
        {"per_token_scale": ones(8)},
        "per_token_scale is float32; expected None when output_dtype is int8",
    ),
    ("quant_gmm-int8", {"act_type": 1}, "act_type is 1; expected 0 when output_dtype is int8"),
    (
        "block_fp8",
        {"x": ones(8, 384)},
        "x has shape [8, 384]; expected a last dimension that is a positive multiple of 256",
    ),
    ("block_fp8", {"x": ones(())}, "x has shape []; expected 1 to 8 dimensions"),
    ("block_fp8", {"quant_mode": 4}, "quant_mode is 4; expected 0, 1, 2 or 3"),
    ("block_fp8", {"dst_type": 296}, "dst_type is 296; expected 23, 24, 291 or 292 when quant_mode is 0"),
    ("block_fp8", {"dst_type": torch.int8}, "dst_type is torch.int8; expected an integer code"),
    ("block_fp8", {"block_size": 32}, "block_size is 32; expected 0 or 128 when quant_mode is 0"),
    ("block_fp8", {"output_origin": True}, "output_origin is True; expected False when quant_mode is 0"),
    ("block_fp8", {"weight": ones(7)}, "weight has shape [7]; expected 8 elements, one per row of x"),
    ("block_fp8", {"group_index": ones(2, 2).long()}, "group_index has shape [2, 2]; expected [G]"),
    ("mx_fp8", {"round_scale": False}, "round_scale is False; expected True when quant_mode is 1"),
    ("hifloat8-static", {"scale": None}, "scale is None; expected one float32 multiplier per group"),
    ("hifloat8-static", {"scale": ones(1)}, "scale has shape [1]; expected [G] = [4]"),
    ("hifloat8-dynamic", {"dst_type_max": 0.0}, "dst_type_max is 0.0; expected a positive finite number"),
    ("up", {"mode": "sideways"}, "mode is 'sideways'; expected 'up' or 'down'"),
    ("up", {"top_k": 3}, "indices has shape [16]; expected [tokens * top_k] = [24]"),
    ("up", {"top_k": 0}, "top_k is 0; expected at least 1"),
    ("up", {"weight_format": "nz"}, "weight_format is 'nz'; expected 'nd' unless the weight is int8"),
    ("down", {"top_k": 3}, "x has shape [16, 40]; expected top_k = 3 rows for each token"),
    ("down-w8a8", {"scale2": ones(8)}, "scale2 has shape [8]; expected [16] or [16, 1], one scale per row of x"),
    (
        "up-nz",
        {"weight": int8(4, 48, 40)},
        "weight has shape [4, 48, 40]; expected [4, 2, 48, 32], the FRACTAL_NZ form of",
    ),
    ("route", {"num_experts": 0}, "num_experts is 0; expected 1 to 65535"),
    ("route", {"topk_ids": ones(8).long()}, "topk_ids has shape [8]; expected [T, top_k]"),
    ("dynamic_quant", {"x": int8(8, 4)}, "x is int8; expected float16, bfloat16 or float32"),
    ("quantize_weight", {"weight": ones(4, 4)}, "weight has shape [4, 4]; expected [E, K, N]"),
    (
        "pack_quant_scale",
        {"offset": ones(2)},
        "offset has shape [2]; expected a shape that broadcasts to scale's [8, 3]",
    ),
    ("to_fractal_nz", {"weight": ones(1, 2, 3)}, "weight is float32; expected int8"),
    ("from_fractal_nz", {"rows": 49}, "weight has shape [8, 2, 48, 32]; expected [8, 2, 64, 32]"),
    ("dequantize-block_fp8", {"dst_type": 292}, "y is float8_e5m2; expected float8_e4m3fn or uint8 for dst_type 292"),
    ("dequantize-block_fp8", {"y_scale": ones(8, 1)}, "y_scale has shape [8, 1]; expected [8, 2]"),
]

VALUES = [
    ("grouped_matmul", {"group_list": [1, 2, 3, 7]}, "group_list ends at 7; expected exactly 8, the number of rows"),
    ("grouped_matmul", {"group_list": [-1, 2, 3, 8]}, "group_list holds -1; expected no negative entry"),
    ("grouped_matmul", {"group_list": [1.0, 2, 3, 8]}, "group_list holds float64 values; expected integers"),
    ("grouped_matmul", {"group_list": [[1], 2, 3, 8]}, "group_list is ragged"),
    ("swiglu_quant", {"group_list": [1, 2, 3, 9]}, "group_list ends at 9; expected at most 8, the number of rows"),
    (
        "swiglu_quant",
        {"group_list": [3, 1, 4, 0]},
        "group_list falls from 3 to 1 at index 1; expected running totals that never decrease. "
        "It is valid as counts per group: pass group_list_type=1",
    ),
    (
        "swiglu_quant",
        {"group_list": [2, 5, 8, 8], "group_list_type": 1},
        "group_list sums to 23; expected at most 8, the number of rows. "
        "It is valid as running totals: pass group_list_type=0",
    ),
    ("quant_gmm-bf16", {"group_list": [2**62] * 4}, "group_list sums to 18446744073709551616; expected at most 8"),
    ("quant_gmm-bf16", {"group_list": [5, -1, 2, 2]}, "group_list holds -1; expected no negative entry"),
    ("hifloat8-static", {"group_index": [4, 5, 0, 0]}, "group_index sums to 9; expected at most 8"),
    ("block_fp8", {"group_index": [9]}, "group_index sums to 9; expected at most 8"),
    ("up", {"indices": [8] * 16}, "indices holds 8; expected token numbers from 0 to 7"),
    ("up", {"indices": [0] * 15 + [-1]}, "indices holds -1; expected token numbers from 0 to 7"),
    ("up", {"indices": [2**32] * 16}, "indices holds 4294967296; expected values that fit int32"),
    ("up", {"ecounts": [4, 8, 12, 17]}, "ecounts ends at 17; expected at most 16"),
    ("down", {"indices": [4] * 16}, "indices holds 4; expected expert ids from 0 to 3"),
    (
        "down",
        {"indices": [0] * 16, "ecounts": [15, 1, 0, 0]},
        "ecounts gives expert 0 15 rows; expected 16, as in indices",
    ),
    ("route", {"topk_ids": [[0, 5]]}, "topk_ids holds 5; expected 0 to 3, or 4 for a choice to skip"),
]


def cases(table):
    return pytest.mark.parametrize(
        ("name", "changes", "message"), table, ids=[f"{row[0]}: {row[2][:50]}" for row in table]
    )


def pattern(name, message):
    return re.escape(f"{EXAMPLES[name].name}: {message}")


@cases(STATIC + VALUES)
def test_eagerly(every_backend, name, changes, message):
    with pytest.raises(moefuse.ArgumentError, match=pattern(name, message)):
        EXAMPLES[name](**{**EXAMPLES[name].tensors(8), **changes})


@cases(STATIC)
@pytest.mark.parametrize("compiler", ["inductor", "torchair"])
def test_at_trace_time(compiler, name, changes, message):
    example, backend = EXAMPLES[name], get_backend() if compiler == "torchair" else compiler
    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as caught:
        torch.compile(lambda given: example(**given), backend=backend, fullgraph=True)(
            {**example.tensors(8), **changes}
        )
    assert re.search(pattern(name, message), str(caught.value).replace("\\'", "'"))


def test_wrong_dtypes_are_both_type_and_value_errors():
    with pytest.raises(TypeError) as caught:
        moe.dynamic_quant(int8(2, 2))
    assert isinstance(caught.value, ValueError) and caught.value.code is None


def test_each_quant_gmm_names_the_other():
    operands = int8(32, 4), int8(8, 4, 4), scales(8, 4)
    with pytest.raises(
        ValueError, match=r"npu_quant_gmm_v2: group_list sums to 33; expected at most 32, the number of rows$"
    ):
        moe.npu_quant_gmm_v2(*operands, group_list=[1, 3, 3, 4, 5, 6, 7, 4])
    with pytest.raises(ValueError, match=r"valid as running totals: call npu_quant_gmm$"):
        moe.npu_quant_gmm_v2(*operands, group_list=[1, 3, 6, 10, 15, 21, 28, 32])
    with pytest.raises(ValueError, match=r"valid as counts per group: call npu_quant_gmm_v2$"):
        moe.npu_quant_gmm(*operands, group_list=[1, 3, 3, 4, 5, 6, 7, 3])


@pytest.mark.parametrize("ids", [[[0, 1], [2, 3]] * 4, [[3, 0], [0, 1]] * 4])
def test_the_other_routing_convention_is_named(every_backend, ids):
    x, weight, flat = ones(8, 2), ones(4, 2, 2), torch.tensor(ids).flatten()
    with pytest.raises(ValueError, match='They fit routing="expert_ids"'):
        moe.grouped_matmul_with_routing(x, weight, flat.bincount(), flat, top_k=2, strict=False)
    with pytest.raises(ValueError, match='They fit routing="sorted"'):
        moe.grouped_matmul_with_routing(x, weight, *moe.route(ids, 4)[:2], top_k=2, strict=False, routing="expert_ids")


def atb_call(tokens=128, experts=128, depth=32, columns=32, top_k=2, mode="up", dtype=torch.float16, **changes):
    ecounts, indices, _ = moe.route(torch.randint(0, experts, (tokens, top_k)), experts)
    x, weight = (
        ones(tokens * (1 if mode == "up" else top_k), depth, dtype=dtype),
        ones(experts, columns, depth, dtype=dtype),
    )
    arguments = {"x": x, "weight": weight, "ecounts": ecounts, "indices": indices, "top_k": top_k, "mode": mode}
    return moe.grouped_matmul_with_routing(**{**arguments, **changes})


@pytest.mark.parametrize(
    ("changes", "code", "lifted"),
    [
        ({"top_k": 1}, "PARAM", True),
        ({"top_k": 11}, "PARAM", True),
        ({"out_dtype": torch.int8, "tokens": 1}, "PARAM", False),
        ({"dtype": torch.int8, "out_dtype": torch.float32, "scale": ones(128, 32), "scale2": ones(128)}, "PARAM", True),
        ({"out_dtype": torch.float16, "tokens": 1}, "IN_TENSOR_NUM", False),
        ({"scale": ones(128, 32)}, "IN_TENSOR_NUM", False),
        ({"dtype": torch.int8, "tokens": 1}, "TENSOR_INI_MATCH", False),
        ({"dtype": torch.float32, "tokens": 1}, "TENSOR_INI_MATCH", True),
        ({"ecounts": torch.full((128,), 256)}, "TENSOR_INI_MATCH", True),
        ({"x": ones(128, 64).half()}, "TENSOR_DIM", False),
        ({"mode": "down", "x": ones(257, 32).half()}, "TENSOR_DIM", False),
        *(({"tokens": size}, "TENSOR_DIM", True) for size in (127, 513)),
        *(({"experts": size}, "TENSOR_DIM", True) for size in (127, 257)),
        *(({"depth": size}, "TENSOR_DIM", True) for size in (48, 5152)),
        ({"columns": 288}, "TENSOR_DIM", True),
        ({"mode": "down", "depth": 288}, "TENSOR_DIM", True),
    ],
)
def test_atb_error_codes(changes, code, lifted):
    with pytest.raises(ValueError) as caught:
        atb_call(**changes)
    assert pickle.loads(pickle.dumps(caught.value)).code == f"ERROR_INVALID_{code}"
    assert ("strict=False" in str(caught.value)) == lifted
    if lifted:
        assert atb_call(**changes, strict=False).isfinite().all()


def test_the_ends_of_atbs_ranges_are_accepted():
    assert atb_call(tokens=512, experts=256, top_k=10, columns=256).shape == (5120, 256)
    assert atb_call(mode="down", columns=5120).shape == (128, 5120)


def test_an_unknown_backend():
    with pytest.raises(ValueError, match="use_backend: name is 'gpu'; expected 'cpu', 'portable', 'sim-910b' or"):
        moefuse.use_backend("gpu").__enter__()
