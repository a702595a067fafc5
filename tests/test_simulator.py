"""Each of the simulator's checks stops a wrong kernel at its line, and lets the corrected one through."""

import ctypes
import re
from functools import cache
from pathlib import Path

import pytest

from moefuse.kernels.cpu.gxx import cached_library
from moefuse.kernels.simulator.chips import CHIPS, compiler_flags, model_sources

SOURCE = Path(__file__).with_name("wrong_kernels.cc")


def marked_faults():
    text = SOURCE.read_text()
    for found in re.finditer(r"^KERNEL\((\w+),.*?;  // (?:(910b|950): )?([^\n]*)", text, re.MULTILINE | re.DOTALL):
        name, only, message = found.groups()
        for chip in [f"sim-{only}"] if only else CHIPS:
            yield pytest.param(chip, name, text.count("\n", 0, found.end()) + 1, message, id=f"{chip}-{name}")


@cache
def library(chip):
    sources, flags = {SOURCE.name: SOURCE.read_text(), **model_sources()}, compiler_flags(CHIPS[chip].architecture)
    built = ctypes.CDLL(str(cached_library(f"tests/wrong-{chip}.so", sources, [*flags, "-O0"], "the wrong kernels")))
    built.run.restype = ctypes.c_char_p
    return built


def fault(chip, name, wrong, demands_output=False):
    return library(chip).run(name.encode(), wrong, demands_output).decode()


@pytest.mark.parametrize(("chip", "name", "line", "message"), list(marked_faults()))
def test_a_wrong_kernel_is_stopped_at_its_line(chip, name, line, message):
    assert fault(chip, name, wrong=False) == ""
    found = fault(chip, name, wrong=True)
    assert found.startswith(f"{SOURCE.name}:{line}: ") and message in found


def test_the_dtype_tables_differ_by_chip():
    assert fault("sim-950", "fp8_on_the_910b", wrong=True) == ""
    assert "does not support bfloat16_t to fp4x2_e2m1_t" in fault("sim-910b", "float_to_fp4", wrong=False)


def test_an_unwritten_output_is_a_fault():
    assert fault("sim-910b", "write_to_an_input", wrong=False, demands_output=True) == ""
    assert "left byte 0 of out unwritten" in fault("sim-910b", "mask_range", wrong=False, demands_output=True)
