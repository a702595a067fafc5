import re
import runpy
import sys

import pytest
import torch
from conformance import judge, passes
from support import ROOT

from moefuse import cli

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run_and_their_assertions_hold(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)


def run_sample(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    try:
        runpy.run_path(str(ROOT / "samples" / name), run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
    return capsys.readouterr().out


def test_the_demo(capsys):
    assert cli.main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "MoefuseGroupedMatmulSwigluQuant" in printed and "the same bytes" in printed
    assert float(re.search(r"relative error (.*)%", printed)[1]) < 3


def test_training_lowers_the_loss(monkeypatch, capsys):
    first, *_, last = map(float, re.findall(r"loss (.*)", run_sample("train_experts.py", monkeypatch, capsys)))
    assert last < first / 10


def test_low_bit_formats(monkeypatch, capsys):
    errors = re.findall(r"error (.*)%", run_sample("low_bit_formats.py", monkeypatch, capsys))
    assert len(errors) == 6 and all(0 < float(error) < 25 for error in errors)


@pytest.fixture
def small_granite(tmp_path):
    import tokenizers
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.GraniteMoeForCausalLM(
        transformers.GraniteMoeConfig(vocab_size=4, eos_token_id=None, **sizes)
    ).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "a": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    return tmp_path


def test_granite_layer(small_granite, monkeypatch, capsys):
    printed = run_sample("granite_layer.py", monkeypatch, capsys, "--model", small_granite, "--layer", 1)
    assert "the same bytes" in printed


def test_the_accuracy_rule_accepts_rounding_and_refuses_faults():
    golden = torch.randn(1000).half()
    golden[:2] = torch.tensor([torch.nan, torch.inf])
    assert passes(golden.nextafter(golden * 2), golden, golden)
    for index, value in ((0, 1.0), (1, -torch.inf), (2, torch.nan), (3, 9.0)):
        assert not passes(golden.index_fill(0, torch.tensor(index), value), golden, golden)
    shapes, attrs = [[9, 70], [2, 70, 5]], {"group_list": [2, 9], "split_item": 0, "transpose_weight": False}
    case = {"op": "grouped_matmul", "shapes": shapes, "dtypes": ["bfloat16"] * 2, "attrs": attrs}
    assert judge({**case, "ranges": [["-inf", "inf"], [-1, 1]]}, seed=0)


def test_the_demo_without_torch(capsys, monkeypatch, in_scratch_folder):
    monkeypatch.setattr(cli, "find_spec", lambda name: name == "mindspore")
    assert cli.main(["demo"]) == 0
    assert capsys.readouterr().out.count("agrees with float64") == 4


def test_generation(small_granite, monkeypatch, capsys):
    printed = run_sample("generate.py", monkeypatch, capsys, "the a", "--model", small_granite, "--tokens", 3)
    assert "3 tokens in" in printed
