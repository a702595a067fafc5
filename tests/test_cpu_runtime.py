"""The CPU kernels' targets, blocking, compile cache and processes."""

import platform
import random
import re
from dataclasses import replace

import pytest
from support import ROOT, run_python

from moefuse.graph_ops.dtypes import BFLOAT16, E2M1, E4M3, FLOAT16, FLOAT32, INT8
from moefuse.kernels.cpu import blocking, native
from moefuse.kernels.cpu.codegen import epilogues, gemm, low_bit
from moefuse.kernels.cpu.jobs import SWIGLU, Activation, Epilogue
from moefuse.kernels.cpu.targets import TARGETS

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("name", "triple", "dtype", "instruction", "register"),
    [
        ("avx512-bf16", X86, BFLOAT16, "vdpbf16ps", "%zmm"),
        ("avx512-vnni", X86, INT8, "vpdpbusd", "%zmm"),
        ("avx512", X86, INT8, "vpmaddwd", "%zmm"),
        ("avx512", X86, FLOAT16, "vfmadd", "%zmm"),
        ("avx2-vnni", X86, INT8, "vpdpbusd", "%ymm"),
        ("avx2", X86, INT8, "vpmaddwd", "%ymm"),
        ("arm-dotprod", ARM, INT8, "sdot", ".4s"),
        ("generic", ARM, BFLOAT16, "fmla", ".4s"),
    ],
)
def test_each_target_compiles_to_its_own_instruction(name, triple, dtype, instruction, register):
    target = replace(TARGETS[name], triple=triple)
    machine = native.target_machine(target)
    layouts = (gemm.layout_routines(target, dtype, k_contiguous, False) for k_contiguous in (False, True))
    for ir in (gemm.shared_routines(target, dtype), *layouts):
        assembly = machine.emit_assembly(native.optimise(ir, machine))
        assert any(instruction in line and register in line for line in assembly.splitlines())


@pytest.mark.parametrize("name", ["avx512-bf16", "avx512", "avx2", "arm-dotprod", "generic"])
def test_swiglu_compiles_to_vector_code_for_each_chip(name):
    target = replace(TARGETS[name], triple=X86 if name.startswith("avx") else ARM)
    machine, activation = native.target_machine(target), Activation(BFLOAT16, clamped=True, weighted=True)
    for ir in (
        low_bit.block_quantise(target, activation, E4M3, 0, False),
        low_bit.block_quantise(target, activation, E2M1, 1, True),
        low_bit.hifloat8_quantise(target, activation, 3, True),
        epilogues.routines(target, Epilogue(SWIGLU, INT8, scale=FLOAT32, row_scale=True)),
    ):
        assert re.search(r"vfmadd\d+ps|fmla\s+v", machine.emit_assembly(native.optimise(ir, machine)))


def test_tasks_fit_their_scratch():
    draw = random.Random(0)
    for _ in range(20000):
        group, columns, halves = draw.randint(1, 3000), draw.randint(1, 20000), draw.randint(1, 2)
        rows = blocking.task_rows(group)
        later, threads = draw.choice([0, 9, 9999]), draw.randint(1, 64)
        depth, stream_columns = draw.randint(0, 9999), draw.choice([64, 8192])
        narrowest = blocking.narrowest_task(rows, depth, columns, later, threads, stream_columns)
        width = blocking.task_columns(rows * halves, columns, later, narrowest, threads)
        assert 0 < rows <= min(group, blocking.BLOCK_ROWS)
        assert (width % blocking.COLUMN_UNIT == 0 or width == columns) and 0 < width <= blocking.MAX_COLUMNS
        assert rows * halves * blocking.round_up(width, blocking.COLUMN_UNIT) * 4 <= blocking.SUMS_BYTES


def test_a_lone_group_is_shared_and_many_small_ones_are_streamed_whole():
    for later_groups, width in ((0, 512), (7, 2048)):
        narrowest = blocking.narrowest_task(1, 4096, 2048, later_groups * blocking.row_cost(1), 4, 8192)
        assert blocking.task_columns(1, 2048, later_groups * 2048, narrowest, 4) == width


QUANTISE = """
    import sys, numpy as np
    from moefuse import graph_ops
    from moefuse.graph_ops.dtypes import FLOAT32
    from moefuse.kernels import cpu

    call = graph_ops.DYNAMIC_QUANT.bind([graph_ops.TensorSpec((1, 2), FLOAT32)], [])
    buffers = np.float32([1, -2]), np.int8([0, 0]), np.float32([0])
    cpu.prepare(call, [None], 1, cpu.current_target())[0](*(buffer.ctypes.data for buffer in buffers))
    assert buffers[1].tolist() == [64, -127] and "torch" not in sys.modules
    print("compiled" if "numba" in sys.modules else "cached", end="")
"""


def test_the_compile_cache_is_used_repaired_and_trusted_only_if_private(tmp_path):
    folder = tmp_path / "with space"

    def start():
        return run_python(QUANTISE, MOEFUSE_CACHE_DIR=folder)

    assert [start(), start()] == ["compiled", "cached"]
    for path in (folder / "kernels").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert [start(), start()] == ["compiled", "cached"]
    (folder / "kernels").chmod(0o777)
    assert start() == "compiled"


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(QUANTISE, MOEFUSE_CACHE_DIR=tmp_path / "file") == "compiled"


def test_the_target_can_be_chosen_but_only_among_those_that_run():
    code = """
        from moefuse.kernels.cpu import current_target
        try:
            print(current_target().name)
        except ValueError as error:
            print(error)
    """
    assert run_python(code, MOEFUSE_CPU_TARGET="generic") == "generic\n"
    foreign = "arm-dotprod" if platform.machine() == "x86_64" else "avx2"
    assert "this CPU runs" in run_python(code, MOEFUSE_CPU_TARGET=foreign)


def test_a_forked_child_can_use_threads():
    run_python("""
        import os, signal, torch, moefuse.torch as moe
        torch.set_num_threads(2)
        operands = torch.randn(64, 256), torch.randn(2, 256, 256), None, [9, 64], 2
        expected = moe.grouped_matmul(*operands).numpy()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int((moe.grouped_matmul(*operands).numpy() != expected).any()))
        assert os.wait()[1] == 0
    """)


def test_importing_loads_no_framework_and_the_checkout_shadows_nothing():
    code = """
        import importlib.util, sys, moefuse
        assert not {"torch", "mindspore", "numba"} & set(sys.modules)
        found = importlib.util.find_spec("kernels")
        assert found.origin is None or "site-packages" in found.origin
    """
    run_python(code, cwd=ROOT)
