"""Writes an operator's host file: its rule, its OpDef, and the registration of its inference and tiling."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from ..definition import REQUIRED, Attr, DTypeRow, Operator
from ..dtypes import E1M2, E2M1, E8M0, FLOAT32, UINT8, DType
from .symbols import code
from .tracing import trace

# By an attribute's kind: GE's name for it, and its type in a rule.
_KINDS = {
    int: ("Int", "Size"),
    DType: ("Int", "Size"),
    float: ("Float", "double"),
    bool: ("Bool", "bool"),
    str: ("String", "std::string"),
}


def placeholder_dtype(operator: Operator, name: str) -> DType:
    """For a tensor of shape [0] that stands for an absent input. It fits every row of the dtype table."""
    *_, last = operator.dtype_table[0].get(name, [None])
    return last or FLOAT32


def _input_dtypes(operator: Operator, row: DTypeRow) -> Iterator[tuple[DType, ...]]:
    names = [tensor.name for tensor in operator.inputs]
    return product(*([each or placeholder_dtype(operator, name) for each in row.get(name, [None])] for name in names))


def _dtype_combinations(operator: Operator) -> list[tuple[DType, ...]]:
    """Of the inputs and outputs. MindSpore declares as uint8 the types that it lacks."""
    found = []
    for row, outputs in trace(operator).results.values():
        for inputs in _input_dtypes(operator, row):
            exact = [inputs[operator.parameters.index(out)] if isinstance(out, str) else out for out in outputs]
            found += [(*inputs, *exact), (*inputs, *(UINT8 if out in (E8M0, E2M1, E1M2) else out for out in exact))]
    return list(dict.fromkeys(found))


def _attr_line(attr: Attr) -> str:
    need, default = ("REQUIRED", "") if attr.default is REQUIRED else ("OPTIONAL", code(attr.ge_default))
    return f'Attr("{attr.name}").AttrType({need}).{_KINDS[attr.kind][0]}({default});'


def _declarations(operator: Operator) -> Iterator[str]:
    tensors = [(f'Input("{each.name}")', "OPTIONAL" if each.optional else "REQUIRED") for each in operator.inputs]
    tensors += [(f'Output("{name}")', "REQUIRED") for name in operator.outputs]
    for (tensor, need), dtypes in zip(tensors, zip(*_dtype_combinations(operator), strict=True), strict=True):
        yield f"Declare({tensor}, {need}, {{{', '.join(map(code, dtypes))}}});"
    yield from map(_attr_line, operator.attrs)


def _members(operator: Operator) -> Iterator[str]:
    for tensor in operator.inputs:
        yield f'Tensor {tensor.name} = reading.{"Optional" if tensor.optional else "Required"}("{tensor.name}");'
    for attr in operator.attrs:
        kind, held_as = _KINDS[attr.kind]
        yield f'{held_as} {attr.name} = reading.{kind}("{attr.name}");'


def _indented(lines: Iterator[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)


def host_source(operator: Operator, tiling_function: str, soc: str) -> str:
    """The file needs host_headers, and beside them the kernels' tiling.h."""
    name = operator.ge_type
    inputs = ", ".join(f'{{"{tensor.name}", {code(tensor.optional)}}}' for tensor in operator.inputs)
    attrs = ", ".join(f'{{"{attr.name}", Kind::{_KINDS[attr.kind][0]}}}' for attr in operator.attrs)
    return f"""// Generated from moefuse's definition of {operator.name}.
#include "contexts.h"

namespace moefuse {{
namespace {{

struct {name}Rule {{
    Reading& reading;
{_indented(_members(operator), 1)}

{_indented(trace(operator).methods(), 1)}
}};

Definition {name}Definition()
{{
    return {{"{operator.name}",
            {{{inputs}}},
            {{{attrs}}},
            {{{", ".join(map(code, operator.outputs))}}},
            [](Reading& reading) {{ return {name}Rule{{reading}}.Apply(); }}}};
}}

}}  // namespace
}}  // namespace moefuse

namespace ops {{

class {name} : public OpDef {{
public:
    explicit {name}(const char* name) : OpDef(name)
    {{
        using namespace moefuse;
{_indented(_declarations(operator), 2)}
        SetInferShape(InferShapes<{name}Definition>).SetInferDataType(InferTypes<{name}Definition>);
        AICore().SetTiling(Tile<{name}Definition, {tiling_function}>).AddConfig("{soc}");
    }}
}};

OP_ADD({name});

}}  // namespace ops
"""


def host_headers() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(Path(__file__).parent.glob("*.h"))}
