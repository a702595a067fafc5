"""Checks of a group list's values, for back ends that can read them on the host."""

from itertools import accumulate

from .definition import Call


def _as_totals(values: list[int], counts: bool) -> list[int]:
    return list(accumulate(values)) if counts else values


def _fault(values: list[int], counts: bool, rows: int, exact: bool) -> tuple[str, str] | None:
    """What came and what fits, if the list is wrong."""
    totals = _as_totals(values, counts)
    if totals[0] < 0 or totals != sorted(totals):
        if min(values) < 0:
            return f"holds {min(values)}", "no negative entry"
        at = next(i for i in range(1, len(values)) if values[i] < values[i - 1])
        return f"falls from {values[at - 1]} to {values[at]} at index {at}", "running totals that never decrease"
    if totals[-1] > rows or (exact and totals[-1] < rows):
        came = f"{'sums to' if counts else 'ends at'} {totals[-1]}"
        return came, f"{'exactly' if exact else 'at most'} {rows}, the number of rows"
    return None


def running_totals(
    call: Call, argument: str, values: list[int], *, counts: bool, rows: int, exact: bool = False, other_way: str = ""
) -> list[int]:
    """Where each group ends. `other_way` tells how to have the list read with the opposite `counts`."""
    fault = _fault(values, counts, rows, exact)
    if fault is None:
        return _as_totals(values, counts)
    came, fits = fault
    if other_way and _fault(values, not counts, rows, exact) is None:
        fits += f". It is valid as {'running totals' if counts else 'counts per group'}: {other_way}"
    call.refuse(argument, came, fits)
