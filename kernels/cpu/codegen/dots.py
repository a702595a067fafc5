"""Operands and instructions of the multiply-accumulate step, and the shuffles that arrange them."""

from collections.abc import Sequence

from llvmlite import ir

from moefuse.graph_ops.dtypes import BFLOAT16, INT8

from ..targets import ARM_DOT, BF16_DOT, FMA, INT16_DOT, VNNI_DOT
from ..tiles import Geometry
from .emit import F32, I8, I16, I32, Routine, Value, Variable, vector
from .numerics import widen


def sum_type(geometry: Geometry) -> ir.Type:
    return I32 if geometry.dtype is INT8 else F32


def operands(geometry: Geometry, stored: Value, are_weights: bool = True) -> list[Value]:
    """Elements as they are stored, as vectors of words."""
    dot = geometry.dot
    if dot.unsigned_weights and are_weights:
        stored = stored ^ 0x80
    parts = stored.split(geometry.lanes * dot.depth)
    if dot is FMA:
        return [widen(part, geometry.dtype) for part in parts]
    return [(part.cast("sext", I16) if dot is INT16_DOT else part).view(sum_type(geometry)) for part in parts]


def _spelled_out(geometry: Geometry, sums: Value, weights: Value, x: Value) -> Value:
    depth = geometry.dot.depth
    element = I8 if depth == 4 else I16
    left, right = weights.view(element), x.view(element)
    if geometry.dot is BF16_DOT:
        for half in (1, 0):  # the instruction adds the odd product first
            pair = [widen(side.shuffle(range(half, side.lanes, 2)), BFLOAT16) for side in (left, right)]
            sums = pair[0].multiply_add(pair[1], sums)
        return sums
    products = left.cast("zext" if geometry.dot.unsigned_weights else "sext", I32) * right.cast("sext", I32)
    first, *others = (products.shuffle(range(k, products.lanes, depth)) for k in range(depth))
    return sums + sum(others, first)


def _dot(geometry: Geometry, sums: Value, weights: Value, x: Value) -> Value:
    routine, dot, kind = sums.routine, geometry.dot, sums.ir.type
    target, bits = routine.target, 32 * geometry.lanes
    if dot is FMA:
        return weights.multiply_add(x, sums)
    if dot is ARM_DOT and not target.emulated:
        return routine.call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, sums, weights.view(I8), x.view(I8))
    if not target.has_x86_vectors:
        return _spelled_out(geometry, sums, weights, x)
    if dot is VNNI_DOT:
        return routine.call(f"llvm.x86.avx512.vpdpbusd.{bits}", kind, sums, weights.view(I8), x.view(I8))
    if dot is BF16_DOT:
        bfloats = vector(ir.DoubleType(), 2 * geometry.lanes)  # see Library.__str__
        pair = (Value(routine, routine.builder.bitcast(side.ir, bfloats)) for side in (weights, x))
        return routine.call("llvm.x86.avx512bf16.dpbf16ps.512", kind, sums, *pair)
    name = "llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "llvm.x86.avx2.pmadd.wd"
    return sums + routine.call(name, kind, weights.view(I16), x.view(I16))


def accumulate(geometry: Geometry, sums: Value, weights: Value, x: Value) -> Value:
    # LLVM would reorder the steps and regroup integer additions, which needs more registers than a tile leaves.
    return _dot(geometry, sums, weights, x).pinned()


def zeros(routine: Routine, geometry: Geometry, rows: int, columns: int) -> list[list[Variable]]:
    zero = routine.constant(0, sum_type(geometry), geometry.lanes)
    return [[Variable(zero) for _ in range(columns)] for _ in range(rows)]


def add_products(geometry: Geometry, sums: list[Variable], weights: list[Value], x: Value) -> None:
    for total, weight in zip(sums, weights, strict=True):
        total.set(accumulate(geometry, total.get(), weight, x))


def broadcast(geometry: Geometry, word: Value) -> Value:
    return word.load(sum_type(geometry)).splat(geometry.lanes)


def _zip(a: Value, b: Value, block: int) -> list[Value]:
    """Takes lanes from both in turn, within each block of lanes: from its lower half, and from its upper half."""
    firsts, picks = range(0, a.lanes, block), range(block // 2)
    return [
        a.shuffle(
            [first + half + lane + side for first in firsts for lane in picks for side in (0, a.lanes)], b
        ).pinned()
        for half in (0, block // 2)
    ]


def column_operands(geometry: Geometry, rows: Sequence[Value]) -> list[Value]:
    """Vectors of words, a column in each lane, from as many rows of a [K, N] weight as a word holds.

    The shuffles are spelled out and pinned. From one plain interleave, LLVM makes several times as many.
    """
    lanes = geometry.lanes
    if len(rows) == 2 and rows[0].lanes * geometry.dtype.size < 16:  # less than a register
        rows = [rows[0].shuffle([lane + side for lane in range(rows[0].lanes) for side in (0, rows[0].lanes)], rows[1])]
    elif len(rows) == 2:
        rows = _zip(rows[0], rows[1], rows[0].lanes)
    elif len(rows) == 4:
        # Zipping is cheapest within 128 bits. Spreading each row's words first leaves the columns in order.
        spread = [lane % 4 * (lanes // 4) + lane // 4 for lane in range(lanes)]
        a, b, c, d = (row.view(I32).shuffle(spread).pinned().view(I8) for row in rows)
        pairs = zip(_zip(a, b, 16), _zip(c, d, 16), strict=True)
        rows = [quad.view(I8) for ab, cd in pairs for quad in _zip(ab.view(I16), cd.view(I16), 8)]
    return [operand for row in rows for operand in operands(geometry, row)]


def _exchange(a: Value, b: Value, distance: int) -> tuple[Value, Value]:
    """Cuts both into blocks of `distance` lanes. Gives their even blocks in turn, and their odd ones."""
    low = [lane + (a.lanes - distance if lane & distance else 0) for lane in range(a.lanes)]
    return a.shuffle(low, b), a.shuffle([lane + distance for lane in low], b)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Of a square of words."""
    lanes, rows = len(rows), list(rows)
    # Four by four inside each 128 bits, where shuffles are cheapest; then between those blocks.
    for first in range(0, lanes, 4):
        a, b, c, d = rows[first : first + 4]
        pairs = [block + step for block in range(0, lanes, 4) for step in (0, lanes, 1, lanes + 1)]
        for half in (0, 1):
            picks = [lane + 2 * half for lane in pairs]
            rows[first + 2 * half : first + 2 * half + 2] = _exchange(a.shuffle(picks, b), c.shuffle(picks, d), 2)
    for distance in (4, 8):
        for row in range(lanes):
            if distance < lanes and not row & distance:
                rows[row], rows[row + distance] = _exchange(rows[row], rows[row + distance], distance)
    return rows


def sum_lanes(vectors: Sequence[Value]) -> Value:
    """One lane per vector, holding its sum. Each step adds a vector's upper half to its lower half."""
    width, vectors = vectors[0].lanes, list(vectors)
    while width > 1:
        width //= 2
        pairs = zip(vectors[::2], vectors[1::2], strict=True) if len(vectors) > 1 else [(vectors[0], None)]
        vectors = []
        for a, b in pairs:
            low = [lane for lane in range(a.lanes * (2 if b else 1)) if not lane & width]
            vectors.append(a.shuffle(low, b) + a.shuffle([lane + width for lane in low], b))
    return vectors[0]
