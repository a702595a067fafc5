"""grouped_matmul's split_item, and torch.ops.moefuse.grouped_matmul, which always returns a list."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from moefuse.graph_ops import ArgumentError
from moefuse.graph_ops.errors import refusal

from .arguments import as_tensor
from .library import LIBRARY


def splits(split_item: int) -> bool:
    if split_item not in (0, 1, 2, 3):
        fits = "0 or 1 for a tensor per group, 2 or 3 for one tensor"
        raise ArgumentError(refusal("grouped_matmul", "split_item", f"is {split_item!r}", fits))
    return split_item < 2


def split_groups(y: Tensor, group_list: Any, group_list_type: int) -> list[Tensor]:
    sizes = group_list.tolist() if hasattr(group_list, "tolist") else list(group_list)
    if group_list_type == 0:
        sizes = [end - start for start, end in pairwise([0, *sizes])]
    return list(y.split_with_sizes(sizes))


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
    split, groups = splits(split_item), as_tensor("grouped_matmul", "group_list", group_list)
    y = torch.ops.moefuse.grouped_matmul_unsplit(x, weight, bias, groups, transpose_weight, group_list_type)
    return split_groups(y, group_list, group_list_type) if split else [y]


for _name, _kind in (("grouped_matmul", "Tensor"), ("grouped_matmul.List", "int[]")):
    LIBRARY.define(
        f"{_name}(Tensor x, Tensor weight, Tensor? bias, {_kind} group_list, int split_item=0, "
        "bool transpose_weight=False, *, int group_list_type=0) -> Tensor[]",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    LIBRARY.impl(_name, _grouped_matmul, "CompositeImplicitAutograd")
