"""Turns an operator's rule into C++, by running it on symbols down every path."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from ..definition import DTypeRow, Operator
from ..dtypes import DType
from ..errors import ArgumentError, refusal
from .symbols import PLACEHOLDER, Path, SymbolicArgs, SymbolicCall, UnknownDType, code


class _Branch(NamedTuple):
    condition: str
    then: int
    otherwise: int


def _refusing(message: str) -> str:
    parts = message.split(PLACEHOLDER)
    return f"Refuse({', '.join(part if at % 2 else json.dumps(part) for at, part in enumerate(parts) if part)});"


class Trace:
    """A rule as a graph of branches that end in a statement. Equal parts are kept once."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._numbers: dict[_Branch | str, int] = {}
        # Each accepted row of the dtype table, with the outputs' dtypes: a DType, or the name of an input to follow.
        self.results: dict[tuple[Any, ...], tuple[DTypeRow, tuple[DType | str, ...]]] = {}
        self._root = self._explore([])
        self._nodes = list(self._numbers)

    def _number(self, node: _Branch | str) -> int:
        return self._numbers.setdefault(node, len(self._numbers))

    def _run(self, path: Path) -> str:
        args: Any = SymbolicArgs(path, self._operator)
        try:
            outputs = self._operator.rule(SymbolicCall(self._operator, args))
        except ArgumentError as error:
            return _refusing(str(error))
        except UnknownDType as name:
            came = f"is {PLACEHOLDER}{name}{PLACEHOLDER}"
            return _refusing(refusal(self._operator.name, str(name), came, "GE's number for a dtype that it takes"))
        dtypes = tuple(out.dtype if isinstance(out.dtype, DType) else code(out.dtype).split(".")[0] for out in outputs)
        self.results |= {(id(row), dtypes): (row, dtypes) for row in path.dtype_rows}
        specs = (f"{{{code(out.dtype)}, {{{', '.join(map(code, out.shape))}}}}}" for out in outputs)
        return f"return Results({{{', '.join(specs)}}});"

    def _explore(self, turns: list[bool]) -> int:
        path = Path(turns)
        number, taken = self._number(self._run(path)), list(path.decided.values())
        for depth, condition in reversed(list(enumerate(path.decided))[len(turns) :]):
            if (then := self._explore([*taken[:depth], True])) != number:
                number = self._number(_Branch(condition, then, number))
        return number

    def methods(self) -> Iterator[str]:
        """The lines of the method Apply, and of one for each part that several paths share."""
        uses = Counter(child for node in self._nodes if isinstance(node, _Branch) for child in node[1:])
        shared = {number for number, count in uses.items() if count > 1}

        def lines(number: int, indent: str, entering: bool = False) -> Iterator[str]:
            node = self._nodes[number]
            if number in shared and not entering:
                yield f"{indent}return Step{number}();"
            elif isinstance(node, str):
                yield indent + node
            else:
                yield f"{indent}if ({node.condition}) {{"
                yield from lines(node.then, indent + "    ")
                yield f"{indent}}}"
                yield from lines(node.otherwise, indent)

        for number in (self._root, *sorted(shared, reverse=True)):
            yield f"Outputs {'Apply' if number == self._root else f'Step{number}'}() const"
            yield from ("{", *lines(number, "    ", entering=True), "}")


@cache
def trace(operator: Operator) -> Trace:
    return Trace(operator)
