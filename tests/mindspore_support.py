"""Moves tensors and options between torch and MindSpore, byte for byte."""

import ctypes

import mindspore as ms
import numpy as np
import torch
from mindspore.graph.api import _pynative_executor

import moefuse.mindspore as moe

moe.dynamic_quant(ms.Tensor([1.0]))  # gets MindSpore past its first, failing, look for NumPy 1


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def to_mindspore(value):
    if isinstance(value, torch.dtype):
        return getattr(ms, name_of(value))
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().contiguous()
    if value.dtype in (torch.float8_e5m2, torch.float8_e4m3fn):
        tensor = ms.mint.empty(value.shape, dtype=to_mindspore(value.dtype), device="CPU")
        _pynative_executor.sync()
        if value.numel():
            ctypes.memmove(tensor.data_ptr(), value.data_ptr(), value.nbytes)
        return tensor
    if value.dtype == torch.bfloat16:
        return ms.Tensor(value.float().numpy(), ms.bfloat16)
    return ms.Tensor(
        np.array((value.view(torch.uint8) if name_of(value.dtype).startswith("float8") else value).numpy())
    )


def to_torch(tensor):
    names = {ms.hifloat8: "uint8", ms.float8_e4m3fn: "float8_e4m3fn", ms.float8_e5m2: "float8_e5m2"}
    result = torch.zeros(tensor.shape, dtype=getattr(torch, names.get(tensor.dtype, str(tensor.dtype).lower())))
    if result.numel():
        tensor = tensor.contiguous()
        _pynative_executor.sync()
        ctypes.memmove(result.data_ptr(), tensor.data_ptr(), result.nbytes)
    return result


def converted(values):
    return {name: to_mindspore(value) for name, value in values.items()}


class Network(ms.nn.Cell):
    """Calls one operator with these options, on the tensors of these names."""

    def __init__(self, name, tensor_names, options):
        super().__init__()
        self.function, self.tensor_names, self.options = getattr(moe, name), tuple(tensor_names), converted(options)

    def construct(self, *tensors):
        given = {self.tensor_names[at]: tensors[at] for at in range(len(tensors))}
        return self.function(**given, **self.options)


def in_mode(mode, network, dynamic_inputs=None):
    """Gives a function that runs the network in PyNative mode, in GRAPH_MODE or under jit."""
    if mode == "pynative":
        return network
    if mode == "jit":

        def run(*tensors):
            return network(*tensors)

        return ms.jit(run, dynamic=int(dynamic_inputs is not None))

    def run_graph(*tensors):
        ms.set_context(mode=ms.GRAPH_MODE)
        try:
            return network(*tensors)
        finally:
            ms.set_context(mode=ms.PYNATIVE_MODE)

    if dynamic_inputs:
        network.set_inputs(*dynamic_inputs)
    return run_graph


def prepared(name, given):
    """A network that holds the arguments which are not tensors, and the tensors."""
    tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
    options = {key: value for key, value in given.items() if key not in tensors}
    return Network(name, tensors, options), list(converted(tensors).values())
