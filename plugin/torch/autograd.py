"""Gradients. Quantised results have none: like integer tensors, they never require grad."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moefuse.graph_ops import (
    GROUPED_MATMUL,
    GROUPED_MATMUL_SPLIT_K,
    GROUPED_MATMUL_WITH_ROUTING,
    OPERATORS,
    SWIGLU_GROUP_QUANT,
    Operator,
)
from moefuse.graph_ops.swiglu import clamp_bound
from moefuse.kernels.portable.bridge import op_name, split_arguments

from .library import LIBRARY

ops = torch.ops.moefuse

# Takes the call's arguments, the names of those that need a gradient, and the output's gradient.
Formula = Callable[[SimpleNamespace, set[str], Tensor], dict[str, Tensor]]


def tracks_gradients(args: tuple[Any, ...]) -> bool:
    # Forward mode counts, so that torch refuses it instead of dropping the tangents.
    return (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)) or forward_ad._current_level >= 0


def _weight_gradient(x: Tensor, grad: Tensor, transposed: bool, group_list: Tensor, group_list_type: int = 0) -> Tensor:
    left, right = (grad, x) if transposed else (x, grad)
    return ops.grouped_matmul_split_k(left, right, group_list, group_list_type)


def _grouped_matmul(args: SimpleNamespace, needed: set[str], grad: Tensor) -> dict[str, Tensor]:
    groups, kind, found = args.group_list, args.group_list_type, {}
    if "x" in needed:
        found["x"] = ops.grouped_matmul_unsplit(grad, args.weight, None, groups, not args.transpose_weight, kind)
    if "weight" in needed:
        found["weight"] = _weight_gradient(args.x, grad, args.transpose_weight, groups, kind)
    if "bias" in needed:
        ones = grad.new_ones(grad.shape[0], 1, dtype=torch.float32)
        found["bias"] = ops.grouped_matmul_split_k(ones, grad.float(), groups, kind).squeeze(1).to(args.bias.dtype)
    return found


def _within(rows: int, total: Tensor, device: torch.device) -> Tensor:
    """[rows, 1]: whether each row comes before the total."""
    return (torch.arange(rows, device=device) < total.to(device)).unsqueeze(1)


def _split_k(args: SimpleNamespace, needed: set[str], grad: Tensor) -> dict[str, Tensor]:
    totals = args.group_list.cumsum(0) if args.group_list_type else args.group_list
    rows = args.other.shape[0]
    # grouped_matmul wants every row in a group: the last one takes the rest, which are then cleared.
    ends, inside = torch.cat([totals[:-1], totals.new_full((1,), rows)]), _within(rows, totals[-1], grad.device)
    return {
        "x": ops.grouped_matmul_unsplit(args.other, grad, None, ends, True).masked_fill(~inside, 0),
        "other": ops.grouped_matmul_unsplit(args.x, grad, None, ends).masked_fill(~inside, 0),
    }


def _with_routing(args: SimpleNamespace, needed: set[str], grad: Tensor) -> dict[str, Tensor]:
    up, found = args.mode == "up", {}
    if "x" in needed:  # gathering and scattering are each other's gradient
        options = (args.top_k, "down" if up else "up", not args.transpose_b, None, "nd", args.routing, False)
        found["x"] = ops.grouped_matmul_with_routing(
            grad, args.weight, args.ecounts, args.indices, None, None, *options
        )
    if "weight" in needed:
        by_token, by_slot = (args.x, grad) if up else (grad, args.x)
        ends, tokens = args.ecounts, args.indices
        if args.routing == "expert_ids":
            ends, tokens, order = ops.route(args.indices.reshape(-1, args.top_k), args.ecounts.shape[0])
            by_slot = by_slot[order]
        x, grad = (by_token[tokens], by_slot) if up else (by_slot, by_token[tokens])
        found["weight"] = _weight_gradient(x, grad, args.transpose_b, ends)
    return found


def _swiglu(args: SimpleNamespace, needed: set[str], grad: Tensor) -> dict[str, Tensor]:
    width, limit = args.x.shape[-1] // 2, clamp_bound(args)
    x, grad = args.x.reshape(-1, 2 * width).float(), grad.reshape(-1, width).float()
    gate, up = x[:, :width], x[:, width:]
    gate_clamped, up_clamped = gate >= limit, up.abs() >= limit
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    sigmoid = gate.sigmoid()
    silu = gate * sigmoid
    weighted = grad if args.weight is None else grad * args.weight.reshape(-1, 1)
    gate_grad = (weighted * up * (sigmoid + silu * (1 - sigmoid))).masked_fill(gate_clamped, 0)
    found = {"x": torch.cat([gate_grad, (weighted * silu).masked_fill(up_clamped, 0)], dim=1)}
    if "weight" in needed:
        found["weight"] = (grad * silu * up).sum(1, keepdim=True)
    if args.group_index is not None:
        outside = ~_within(x.shape[0], args.group_index.sum(), x.device)
        found = {name: value.masked_fill(outside, 0) for name, value in found.items()}
    return {
        name: value.reshape(getattr(args, name).shape).to(getattr(args, name).dtype) for name, value in found.items()
    }


def _register(
    operator: Operator, formula: Formula, applies: Callable[[SimpleNamespace], bool] = lambda _: True
) -> None:
    """The gradient flows through the last output, in the calls that `applies` accepts."""
    op = getattr(ops, op_name(operator)).default
    names = operator.parameters

    def below_autograd(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    class Gradient(torch.autograd.Function):
        @staticmethod
        def forward(*args: Any) -> Any:
            return below_autograd(*args)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            tensors, ctx.attrs = split_arguments(operator, inputs)
            ctx.save_for_backward(*tensors)
            if isinstance(output, tuple):
                ctx.mark_non_differentiable(*output[:-1])
                ctx.set_materialize_grads(False)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            args = SimpleNamespace(**dict(zip(names, (*ctx.saved_tensors, *ctx.attrs), strict=True)))
            needed = {name for name, needs in zip(names, ctx.needs_input_grad, strict=True) if needs}
            found = {} if grads[-1] is None else formula(args, needed, grads[-1])
            return tuple(found.get(name) if name in needed else None for name in names)

    # torch.library.register_autograd cannot leave some calls out, as W8A8 needs.
    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        if tracks_gradients(args):
            args += operator.defaults[len(args) :]
            if applies(SimpleNamespace(**dict(zip(names, args, strict=True)))):
                return Gradient.apply(*args)
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

    Gradient.__name__ = operator.ge_type
    LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)


FORMULAS: dict[Operator, tuple[Any, ...]] = {
    GROUPED_MATMUL: (_grouped_matmul,),
    GROUPED_MATMUL_SPLIT_K: (_split_k,),
    GROUPED_MATMUL_WITH_ROUTING: (_with_routing, lambda args: args.out_dtype is None),
    SWIGLU_GROUP_QUANT: (_swiglu, lambda args: args.output_origin),
}

for _operator in OPERATORS:
    if _operator in FORMULAS:
        _register(_operator, *FORMULAS[_operator])
    else:
        LIBRARY.impl(op_name(_operator), torch.library.fallthrough_kernel, "Autograd")
