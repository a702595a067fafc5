"""How a grouped GEMM is cut into tasks. These are plain functions that the driver compiles as they stand."""

from .tiles import LINE, TILE_ROWS, WORD

KIB = 1024
COLUMN_UNIT = 64  # every target's panel, strip and line divide it
BLOCK_ROWS = 192  # with this many rows, packing is about 1% of a block's time
X_BYTES = 128 * KIB  # widened rows of x are read once per panel, so they must stay in the second-level cache
SUMS_BYTES = 768 * KIB  # sums may spill from it: tiles prefetch them, and wide tasks widen x less often
MAX_COLUMNS = 4096
TASKS_AHEAD = 4  # each thread has about this many left at any time, so tasks shrink towards the end
STREAM_BYTES = 8 * KIB  # shorter runs of a [K, N] weight's rows read memory slowly
STREAM_ROWS = 32  # with more rows than this, reading is not what takes the time


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_part(total: int, most: int, multiple: int) -> int:
    """The size that cuts `total` into the fewest parts of at most `most`, as evenly as `multiple` allows."""
    return round_up(ceil_div(total, ceil_div(total, most)), multiple)


def few_rows(exact: bool, k_contiguous: bool) -> int:
    """Up to so many rows, reading weights in place beats packing them.

    For floats this decides the rounding, as does block_words, so there neither may depend on the layout.
    """
    return 12 if exact and k_contiguous else 4


def block_words(exact: bool, k_contiguous: bool) -> int:
    """Words along K that are packed at a time: a strip of them fills half of the first-level cache."""
    return 128 if not exact else 256 if k_contiguous else 64


def task_rows(rows: int) -> int:
    return min(even_part(rows, BLOCK_ROWS, TILE_ROWS), rows)


def row_cost(rows: int) -> int:
    """Time per column, in rows: reading a weight costs about as much as multiplying it by four of them."""
    return max(rows, 4)


def padded_stride(size: int) -> int:
    """An odd number of lines, so that neighbouring rows fall into different cache sets."""
    return (ceil_div(size, LINE) | 1) * LINE


def most_columns(sum_rows: int) -> int:
    """Of a task that holds `sum_rows` rows of sums."""
    return max(min(SUMS_BYTES // (sum_rows * WORD), MAX_COLUMNS) // COLUMN_UNIT, 1) * COLUMN_UNIT


def task_columns(rows: int, sum_rows: int, columns: int, cost_left: int, threads: int, stream_columns: int) -> int:
    """Columns per task for a block of `rows`, when its row cost and those of all later blocks make `cost_left`."""
    most = most_columns(sum_rows)
    if threads > 1:
        share = ceil_div(cost_left * columns, threads * row_cost(rows))
        narrowest = stream_columns if rows <= STREAM_ROWS else COLUMN_UNIT
        balanced = max(share // TASKS_AHEAD, min(narrowest, share))
        most = min(most, round_up(max(balanced, 1), COLUMN_UNIT))
    return even_part(columns, most, COLUMN_UNIT)


def direct_x_stride(depth: int, dot_depth: int) -> int:
    """Of a whole widened row, with room for the zeros that pad it to a line of weights."""
    return padded_stride((ceil_div(depth, dot_depth) + LINE) * WORD)
