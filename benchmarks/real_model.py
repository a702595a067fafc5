"""Times a whole MoE model on transformers' grouped_mm experts and on moefuse's, and measures its perplexity."""

import argparse
import inspect
import pydoc_data.topics
import statistics
import time
from collections import defaultdict
from typing import Any

import torch
from run import ratios
from transformers import AutoModelForCausalLM, AutoTokenizer

from moefuse.transformers import quantize_experts

_PROMPT, _STEPS, _SCORED = 512, 16, 4


class Timed:
    """A model that adds up the time in its experts."""

    def __init__(self, name: str, implementation: str) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.bfloat16, experts_implementation=implementation
        )
        self.in_experts, self.times = 0.0, defaultdict[str, list[float]](list)
        for module in (module for module in self.model.modules() if hasattr(module, "has_gate")):
            module.register_forward_pre_hook(lambda *_: self._count(-1))
            module.register_forward_hook(lambda *_: self._count(1))

    def _count(self, sign: int) -> None:
        self.in_experts += sign * time.perf_counter()

    def _timed(self, phase: str, steps: list[torch.Tensor], cache: Any) -> Any:
        self.in_experts, start = 0.0, time.perf_counter()
        for ids in steps:
            cache = self.model(ids, cache=cache, logits_to_keep=1).cache
        self.times[f"whole model, {phase}"].append((time.perf_counter() - start) / len(steps))
        self.times[f"in experts, {phase}"].append(self.in_experts / len(steps))
        return cache

    def run(self, ids: torch.Tensor) -> None:
        """Every model gets the same tokens, and so about the same experts."""
        cache = self._timed("prefill", [ids[:, :_PROMPT]], None)
        self._timed("decode", list(ids[:, _PROMPT : _PROMPT + _STEPS].split(1, 1)), cache)

    def perplexity(self, ids: torch.Tensor) -> float:
        losses = [self.model(part, labels=part).loss for part in ids.split(_PROMPT, 1)[:_SCORED]]
        return torch.stack(losses).mean().exp().item()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    # English prose that every Python has: a part of its language reference.
    text = inspect.cleandoc(pydoc_data.topics.topics["execmodel"] + pydoc_data.topics.topics["objects"])
    ids = AutoTokenizer.from_pretrained(options.model)(" ".join(text.split()), return_tensors="pt").input_ids
    names = {"grouped_mm": "grouped_mm", "moefuse bf16": "moefuse", "moefuse W8A8": "moefuse"}
    models = {name: Timed(options.model, implementation) for name, implementation in names.items()}
    quantize_experts(models["moefuse W8A8"].model, progress=False)
    perplexities = {name: timed.perplexity(ids) for name, timed in models.items()}  # which also warms them up
    for _ in range(options.rounds):
        for timed in models.values():
            timed.run(ids)

    peer = models["grouped_mm"]
    print(f"\n{options.model}: prefill of {_PROMPT} tokens, then decode. Median ms, speed-up (quartiles)")
    print(f"{'':24}{''.join(f'{name:>30}' for name in models)}")
    for what in sorted(peer.times):
        cells = (
            "{0:.1f} {2:5.2f}x ({1:.2f}-{3:.2f})".format(
                1e3 * statistics.median(timed.times[what]), *ratios(peer.times[what], timed.times[what])
            )
            for timed in models.values()
        )
        print(f"{what:24}{''.join(f'{cell:>30}' for cell in cells)}")
    cells = (f"{value:.3f} {value / perplexities['grouped_mm'] - 1:+.2%}" for value in perplexities.values())
    print(f"{'perplexity':24}{''.join(f'{cell:>30}' for cell in cells)}")


if __name__ == "__main__":
    main()
