"""The demo on real input: one layer of IBM's Granite 3.1 MoE, with the activations that a text gives it.

Needs transformers, and downloads 2.7 GB from Hugging Face the first time.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moefuse.converters.torchair.install import install_torchair
from moefuse.demo import show_layer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a GraniteMoE model's name or folder")
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md", help="a UTF-8 text file")
    parser.add_argument("--tokens", type=int, default=256, help="how many of the text's tokens to use")
    options = parser.parse_args()

    ids = AutoTokenizer.from_pretrained(options.model)(options.text.read_text("utf-8"), return_tensors="pt").input_ids
    if options.tokens < 1 or not ids.numel():
        parser.error("at least one token is needed")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    if not 0 <= options.layer < len(model.model.layers):
        parser.error(f"--layer must be 0 to {len(model.model.layers) - 1}")
    del model.model.layers[options.layer + 1 :]
    block, seen = model.model.layers[options.layer].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    with torch.no_grad():
        model.model(ids[:, : options.tokens])

    install_torchair()
    print(f"Layer {options.layer} of {options.model}, {len(seen[0])} tokens of {options.text.name}")
    router, experts, top_k = block.router.weight, block.experts, model.config.num_experts_per_tok
    return 0 if show_layer(router, experts.gate_up_proj, experts.down_proj, top_k, seen[0]) else 1


if __name__ == "__main__":
    sys.exit(main())
