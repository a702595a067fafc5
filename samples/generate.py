"""Generates text with IBM's Granite 3.1 MoE on moefuse's experts.

Needs transformers, and downloads 2.7 GB from Hugging Face the first time.
"""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from moefuse.transformers import quantize_experts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Explain mixture-of-experts models in three sentences.")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
parser.add_argument("--float", action="store_true", help="keep the experts in bfloat16, not W8A8")
parser.add_argument("--tokens", type=int, default=120, help="the most to generate")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16, experts_implementation="moefuse")
if not options.float:
    quantize_experts(model)

chat = [{"role": "user", "content": options.prompt}]
prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer, start = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), time.perf_counter()
count = model.generate(**prompt, max_new_tokens=options.tokens, streamer=streamer).shape[1] - prompt.input_ids.shape[1]
print(f"\n{count} tokens in {time.perf_counter() - start:.1f} s, with the prompt")
