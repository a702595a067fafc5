"""The `moefuse` command."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from moefuse.kernels.ascend import SOCS

_FRAMEWORKS = ("torch", "mindspore")


def _require(framework: str) -> None:
    if find_spec(framework) is None:
        raise RuntimeError(f"this command needs {framework}. Install moefuse with its `{framework}` extra")


def _install_torchair(_: argparse.Namespace) -> bool:
    _require("torch")
    from moefuse.converters.torchair.install import has_torch_npu, install_torchair

    print("torch_npu is installed and brings TorchAir" if has_torch_npu() else f"TorchAir is in {install_torchair()}")
    return True


def _demo(options: argparse.Namespace) -> bool:
    if find_spec("mindspore") and not find_spec("torch"):
        return import_module("moefuse.mindspore.demo").run_demo()
    _require("torch")
    from moefuse.converters.torchair.install import has_torch_npu

    from .demo import run_demo

    if has_torch_npu():
        raise RuntimeError("the demo runs its GE graph on the host, which needs an environment without torch_npu")
    return _install_torchair(options) and run_demo()


def _build(options: argparse.Namespace) -> bool:
    from moefuse.kernels.ascend import project

    if options.out or options.source_only:
        folder = options.out or Path(f"moefuse-{options.soc}")
        project.write_project(options.soc, folder)
        print(f"The operator project is in {folder}")
    if not options.source_only:
        print(f"Installed in {project.build_and_install(options.soc)}. Now run: moefuse check")
    return True


def _for_each_framework(command: str, options: argparse.Namespace, run: Callable[[str], bool]) -> bool:
    """Each gets a process of its own, as two frameworks cannot share an NPU in one."""
    if options.framework:
        _require(options.framework)
        return run(options.framework)
    if not (installed := [name for name in _FRAMEWORKS if find_spec(name)]):
        print("Neither torch nor MindSpore is installed. Install moefuse with its `torch` or `mindspore` extra.")
        return command == "info"
    sys.stdout.flush()
    children = (subprocess.run([sys.executable, "-m", "moefuse", command, "--framework", name]) for name in installed)
    return not [child for child in children if child.returncode]


def _print_facts(framework: str | None) -> bool:
    from . import info

    print(*(f"- {line}" for line in (info.FRAMEWORKS[framework] if framework else info.machine)()), sep="\n")
    return True


def _info(options: argparse.Namespace) -> bool:
    return (options.framework or _print_facts(None)) and _for_each_framework("info", options, _print_facts)


def _check(options: argparse.Namespace) -> bool:
    def run(framework: str) -> bool:
        from .check import routes, run_checks

        print()
        _print_facts(framework)
        print()
        return run_checks(routes.FRAMEWORKS[framework]())

    return (options.framework or _print_facts(None)) and _for_each_framework("check", options, run)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moefuse", description="Fused mixture-of-experts operators.")
    commands = parser.add_subparsers(required=True, metavar="command")

    def add(name: str, run: Callable[[argparse.Namespace], bool], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    add("demo", _demo, "run an MoE layer eagerly and as a GE graph, beside plain torch; fetches TorchAir if need be")
    info = add("info", _info, "print versions, CPU features, and the back end that each operator gets")
    check = add("check", _check, "run every operator on every back end present, against the reference")
    for command in (info, check):
        command.add_argument("--framework", choices=_FRAMEWORKS, help="print only this framework's part")
    build = add("build", _build, "build the Ascend operator package with CANN, and install it for this user")
    build.add_argument("--soc", choices=SOCS, required=True)
    build.add_argument("--source-only", action="store_true", help="only write the project, which needs no CANN")
    build.add_argument("--out", type=Path, metavar="DIR", help="where to write the project (default: ./moefuse-SOC)")
    add("install-torchair", _install_torchair, "fetch TorchAir for a machine without an NPU")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return 0 if options.run(options) else 1
    except (RuntimeError, OSError) as error:
        sys.exit(f"moefuse: {error}")
