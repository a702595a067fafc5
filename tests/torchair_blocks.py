"""Plain torch as it surrounds the experts in MoE models. Each takes x [6, 16], a weight [8, 16] and 12 row numbers."""

import torch
from torch.nn import functional


def softmax_router(x, weight, rows):
    logits = functional.linear(x, weight, weight[:, 0])
    gates, ids = logits.softmax(-1).topk(2)
    return gates / gates.sum(-1, keepdim=True), ids, logits.log_softmax(-1), logits.argmax(-1), *logits.max(-1)


def grouped_sigmoid_router(x, weight, rows):
    scores = (x @ weight.T).sigmoid()
    group_scores = scores.view(x.shape[0], 4, 2).topk(2)[0].sum(-1)
    mask = torch.zeros_like(group_scores).scatter(1, group_scores.topk(2)[1], 1.0)
    ids = scores.masked_fill(~mask.unsqueeze(-1).expand(-1, 4, 2).reshape(x.shape[0], -1).bool(), 0.0).topk(3)[1]
    return scores.gather(1, ids) * 2.5, torch.ones_like(scores).scatter_add(1, ids, scores[:, :3])


def sorting_by_expert(x, weight, rows):
    experts, order = rows.sort()
    counts = (rows.unsqueeze(1) == torch.arange(x.shape[0])).sum(0)
    return experts, counts.cumsum(0), x[order // 2], x.index_select(0, order % 2), functional.embedding(rows, x)


def combining(x, weight, rows):
    total = x.new_zeros(x.shape).index_add(0, rows, x[rows]).add(x, alpha=2)
    return total, torch.cat([x, 1 - x]), torch.stack([x, -x], 1), x.repeat(2, 1), x.unbind(1)[3] + 1


def shared_expert(x, weight, rows):
    gate, up = torch.bmm(x.unsqueeze(0), weight.T.unsqueeze(0)).squeeze(0).chunk(2, -1)
    return (
        functional.silu(gate.clamp(max=1)) * up.clamp(-1, 1),
        gate.relu().sqrt(),
        up.tanh().exp().log(),
        x[:, ::2] + 1,
    )


def norms(x, weight, rows):
    return (
        x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        functional.layer_norm(x, (16,)),
        x.abs().reciprocal(),
    )


def masks(x, weight, rows):
    keep = ((x < 0) & (x > -1)) | (x >= 1) | ~(x <= 0.5)
    return (
        torch.where(keep, x, x.round()),
        (x != 2).any(1),
        torch.maximum(x, x * 2).minimum(x + 1),
        x.view(torch.int32) + 1,
    )


BLOCKS = [softmax_router, grouped_sigmoid_router, sorting_by_expert, combining, shared_expert, norms, masks]
