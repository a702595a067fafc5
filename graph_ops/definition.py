"""The parts of an operator's definition, and the checks that its rule is written in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from .dtypes import BY_GE_NUMBER, NO_DTYPE, DType
from .errors import ArgumentError, ArgumentTypeError, either, refusal

REQUIRED: Any = object()
MAX_RANK = 8  # of a tensor on Ascend
MAX_SIZE, MAX_ELEMENTS_LOG2 = 2**31 - 1, 40


class _Unknown:
    """A size that is known only at run time. No comparison with it holds, so a rule finds nothing to refuse."""

    def _never(self, other: object) -> bool:
        return False

    def _unknown(self, other: object) -> _Unknown:
        return self

    __eq__ = __ne__ = __lt__ = __gt__ = __le__ = __ge__ = _never
    __add__ = __sub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = _unknown
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return "?"


# Rules must therefore test for what is wrong (`size != 8`), never for what is right (`not size == 8`).
UNKNOWN: Any = _Unknown()


class TensorSpec(NamedTuple):
    """A tensor without its values. A size may be UNKNOWN, or a framework's symbolic integer."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """GE counts 4-bit elements; frameworks count the bytes that hold them."""
        return (*self.shape[:-1], self.shape[-1] // 2) if self.dtype.bits == 4 else self.shape

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.bits // 8


@dataclass(frozen=True)
class Input:
    name: str
    optional: bool = False
    listable: DType | None = None  # set if it may come as a Python list of integers, to the dtype that it then gets


@dataclass(frozen=True)
class Attr:
    name: str
    kind: type  # int, float, bool, str or DType
    default: Any = REQUIRED

    @property
    def holds_dtype(self) -> bool:
        """Whether its value in GE is a DataType."""
        return self.kind is DType

    @property
    def ge_default(self) -> Any:
        return self.to_ge(SimpleNamespace(**{self.name: self.default}))

    def to_ge(self, args: SimpleNamespace) -> Any:
        value = getattr(args, self.name)
        if self.kind is DType:
            return NO_DTYPE if value is None else value.ge
        return value

    def from_ge(self, value: Any) -> Any:
        if self.kind is DType:
            return None if value == NO_DTYPE else BY_GE_NUMBER[value]
        return value


# One legal combination of dtypes: argument name to the dtypes it may have.
DTypeRow = Mapping[str, Collection[DType | None]]


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    ge_type: str
    inputs: tuple[Input, ...]
    attrs: tuple[Attr, ...]
    outputs: tuple[str, ...]
    dtype_table: tuple[DTypeRow, ...]
    # Refuses what can be refused without values, and gives the outputs' shapes and dtypes.
    rule: Callable[[Call], tuple[TensorSpec, ...]]
    parameters: tuple[str, ...] = field(init=False)
    defaults: tuple[Any, ...] = field(init=False)

    def __post_init__(self) -> None:
        # Not cached properties: torch.compile cannot trace their lock.
        vars(self).update(
            parameters=(*(tensor.name for tensor in self.inputs), *(attr.name for attr in self.attrs)),
            defaults=(*(None for _ in self.inputs), *(attr.default for attr in self.attrs)),
        )

    def own_attrs(self, values: Sequence[Any], own_dtype: Callable[[Any], DType]) -> list[Any]:
        """A framework's values as plain Python ones, and its dtypes as this package's."""
        return [
            attr.kind(value) if attr.kind is not DType else None if value is None else own_dtype(value)
            for attr, value in zip(self.attrs, values, strict=True)
        ]

    def bind(self, inputs: Sequence[TensorSpec | None], attrs: Sequence[Any]) -> Call:
        """Checks a call and infers its outputs."""
        call = Call(self, SimpleNamespace(**dict(zip(self.parameters, (*inputs, *attrs), strict=True))))
        for tensor, spec in zip(self.inputs, inputs, strict=True):
            if spec is None and not tensor.optional:
                call.refuse(tensor.name, "is None", "a tensor", ArgumentTypeError)
        return replace(call, outputs=self.rule(call))


@dataclass(frozen=True)
class Call:
    """An operator with its arguments: a TensorSpec or None for each input, a value for each attribute."""

    operator: Operator
    args: SimpleNamespace
    outputs: tuple[TensorSpec, ...] = ()
    suffix: str = ""

    def noting(self, suffix: str) -> Call:
        """The same call, with text added to its refusals."""
        return replace(self, suffix=suffix)

    def refuse(self, argument: str, came: str, fits: str, error: type[ArgumentError] = ArgumentError) -> NoReturn:
        raise error(refusal(self.operator.name, argument, came, fits) + self.suffix)

    def refuse_shape(self, argument: str, fits: str) -> NoReturn:
        self.refuse(argument, f"has shape {list(getattr(self.args, argument).shape)}", fits)

    def check_limits(self) -> None:
        """Once all sizes are known, and before anything is allocated: a view of a few bytes can have any shape."""
        for name, spec in (*vars(self.args).items(), *zip(self.operator.outputs, self.outputs, strict=True)):
            if isinstance(spec, TensorSpec) and (
                max(spec.shape, default=0) > MAX_SIZE or spec.elements > 2**MAX_ELEMENTS_LOG2
            ):
                fits = f"sizes of at most {MAX_SIZE}, and at most 2^{MAX_ELEMENTS_LOG2} elements"
                self.refuse(name, f"has shape {list(spec.shape)}", fits)

    def choice(self, argument: str, options: Collection[Any], when: str = "") -> None:
        value = getattr(self.args, argument)
        if value not in options:
            self.refuse(argument, f"is {value!r}", f"{either(options)} {when}".strip())

    def dtypes(self, table: Sequence[DTypeRow] = ()) -> None:
        """Narrows the dtype table argument by argument, so that the first one that cannot fit is named."""
        rows = table or self.operator.dtype_table
        deciding: list[str] = []
        for name in rows[0]:
            value = getattr(self.args, name)
            if value is None and all(None not in row[name] for row in rows):
                continue
            dtype = value.dtype if isinstance(value, TensorSpec) else value
            fitting = [row for row in rows if dtype in row[name]]
            if not fitting:
                fits = either(option for row in rows for option in row[name])
                because = f" when {' and '.join(deciding)}" if deciding else ""
                self.refuse(name, f"is {dtype}", fits + because, ArgumentTypeError)
            if len(fitting) < len(rows):
                deciding.append(f"{name} is {dtype}")
            rows = fitting

    def dims(self, argument: str, *names: str) -> tuple[int, ...]:
        """The sizes of a tensor that must have one dimension per name."""
        spec = getattr(self.args, argument)
        if spec.rank != len(names):
            self.refuse_shape(argument, f"[{', '.join(names)}]")
        return spec.shape

    def shape(self, argument: str, **sizes: int) -> None:
        """Requires exactly these sizes of a tensor, if it is given."""
        spec = getattr(self.args, argument)
        if spec is not None and differs(spec, tuple(sizes.values())):
            self.refuse_shape(argument, f"[{', '.join(sizes)}] = {list(sizes.values())}")


def differs(spec: TensorSpec, wanted: Sequence[int]) -> bool:
    return spec.rank != len(wanted) or any(size != other for size, other in zip(spec.shape, wanted, strict=True))
