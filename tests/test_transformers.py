import copy
import gc
import weakref

import pytest
import torch
import transformers

import moefuse
from moefuse.transformers import quantize_experts

SIZES = {
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 24}
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "mixtral-gelu": ("mixtral", {"num_local_experts": 4, "hidden_act": "gelu"}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 24}),
    "deepseek_v3": ("deepseek_v3", {**_LATENT, **_GROUPED, "first_k_dense_replace": 0}),
    "olmoe": ("olmoe", {"num_experts": 8}),
    "granitemoe": ("granitemoe", {"num_local_experts": 8}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "head_dim": 16, "swiglu_limit": 1.0}),
    "nemotron_h": ("nemotron_h", {**_GROUPED, "layers_block_type": ["attention", "moe"], "head_dim": 16}),
}
every_model = pytest.mark.parametrize("name", MODELS)
IDS = torch.arange(3, 3 + 2 * 13).view(2, 13)


def make(name, implementation="eager"):
    kind, own = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation).eval()
    for path, parameter in model.named_parameters():
        if path.endswith("proj_bias"):
            parameter.data.normal_()
    return model


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def error(found, expected):
    return (found.float() - expected.float()).norm() / expected.float().norm()


def layer_inputs(experts, dtype=torch.float32):
    weights, ids = torch.rand(19, experts.num_experts).topk(2)
    return torch.randn(19, 48).to(dtype), ids, weights.to(dtype)


@every_model
@torch.no_grad()
def test_a_loaded_model_matches_eager_experts(name, tmp_path):
    (model := make(name)).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moefuse")
    with torch.profiler.profile() as profile:
        loaded(IDS)
    assert "moefuse::route" in {event.name for event in profile.events()}
    assert error(loaded(IDS).logits, model(IDS).logits) < 1e-5
    assert loaded.generate(IDS, max_new_tokens=4, do_sample=False).equal(
        model.generate(IDS, max_new_tokens=4, do_sample=False)
    )


@every_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_each_dtype_in_float_and_quantised(name, dtype):
    exact, model = make(name).to(dtype).float(), make(name, "moefuse").to(dtype)
    x, ids, weights = layer_inputs(experts_of(model)[0], dtype)
    expected = experts_of(exact)[0](x.float(), ids, weights.float())
    assert error(experts_of(model)[0](x, ids, weights), expected) < 1e-6 + 2 * torch.finfo(dtype).eps
    found = experts_of(quantize_experts(model, progress=False))[0](x, ids, weights)
    assert found.dtype == dtype and 1e-3 < error(found, expected) < 0.03


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_the_expert_count_as_an_id_is_skipped(name):
    eager, fused = (experts_of(make(name, implementation))[0] for implementation in ("eager", "moefuse"))
    x, ids, weights = layer_inputs(eager)
    away = torch.rand(ids.shape) < 0.5
    assert error(fused(x, ids.masked_fill(away, 4), weights), eager(x, ids, weights.masked_fill(away, 0))) < 1e-5


@every_model
def test_training_gives_eagers_gradients(name):
    models = [make(name, implementation).train() for implementation in ("eager", "moefuse")]
    for model in models:
        model(IDS, labels=IDS).loss.backward()
    for expected, found in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=2e-5, rtol=1e-3)


def test_under_autocast_and_torch_compile():
    model, expected = make("granitemoe", "moefuse"), make("granitemoe")(IDS).logits
    with torch.no_grad():
        assert error(torch.compile(model, backend="aot_eager", fullgraph=True)(IDS).logits, expected) < 1e-5
        x, ids, weights = layer_inputs(layer := experts_of(model)[0], torch.bfloat16)
        with torch.autocast("cpu"):
            assert error(layer(x, ids, weights), layer(x.float(), ids, weights)) < 0.01


def test_quantising_frees_the_floats_shows_progress_and_can_be_repeated(capsys):
    model = make("mixtral")
    floats = [weakref.ref(parameter) for experts in experts_of(model) for parameter in experts.parameters()]
    expected = quantize_experts(model)(IDS).logits
    gc.collect()
    assert len(floats) == 4 and not any(each() is not None for each in floats) and "2/2" in capsys.readouterr().err
    assert quantize_experts(model)(IDS).logits.equal(expected) and copy.deepcopy(model)(IDS).logits.equal(expected)
    scale = experts_of(model)[0].down_proj_scale.clone()
    assert model.bfloat16()(IDS).logits.dtype == torch.bfloat16 and experts_of(model)[0].down_proj_scale.equal(scale)


def test_a_quantised_model_refuses_training():
    model = quantize_experts(make("mixtral"), progress=False)
    with pytest.raises(NotImplementedError, match="quantised experts have no gradient"):
        model(IDS, labels=IDS).loss.backward()
    with pytest.raises(NotImplementedError, match="quantised experts have no gradient"):
        model.train()(IDS)


def test_saving_is_refused_before_anything_is_written_and_the_state_dict_round_trips(tmp_path):
    model, other = (quantize_experts(make("mixtral"), progress=False) for _ in range(2))
    for part in (model, model.model):
        with pytest.raises(NotImplementedError, match="nothing was saved"):
            part.save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.iterdir())
    experts_of(model)[0].down_proj_int8.neg_()
    torch.save(model.state_dict(), tmp_path / "state")
    other.load_state_dict(torch.load(tmp_path / "state"))
    assert other(IDS).logits.equal(model(IDS).logits)


def test_what_cannot_be_quantised_is_refused_whole():
    with pytest.raises(moefuse.ArgumentError, match="no such experts"):
        quantize_experts(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)))
    model = make("mixtral")
    experts_of(model)[1].to("meta")
    with pytest.raises(moefuse.ArgumentError, match=r"layers\.1\..*gate_up_proj is offloaded"):
        quantize_experts(model)
    assert experts_of(model)[0].down_proj.dtype == torch.float32 and model.config._experts_implementation == "eager"
