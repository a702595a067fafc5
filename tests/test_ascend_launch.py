"""From `moefuse build` to a kernel's launch, in each framework, against the stand-in for CANN."""

import os
import subprocess
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import cann
import pytest
import torch
from examples import EXAMPLES, draw
from support import ROOT, assert_same_bytes, k_contiguous, run_python

import moefuse
import moefuse.torch as moe
from moefuse import cli
from moefuse.check import try_case
from moefuse.check.cases import CASES
from moefuse.check.routes import torch_routes
from moefuse.graph_ops import BY_NAME, ROUTE
from moefuse.kernels.ascend import KERNELS, SOCS, aclnn, package
from moefuse.kernels.portable.bridge import op_name, spec_of
from moefuse.torch import npu_calls
from moefuse.torchair import get_backend, lowering

STREAM = 0x5EA


@pytest.fixture(scope="session")
def toolkit(tmp_path_factory):
    """The runtime, and for each chip a data folder with the package installed."""
    home = tmp_path_factory.mktemp("cann", numbered=False)  # MindSpore looks for this name in the runtime's path
    runtime = cann.build_runtime(home)
    for soc in SOCS:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MOEFUSE_DATA_DIR", str(home / f"data of {soc}"))
            package.install(cann.build_package(soc, home / "built" / soc, runtime), soc)
    return home


@pytest.fixture
def npu(toolkit, monkeypatch):
    """Gives a function that puts a chip in place, so that torch's calls take the NPU's dispatch key."""

    def plug_in(soc, installed=True):
        name, stream = cann.DEVICE_NAMES.get(soc, soc), SimpleNamespace(npu_stream=STREAM)
        module = SimpleNamespace(get_device_name=lambda *_: name, device=nullcontext, current_stream=lambda _: stream)
        monkeypatch.setenv("MOEFUSE_DATA_DIR", str(toolkit / f"data of {soc if installed is True else installed}"))
        monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
        monkeypatch.setattr(torch, "get_device_module", lambda kind: module if kind == "npu" else torch.cpu)
        monkeypatch.setattr(npu_calls, "torch_npu", lambda: SimpleNamespace(get_npu_format=lambda _: 2))
        for operator in BY_NAME.values():
            op, key = getattr(torch.ops.moefuse, op_name(operator)).default, torch._C.DispatchKey.PrivateUse1
            monkeypatch.setitem(moe._CALL, operator.name, partial(op.redispatch, torch._C.DispatchKeySet(key)))
        for remembered in (npu_calls._has_kernel, npu_calls._say_once, aclnn._library, aclnn._entry_points):
            remembered.cache_clear()

    return plug_in


@pytest.mark.parametrize("rows", [0, 21])
@pytest.mark.parametrize(("soc", "name"), [(soc, name) for name in CASES for soc in KERNELS[CASES[name].name].socs])
def test_torch_launches_the_kernel_on_the_current_stream(npu, soc, name, rows):
    npu(soc)
    before = cann.host(soc).launch_count()
    assert try_case(next(torch_routes()), CASES[name], draw(rows))[0] is None
    assert (cann.host(soc).launch_count(), cann.host(soc).last_stream()) == (before + 1, STREAM)


@pytest.mark.parametrize("name", ["grouped_matmul", "grouped_matmul-transposed", "up", "down-w8a8"])
def test_a_transposed_view_of_the_weight_is_not_copied(npu, name, monkeypatch):
    npu("ascend910b")
    tensors, seen, launch = EXAMPLES[name].tensors(9), [], aclnn.launch
    expected, view = EXAMPLES[name](**tensors), k_contiguous(tensors["weight"])
    monkeypatch.setattr(aclnn, "launch", lambda call, at, *rest: (seen.append(at[1]), launch(call, at, *rest)))
    assert_same_bytes(EXAMPLES[name](**{**tensors, "weight": view}), expected)
    assert seen == [view.data_ptr()]


@pytest.mark.parametrize(
    ("soc", "installed", "name", "reason"),
    [
        ("ascend950", "none", "route", "is not installed. Run: moefuse build --soc ascend950"),
        ("ascend950", "ascend910b", "route", "is for the ascend910b. Run: moefuse build --soc ascend950"),
        ("ascend910b", True, "mx_fp8", "the ascend910b lacks this operator's formats"),
        ("Ascend310P3", "ascend910b", "route", "not for the Ascend310P3"),
    ],
)
def test_without_a_kernel_eager_calls_fall_back_and_say_so_once(npu, soc, installed, name, reason):
    tensors = EXAMPLES[name].tensors(5)
    with moefuse.use_backend("portable"):
        expected = EXAMPLES[name](**tensors)
    npu(soc, installed)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same_bytes(EXAMPLES[name](**tensors), expected)
    assert len(said) == 1 and reason in str(said[0].message)


