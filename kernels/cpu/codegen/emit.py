"""Python operators and control flow over llvmlite's IR builder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from ..targets import Target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, PTR = ir.HalfType(), ir.FloatType(), ir.PointerType()
_SIZES = {"i8": 1, "i16": 2, "half": 2, "i32": 4, "float": 4, "i64": 8}


def size_of(element: ir.Type) -> int:
    return _SIZES[str(element)]


def vector(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def _mangle(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_mangle(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


class Value:
    """A scalar, vector or pointer. Integers are signed; adding to a pointer moves it by bytes."""

    def __init__(self, routine: Routine, value: ir.Value) -> None:
        self.routine, self.ir, self.builder = routine, value, routine.builder
        is_vector = isinstance(value.type, ir.VectorType)
        self.element = value.type.element if is_vector else value.type
        self.lanes: Any = value.type.count if is_vector else None
        self.is_float = self.element == F32

    def _wrap(self, value: ir.Value) -> Value:
        return Value(self.routine, value)

    def like(self, other: Value | float) -> Value:
        """`other` with this value's type: a number becomes a constant, a scalar fills every lane."""
        if not isinstance(other, Value):
            return self.routine.constant(other, self.element, self.lanes)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def _binary(self, other: Value | float, on_ints: str, on_floats: str = "") -> Value:
        return self._wrap(getattr(self.builder, on_floats if self.is_float else on_ints)(self.ir, self.like(other).ir))

    def __add__(self, other: Value | float) -> Value:
        if self.element == PTR:
            offset = other.ir if isinstance(other, Value) else I64(other)
            return self._wrap(self.builder.gep(self.ir, [offset], source_etype=I8))
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: Value | float) -> Value:
        return self._binary(other, "sub", "fsub")

    def __mul__(self, other: Value | float) -> Value:
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: Value | float) -> Value:
        return self._binary(other, "udiv", "fdiv")

    def __and__(self, other: Value | int) -> Value:
        return self._binary(other, "and_")

    def __or__(self, other: Value | int) -> Value:
        return self._binary(other, "or_")

    def __xor__(self, other: Value | int) -> Value:
        return self._binary(other, "xor")

    def __lshift__(self, other: Value | int) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Value | int) -> Value:
        return self._binary(other, "ashr")

    def shift_in_zeros(self, other: Value | int) -> Value:
        return self._binary(other, "lshr")

    def __neg__(self) -> Value:
        return self._wrap(self.builder.fneg(self.ir))

    def _compare(self, relation: str, other: Value | float) -> Value:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._wrap(compare(relation, self.ir, self.like(other).ir))

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("<", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(">", other)

    def equals(self, other: Value | float) -> Value:
        return self._compare("==", other)

    def is_given(self) -> Value:
        return self.cast("ptrtoint", I64) > 0

    def is_nan(self) -> Value:
        return self._wrap(self.builder.fcmp_unordered("uno", self.ir, self.ir))

    def unless(self, condition: Value, other: Value | float) -> Value:
        """This value, or `other` where the condition holds."""
        return self._wrap(self.builder.select(condition.ir, self.like(other).ir, self.ir))

    def at_most(self, bound: Value | float) -> Value:
        """NaN stays NaN, here and in at_least."""
        return self.unless(self > bound, bound)

    def at_least(self, bound: Value | float) -> Value:
        return self.unless(self < bound, bound)

    def clamp(self, low: Value | float, high: Value | float) -> Value:
        return self.at_least(low).at_most(high)

    def multiply_add(self, factor: Value | float, addend: Value | float) -> Value:
        return self.routine.overloaded("fmuladd", self, self.like(factor), self.like(addend))

    def pinned(self) -> Value:
        """The same vector or pointer, hidden from the optimiser and kept in program order."""
        target = self.routine.target
        if target.emulated:
            return self
        if self.lanes and self.lanes * size_of(self.element) > (register := 4 * target.lanes):
            return concatenate([part.pinned() for part in self.split(register // size_of(self.element))])
        vectors = "w" if target.is_arm else "v" if target.lanes == 16 else "x"
        constraints = f"={vectors if self.lanes else 'r'},0"
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        return self._wrap(self.builder.asm(signature, "", constraints, [self.ir], side_effect=True))

    def view(self, element: ir.Type) -> Value:
        """The same bits as another element type."""
        lanes = self.lanes and self.lanes * size_of(self.element) // size_of(element)
        return self._wrap(self.builder.bitcast(self.ir, vector(element, lanes)))

    def cast(self, instruction: str, element: ir.Type) -> Value:
        return self._wrap(getattr(self.builder, instruction)(self.ir, vector(element, self.lanes)))

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Picks lanes; those of `other` are numbered after this value's."""
        mask = ir.Constant(vector(I32, len(indices)), list(indices))
        return self._wrap(self.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def splat(self, lanes: int) -> Value:
        single = self.builder.insert_element(ir.Constant(vector(self.element, 1), None), self.ir, I32(0))
        return self._wrap(single).shuffle([0] * lanes)

    def split(self, lanes: int) -> list[Value]:
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def reduce(self, operation: str) -> Value:
        return self.routine.call(f"llvm.vector.reduce.{operation}.{_mangle(self.ir.type)}", self.element, self)

    def load(self, element: ir.Type, lanes: int | None = None) -> Value:
        return self._wrap(self.builder.load(self.ir, align=1, typ=vector(element, lanes)))

    def at(self, index: Value, element: ir.Type, lanes: int | None = None) -> Value:
        """An entry of the table at this address. The index is unsigned."""
        return (self + index.cast("zext", I64) * (size_of(element) * (lanes or 1))).load(element, lanes)

    def store(self, value: Value) -> None:
        self.builder.store(value.ir, self.ir, align=1)

    def prefetch(self, locality: int = 3) -> None:
        """Locality 3 asks for the nearest cache, 2 for the next. A bad address does no harm."""
        flags = (self.routine.constant(flag, I32) for flag in (0, locality, 1))
        self.routine.call("llvm.prefetch.p0", ir.VoidType(), self, *flags)


def concatenate(parts: Sequence[Value]) -> Value:
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._kind = initial.element, initial.lanes
        self._slot = initial.routine.stack(initial.ir.type)
        self.set(initial)

    def get(self) -> Value:
        return self._slot.load(*self._kind)

    def set(self, value: Value) -> None:
        self._slot.store(value)


class Span:
    """`lanes` neighbouring elements of a row. At the row's end only `count` of them exist; the rest read as zero."""

    def __init__(self, start: Value, lanes: int, count: Value | None = None) -> None:
        self.start, self.lanes, self.count = start, lanes, count

    def readable(self, row: Value, element: ir.Type) -> Value:
        """Where the whole span can be read: in the row, or in a padded copy."""
        address = row + self.start * size_of(element)
        if self.count is None:
            return address
        buffer = row.routine.stack(vector(element, self.lanes))
        buffer.store(row.routine.constant(0, element, self.lanes))
        row.routine.copy(buffer, address, self.count * size_of(element))
        return buffer

    def load(self, row: Value, element: ir.Type) -> Value:
        return self.readable(row, element).load(element, self.lanes)

    def store(self, row: Value, value: Value) -> None:
        address = row + self.start * size_of(value.element)
        if self.count is None:
            address.store(value)
        else:
            buffer = row.routine.stack(value.ir.type)
            buffer.store(value)
            row.routine.copy(address, buffer, self.count * size_of(value.element))


class Routine:
    """One exported function. Its arguments and its result are 64-bit integers or pointers."""

    def __init__(self, module: ir.Module, target: Target, name: str, parameters: Sequence[ir.Type]) -> None:
        self.module, self.target = module, target
        function = ir.Function(module, ir.FunctionType(I64, parameters), name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.args = [Value(self, argument) for argument in function.args]
        self.result = Variable(self.constant(0))

    def constant(self, number: float, element: ir.Type = I64, lanes: int | None = None) -> Value:
        scalar = ir.Constant(element, float(number) if element in (F16, F32) else number)
        return Value(self, scalar if lanes is None else ir.Constant(vector(element, lanes), [scalar] * lanes))

    def table(self, name: str, data: bytes) -> Value:
        constant = ir.Constant(ir.ArrayType(I8, len(data)), bytearray(data))
        table = ir.GlobalVariable(self.module, constant.type, self.module.get_unique_name(name))
        table.initializer, table.global_constant, table.linkage, table.type = constant, True, "private", PTR
        return Value(self, table)

    def stack(self, kind: ir.Type) -> Value:
        block = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        slot = self.builder.alloca(kind)
        slot.type = PTR
        self.builder.position_at_end(block)
        return Value(self, slot)

    def call(self, name: str, result: ir.Type, *args: Value) -> Value:
        signature = ir.FunctionType(result, [arg.ir.type for arg in args])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(function, [arg.ir for arg in args]))

    def overloaded(self, name: str, *args: Value) -> Value:
        """Calls an LLVM intrinsic whose result has its first argument's type."""
        return self.call(f"llvm.{name}.{_mangle(args[0].ir.type)}", args[0].ir.type, *args)

    def copy(self, destination: Value, source: Value, size: Value) -> None:
        self.call("memcpy", PTR, destination, source, size)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        index = Variable(self.constant(0).like(start))
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        current = index.get()
        self.builder.cbranch((current < stop).ir, body, after)
        self.builder.position_at_end(body)
        yield current
        index.set(current + step)
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.ir, likely)

    def branch(self, condition: Value, likely: bool | None = None) -> Any:
        """Gives two context managers: for where the condition holds, and for where it does not."""
        return self.builder.if_else(condition.ir, likely)

    def over(self, count: Value, lanes: int, body: Callable[[Span], None]) -> None:
        """Emits `body` for each span of a row of `count` elements. `lanes` is a power of two."""
        whole = count & -lanes
        with self.loop(0, whole, lanes) as start:
            body(Span(start, lanes))
        with self.when(count > whole):
            body(Span(whole, lanes, count - whole))


class Library:
    def __init__(self, target: Target) -> None:
        self.target, self._module = target, ir.Module()

    @contextmanager
    def routine(self, name: str, *parameters: ir.Type) -> Iterator[Routine]:
        routine = Routine(self._module, self.target, name, parameters)
        yield routine
        routine.builder.ret(routine.result.get().ir)

    @contextmanager
    def item_loop(self, fields: Sequence[str], pointers: Sequence[str]) -> Iterator[tuple[Routine, Any, Value]]:
        """The routine of a RowsJob. Gives its arguments by name, and the item."""
        with self.routine("items", PTR, I64, I64) as routine:
            block, first, last = routine.args
            args = {name: (block + 8 * at).load(PTR if name in pointers else I64) for at, name in enumerate(fields)}
            with routine.loop(first, last) as item:
                yield routine, SimpleNamespace(**args), item

    def __str__(self) -> str:
        # llvmlite has no bfloat type. No routine uses double, so that stands in for it.
        return str(self._module).replace(" x double>", " x bfloat>")
