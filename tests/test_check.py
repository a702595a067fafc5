"""`moefuse check`, and that its judge can fail."""

import pytest
from examples import draw

from moefuse import check, cli
from moefuse.check import routes, try_case
from moefuse.check.cases import ALL_CASES as CASES
from moefuse.check.cases import bind
from moefuse.graph_ops.dtypes import FLOATS


def spoiling(route, output):
    """Changes one element of an output by a few codes, or a float32 by a tenth of a percent."""
    seen = []

    def result(tensor, dtype):
        stored = route.result(tensor, dtype).copy()
        if len(seen) == output:
            flat = stored.reshape(-1).view(f"i{stored.itemsize}")
            flat[flat.argmax()] ^= {4: 1 << 14, 2: 32}.get(stored.itemsize, 4) if dtype in FLOATS else 4
        seen.append(stored)
        return stored

    return route._replace(result=result)


@pytest.mark.parametrize("name", CASES)
def test_one_wrong_element_in_any_output_is_found(name):
    route, case = next(routes.torch_routes()), CASES[name]
    assert try_case(route, case, draw(8))[0] is None
    call = bind(case.name, *case.arguments(draw(8)))
    for at in (at for at, out in enumerate(call.outputs) if out.elements):
        assert "wrong" in try_case(spoiling(route, at), case, draw(8))[0]


@pytest.fixture
def few_cases(monkeypatch):
    monkeypatch.setattr(check, "ALL_CASES", {name: CASES[name] for name in ("mx_e2m1", "route")})


def test_the_report(few_cases, capsys):
    assert cli.main(["check", "--framework", "torch"]) == 0
    lines = capsys.readouterr().out.splitlines()
    header, _, low_bit, _ = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    assert header == ["case", "torch cpu", "torch portable", "torch sim-910b", "torch sim-950", "TorchAir host"]
    assert low_bit.pop(3) == "no kernel" and all(float(cell) > 0 for cell in low_bit[1:])


def test_a_broken_back_end_fails_the_check_and_is_named(few_cases, capsys, monkeypatch):
    good = next(routes.torch_routes())
    monkeypatch.setitem(routes.FRAMEWORKS, "torch", lambda: [good._replace(name="broken", argument=str), good])
    assert cli.main(["check", "--framework", "torch"]) == 1
    printed = capsys.readouterr().out
    assert "- route on broken: ArgumentTypeError" in printed and printed.endswith("2 failed\n")
