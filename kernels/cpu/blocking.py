"""How a grouped GEMM is cut into tasks. These are plain functions that the driver compiles as they stand."""

from .tiles import LINE, TILE_ROWS, WORD

KIB = 1024
COLUMN_UNIT = 64  # every target's panel, strip and line divide it
BLOCK_ROWS = 192  # with this many rows, packing is about 1% of a block's time
FEW_ROWS = 8  # up to here, reading weights in place beats packing them
X_BYTES = 128 * KIB  # widened rows of x, which share the second-level cache with
SUMS_BYTES = 256 * KIB  # the sums
MAX_COLUMNS = 4096
TASKS_PER_THREAD = 12  # so that the last task to finish is a small part of the call
STREAM_BYTES = 2 * KIB  # shorter runs of a [K, N] weight's rows read memory slowly
# Float sums restart after this many words. It decides the rounding, so it must not depend on the layout.
FLOAT_BLOCK_WORDS = 128


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def even_part(total: int, most: int, multiple: int) -> int:
    """The size that cuts `total` into the fewest parts of at most `most`, as evenly as `multiple` allows."""
    return round_up(ceil_div(total, ceil_div(total, most)), multiple)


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


def task_columns(rows: int, sum_rows: int, columns: int, total_cost: int, threads: int, shortest_run: int) -> int:
    """Columns per task for a block of `rows`, in a call whose groups' row costs add up to `total_cost`."""
    most = most_columns(sum_rows)
    if threads > 1:
        share = ceil_div(total_cost * columns, threads * row_cost(rows))
        balanced = max(share // TASKS_PER_THREAD, min(shortest_run, share))
        most = min(most, round_up(max(balanced, 1), COLUMN_UNIT))
    return even_part(columns, most, COLUMN_UNIT)


def direct_x_stride(depth: int, dot_depth: int) -> int:
    """Of a whole widened row, with room for the zeros that the direct tiles read past its end."""
    return padded_stride((ceil_div(depth, dot_depth) + 128) * WORD)
