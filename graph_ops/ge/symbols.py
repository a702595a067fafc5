"""Arguments that stand for any value. A rule that runs on them leaves its arithmetic behind as C++."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..definition import MAX_RANK, Call, DTypeRow, Operator
from ..dtypes import CONSTANT_NAMES, DTYPES, NO_DTYPE, DType
from ..errors import either

PLACEHOLDER = "\0"  # in a message, around an expression whose value goes there


class Path:
    """One way through a rule. It takes the given turns, and after those finds every condition false."""

    def __init__(self, turns: Sequence[bool]) -> None:
        self._turns = turns
        self.decided: dict[str, bool] = {}
        self.possible: dict[str, set[Any]] = {}  # the values left for each exact expression that has been narrowed
        self.dtype_rows: Sequence[DTypeRow] = ()

    def decide(self, condition: str) -> bool:
        depth = len(self.decided)
        return self.decided.setdefault(condition, depth < len(self._turns) and self._turns[depth])


def code(value: Any) -> str:
    if isinstance(value, Symbol | Condition):
        return value.code
    return CONSTANT_NAMES[value] if isinstance(value, DType) else json.dumps(value)


class Condition:
    def __init__(self, path: Path, code: str, fixes: tuple[bool, str, Any] | None = None) -> None:
        self.path, self.code, self._fixes = path, code, fixes

    def __and__(self, other: Condition) -> Condition:
        return Condition(self.path, f"{self.code} && {other.code}")

    def __bool__(self) -> bool:
        holds = self.path.decide(self.code)
        if self._fixes and holds is self._fixes[0]:
            self.path.possible[self._fixes[1]] = {self._fixes[2]}
        return holds


def _comparison(sign: str, compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        outcomes = {compare(value, other) for value in self.path.possible.get(self.code, ())}
        if len(outcomes) == 1:
            return outcomes.pop()
        if self.code == code(other) and sign == "!=":
            return False
        fixes = self.exact and sign in ("==", "!=") and not isinstance(other, Symbol)
        text = f"{self.code} {sign} {code(other)}"
        return Condition(self.path, text, (sign == "==", self.code, other) if fixes else None)

    return method


def _arithmetic(sign: str) -> Any:
    def method(self: Symbol, other: Any) -> Symbol:
        return self if (sign, code(other)) == ("*", "1") else Symbol(self.path, f"({self.code} {sign} {code(other)})")

    return method


class Symbol:
    """A C++ expression. Only a size is not `exact`: it may be unknown, and then equals nothing."""

    def __init__(self, path: Path, code: str, exact: bool = False) -> None:
        self.path, self.code, self.exact = path, code, exact

    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __add__, __sub__, __floordiv__, __mod__ = map(_arithmetic, "+-/%")
    __mul__ = __rmul__ = _arithmetic("*")

    def __hash__(self) -> int:
        """A rule may look up only what `Call.choice` has fixed."""
        (value,) = self.path.possible[self.code]
        return hash(value)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return f"{PLACEHOLDER}{self.code}{PLACEHOLDER}"


class SymbolicSpec:
    def __init__(self, path: Path, name: str) -> None:
        self._path, self._name = path, name
        self.rank, self.dtype = (Symbol(path, f"{name}.{getter}()", exact=True) for getter in ("Rank", "Type"))
        self.elements = Symbol(path, f"{name}.Elements()")
        path.possible[self.rank.code] = set(range(MAX_RANK + 1))

    @property
    def shape(self) -> tuple[Symbol, ...]:
        rank = next((rank for rank in range(MAX_RANK) if self.rank == rank), MAX_RANK)
        return tuple(Symbol(self._path, f"{self._name}[{axis}]") for axis in range(rank))


class SymbolicArgs:
    """The path forks on an argument only once the rule looks at it."""

    def __init__(self, path: Path, operator: Operator) -> None:
        self.path = path
        self._parameters = dict(zip(operator.parameters, (*operator.inputs, *operator.attrs), strict=True))

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := self._value(name, self._parameters[name]))
        return value

    def _value(self, name: str, parameter: Any) -> Any:
        if hasattr(parameter, "optional"):
            absent = parameter.optional and not self.path.decide(f"{name}.Given()")
            return None if absent else SymbolicSpec(self.path, name)
        if parameter.kind is bool:
            return self.path.decide(name)
        if not parameter.holds_dtype:
            return Symbol(self.path, name, exact=True)
        for dtype in (None, *DTYPES):
            try:
                value = parameter.from_ge(dtype.ge if dtype else NO_DTYPE)
            except KeyError:
                continue
            if self.path.decide(f"{name} == {code(dtype) if dtype else 'ABSENT'}"):
                return value
        raise UnknownDType(name)


class UnknownDType(Exception):
    """An attribute holds no dtype that it can mean."""


class SymbolicCall(Call):
    """Checks a whole dtype table with one condition, and describes a shape without forking on its rank."""

    def refuse_shape(self, argument: str, fits: str) -> NoReturn:
        self.refuse(argument, f"has shape {Symbol(self.args.path, argument)}", fits)

    def dtypes(self, table: Sequence[DTypeRow] = ()) -> None:
        rows, path = table or self.operator.dtype_table, self.args.path
        for name in [attr.name for attr in self.operator.attrs if attr.name in rows[0]]:
            self.choice(name, [option for row in rows for option in row[name]])
            rows = [row for row in rows if getattr(self.args, name) in row[name]]
        if not table:
            path.dtype_rows = rows
        names = [tensor.name for tensor in self.operator.inputs if tensor.name in rows[0]]
        options = [
            " && ".join(f"{name}.Is({{{', '.join(code(each) for each in row[name] if each)}}})" for name in names)
            for row in rows
        ]
        if path.decide(f"!({' || '.join(f'({option})' for option in options)})"):
            fits = "; or ".join(", ".join(f"{name} {either(row[name])}" for name in names) for row in rows)
            self.refuse("a tensor", "has the wrong dtype", fits)
        path.possible |= {f"{name}.Type()": {dtype for row in rows for dtype in row[name]} for name in names}
