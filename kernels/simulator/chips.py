"""The simulated chips, and the library that each is built into."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

from moefuse.kernels import ascend
from moefuse.kernels.ascend.sources import tiling_function
from moefuse.kernels.cpu.gxx import cached_library


class Chip(NamedTuple):
    soc: str
    architecture: int
    cube_cores: int  # each has two vector cores


CHIPS = {"sim-910b": Chip("ascend910b", 2201, 24), "sim-950": Chip("ascend950", 3510, 32)}


def model_sources() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(Path(__file__).with_name("model").glob("*.h"))}


def compiler_flags(architecture: int) -> list[str]:
    # Integers wrap and floats round after each step, as on the chip. The chips' libraries share a process.
    exact = ["-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"]
    return ["-O2", "-ftree-vectorize", "-fvisibility=hidden", f"-D__NPU_ARCH__={architecture}", *exact]


def _kernel_table(soc: str) -> str:
    includes, rows = "", ""
    for operator in ascend.operators_on(soc):
        entry, task_type = ascend.entry_name(operator), ascend.KERNELS[operator.name].task_type
        addresses = ", ".join(f"at[{index}]" for index in range(len(operator.inputs) + len(operator.outputs) + 2))
        enter = f"[](GM_ADDR const* at) {{ {entry}({addresses}); }}"
        includes += f'#include "op_kernel/{entry}.cpp"\n'
        rows += f'        {{"{operator.name}", {{{task_type}, {tiling_function(operator)}, {enter}}}}},\n'
    return f"""#include "library.h"
{includes}
const sim::Kernel& sim::KernelNamed(const std::string& name)
{{
    static const std::map<std::string, Kernel> kernels = {{
{rows}    }};
    return kernels.at(name);
}}
"""


@cache
def library_path(soc: str, architecture: int) -> Path:
    sources = {"main.cc": _kernel_table(soc), **model_sources(), **ascend.kernel_sources(soc)}
    return cached_library(f"simulator/{soc}.so", sources, compiler_flags(architecture), "the simulator")


@cache
def library(chip: Chip) -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path(chip.soc, chip.architecture)))
