"""swiglu_group_quant's activations, a cache-sized segment of a row at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from moefuse.graph_ops.swiglu import BLOCK_SIZES, MX

from ..jobs import SWIGLU_SEGMENT, Activation, SwigluArguments
from ..tiles import LINE
from .emit import F32, I32, Library, Routine, Span, Value, Variable, vector
from .numerics import float_from_bits, load_floats, magnitude, swiglu_gate, swiglu_up

STEP = BLOCK_SIZES[MX]  # values handled at a time
_LAG = 2 * STEP  # by which a stage follows the one before it in a loop, so as not to wait for it


class Segment:
    """One item's part of a row."""

    def __init__(self, routine: Routine, args: Any, item: Value, activation: Activation) -> None:
        self.routine, self.args, self._dtype = routine, args, activation.dtype
        self.row = item / args.segments
        column = (item - self.row * args.segments) * SWIGLU_SEGMENT
        self.first = self.row * args.width + column  # index in all of y
        self.length = (args.width - column).at_most(SWIGLU_SEGMENT)
        self._limit = float_from_bits(args.clamp_bits) if activation.clamped else None
        self._weight = (args.weight + self.row * 4).load(F32) if activation.weighted else None
        size = self._dtype.size
        gates = args.x + (self.first + self.row * args.width) * size
        self._halves = gates, gates + args.width * size
        self._to_next = self.length.unless((column + self.length).equals(args.width), self.length + args.width) * size
        self._silus = routine.stack(vector(F32, SWIGLU_SEGMENT))

    def _load(self, half: int, start: Value) -> Value:
        return load_floats(Span(start, STEP), self._halves[half], self._dtype)

    def _weighted(self, values: Value) -> Value:
        return values * self._weight if self._weight else values

    def _prefetch_next(self, start: Value) -> None:
        for half in self._halves:
            for offset in range(0, STEP * self._dtype.size, LINE):
                (half + self._to_next + start * self._dtype.size + offset).prefetch(2)

    def open_gates(self, start: Value) -> None:
        """A stage of its own: in one long chain of operations, the CPU could overlap few values."""
        self._prefetch_next(start)
        Span(start, STEP).store(self._silus, swiglu_gate(self._load(0, start), self._limit))

    def activations(self, start: Value) -> Value:
        """For a stage after `open_gates`."""
        return self._weighted(Span(start, STEP).load(self._silus, F32) * swiglu_up(self._load(1, start), self._limit))

    def bound(self) -> Value:
        """The bits of the largest |gate * up|, which no activation exceeds."""
        largest = Variable(self.routine.constant(0, I32, STEP))
        with self.routine.loop(0, self.length, STEP) as start:
            self._prefetch_next(start)
            products = self._weighted(self._load(0, start) * self._load(1, start))
            largest.set(largest.get().at_least(magnitude(products)))
        return largest.get().reduce("smax")

    def run(self, *stages: Callable[[Value], None]) -> None:
        """Has each stage do its work on a step's values, given their index. Stages share one loop, and so the pipes."""
        with self.routine.loop(0, self.length + (len(stages) - 1) * _LAG, STEP) as lead:
            for number, stage in enumerate(stages):
                start = lead - number * _LAG
                with self.routine.when((start > -1) & (start < self.length), likely=True):
                    stage(start)


@contextmanager
def segments(library: Library, activation: Activation) -> Iterator[Segment]:
    pointers = ("x", "weight", "y", "y_scale", "y_origin", "ends", "per_group")
    with library.item_loop(SwigluArguments._fields, pointers) as (routine, args, item):
        yield Segment(routine, args, item, activation)
