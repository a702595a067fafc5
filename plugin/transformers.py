"""Importing this registers the experts implementation "moefuse" with transformers."""

import mmap
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation
from transformers.integrations.moe import ExpertsInterface, _default_apply_gate

import moefuse.torch as moe
from moefuse.graph_ops import ArgumentError
from moefuse.graph_ops.errors import refusal
from moefuse.graph_ops.matmul import MAX_INT8_DEPTH
from moefuse.kernels.cpu.pages import PAGE_OUT, advise

__all__ = ["quantize_experts"]

_NO_TRAINING = "moefuse: quantised experts have no gradient. Train in float, and call quantize_experts afterwards"


class _Projection(NamedTuple):
    weight: Tensor  # [E, K, N]
    scale: Tensor | None


def _names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _is_quantised(experts: nn.Module) -> bool:
    return "down_proj_int8" in experts._buffers


def _projection(experts: Any, name: str) -> _Projection:
    if _is_quantised(experts):
        # The scales are kept as bits, so that model.half() and the like leave them whole.
        return _Projection(getattr(experts, f"{name}_int8"), getattr(experts, f"{name}_scale").view(torch.float32))
    weight = getattr(experts, name)
    return _Projection(weight if experts.is_transposed else weight.mT, None)


def _is_plain_swiglu(experts: Any) -> bool:
    return (
        experts.has_gate
        and not (experts.has_bias or getattr(experts, "has_post_expert_norm", False))
        and getattr(experts._apply_gate, "__func__", None) is _default_apply_gate
        and type(experts.act_fn) in (SiLUActivation, nn.SiLU)
    )


def _general(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Keeps a row per choice throughout, so that the model's own code can act on it."""
    up_name, down_name = _names(experts)
    count = _projection(experts, down_name).weight.shape[0]
    totals, tokens, order = moe.route(ids, count)
    chosen = ids.flatten().index_select(0, order)
    skipped, owners = (chosen == count)[:, None], chosen.clamp(max=count - 1)

    def project(name: str, rows: Tensor, sources: Tensor, top_k: int) -> Tensor:
        weight, scale = _projection(experts, name)
        codes, row_scale = (rows, None) if scale is None else moe.dynamic_quant(rows)
        options: dict[str, Any] = {"top_k": top_k, "out_dtype": None if scale is None else x.dtype, "strict": False}
        out = moe.grouped_matmul_with_routing(
            codes, weight, totals, sources, scale, row_scale, transpose_b=False, **options
        )
        return out + getattr(experts, f"{name}_bias").index_select(0, owners) if experts.has_bias else out

    hidden = project(up_name, x, tokens, ids.shape[1])
    hidden = experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)
    rows = project(down_name, hidden.to(x.dtype), torch.arange(order.shape[0], device=x.device), 1)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, owners)
    rows = (rows.float() * weights.flatten().index_select(0, order)[:, None]).masked_fill(skipped, 0)
    return rows.new_zeros(x.shape).index_add(0, tokens, rows).to(x.dtype)


def _layer(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if not _is_plain_swiglu(experts):
        return _general(experts, x, ids, weights)
    up, down = _projection(experts, "gate_up_proj"), _projection(experts, "down_proj")
    return moe.moe_ffn(x, up.weight, down.weight, ids, weights, gate_up_scale=up.scale, down_scale=down.scale)


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside no_grad, and stops a backward pass that would leave the experts out."""

    @staticmethod
    def forward(_: Any, experts: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return _layer(experts, x, ids, weights)

    @staticmethod
    def backward(_: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(_NO_TRAINING)


def _forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not _is_quantised(experts):
        dtype = experts.down_proj.dtype  # under autocast, the activations may have another
        if hidden_states.dtype != dtype:
            return _layer(experts, hidden_states.to(dtype), top_k_index, top_k_weights).to(hidden_states.dtype)
    elif torch.is_grad_enabled():
        if experts.training:
            raise NotImplementedError(_NO_TRAINING)
        return _WithoutGradient.apply(experts, hidden_states, top_k_index, top_k_weights)
    return _layer(experts, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register("moefuse", _forward)


def _refuse_saving(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "moefuse: from_pretrained could not load quantised experts, so nothing was saved. Save the float model and "
        "call quantize_experts after loading it, or keep the state_dict for a model that is quantised already"
    )


def _check_quantisable(path: str, experts: nn.Module) -> None:
    for name in _names(experts):
        weight, place = _projection(experts, name).weight, f"{path}.{name}"
        if type(weight) not in (Tensor, nn.Parameter) or weight.is_meta:
            came, fits = "is offloaded or sharded", "a plain tensor in memory"
        elif weight.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            came, fits = f"is {weight.dtype}", "float16, bfloat16 or float32"
        elif weight.shape[1] > MAX_INT8_DEPTH:
            came, fits = f"has {weight.shape[1]} input channels", f"at most {MAX_INT8_DEPTH}"
        else:
            continue
        raise ArgumentError(refusal("quantize_experts", place, came, fits))


def _quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[E, K, N], in the layout that the device reads fastest."""
    if not weight.is_cpu:
        return moe.quantize_weight(weight)
    codes, scale = moe.dynamic_quant(weight.mT)
    return codes.mT, scale


def _unload(weight: Tensor) -> None:
    """from_pretrained maps the checkpoint, whose pages would stay resident for as long as any tensor of it lives."""
    if weight.is_cpu and not weight.untyped_storage().resizable():
        advise(weight.data_ptr(), weight.nbytes, PAGE_OUT, mmap.PAGESIZE)


def quantize_experts(model: PreTrainedModel, *, progress: bool = True) -> PreTrainedModel:
    """Switches the model's experts to W8A8 in place, one layer at a time, and frees their float weights."""
    # transformers gives these two attributes to every module that follows its ExpertsInterface.
    layers = {path: each for path, each in model.named_modules() if {"has_gate", "is_transposed"} <= vars(each).keys()}
    if not layers:
        came, fits = f"is a {type(model).__name__} with no such experts", "one that takes experts_implementation"
        raise ArgumentError(refusal("quantize_experts", "model", came, fits))
    pending = {path: experts for path, experts in layers.items() if not _is_quantised(experts)}
    for path, experts in pending.items():
        _check_quantisable(path, experts)
    model.set_experts_implementation("moefuse")
    for experts in layers.values():
        experts.config._experts_implementation = "moefuse"  # some models give their experts a copy of the config
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            vars(part)["save_pretrained"] = _refuse_saving
    for experts in tqdm(pending.values(), "Quantising experts", unit="layer", disable=not progress):
        # A layer changes only once both results exist, so an interrupted model still runs.
        results = {name: _quantised(_projection(experts, name).weight.detach()) for name in _names(experts)}
        for name, (codes, scale) in results.items():
            experts.register_buffer(f"{name}_scale", scale.view(torch.int32))
            experts.register_buffer(f"{name}_int8", codes)
        for name in results:
            _unload(getattr(experts, name))
            delattr(experts, name)
    return model
