"""Experts spread over several processes. Run: torchrun --standalone --nproc-per-node 2 expert_parallel.py

On Ascend, import torch_npu, use the "hccl" backend, and put each rank's tensors on its NPU.
"""

import torch
import torch.distributed as dist
from torch import Tensor

import moefuse.torch as moe
from moefuse.distributed import expert_parallel_ffn

EXPERTS_PER_RANK, HIDDEN, WIDTH, TOP_K = 4, 256, 128, 2


def experts_of(rank: int) -> tuple[Tensor, Tensor]:
    """Stands for loading one rank's part of a checkpoint."""
    generator = torch.Generator().manual_seed(rank)
    gate_up = torch.randn(EXPERTS_PER_RANK, HIDDEN, 2 * WIDTH, generator=generator) / HIDDEN**0.5
    return gate_up, torch.randn(EXPERTS_PER_RANK, WIDTH, HIDDEN, generator=generator) / WIDTH**0.5


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    x = torch.randn(50 + 10 * rank, HIDDEN)
    weights, ids = torch.randn(len(x), ranks * EXPERTS_PER_RANK).softmax(-1).topk(TOP_K)
    y = expert_parallel_ffn(x, *experts_of(rank), ids, weights)

    # Only to compare: all experts in one process.
    gate_up, down = map(torch.cat, zip(*map(experts_of, range(ranks)), strict=True))
    difference = (y - moe.moe_ffn(x, gate_up, down, ids, weights)).abs().max()
    print(f"rank {rank}: {len(x)} tokens, at most {difference:.1e} from one process\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
