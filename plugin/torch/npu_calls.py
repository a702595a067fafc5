"""Runs the Ascend kernels on NPU tensors, or the portable ones where the operator package cannot serve."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from moefuse.graph_ops import Call, Operator
from moefuse.graph_ops.values import check_values
from moefuse.kernels import portable
from moefuse.kernels.ascend import aclnn, package
from moefuse.kernels.portable.bridge import empty_outputs, spec_of

_FORMAT_ND = 2
_PLAIN_FORMATS = (0, 1, _FORMAT_ND, 30)  # with NCHW, NHWC and NCDHW, whose bytes lie as the strides say
_TRANSPOSE_FLAGS = ("transpose_weight", "transpose_b")


@cache
def _say_once(reason: str) -> None:
    warnings.warn(f"moefuse uses its slow portable fallback: {reason}", stacklevel=2)


@cache
def _has_kernel(operator: Operator, device: torch.device) -> bool:
    """Other vendors' devices share the dispatch key."""
    if torch._C._get_privateuse1_backend_name() != "npu":
        return False
    reason = package.why_no_kernel(operator, torch.get_device_module("npu").get_device_name(device))
    if reason:
        _say_once(reason)
    return reason is None


def _reading_views(call: Call, inputs: dict[str, Any]) -> Call:
    """An operator with a flag for it reads a transposed view of its weight where that lies."""
    operator, args = call.operator, vars(call.args)
    for flag in (flag for flag in _TRANSPOSE_FLAGS if flag in args and args.get("weight_format") != "nz"):
        if not inputs["weight"].is_contiguous() and inputs["weight"].mT.is_contiguous():
            inputs["weight"] = inputs["weight"].mT
            attrs = [not args[flag] if attr.name == flag else args[attr.name] for attr in operator.attrs]
            return operator.bind([*map(spec_of, inputs.values())], attrs)
    return call


def torch_npu() -> Any:
    """NPU tensors exist only once it is imported."""
    return sys.modules["torch_npu"]


def _plain(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device != device:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    if torch_npu().get_npu_format(tensor) not in _PLAIN_FORMATS:
        tensor = torch_npu().npu_format_cast(tensor, _FORMAT_ND)
    return tensor.contiguous()


def run_on_npu(call: Call, tensors: Sequence[Tensor | None], device: torch.device) -> list[Tensor]:
    if not _has_kernel(call.operator, device):
        return portable.run(call, tensors, device)
    call.check_limits()
    inputs = dict(zip(call.operator.parameters, tensors, strict=False))
    on_host = {name: tensor for name, tensor in inputs.items() if tensor is not None and tensor.device != device}
    check_values(call, {name: tensor.numpy() for name, tensor in on_host.items()})
    call, npu = _reading_views(call, inputs), torch.get_device_module("npu")
    # The allocator reuses freed memory only for later work on the same stream, so none of this must outlive the call.
    held = [None if tensor is None else _plain(tensor, device) for tensor in inputs.values()]
    outputs = empty_outputs(call, device)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*held, *outputs)]

    def allocate(size: int) -> int:
        held.append(workspace := torch.empty(size, dtype=torch.uint8, device=device))
        return workspace.data_ptr()

    with npu.device(device):
        # Asking for npu_stream first submits the operators that torch_npu still has queued, so it comes last.
        aclnn.launch(call, addresses, allocate, lambda: npu.current_stream(device).npu_stream)
    return outputs
