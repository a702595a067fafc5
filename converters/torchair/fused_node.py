"""Runs one of moefuse's own GE nodes, and holds it to its definition as GE's inference would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.graph_ops import DType, Operator, TensorSpec
from moefuse.kernels.portable.bridge import op_name, spec_of, torch_dtype

from .nodes import LowBitTensor
from .protobuf import attributes, ge_dtype


class FusedNode:
    def __init__(self, operator: Operator, node: Any) -> None:
        self._operator, self._node = operator, node
        self._op = getattr(torch.ops.moefuse, op_name(operator)).default
        given = attributes(node)
        self._expect("inputs", [desc.name for desc in node.input_desc], [tensor.name for tensor in operator.inputs])
        self._expect("outputs", [desc.name for desc in node.output_desc], list(operator.outputs))
        self._expect("attributes", sorted(given), sorted(attr.name for attr in operator.attrs))
        self._attrs = [attr.from_ge(given[attr.name]) for attr in operator.attrs]
        self._torch_attrs = [torch_dtype(value) if isinstance(value, DType) else value for value in self._attrs]
        self._latest: tuple[Any, Sequence[TensorSpec]] = (None, ())

    def _expect(self, what: str, found: Any, defined: Any) -> None:
        if found != defined:
            raise RuntimeError(f"GE node {self._node.name} has {what} {found}; its definition gives {defined}")

    def _checked_specs(self, tensors: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> Sequence[TensorSpec]:
        specs = self._operator.bind([spec_of(tensor) for tensor in tensors], self._attrs).outputs
        self._expect("output dtypes", [*map(ge_dtype, self._node.output_desc)], [spec.dtype.ge for spec in specs])
        self._expect("output shapes", [out.shape for out in outputs], [spec.stored_shape for spec in specs])
        return specs

    def __call__(self, *tensors: Tensor | None) -> Any:
        signature = [tensor is not None and (tensor.shape, tensor.dtype) for tensor in tensors]
        result = self._op(*tensors, *self._torch_attrs)
        outputs, (checked, specs) = result if isinstance(result, tuple) else [result], self._latest
        if signature != checked:
            specs = self._checked_specs(tensors, outputs)
            self._latest = signature, specs
        values = [
            LowBitTensor(out, *spec) if spec.dtype.storage else out for out, spec in zip(outputs, specs, strict=True)
        ]
        return values if len(values) > 1 else values[0]
