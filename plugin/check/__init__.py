"""`moefuse check`: every operator and mode, on every back end present, against the reference."""

import time
from collections.abc import Iterable

import numpy as np

from moefuse.graph_ops import BY_NAME

from .bounds import first_fault
from .cases import ALL_CASES, Case, Draw, bind
from .routes import Route

# Odd sizes that take several tiles.
_SIZES = {"rows": 131, "experts": 5, "depth": 139, "columns": 278, "top_k": 2}


def try_case(route: Route, case: Case, draw: Draw, repeats: int = 1) -> tuple[str | None, float]:
    """What is wrong, if anything, and the seconds of the fastest call with the reading of its results."""
    tensors, options = case.arguments(draw)
    call, function = bind(case.name, tensors, options), route.function(case.name)
    arguments, seconds = {name: route.argument(value) for name, value in {**tensors, **options}.items()}, []
    for _ in range(repeats):
        start = time.perf_counter()
        with route.context():
            results = function(**arguments)
        results = results if len(call.outputs) > 1 else [results]
        outputs = [route.result(tensor, out.dtype) for tensor, out in zip(results, call.outputs, strict=True)]
        seconds.append(time.perf_counter() - start)
    return first_fault(call, tensors, outputs), min(seconds)


def _cell(route: Route, name: str, faults: list[str]) -> str:
    if route.lacks(BY_NAME[ALL_CASES[name].name]):
        return "no kernel"
    try:
        fault, seconds = try_case(route, ALL_CASES[name], Draw(np.random.default_rng(0), **_SIZES), repeats=2)
    except Exception as error:  # one broken back end must not hide the others' results
        fault = f"{type(error).__name__}: {str(error).strip()[:400]}"
    if fault is None:
        return f"{seconds * 1e3:.2f}"
    faults.append(f"{name} on {route.name}: {fault}")
    return "FAILED"


def run_checks(routes: Iterable[Route]) -> bool:
    """Prints a Markdown table."""
    routes, faults = list(routes), list[str]()
    print("Milliseconds of each right call, with the copy of its results to the host.", end=" ")
    print(f"Sizes: {', '.join(f'{name} {size}' for name, size in _SIZES.items())}.\n")
    widths = [max(map(len, ALL_CASES)), *(max(len(route.name), len("no kernel")) for route in routes)]

    def row(first: str, cells: Iterable[str]) -> None:
        rest = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        print(f"| {' | '.join([first.ljust(widths[0]), *rest])} |", flush=True)

    row("case", (route.name for route in routes))
    row("---", ("---:" for _ in routes))
    for name in ALL_CASES:
        row(name, (_cell(route, name, faults) for route in routes))
    print("", *(f"- {fault}" for fault in faults), f"{len(faults)} failed" if faults else "All right.", sep="\n")
    return not faults
