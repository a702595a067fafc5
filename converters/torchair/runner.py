"""Executes on the host the GE graph that TorchAir hands to CANN."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.graph_ops import OPERATORS

from .fused_node import FusedNode
from .nodes import NODES, builtin_kernel
from .protobuf import TORCH_DTYPES, attributes, schema

_FUSED = {operator.ge_type: operator for operator in OPERATORS}
_INPUTS = ("Data", "RefData")
_SOURCES = (*_INPUTS, "Const")
_recorded: ContextVar[list[Any] | None] = ContextVar("moefuse_recorded_graphs", default=None)


@contextmanager
def record_graphs() -> Iterator[list[Any]]:
    """Collects the GraphDef of each graph that the host runner compiles inside the block."""
    graphs: list[Any] = []
    token = _recorded.set(graphs)
    try:
        yield graphs
    finally:
        _recorded.reset(token)


class _Step(NamedTuple):
    run: Callable[..., Any]
    inputs: list[str]  # "node:index", or "" for an optional input that is absent
    outputs: list[str]
    last_uses: list[str]


def _data_inputs(node: Any) -> list[str]:
    return [name for name in node.input if not name.endswith(":-1")]  # index -1 only orders nodes


def _needed_in_order(graph: Any, output: Any) -> list[Any]:
    nodes, producers, waiting = {node.name: node for node in graph.op}, {}, [output.name]
    while waiting:
        name = waiting.pop()
        if name not in producers:
            producers[name] = [tensor.rpartition(":")[0] for tensor in nodes[name].input if tensor]
            waiting += producers[name]
    return [nodes[name] for name in TopologicalSorter(producers).static_order() if name != output.name]


def _kernel(node: Any) -> Callable[..., Any]:
    if node.type in _FUSED:
        return FusedNode(_FUSED[node.type], node)
    return builtin_kernel(node.type, attributes(node))


class HostGraph:
    """Has the interface of TorchAir's native TorchNpuGraphBase."""

    def __init__(self, name: str) -> None:
        self._name = name

    def load(self, model: bytes, options: Any, placements: Any, output_dtypes: Sequence[int], executor: int) -> None:
        (self._graph,) = schema().ModelDef.FromString(model).graph
        self._output_dtypes = [TORCH_DTYPES[number] for number in output_dtypes]

    def set_hint_shape(self, inputs: Any, outputs: Any) -> None:
        """GE plans memory with these. Here each node allocates for itself."""

    def compile(self) -> None:
        output = next(node for node in self._graph.op if node.type == "NetOutput")
        nodes = _needed_in_order(self._graph, output)
        if missing := sorted({node.type for node in nodes} - {*NODES, *_FUSED, *_SOURCES}):
            raise NotImplementedError(
                f"moefuse's host runner has no kernel for these GE node types: {', '.join(missing)}. "
                "Keep those operations outside the compiled function, or compile with Inductor"
            )
        self._constants = {f"{node.name}:0": attributes(node)["value"] for node in nodes if node.type == "Const"}
        self._inputs = {f"{node.name}:0": node.attr["index"].i for node in nodes if node.type in _INPUTS}
        # TorchAir passes a symbolic integer as one element, where its Data node declares a scalar.
        self._scalars = [
            f"{node.name}:0" for node in nodes if node.type in _INPUTS and not node.output_desc[0].shape.dim
        ]
        self._outputs, self._steps = _data_inputs(output), list[_Step]()
        used_later = {"", *self._outputs}
        for node in reversed([node for node in nodes if node.type not in _SOURCES]):
            inputs, outputs = _data_inputs(node), [f"{node.name}:{index}" for index in range(len(node.output_desc))]
            self._steps.insert(0, _Step(_kernel(node), inputs, outputs, list({*inputs, *outputs} - used_later)))
            used_later.update(inputs)
        if (recorded := _recorded.get()) is not None:
            recorded.append(self._graph)

    def run(self, arguments: tuple[Sequence[Tensor], Sequence[Tensor | None], Any]) -> list[Tensor]:
        inputs, assigned, _ = arguments
        values: dict[str, Any] = {name: inputs[index] for name, index in self._inputs.items()}
        values.update(self._constants, **{"": None}, **{name: values[name].squeeze() for name in self._scalars})
        # As no_grad and autocast(enabled=False) would, in a fraction of their time.
        with torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
            for step in self._steps:
                results = step.run(*[values[name] for name in step.inputs])
                values.update(zip(step.outputs, results if len(step.outputs) > 1 else [results], strict=True))
                for name in step.last_uses:
                    del values[name]
            outputs = self._own_outputs([values[name] for name in self._outputs], [*inputs, *self._constants.values()])
            # TorchAir turns a change to an input into an output that is written over it.
            for index, target in enumerate(assigned):
                if target is not None:
                    outputs[index] = target.copy_(outputs[index])
        return outputs

    def _own_outputs(self, results: list[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
        """Like GE's: contiguous, of the declared types, and sharing memory with nothing."""
        taken, outputs = {tensor.untyped_storage().data_ptr() for tensor in sources}, []
        for result, dtype in zip(results, self._output_dtypes, strict=True):
            if result.untyped_storage().data_ptr() in taken or result.storage_offset() or not result.is_contiguous():
                result = result.clone(memory_format=torch.contiguous_format)
            taken.add(result.untyped_storage().data_ptr())
            if result.dtype != dtype and (result.dtype, dtype) != (torch.uint8, torch.float4_e2m1fn_x2):
                raise RuntimeError(f"GE graph {self._name} declares an output as {dtype} but computes {result.dtype}")
            outputs.append(result if result.dtype == dtype and not result._is_view() else result.detach().view(dtype))
        return outputs