def test_without_the_package_a_ge_compile_names_the_command(npu, monkeypatch):
    backend = get_backend()
    npu("ascend910b", installed="none")
    monkeypatch.setattr(lowering, "has_torch_npu", lambda: True)
    with pytest.raises(RuntimeError, match="Run: moefuse build --soc ascend910b"):
        torch.compile(lambda x: torch.ops.moefuse.dynamic_quant(x), backend=backend)(torch.ones(2, 2))


def test_a_package_from_other_sources_is_not_used(npu, monkeypatch):
    npu("ascend910b")
    assert package.why_no_kernel(ROUTE, "Ascend910B4") is None
    monkeypatch.setattr(package, "_stamp", lambda soc: f"{soc} other")
    assert "another version of moefuse" in package.why_no_kernel(ROUTE, "Ascend910B4")


def test_tiling_refuses_outputs_of_another_shape(npu, capfd):
    npu("ascend910b")
    call = ROUTE.bind([spec_of(torch.ones(2, 2).int())], [3])
    call.args.num_experts = 4
    with pytest.raises(RuntimeError, match="aclnnMoefuseRouteGetWorkspaceSize failed"):
        aclnn.launch(call, [0] * 4, None, None)
    assert "route: group_list has another shape" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("soc", "mode"), [("ascend950", "graph"), ("ascend950", "jit"), ("ascend950", "pynative"), ("ascend910b", "graph")]
)
def test_mindspores_ascend_plugin_launches_every_operator(toolkit, soc, mode):
    environment = {**cann.environment(toolkit, soc), "MOEFUSE_DATA_DIR": toolkit / f"data of {soc}"}
    code = f"from cann.on_mindspore import main; main({mode!r})"
    printed = run_python(code, cwd=toolkit, PYTHONPATH=ROOT / "tests", **environment)
    expected = [f"case {name}: right, 1 launch" for name, case in CASES.items() if soc in KERNELS[case.name].socs]
    assert [line for line in printed.splitlines() if line.startswith("case ")] == expected


def test_source_only_writes_a_project_and_spares_other_files(tmp_path):
    out = tmp_path / "a folder"
    for soc, count in (("ascend950", 14), ("ascend910b", 12)):
        assert cli.main(["build", "--soc", soc, "--source-only", "--out", str(out)]) == 0
        assert [len(list(out.glob(f"{part}/*.cpp"))) for part in ("op_host", "op_kernel")] == [count, count]
        assert f"set(ASCEND_COMPUTE_UNIT {soc})" in (out / "CMakeLists.txt").read_text()
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(SystemExit, match="holds other files"):
        cli.main(["build", "--soc", "ascend950", "--source-only", "--out", str(tmp_path)])
    assert (tmp_path / "CMakeLists.txt").read_text() == "mine"


def test_without_cann_build_says_what_is_missing(monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    with pytest.raises(SystemExit, match=r"the CANN toolkit: .* set_env\.sh"):
        cli.main(["build", "--soc", "ascend910b"])


def test_build_runs_the_vendors_steps_and_installs_in_the_users_folder(toolkit, tmp_path, monkeypatch):
    """Scripts stand in for cmake, make and the installer."""
    installer = 'to="${1#--install-path=}/vendors"; mkdir -p "$to"; cp -r "$BUILT" "$to/moefuse"'
    tools = {
        "bisheng": "",
        "cmake": 'test -f "$1/op_host/moefuse_route.cpp" && touch configured',
        "make": 'test -f configured -a "$2" != "$FAILING" && cp "$(dirname "$0")/installer" custom_opp_linux.run',
        "installer": installer,
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o700)
    data = tmp_path / "user's $data"
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "ASCEND_HOME_PATH": toolkit, "MOEFUSE_DATA_DIR": data}
    for name, value in {**settings, "BUILT": toolkit / "built" / "ascend910b"}.items():
        monkeypatch.setenv(name, str(value))
    assert cli.main(["build", "--soc", "ascend910b"]) == 0

    monkeypatch.setenv("FAILING", "binary")
    with pytest.raises(SystemExit, match="make failed"):
        cli.main(["build", "--soc", "ascend950"])
    assert package.why_unusable("ascend910b") is None

    shown = "import moefuse, os; print(os.environ['ASCEND_CUSTOM_OPP_PATH'])"
    assert run_python(shown, ASCEND_CUSTOM_OPP_PATH="other") == f"{package.folder()}:other\n"
    script = ["bash", "-c", '. "$0"; echo "$ASCEND_CUSTOM_OPP_PATH"', package.folder() / "bin" / "set_env.bash"]
    assert subprocess.check_output(script, text=True).startswith(f"{package.folder()}:")
    printed = subprocess.check_output([sys.executable, "-m", "moefuse", "info"], text=True)
    assert "Operator package: installed for the ascend910b" in printed and "MindSpore on the CPU" in printed
