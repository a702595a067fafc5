"""The sizes that a target and an element type give the grouped GEMM. Generators and drivers both read them."""

from typing import NamedTuple

from moefuse.graph_ops.dtypes import INT8, DType

from .targets import Dot, Target

LINE = 64  # bytes in a cache line
WORD = 4  # bytes in one lane of a dot instruction's operand
BLOCK_WORDS = 256  # the most that the register tile takes along K at a time
X_STRIDE = BLOCK_WORDS * WORD + LINE  # of the rows that it reads; as a constant, it needs no register for each
DIRECT_ROWS = 4  # of the tiles that read weights in place, which need registers for widening them
UNROLL = 4  # words per trip of the register tile's loop
# Memory reads twice as fast as a few long streams, far apart, than as several that share pages or keep restarting.
STREAMS = 4
AHEAD = 256  # bytes by which a stream is prefetched; more would crowd out the CPU's own prefetching
CHUNK = 32  # bytes of a FRACTAL_NZ row that lie together


class Geometry(NamedTuple):
    dtype: DType
    dot: Dot
    lanes: int
    vectors: int  # across the register tile
    crossed: bool

    @classmethod
    def of(cls, target: Target, dtype: DType) -> "Geometry":
        return cls(dtype, target.dot(dtype), target.lanes, target.registers // 8, dtype is INT8 and target.crosses_int8)

    @property
    def rows(self) -> int:
        """Of the register tile. Its sums fill the registers that its operands leave."""
        return 4 if self.crossed else 6

    @property
    def panel(self) -> int:
        """Columns of the register tile, and so of a packed panel."""
        return self.lanes * self.vectors

    @property
    def line(self) -> int:
        """Elements in a cache line."""
        return LINE // self.dtype.size

    @property
    def piece(self) -> int:
        """Elements in a vector of words."""
        return self.lanes * self.dot.depth

    @property
    def prefetches(self) -> int:
        """Per trip of the register tile's loop: as many lines as the trip's weights took, if memory can keep up."""
        return min(max(UNROLL * self.dot.depth * self.panel // self.line, 1), 8)

    @property
    def chains(self) -> int:
        """Partial sums per output in the direct tiles.

        The [N, K] tile has one per lane. The [K, N] tile keeps the same ones, so that both layouts round alike.
        """
        return 1 if self.dtype is INT8 else self.lanes

    @property
    def slab(self) -> int:
        """Words along K in one pass of the [K, N] direct tile. Each of a word's rows is a stream."""
        return max(STREAMS // self.dot.depth, 2)

    def streams(self, rows: int) -> int:
        """Of the [N, K] direct tile: each takes a register per row, and one for its weights."""
        return min(STREAMS, (8 * self.vectors - 1) // (rows + 1))

    def strip(self, k_contiguous: bool) -> int:
        """Columns packed at a time: whole panels, and whole cache lines."""
        return self.panel if k_contiguous else max(self.panel, self.line)
