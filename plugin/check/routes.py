"""The ways to run an operator on this machine: each framework, with each of its back ends."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import moefuse
from moefuse.graph_ops import MOE_FFN, ROUTE, DType, Operator
from moefuse.kernels import ascend
from moefuse.kernels.ascend import package
from moefuse.kernels.simulator import CHIPS

from .arrays import Array, storage_of


class Route(NamedTuple):
    name: str
    function: Callable[[str], Callable[..., Any]]  # by the operator's name
    argument: Callable[[Any], Any]  # from an Array, a DType or a plain value
    result: Callable[[Any, DType], np.ndarray]  # as Array stores it; waits for the device
    lacks: Callable[[Operator], bool] = lambda _: False
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


def _lacking_on(soc: str | None) -> Callable[[Operator], bool]:
    return lambda operator: soc not in ascend.KERNELS[(ROUTE if operator is MOE_FFN else operator).name].socs


def _simulated(route: Route) -> Iterator[Route]:
    for name, chip in CHIPS.items() if shutil.which("g++") else ():
        context = partial(moefuse.use_backend, name)
        yield route._replace(name=f"{route.name.split()[0]} {name}", lacks=_lacking_on(chip.soc), context=context)


def to_torch(value: Any, device: str = "cpu") -> Any:
    import torch

    from moefuse.kernels.portable.bridge import torch_dtype

    if isinstance(value, Array):
        empty = torch.empty(value.stored.shape, dtype=torch_dtype(value.dtype))
        return (torch.tensor(value.stored).view(empty.dtype) if empty.numel() else empty).to(device)
    return torch_dtype(value) if isinstance(value, DType) else value


def from_torch(tensor: Any, dtype: DType) -> np.ndarray:
    import torch

    return tensor.cpu().view(getattr(torch, storage_of(dtype).name)).numpy()


def _in_ge_graph(name: str) -> Callable[..., Any]:
    import torch

    from moefuse.torchair import get_backend

    torch.compiler.reset()
    return torch.compile(getattr(moefuse.torch, name), backend=get_backend(), fullgraph=True, dynamic=False)


def torch_routes() -> Iterator[Route]:
    import torch

    import moefuse.torch
    from moefuse.converters.torchair.install import has_torch_npu, torchair_folder

    cpu = Route("torch cpu", partial(getattr, moefuse.torch), to_torch, from_torch)
    yield cpu
    yield cpu._replace(name="torch portable", context=partial(moefuse.use_backend, "portable"))
    yield from _simulated(cpu)
    if not has_torch_npu() and torchair_folder().exists():
        yield cpu._replace(name="TorchAir host", function=_in_ge_graph)
    if device := torch.accelerator.current_accelerator(check_available=True):
        on_device = cpu._replace(name=f"torch {device.type}", argument=partial(to_torch, device=device.type))
        if device.type == "npu":
            on_device = on_device._replace(
                lacks=_lacking_on(package.soc_of(torch.get_device_module().get_device_name()))
            )
            yield on_device._replace(name="TorchAir npu", function=_in_ge_graph)
        yield on_device


def to_mindspore(value: Any) -> Any:
    import mindspore as ms

    from moefuse.converters.mindspore.bridge import mindspore_dtype

    if isinstance(value, Array):
        # dequantize takes 8-bit floats as bytes too, and MindSpore cannot make a tensor of them.
        return ms.Tensor(value.stored) if value.dtype.name != "bfloat16" else ms.Tensor(value.values, ms.bfloat16)
    return mindspore_dtype(value) if isinstance(value, DType) else value


def from_mindspore(tensor: Any, dtype: DType) -> np.ndarray:
    return np.frombuffer(tensor.get_bytes(), storage_of(dtype)).reshape(tensor.shape)


def mindspore_routes() -> Iterator[Route]:
    import moefuse.mindspore
    from moefuse.mindspore.lowering import ascend_name, on_ascend

    route = Route("MindSpore cpu", partial(getattr, moefuse.mindspore), to_mindspore, from_mindspore)
    if on_ascend():
        yield route._replace(name="MindSpore Ascend", lacks=_lacking_on(package.soc_of(ascend_name())))
    else:
        yield route
        yield from _simulated(route)


FRAMEWORKS = {"torch": torch_routes, "mindspore": mindspore_routes}
