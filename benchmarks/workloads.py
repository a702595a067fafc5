"""Turns a case into inputs, a moefuse call and its peers."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import peers
import torch
from cases import SWIGLU_OPTIONS, Matmul, Swiglu
from torch import Tensor

import moefuse.torch as moe

_ROTATED_BYTES = 512 << 20  # read between two visits to the same weights: far more than a last-level cache holds
_PROBE_ROWS = 24


class Workload(NamedTuple):
    """Each call takes one of `rotation`, and returns a tensor or a tuple that starts with one."""

    rotation: list[Any]
    ours: Callable[[Any], Any]
    peers: Mapping[str, Callable[[Any], Any]]
    agrees: Callable[[Tensor, Tensor], bool]
    operations: int
    bytes_moved: int
    dtype: torch.dtype


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype)
    return torch.randn(shape).to(dtype)


def _promising(products: dict[str, peers.Product], x: Tensor, weight: Tensor) -> dict[str, peers.Product]:
    """Leaves out peers that take four times the best on a few rows. Some would take minutes on all of them."""
    seconds: dict[str, float] = {}
    for name, product in products.items():
        for _ in range(3):
            start = time.perf_counter()
            product(x, weight[:1], [len(x)])
            seconds[name] = min(time.perf_counter() - start, seconds.get(name, float("inf")))
    return {name: product for name, product in products.items() if seconds[name] < 4 * min(seconds.values())}


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= 0.01 * ours.float().norm())


def _matmul(case: Matmul) -> Workload:
    operator, dtype, layout, tokens, top_k, experts, depth, columns, skew = case
    chances = torch.arange(1.0, experts + 1).pow(-skew).expand(tokens, -1)
    ids = chances.multinomial(top_k)
    totals, token_of, order = moe.route(ids, experts)
    ends, owners, quantised = totals.tolist(), ids.flatten()[order], dtype == torch.int8
    rows, active = len(order), len(owners.unique())
    x = _random((tokens if operator == "up" else rows, depth), dtype)
    scale, x_scale = torch.rand(experts, columns) * 0.01, torch.rand(len(x)) * 0.01
    out_dtype = torch.float16 if quantised else dtype

    weight_bytes = active * depth * columns * dtype.itemsize
    stored = _random((experts, depth, columns) if layout == "KN" else (experts, columns, depth), dtype)
    # The peers cannot read FRACTAL_NZ, so they are given the plain weights for free.
    copies = [stored.clone() for _ in range(-(-_ROTATED_BYTES // weight_bytes))]
    rotation = [(moe.to_fractal_nz(w) if layout == "NZ" else w, w if layout == "KN" else w.mT) for w in copies]

    def ours(weights: tuple[Tensor, Tensor]) -> Any:
        as_stored, weight = weights
        if operator == "grouped_matmul":
            return moe.grouped_matmul(x, as_stored, None, totals, 2, layout != "KN")
        if operator == "quant_gmm":
            return moe.npu_quant_gmm(x, weight, scale, per_token_scale=x_scale, group_list=totals)
        if operator == "swiglu_quant":
            return moe.grouped_matmul_swiglu_quant(x, weight, scale, x_scale, totals)
        return moe.grouped_matmul_with_routing(
            *(x, as_stored, totals, token_of, *((scale, x_scale) if quantised else ())),
            top_k=top_k,
            mode=operator,
            transpose_b=layout != "KN",
            out_dtype=out_dtype if quantised else None,
            weight_format="nz" if layout == "NZ" else "nd",
        )

    def finish(sums: Tensor) -> Any:
        if quantised:
            sums = peers.dequantised(sums, scale, owners, x_scale[token_of] if operator == "up" else x_scale)
        if operator == "swiglu_quant":
            return peers.to_int8(peers.swiglu(sums))
        if operator == "down":
            sums = torch.zeros(tokens, columns).index_add_(0, token_of, sums.float())
        return sums.to(out_dtype)

    def peer(product: peers.Product, epilogue: Callable[[Tensor], Any], weights: tuple[Tensor, Tensor]) -> Any:
        return epilogue(product(x[token_of] if operator == "up" else x, weights[1], ends))

    epilogues = {"": finish, **({" + inductor": torch.compile(finish)} if quantised or operator == "down" else {})}
    weight = rotation[0][1]
    products = _promising(peers.products(x, weight), x[: min(rows // active, _PROBE_ROWS)], weight)
    rivals = {
        name + suffix: partial(peer, product, epilogue)
        for name, product in products.items()
        for suffix, epilogue in epilogues.items()
    }
    result = ours(rotation[0])
    moved = weight_bytes + x.nbytes + (result[0] if isinstance(result, tuple) else result).nbytes
    return Workload(rotation, ours, rivals, _close, 2 * rows * depth * columns, moved, dtype)


def _same_codes(ours: Tensor, theirs: Tensor) -> bool:
    """A value on a rounding boundary may land on either side."""
    return bool((ours.view(torch.uint8) != theirs.view(torch.uint8)).float().mean() < 0.01)


def _swiglu(case: Swiglu) -> Workload:
    x = torch.randn(case.rows, case.width).bfloat16()
    ours: Callable[[Tensor], Any] = partial(moe.swiglu_group_quant, **SWIGLU_OPTIONS[case.form])
    plain = peers.SWIGLU[case.form]
    rivals = {"eager": plain, "inductor": torch.compile(plain, dynamic=False)}
    # A small input comes fresh from the matmul before it, and so from the cache.
    rotation = [x.clone() for _ in range(_ROTATED_BYTES // x.nbytes if x.nbytes > 1 << 20 else 1)]
    return Workload(rotation, ours, rivals, _same_codes, 0, x.nbytes + sum(out.nbytes for out in ours(x)), x.dtype)


def build(case: Matmul | Swiglu) -> Workload:
    torch.manual_seed(0)
    torch.compiler.reset()
    return _matmul(case) if isinstance(case, Matmul) else _swiglu(case)
