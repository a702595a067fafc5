"""Checks group lists and indices ahead of a kernel, for frameworks that report a kernel's errors poorly."""

from collections.abc import Mapping

import numpy as np

from .definition import UNKNOWN, Call
from .layer import MOE_FFN
from .matmul import group_ends
from .routing import check_ids, routed_slots
from .swiglu import group_index_ends


def check_values(call: Call, known: Mapping[str, np.ndarray]) -> None:
    """Checks what the inputs whose values are known allow."""
    if any(size is UNKNOWN for out in call.outputs for size in out.shape):
        return
    if "group_list" in known:
        group_ends(call, known["group_list"].tolist())
    if "group_index" in known:
        group_index_ends(call, known["group_index"].tolist())
    if "ecounts" in known and "indices" in known:
        routed_slots(call, known["ecounts"].tolist(), known["indices"])
    if "topk_ids" in known:
        experts = call.args.down.shape[0] if call.operator is MOE_FFN else call.args.num_experts
        check_ids(call, known["topk_ids"].ravel(), experts)
