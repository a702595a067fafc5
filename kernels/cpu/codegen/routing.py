"""The counting sort of choices by expert, and the sum of their rows by token."""

from moefuse.graph_ops.dtypes import INT32, DType

from ..jobs import SortArguments, TokenSumArguments
from ..targets import Target
from .emit import F32, I32, I64, Library, Variable
from .numerics import STORED, narrow, widen


def sort(target: Target, id_dtype: DType, out_dtype: DType, weight_dtype: DType | None) -> str:
    """Its one item is the whole sort. It stops at an id out of range, and then leaves -1 as the first total."""
    library, (id_type, out_type) = Library(target), (I32 if each is INT32 else I64 for each in (id_dtype, out_dtype))
    with library.item_loop(SortArguments._fields, SortArguments._fields[3:]) as (routine, args, _):
        # The ids are read once, so that another thread's writes to them cannot lead out of bounds.
        starts, keys = args.scratch, args.scratch + (args.experts + 1) * 8
        routine.call("memset", starts.element, starts, routine.constant(0, I32), (args.experts + 1) * 8)
        with routine.loop(0, args.tokens * args.top_k) as choice:
            key = (args.ids + choice * id_dtype.size).load(id_type).cast("sext", I64)
            with routine.when((key < 0) | (key > args.experts), likely=False):
                args.totals.store(routine.constant(-1, out_type))
                routine.builder.ret(I64(0))
            (keys + choice * 4).store(key.cast("trunc", I32))
            (starts + key * 8).store(starts.at(key, I64) + 1)
        total = Variable(routine.constant(0))
        with routine.loop(0, args.experts) as expert:
            count = starts.at(expert, I64)
            (starts + expert * 8).store(total.get())
            total.set(total.get() + count)
            (args.totals + expert * out_dtype.size).store(total.get().cast("trunc", out_type))
        (starts + args.experts * 8).store(total.get())
        with (
            routine.loop(0, args.tokens) as token,
            routine.loop(token * args.top_k, (token + 1) * args.top_k) as choice,
        ):
            place = starts + keys.at(choice, I32).cast("zext", I64) * 8
            place.store((slot := place.load(I64)) + 1)
            (args.token_of + slot * out_dtype.size).store(token.cast("trunc", out_type))
            if weight_dtype:
                weight = args.weights.at(choice, STORED[weight_dtype], 1)
                (args.picked + slot * 4).store(widen(weight, weight_dtype))
            else:
                (args.picked + slot * out_dtype.size).store(choice.cast("trunc", out_type))
    return str(library)


def token_sums(target: Target, dtype: DType) -> str:
    library, lanes = Library(target), 2 * target.lanes
    with library.item_loop(TokenSumArguments._fields, TokenSumArguments._fields[1:]) as (routine, args, token):
        total, out = args.totals + token * args.columns * 4, args.out + token * args.columns * dtype.size
        routine.over(args.columns, lanes, lambda span: span.store(total, routine.constant(0, F32, lanes)))
        with routine.loop(0, args.slots.load(I64)) as slot, routine.when(args.token_of.at(slot, I64).equals(token)):
            row = args.rows + slot * args.columns * 4
            routine.over(
                args.columns, lanes, lambda span: span.store(total, span.load(total, F32) + span.load(row, F32))
            )
        routine.over(args.columns, lanes, lambda span: span.store(out, narrow(span.load(total, F32), dtype)))
    return str(library)
