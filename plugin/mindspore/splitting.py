"""grouped_matmul's split_item. MindSpore compiles split_groups from its source."""

from itertools import accumulate, pairwise
from typing import Any

from mindspore import Tensor, ops

from moefuse.arguments import group_sizes

from .folding import Folded, Traced


def _split_now(y: Tensor, group_list: Any, group_list_type: int) -> tuple[Any, ...]:
    ends = accumulate(group_sizes(group_list, group_list_type), initial=0)
    return [y[start:end] for start, end in pairwise(ends)], ()


def _known_sizes(y: Traced, group_list: Any, group_list_type: int) -> tuple[Any, ...]:
    if isinstance(group_list, Traced):
        return None, (None,) * group_list.shape[0]
    return None, tuple(group_sizes(group_list, group_list_type))


# Gives the parts or, in a graph, their sizes as far as they are known.
_split = Folded("MoefuseSplit", _split_now, _known_sizes)


def split_groups(y: Tensor, group_list: Any, group_list_type: int) -> list[Tensor]:
    parts, sizes = _split(y, group_list, group_list_type)
    if parts is not None:
        return parts
    parts, start = [], 0
    for group, size in enumerate(sizes):
        if size is None:
            size = int(group_list[group]) - (0 if group_list_type else start)
        parts.append(ops.slice(y, (start, 0), (size, ops.shape(y)[1])))
        start += size
    return parts
