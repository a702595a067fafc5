"""How a grouped GEMM is cut into tasks. These are plain functions that the driver compiles as they stand."""

from .tiles import BLOCK_WORDS, LINE, WORD

KIB = 1024
COLUMN_UNIT = 64  # every target's panel, strip and line divide it
ROW_UNIT = 12  # every register tile's height divides it
BLOCK_ROWS = 264  # with this many rows, packing is 1 to 3% of a block's time
X_BYTES = 128 * KIB  # widened rows of x are read once per panel, so they must stay in the second-level cache
SUMS_BYTES = 1536 * KIB  # sums may spill from it: tiles prefetch them, and wide tasks widen x less often
PANEL_BYTES = 16 * KIB  # half of the first-level cache
MAX_COLUMNS = 4096
TASK_PERCENT = 70  # of a thread's share of the work that is left, so tasks shrink towards the end
TASK_WORK = 8 << 20  # multiply-adds; in smaller tasks, widening x again costs more than the balance gains
STREAM_BYTES = 8 * KIB  # shorter runs of a [K, N] weight's rows read memory slowly
STREAM_ROWS = 32  # with more rows than this, reading is not what takes the time
RUN_BYTES = 2 * LINE  # of each such row is then prefetched at a time, which leaves the cache to x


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


def block_words(rows: int, panel: int, exact: bool, k_contiguous: bool) -> int:
    """Words along K that are packed at a time. Few rows wait for memory, so all that is prefetched must stay near."""
    if rows > STREAM_ROWS and panel * BLOCK_WORDS * WORD <= PANEL_BYTES:
        return BLOCK_WORDS
    return 128 if not exact else BLOCK_WORDS if k_contiguous else 64


def task_rows(rows: int) -> int:
    return min(even_part(rows, BLOCK_ROWS, ROW_UNIT), rows)


def row_cost(rows: int) -> int:
    """Time per column, in rows: reading a weight costs about as much as multiplying it by four of them."""
    return max(rows, 4)


def padded_stride(size: int) -> int:
    """An odd number of lines, so that neighbouring rows fall into different cache sets."""
    return (ceil_div(size, LINE) | 1) * LINE


def most_columns(sum_rows: int) -> int:
    """Of a task that holds `sum_rows` rows of sums."""
    return max(min(SUMS_BYTES // (sum_rows * WORD), MAX_COLUMNS) // COLUMN_UNIT, 1) * COLUMN_UNIT


def narrowest_task(rows: int, depth: int, columns: int, later_cost: int, threads: int, stream_columns: int) -> int:
    """Columns that are worth a task, but no more than a thread's share of this block and the later ones."""
    worthwhile = max(TASK_WORK // max(rows * depth, 1), stream_columns if rows <= STREAM_ROWS else 1)
    return min(worthwhile, ceil_div((row_cost(rows) + later_cost) * columns, threads * row_cost(rows)))


def task_columns(sum_rows: int, left: int, later: int, narrowest: int, threads: int) -> int:
    """Of the next task, when a block has columns `left`, and later blocks take as long as `later` more would."""
    most = most_columns(sum_rows)
    if threads > 1:
        most = min(most, round_up(max((left + later) * TASK_PERCENT // (100 * threads), narrowest, 1), COLUMN_UNIT))
    return min(even_part(left, most, COLUMN_UNIT), left)


def direct_x_stride(depth: int, dot_depth: int) -> int:
    """Of a whole widened row, with room for the zeros that pad it to a line of weights."""
    return padded_stride((ceil_div(depth, dot_depth) + LINE) * WORD)
