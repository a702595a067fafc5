"""Trains a float expert layer through the routed matmuls."""

import torch
from torch.nn import functional

import moefuse.torch as moe

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 8, 2, 64, 32, 256

torch.manual_seed(0)
x = torch.randn(TOKENS, HIDDEN)
target = x.roll(1, dims=1).tanh()
router = torch.nn.Linear(HIDDEN, EXPERTS)
gate_up = torch.nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / HIDDEN**0.5)
down = torch.nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5)
optimiser = torch.optim.Adam([*router.parameters(), gate_up, down], lr=0.01)

for step in range(61):
    logits, ids = router(x).topk(TOP_K)
    totals, tokens, order = moe.route(ids, EXPERTS)
    gate, up = moe.grouped_matmul_with_routing(x, gate_up, totals, tokens, top_k=TOP_K, strict=False).chunk(2, -1)
    hidden = functional.silu(gate) * up * logits.softmax(-1).flatten()[order, None]
    y = moe.grouped_matmul_with_routing(hidden, down, totals, tokens, top_k=TOP_K, mode="down", strict=False)
    loss = functional.mse_loss(y, target)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 20 == 0:
        print(f"step {step:2}  loss {loss.item():.4f}")
