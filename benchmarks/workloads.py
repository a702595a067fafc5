"""Turns a case into inputs, a moefuse call and its peers."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import peers
import torch
from cases import SWIGLU_OPTIONS, Case, Helper, Matmul, Swiglu
from torch import Tensor

import moefuse.torch as moe

_ROTATED_BYTES = 256 << 20  # read between two visits to the same weights: far more than a last-level cache holds
_CACHED_BYTES = 1 << 20  # an input this small comes fresh from the work before it, and so from the cache
_PROBE_ROWS = 24
_RANDOM_VALUES = 1_000_003


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() <= 0.02 * ours.float().norm())


class Workload(NamedTuple):
    """Each call takes one of `rotation`, and returns a tensor or a tuple that starts with one."""

    rotation: list[Any]
    ours: Callable[[Any], Any]
    peers: Mapping[str, Callable[[Any], Any]]
    bytes_moved: int
    speed_up: float  # the target
    operations: int = 0
    dtype: torch.dtype = torch.float32
    agrees: Callable[[Tensor, Tensor], bool] = _close
    bare_gemm: Callable[[], Callable[[Any], Any]] | None = None  # makes oneDNN's prepacked int8 GEMM


def first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _random(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    count = min(prod(shape), _RANDOM_VALUES)
    values = torch.randint(-128, 128, (count,), dtype=dtype) if dtype == torch.int8 else torch.randn(count).to(dtype)
    return values.repeat(-(-prod(shape) // count))[: prod(shape)].view(shape)


def _turns(size: int) -> range:
    return range(-(-_ROTATED_BYTES // size) if size > _CACHED_BYTES else 1)


def _promising(products: dict[str, peers.Product], x: Tensor, weight: Tensor) -> dict[str, peers.Product]:
    """Leaves out peers that take four times the best on a few rows. Some would take minutes on all of them."""
    seconds: dict[str, float] = {}
    for name, product in products.items():
        for _ in range(3):
            start = time.perf_counter()
            product(x, weight[:1], [len(x)])
            seconds[name] = min(time.perf_counter() - start, seconds.get(name, float("inf")))
    return {name: product for name, product in products.items() if seconds[name] < 4 * min(seconds.values())}


def _choices(case: Matmul) -> Tensor:
    if case.counts:
        return torch.arange(case.experts).repeat_interleave(torch.tensor(case.counts))[:, None]
    return torch.arange(1.0, case.experts + 1).pow(-case.skew).expand(case.tokens, -1).multinomial(case.top_k)


def _weights(case: Matmul, depth: int, columns: int, turns: range) -> list[Tensor]:
    """Views of shape [E, K, N]."""
    stored = _random((case.experts, *((depth, columns) if case.layout == "KN" else (columns, depth))), case.dtype)
    return [stored.clone() if case.layout == "KN" else stored.clone().mT for _ in turns]


def _rotating(ids: Tensor, experts: int, expert_bytes: int) -> tuple[list[Tensor], range]:
    """Where few experts are chosen, later calls choose others, which takes less memory than more copies."""
    active = ids.unique()
    rounds = experts // len(active) if len(active) * expert_bytes > _CACHED_BYTES else 1
    packed = torch.searchsorted(active, ids)
    shifted = [packed * rounds + turn for turn in range(rounds)] if rounds > 1 else [ids]
    return shifted, _turns(rounds * len(active) * expert_bytes)


class _Turn(NamedTuple):
    stored: Tensor  # as the operator's flags describe it
    weight: Tensor  # [E, K, N]; the peers cannot read FRACTAL_NZ, and are given this for free
    totals: Tensor
    ends: list[int]
    owners: Tensor


def _matmul(case: Matmul, with_peers: bool) -> Workload:
    operator, dtype, layout, tokens, top_k, experts, depth, columns, *_ = case
    ids, quantised, expert_bytes = _choices(case), dtype == torch.int8, depth * columns * dtype.itemsize
    token_of, rows, active = moe.route(ids, experts)[1], ids.numel(), len(ids.unique())
    x = _random((tokens if operator == "up" else rows, depth), dtype)
    scale, x_scale = torch.rand(experts, columns) * 0.01, torch.rand(len(x)) * 0.01
    out_dtype = torch.float16 if quantised else dtype

    (choices, turns), rotation = _rotating(ids, experts, expert_bytes), []
    for weight in _weights(case, depth, columns, turns):
        stored = weight if layout == "KN" else moe.to_fractal_nz(weight.mT) if layout == "NZ" else weight.mT
        for chosen in choices:
            totals = moe.route(chosen, experts)[0]
            rotation.append(_Turn(stored, weight, totals, totals.tolist(), chosen.flatten().sort()[0]))

    def ours(turn: _Turn) -> Any:
        if operator == "grouped_matmul":
            return moe.grouped_matmul(x, turn.stored, None, turn.totals, 2, layout != "KN")
        if operator == "quant_gmm":
            return moe.npu_quant_gmm(x, turn.weight, scale, per_token_scale=x_scale, group_list=turn.totals)
        if operator == "swiglu_quant":
            return moe.grouped_matmul_swiglu_quant(x, turn.weight, scale, x_scale, turn.totals)
        return moe.grouped_matmul_with_routing(
            *(x, turn.stored, turn.totals, token_of, *((scale, x_scale) if quantised else ())),
            top_k=top_k,
            mode=operator,
            transpose_b=layout != "KN",
            out_dtype=out_dtype if quantised else None,
            weight_format="nz" if layout == "NZ" else "nd",
            strict=False,
        )

    def finish(sums: Tensor, owners: Tensor) -> Any:
        if quantised:
            sums = peers.dequantised(sums, scale, owners, x_scale[token_of] if operator == "up" else x_scale)
        if operator == "swiglu_quant":
            return peers.to_int8(peers.swiglu(sums))
        if operator == "down":
            sums = torch.zeros(tokens, columns).index_add_(0, token_of, sums.float())
        return sums.to(out_dtype)

    def peer(product: peers.Product, epilogue: Callable[..., Any], turn: _Turn) -> Any:
        return epilogue(product(x[token_of] if operator == "up" else x, turn.weight, turn.ends), turn.owners)

    def bare_gemm() -> Callable[[_Turn], Any]:
        slots = x[token_of] if operator == "up" else x
        prepacked = {id(turn): peers.prepacked_gemm(slots, turn.weight, turn.ends) for turn in rotation}
        return lambda turn: prepacked[id(turn)]()

    epilogues = {"": finish, **({" + inductor": torch.compile(finish)} if quantised or operator == "down" else {})}
    weight, probe = rotation[0].weight, x[: min(max(rows // active, 1), _PROBE_ROWS)]
    rivals = {
        name + suffix: partial(peer, product, epilogue)
        for name, product in (_promising(peers.products(x, weight), probe, weight) if with_peers else {}).items()
        for suffix, epilogue in epilogues.items()
    }
    moved = active * expert_bytes + x.nbytes + first(ours(rotation[0])).nbytes
    return Workload(
        rotation, ours, rivals, moved, 2, 2 * rows * depth * columns, dtype, _close, bare_gemm if quantised else None
    )


def _layer(case: Matmul, with_peers: bool) -> Workload:
    _, dtype, _, tokens, top_k, experts, hidden, columns, *_ = case
    ids, quantised, values = _choices(case), dtype == torch.int8, hidden * columns * 3 // 2
    x, gates = _random((tokens, hidden), torch.bfloat16 if quantised else dtype) / 32, torch.rand(tokens, top_k)
    up_scale, down_scale = (torch.rand(experts, size) * 0.01 if quantised else None for size in (columns, hidden))
    choices, turns = _rotating(ids, experts, values * dtype.itemsize)
    pairs = zip(_weights(case, hidden, columns, turns), _weights(case, columns // 2, hidden, turns), strict=True)
    rotation = [(*pair, chosen) for pair in pairs for chosen in choices]

    def ours(turn: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return moe.moe_ffn(x, *turn, gates, gate_up_scale=up_scale, down_scale=down_scale)

    def peer(product: peers.Product, turn: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return peers.expert_layer(product, x, *turn, gates, up_scale, down_scale)

    weight = rotation[0][0]
    probe = _random((min(max(ids.numel() // experts, 1), _PROBE_ROWS), hidden), dtype)
    products = _promising(peers.products(probe, weight), probe, weight) if with_peers else {}
    moved = len(ids.unique()) * values * dtype.itemsize + 2 * x.nbytes
    rivals = {name: partial(peer, product) for name, product in products.items()}
    return Workload(rotation, ours, rivals, moved, 2, 2 * ids.numel() * values, dtype)


def _same_codes(ours: Tensor, theirs: Tensor) -> bool:
    """A value on a rounding boundary may land on either side."""
    return bool((ours.view(torch.uint8) != theirs.view(torch.uint8)).float().mean() < 0.01)


def _elementwise(x: Tensor, ours: Callable[[Tensor], Any], plain: Callable[[Tensor], Any], speed_up: float) -> Workload:
    rivals, result = {"eager": plain, "inductor": torch.compile(plain, dynamic=False)}, ours(x)
    moved = x.nbytes + sum(out.nbytes for out in (result if isinstance(result, tuple) else [result]))
    return Workload([x.clone() for _ in _turns(x.nbytes)], ours, rivals, moved, speed_up, agrees=_same_codes)


def _swiglu(case: Swiglu) -> Workload:
    x = _random((case.rows, case.width), case.dtype)
    ours = partial(moe.swiglu_group_quant, **SWIGLU_OPTIONS[case.form])
    return _elementwise(x, ours, peers.SWIGLU[case.form], 4 if x.numel() >= 10**6 else 1)


def _helper(case: Helper) -> Workload:
    name, shape = case
    x, options = _random(shape, torch.int8 if "fractal" in name else torch.bfloat16), dict[str, Any]()
    if name == "route":
        x, options = torch.randint(0, 256, shape), {"num_experts": 256}
    elif name == "dequantize":
        x, options = x.to(torch.float8_e4m3fn), {"y_scale": torch.rand(shape[0], shape[1] // 128)}
    elif name == "from_fractal_nz":
        x = moe.to_fractal_nz(x)
    elif name == "pack_quant_scale":
        x = x.float()
    format_options = {"dst_type": 292, "quant_mode": 0} if name == "dequantize" else {}
    return _elementwise(
        x, partial(getattr(moe, name), **options, **format_options), partial(peers.HELPERS[name], **options), 1
    )


def build(case: Case, with_peers: bool = True) -> Workload:
    torch.manual_seed(0)
    torch.compiler.reset()
    if isinstance(case, Matmul):
        return (_layer if case.operator == "moe_ffn" else _matmul)(case, with_peers)
    return _swiglu(case) if isinstance(case, Swiglu) else _helper(case)
