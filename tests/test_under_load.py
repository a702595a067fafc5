"""Generated calls, memory checkers, processes, signals and limits."""

import multiprocessing
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import fuzz
import pytest
import torch
from examples import EXAMPLES
from support import assert_same_bytes, outputs, run_python
from test_cpu_runtime import QUANTISE

import moefuse
import moefuse.torch as moe
from moefuse.converters.torchair.install import torchair_folder
from moefuse.kernels.cpu.disk_cache import cache_folder
from moefuse.kernels.simulator import CHIPS


@pytest.mark.parametrize("backend", ["cpu", "avx512-bf16", "generic", "portable", *CHIPS])
def test_generated_calls(backend):
    verdicts = Counter(fuzz.one_call(backend, seed) for seed in range(300))
    assert verdicts["right"] > 200 and verdicts["refused"] > 30


def test_a_row_scaled_by_a_very_negative_gate():
    assert fuzz.one_call("cpu", 5032233) == "right"


def test_generated_calls_with_outputs_and_scratch_at_guard_pages(guarded):
    assert "right" in {fuzz.one_call("cpu", seed) for seed in range(300, 700)}


@pytest.mark.parametrize("chip", CHIPS)
def test_the_simulator_under_address_sanitizer(chip):
    code = f"""
        import os, numpy as np
        from moefuse.check.arrays import storage_of
        from moefuse.check.bounds import first_fault
        from moefuse.check.cases import CASES, Draw, bind
        from moefuse.kernels import ascend, simulator
        from moefuse.kernels.simulator import chips

        del os.environ["LD_PRELOAD"]  # it is not meant for the compiler
        flags, chip = chips.compiler_flags, chips.CHIPS[{chip!r}]
        chips.compiler_flags = lambda architecture: [*flags(architecture), "-O0", "-fsanitize=address"]
        for case in (case for case in CASES.values() if chip.soc in ascend.KERNELS[case.name].socs):
            tensors, options = case.arguments(Draw(np.random.default_rng(0), 5, 3, 37, 34))
            call = bind(case.name, tensors, options)
            outputs = [np.empty(out.stored_shape, storage_of(out.dtype)) for out in call.outputs]
            inputs = [tensors.get(each.name) and tensors[each.name].stored.ctypes.data for each in call.operator.inputs]
            simulator.run(call, [*inputs, *(out.ctypes.data for out in outputs)], chip)
            assert first_fault(call, tensors, outputs) is None
        print(b"__asan_report_load" in chips.library_path(*chip[:2]).read_bytes())
    """
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name=lib{name}.so"], text=True) for name in ("asan", "stdc++")
    )
    preloaded = " ".join(path.strip() for path in runtimes)
    cache = cache_folder() / "asan"
    assert run_python(code, LD_PRELOAD=preloaded, ASAN_OPTIONS="detect_leaks=0", MOEFUSE_CACHE_DIR=cache) == "True\n"


def in_worker(name):
    torch.manual_seed(0)
    tensors = EXAMPLES[name].tensors(20)
    return [out.view(torch.uint8).tolist() for out in outputs(EXAMPLES[name](**tensors))]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_worker_processes(method):
    names = ["swiglu_quant", "down", "route"]
    expected = [*map(in_worker, names)]
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map_async(in_worker, names).get(120) == expected


def test_threads_that_mix_back_ends_and_errors():
    example = EXAMPLES["down-w8a8"]
    tensors = example.tensors(200)

    def work(turn):
        with moefuse.use_backend(moefuse.backends.BACKENDS[turn % 4]):
            with pytest.raises(moefuse.ArgumentError):
                example(**{**tensors, "indices": tensors["indices"] - 1})
            return example(**tensors)

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(work, range(16)):
            assert_same_bytes(result, example(**tensors))


@pytest.mark.parametrize("modules", ["torch, moefuse.torchair, moefuse.transformers, moefuse.distributed", "mindspore"])
def test_ctrl_c_and_sigterm_still_work(modules):
    code = f"""
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
import moefuse.cli, moefuse.check, moefuse.{modules}
try:
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(20)
except KeyboardInterrupt:
    print("interrupted", flush=True)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(20)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("interrupted\n", -signal.SIGTERM), done.stderr


def test_two_processes_fill_one_cache_at_once(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert "compiled" in list(
            pool.map(lambda _: run_python(QUANTISE, MOEFUSE_CACHE_DIR=tmp_path / "a" / "b"), range(2))
        )
    assert run_python(QUANTISE, MOEFUSE_CACHE_DIR=tmp_path / "a" / "b") == "cached"
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "a" / "b", *tmp_path.glob("a/b/**/*")))


def test_code_is_not_loaded_from_a_data_folder_that_others_can_write(tmp_path):
    (tmp_path / torchair_folder().parent.name).symlink_to(torchair_folder().parent)
    tmp_path.chmod(0o777)
    code = "import moefuse.torchair"
    with pytest.raises(AssertionError, match="others can write to"):
        run_python(code, MOEFUSE_DATA_DIR=tmp_path)


def test_a_hundred_thousand_calls_leak_nothing():
    code = """
        import gc, pathlib, torch, moefuse, moefuse.torch as moe

        weight, down, ids = torch.ones(2, 8, 8), torch.ones(2, 4, 8), torch.zeros(9000, 1).long()
        x = torch.ones(9000, 256)

        def resident(first, count):
            for turn in range(first, first + count):
                rows = 1 + turn % 9000  # more shapes than plans are kept for
                moe.route(ids[:rows], 2)
                moe.grouped_matmul(x[:4, :8], weight, None, [turn % 5, 4], 2)
                moe.moe_ffn(x[:2, :8], weight, down, ids[:2], x[:2, :1])
                moe.swiglu_group_quant(x[:2], quant_mode=3)
                try:
                    moe.route(ids[:2] - 1, 2)
                except moefuse.ArgumentError:
                    pass
            gc.collect()
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096

        before = resident(0, 18000)
        print(resident(18000, 20000) - before)
    """
    assert int(run_python(code)) < 800_000  # 8 bytes a call


@pytest.mark.parametrize("shape", [(2**31, 1), (2**20, 2**21)])
def test_a_call_past_the_limits_is_refused_before_it_allocates(every_backend, shape):
    with pytest.raises(
        moefuse.ArgumentError, match=r"dynamic_quant: x has shape .* at most 2147483647, and at most 2\^40"
    ):
        moe.dynamic_quant(torch.ones(1, 1).expand(shape))


def test_an_output_past_the_limits_is_refused(every_backend):
    x, weight = torch.ones(1, 1).expand(2**21, 1), torch.ones(1, 1, 1).expand(1, 1, 2**21)
    with pytest.raises(moefuse.ArgumentError, match=r"grouped_matmul: y has shape \[2097152, 2097152\]"):
        moe.grouped_matmul(x, weight, None, [2**21], 2)
