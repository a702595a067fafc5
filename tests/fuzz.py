"""Generated calls, valid and not. Each must give the right answer or a clear error, and leave its inputs as they were.

The tests run a few hundred on each back end. For a longer run: python tests/fuzz.py BACKEND FIRST_SEED COUNT
"""

import sys
from collections import Counter

import numpy as np
import torch
from support import against_guard_page, forced, outputs, raw

import moefuse
import moefuse.torch as moe
from moefuse.check.arrays import Array, array
from moefuse.check.bounds import first_fault
from moefuse.check.cases import ALL_CASES, Draw, bind
from moefuse.check.routes import from_torch, to_torch
from moefuse.graph_ops import BY_NAME
from moefuse.graph_ops.dtypes import FLOATS, INDICES, INT8

_OPTIONS = {"act_type": [0, 1, 2, 4, 5], "clamp_limit": [-1.0, 0.25, 10.0], "dst_type_max": [15.0, 224.0, 32768.0]}
_FLOAT_OPERANDS = ("x", "gate_up", "down", "weight")
_HOSTILE = [-(2**63), -(2**31), -1, 0, 1, 2, 5, 2**16, 2**31 - 1, 2**32, 2**63 - 1]


def _pick(chance, options):
    return options[chance.integers(len(options))]


def _sizes(chance):
    def size(*tops):
        return int(chance.integers(1, _pick(chance, tops) + 1))

    rows = 0 if chance.random() < 0.03 else size(4, 16, 16, 70, 260)
    big = (3, 40, 140, 600 if rows < 16 else 70)
    return Draw(chance, rows, size(2, 9), size(*big), 2 * size(*big[:3]), size(1, 4))


def _vary(chance, case, tensors, options):
    """Keeps the call valid."""
    operator, dtype = BY_NAME[case.name], _pick(chance, FLOATS)
    listable = {tensor.name for tensor in operator.inputs if tensor.listable}
    for attr in operator.attrs:
        if attr.name in _OPTIONS and options.get("output_dtype") is not INT8:
            options[attr.name] = _pick(chance, _OPTIONS[attr.name])
    for name, given in tensors.items():
        is_operand = name in _FLOAT_OPERANDS and (name, case.name) != ("weight", "swiglu_group_quant")
        if name in listable:
            tensors[name] = array(given.values, _pick(chance, INDICES))
        elif is_operand and given.dtype in FLOATS:
            values = given.values * (_pick(chance, [1, 1, 2.0**-9, 30]) if name == "x" else 1)
            if values.size and chance.random() < 0.2:
                values.flat[chance.integers(values.size, size=2)] = _pick(chance, [np.nan, np.inf, -np.inf, -0.0])
            if values.size and chance.random() < 0.1:
                values[chance.integers(len(values))] = 0
            tensors[name] = array(values, dtype)
    if "transpose_b" in operator.parameters and options["weight_format"] == "nd" and chance.random() < 0.5:
        options["transpose_b"] = False
        tensors["weight"] = tensors["weight"]._replace(stored=tensors["weight"].stored.swapaxes(1, 2).copy())


def _spoil(chance, tensors):
    name = _pick(chance, [name for name, given in tensors.items() if given])
    lists = [key for key in ("group_list", "group_index", "ecounts", "indices", "topk_ids") if key in tensors]
    if lists and chance.random() < 0.7:
        values, dtype = tensors[name := _pick(chance, lists)]
        if values.size:
            at = chance.integers(values.size)
            values.flat[at] = np.int64(
                _pick(chance, [*_HOSTILE, *(values.flat[at] + step for step in (-1, 1, -1, 1))])
            ).astype(values.dtype)
        tensors[name] = Array(values[::-1].copy() if chance.random() < 0.2 else values, dtype)
        return
    values, dtype = tensors[name]
    changed = [values[..., 1:], values[1:], values[None], values.ravel(), np.concatenate([values, values])]
    tensors[name] = Array(_pick(chance, changed).copy(), dtype)


def _as_users_bring_it(chance, tensor, listable):
    """A view with any order of dimensions, gaps and offset, in memory that ends at a guard page."""
    if listable and tensor.numel() and chance.random() < 0.3:
        return _pick(chance, [tensor.tolist(), tensor.numpy()])
    if not tensor.numel():
        return tensor
    order, steps, starts = np.arange(tensor.dim()), *np.array([[1] * tensor.dim(), [0] * tensor.dim()])
    if chance.random() < 0.4:
        order, starts = chance.permutation(order), chance.integers(0, 3, len(order))
        steps += chance.random(len(order)) < 0.2
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).permute(*order)
    larger = torch.full([*(starts + (np.array(bits.shape) - 1) * steps + 1)], -1, dtype=bits.dtype)
    view = against_guard_page(larger, chance.random() < 0.7)[tuple(map(slice, starts, larger.shape, steps))]
    return view.copy_(bits).permute(*order.argsort()).view(tensor.dtype)


def one_call(backend, seed):
    chance = np.random.default_rng(seed)
    low_bit = ("swiglu_group_quant", "dequantize")
    name = _pick(
        chance, [name for name, case in ALL_CASES.items() if backend != "sim-910b" or case.name not in low_bit]
    )
    case, sizes = ALL_CASES[name], _sizes(chance)
    tensors, options = case.arguments(sizes._replace(rows=sizes.rows % 7) if name.endswith(("nz", "weight")) else sizes)
    _vary(chance, case, tensors, options)
    if spoilt := chance.random() < 0.3:
        _spoil(chance, tensors)
    listable = {tensor.name for tensor in BY_NAME[case.name].inputs if tensor.listable}
    given = {
        key: value and _as_users_bring_it(chance, to_torch(value), key in listable) for key, value in tensors.items()
    }
    described = (
        f"{backend} seed {seed}: {name} {options} { {key: each and each.spec for key, each in tensors.items()} }"
    )
    try:
        with forced(backend):
            results = outputs(
                getattr(moe, case.name)(**given, **{key: to_torch(each) for key, each in options.items()})
            )
    except moefuse.ArgumentError as error:
        assert spoilt and "; expected " in str(error), f"{described}: {error}"
        results = None
    for key, value in given.items():
        assert not torch.is_tensor(value) or raw(value).equal(raw(to_torch(tensors[key]))), (
            f"{described}: {key} changed"
        )
    if results is None:
        return "refused"
    call = bind(case.name, tensors, options)
    fault = first_fault(call, tensors, [from_torch(y, out.dtype) for y, out in zip(results, call.outputs, strict=True)])
    assert fault is None, f"{described}: {fault}"
    return "right"


if __name__ == "__main__":
    backend, first, count = sys.argv[1], *map(int, sys.argv[2:])
    verdicts = Counter()
    for seed in range(first, first + count):
        try:
            verdicts[one_call(backend, seed)] += 1
        except AssertionError as error:
            verdicts["WRONG"] += 1
            print(error, flush=True)
    print(backend, dict(verdicts))
    sys.exit("WRONG" in verdicts)
