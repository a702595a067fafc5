"""What happens to a row of the GEMM's sums."""

from moefuse.graph_ops import int8
from moefuse.graph_ops.dtypes import FLOAT32, INT8, INT64

from ..jobs import SCATTER, SWIGLU, Epilogue
from ..targets import Target
from ..tiles import WORD
from .emit import F32, I8, I32, I64, PTR, Library, Span, Value
from .int8 import quantise_row
from .numerics import activate, float_from_bits, load_floats, narrow, round_to_int, swiglu_gate, swiglu_up


def _requantise(sums: Value, packed: Value) -> Value:
    low, high = packed.cast("trunc", I32), (packed >> 32).cast("trunc", I32)

    def field(at: int, mask: int) -> Value:
        return (high >> (at - 32)) & mask

    shifted = (sums >> (field(int8.SHIFT_AT, 15) + 1)).clamp(-(2**15), 2**15 - 1)
    sums = sums.unless(field(int8.SHIFT_ON_AT, 1) > 0, shifted)
    scaled = sums.cast("sitofp", F32) * (low & int8.MULTIPLIER_MASK).view(F32)
    rounded = round_to_int(scaled.unless(scaled.is_nan(), 0.0).clamp(int8.OFFSET_MIN, int8.OFFSET_MAX))
    offset = (field(int8.OFFSET_AT, int8.OFFSET_MASK) ^ 256) - 256
    floor = field(int8.SIGNED_AT, 1) * -128
    return (rounded + offset).clamp(floor, floor + 255).cast("trunc", I8)


def _finish(library: Library, epilogue: Epilogue) -> None:
    with library.routine("finish", PTR, I64, PTR, PTR, PTR, PTR, I64, I64, I64, I64) as routine:
        sums, count, out, bias, scale, row_scale, correction, up_sums, up_columns, clamp_bits = routine.args
        token_scale = row_scale.load(F32) if epilogue.row_scale else routine.constant(1.0, F32)

        def padded(span: Span) -> Span:
            """Rows of sums have room for a whole last span."""
            return Span(span.start, span.lanes)

        def exact(span: Span, row: Value) -> Value:
            total = padded(span).load(row, I32) - correction.cast("trunc", I32)
            return total + span.load(bias, I32) if epilogue.bias else total

        def real(span: Span, row: Value) -> Value:
            if epilogue.scale is not None:
                return exact(span, row).cast("sitofp", F32)
            # Adding zero turns -0 into 0: the two weight layouts pad K differently, and could differ in that sign.
            total = padded(span).load(row, F32) + 0.0
            return total + load_floats(span, bias, epilogue.bias) if epilogue.bias else total

        def scaled(span: Span, values: Value, scales: Value) -> Value:
            return values * load_floats(span, scales, epilogue.scale) if epilogue.scale else values

        def result(span: Span) -> Value:
            if epilogue.kind != SWIGLU:
                return activate(scaled(span, real(span, sums), scale) * token_scale, epilogue.act_type)
            gate, up = (
                scaled(span, real(span, row) * token_scale, scales)
                for row, scales in ((sums, scale), (sums + up_sums, scale + up_columns * WORD))
            )
            limit = float_from_bits(clamp_bits)
            return swiglu_gate(gate, limit) * swiglu_up(up, limit)

        def write(span: Span) -> None:
            if epilogue.scale is INT64:
                span.store(out, _requantise(exact(span, sums), span.load(scale, I64)))
            elif epilogue.kind == SCATTER:
                span.store(out, span.load(out, F32) + result(span))
            else:
                span.store(out, narrow(result(span), FLOAT32 if epilogue.kind == SWIGLU else epilogue.out))

        routine.over(count, 2 * routine.target.lanes, write)


def routines(target: Target, epilogue: Epilogue) -> str:
    library = Library(target)
    _finish(library, epilogue)
    if epilogue.kind in (SWIGLU, SCATTER):
        with library.routine("complete", PTR, I64, PTR, PTR) as routine:
            row, count, out, scale_out = routine.args
            if epilogue.out is INT8:
                factor = scale_out.load(F32) if epilogue.keeps_factor else 1.0
                scale_out.store(quantise_row(routine, row, FLOAT32, count, out) * factor)
            else:
                routine.over(
                    count, 2 * target.lanes, lambda span: span.store(out, narrow(span.load(row, F32), epilogue.out))
                )
    return str(library)
