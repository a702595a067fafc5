"""Expert parallelism on torch.distributed: each rank holds some of the experts, and tokens travel to them and back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import moefuse.torch as moe
from moefuse.arguments import check_types
from moefuse.graph_ops import MOE_FFN, ArgumentError
from moefuse.graph_ops.errors import refusal
from moefuse.kernels.portable.bridge import bind, spec_of
from moefuse.torch.arguments import TYPES

__all__ = ["expert_parallel_ffn"]

_NAME = "expert_parallel_ffn"
_SHARED = ("the number of experts", "H", "top_k", "x's dtype", "the use of gradients")


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(*grads, *ctx.way_back), None, None, None


def _destinations(arguments: tuple[Any, ...], ranks: int) -> tuple[Tensor, list[int]]:
    """[ranks, T]: whether a token has an expert on a rank. Also what all ranks must have in common."""
    check_types(MOE_FFN, arguments, TYPES)
    call = bind(MOE_FFN, [*map(spec_of, arguments[:-1])], arguments[-1:])
    x, gate_up, down, ids, weights = arguments[:5]
    total = ranks * len(down)
    if (stray := ids[(ids < 0) | (ids > total)]).numel():
        fits = f"0 to {total - 1}, or {total} for a choice to skip"
        raise ArgumentError(refusal(_NAME, "topk_ids", f"holds {stray[0].item()}", fits))
    wanted = (ids // len(down) == torch.arange(ranks, device=ids.device)[:, None, None]).any(-1)
    # A bit for each exchange that a backward pass would repeat. It would wait forever for a rank that does not.
    results = any(each.requires_grad for each in (x, gate_up, down, weights))
    tracked = 4 * results + 2 * x.requires_grad + weights.requires_grad if torch.is_grad_enabled() else 0
    return wanted, [len(down), x.shape[1], ids.shape[1], call.args.x.dtype.ge, tracked]


def _agree(arguments: tuple[Any, ...], group: Any) -> tuple[Tensor, list[int], list[int]]:
    """The tokens to send, and how many go to and come from each rank. A fault on one rank raises on all."""
    ranks, fault = dist.get_world_size(group), None
    try:
        wanted, facts = _destinations(arguments, ranks)
        sent = wanted.sum(1).tolist()
    except ArgumentError as error:
        fault, sent, facts = error, [-1] * ranks, [0] * len(_SHARED)
    device = next((each.device for each in arguments if isinstance(each, Tensor)), None)
    mine = torch.tensor([[count, *facts] for count in sent], device=device)
    received, *theirs = _Exchange.apply(mine, [1] * ranks, [1] * ranks, group).T.tolist()
    if fault:
        raise fault
    if -1 in received:
        raise ArgumentError(f"{_NAME}: rank {received.index(-1)} refused its arguments")
    for what, values in zip(_SHARED, theirs, strict=True):
        if len(set(values)) > 1:
            raise ArgumentError(refusal(_NAME, what, f"differs between the ranks: {values}", "the same on all"))
    return wanted.nonzero()[:, 1], sent, received


def expert_parallel_ffn(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    clamp_limit: float = -1.0,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """moe_ffn for this rank's tokens, with this rank's E experts. Rank r holds the ids r * E to (r + 1) * E - 1.

    Every rank of the group must call it, also one without tokens.
    """
    arguments = (x, gate_up, down, topk_ids, topk_weights, gate_up_scale, down_scale, clamp_limit)
    tokens, sent, received = _agree(arguments, group)
    # A token goes to a rank once, however many of its experts are there.
    rows, ids, weights = (
        _Exchange.apply(each.index_select(0, tokens), sent, received, group)
        for each in (x, topk_ids.long(), topk_weights.float())
    )
    ids = ids - dist.get_rank(group) * len(down)
    ids = ids.masked_fill((ids < 0) | (ids >= len(down)), len(down))
    scales = {"gate_up_scale": gate_up_scale, "down_scale": down_scale}
    partial = moe.moe_ffn(rows, gate_up, down, ids, weights, **scales, clamp_limit=clamp_limit)
    returned = _Exchange.apply(partial, received, sent, group).float()
    total = returned.new_zeros(x.shape)
    for from_rank, of_tokens in zip(returned.split(sent), tokens.split(sent), strict=True):  # in a fixed order
        total = total.index_add(0, of_tokens, from_rank)
    return total.to(x.dtype)
