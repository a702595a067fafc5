import re
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import ROOT

import moefuse
import moefuse.torch as moe
from moefuse.distributed import expert_parallel_ffn

# Each rank's token count, and the ids to choose from. Rank 0 holds experts 0 to 2, and 6 skips.
SCENES = [((9, 14), (0, 7)), ((0, 5), (0, 6)), ((6, 4), (0, 3)), ((0, 3), (3, 6)), ((0, 0), (0, 6)), ((2, 2), (6, 7))]


def scene(counts, ids, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(sum(counts), 32), (6, 32, 48), (6, 24, 32), (sum(counts), 2)]
    x, gate_up, down, weights = ((torch.randn(shape, generator=generator) / 4).to(dtype) for shape in shapes)
    return x, gate_up, down, torch.randint(*ids, weights.shape, generator=generator), weights


def compare(rank, counts, ids):
    tokens, experts = slice(counts[0] * rank, counts[0] + counts[1] * rank), slice(3 * rank, 3 * rank + 3)
    parts = (tokens, experts, experts, tokens, tokens)
    whole = [each.requires_grad_(each.is_floating_point()) for each in scene(counts, ids, torch.float32)]
    mine = [each.detach()[part].requires_grad_(each.requires_grad) for each, part in zip(whole, parts, strict=True)]
    found, expected = expert_parallel_ffn(*mine, clamp_limit=0.5), moe.moe_ffn(*whole, clamp_limit=0.5)
    torch.testing.assert_close(found, expected[tokens])
    for result in (found, expected):
        result.square().sum().backward()
    for own, each, part in zip(mine, whole, parts, strict=True):
        torch.testing.assert_close(own.grad, each.grad if each.grad is None else each.grad[part])

    x, gate_up, down, *chosen = scene(counts, ids, torch.bfloat16)
    (gate_up, up_scale), (down, down_scale) = moe.quantize_weight(gate_up), moe.quantize_weight(down)
    whole = (x, gate_up, down, *chosen)
    mine = [each[part] for each, part in zip(whole, parts, strict=True)]
    found = expert_parallel_ffn(*mine, gate_up_scale=up_scale[experts], down_scale=down_scale[experts])
    expected = moe.moe_ffn(*whole, gate_up_scale=up_scale, down_scale=down_scale)
    torch.testing.assert_close(found, expected[tokens], atol=2e-3, rtol=2**-7)


def on_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    x, gate_up, down, ids, weights = scene((2, 2), (0, 4), torch.float32)
    with pytest.raises(moefuse.ArgumentError, match=["rank 1 refused", r"topk_ids holds 1\d; expected 0 to 5"][rank]):
        expert_parallel_ffn(x, gate_up[:3], down[:3], ids + 10 * rank, weights)
    with pytest.raises(moefuse.ArgumentError, match=r"the number of experts differs between the ranks: \[3, 2\]"):
        expert_parallel_ffn(x, gate_up[: 3 - rank], down[: 3 - rank], ids, weights)
    partly_frozen = gate_up[:3].clone().requires_grad_(rank == 0)
    with pytest.raises(moefuse.ArgumentError, match="the use of gradients differs between the ranks"):
        expert_parallel_ffn(x, partly_frozen, down[:3], ids, weights)
    expert_parallel_ffn(x.requires_grad_(), partly_frozen, down[:3], ids, weights).sum().backward()
    assert x.grad.any() and (partly_frozen.grad is not None) == (rank == 0)
    for counts, chosen in SCENES:
        compare(rank, counts, chosen)
    dist.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_rank, (tmp_path / "store",), nprocs=2)


def test_the_torchrun_sample(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, ROOT / "samples" / "expert_parallel.py"]
    differences = re.findall(r"at most (\S+) from", subprocess.check_output(command, text=True, timeout=120))
    assert len(differences) == 2 and all(float(difference) < 1e-5 for difference in differences)
