"""torch.ops.moefuse.moe_ffn, which tracers and autograd see as the operators that it consists of."""

from typing import Any

import torch
from torch import Tensor

from moefuse.graph_ops import MOE_FFN
from moefuse.layer import expert_layer

from . import plain
from .library import LIBRARY, checked, schema


def _moe_ffn(*args: Any) -> Tensor:
    call, tensors, device = checked(MOE_FFN, args)
    inputs = [None if tensor is None else tensor.to(device) for tensor in tensors]  # ids may come as a list
    return expert_layer(torch.ops.moefuse, plain, inputs, call.args.clamp_limit)


LIBRARY.define(MOE_FFN.name + schema(MOE_FFN), tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl(MOE_FFN.name, _moe_ffn, "CompositeImplicitAutograd")
