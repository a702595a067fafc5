"""grouped_matmul's split_item, and torch.ops.moefuse.grouped_matmul, which always returns a list."""

from typing import Any

import torch
from torch import Tensor

from moefuse.arguments import group_sizes, splits
from moefuse.graph_ops import GROUPED_MATMUL

from .arguments import with_tensors
from .library import LIBRARY


def split_groups(y: Tensor, group_list: Any, group_list_type: int) -> list[Tensor]:
    return list(y.split_with_sizes(group_sizes(group_list, group_list_type)))


def _grouped_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group_list: Any,
    split_item: int = 0,
    transpose_weight: bool = False,
    *,
    group_list_type: int = 0,
) -> list[Tensor]:
    split, inputs = splits(split_item), with_tensors(GROUPED_MATMUL, (x, weight, bias, group_list))
    y = torch.ops.moefuse.grouped_matmul_unsplit(*inputs, transpose_weight, group_list_type)
    return split_groups(y, group_list, group_list_type) if split else [y]


for _name, _kind in (("grouped_matmul", "Tensor"), ("grouped_matmul.List", "int[]")):
    LIBRARY.define(
        f"{_name}(Tensor x, Tensor weight, Tensor? bias, {_kind} group_list, int split_item=0, "
        "bool transpose_weight=False, *, int group_list_type=0) -> Tensor[]",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    LIBRARY.impl(_name, _grouped_matmul, "CompositeImplicitAutograd")
