"""The demo on real input: one layer of IBM's Granite 3.1 MoE, with the activations that a text gives it.

Needs transformers, and downloads 2.7 GB from Hugging Face the first time.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moefuse.demo import show_layer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", type=int, default=12, choices=range(24), metavar="0..23")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md", help="a UTF-8 text file")
    parser.add_argument("--tokens", type=int, default=256, help="how many of the text's tokens to use")
    options = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(MODEL)(options.text.read_text("utf-8"), return_tensors="pt").input_ids
    if options.tokens < 1 or not ids.numel():
        parser.error("at least one token is needed")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, num_hidden_layers=options.layer + 1)
    block, seen = model.model.layers[options.layer].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    with torch.no_grad():
        model.model(ids[:, : options.tokens])

    print(f"Layer {options.layer} of {MODEL}, {len(seen[0])} tokens of {options.text.name}")
    weights = (block.router.weight, block.experts.gate_up_proj, block.experts.down_proj)
    return 0 if show_layer(*(weight.detach() for weight in weights), model.config.num_experts_per_tok, seen[0]) else 1


if __name__ == "__main__":
    sys.exit(main())
