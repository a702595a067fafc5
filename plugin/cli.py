"""The `moefuse` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec


def _install_torchair() -> int:
    from moefuse.converters.torchair.install import has_torch_npu, install_torchair

    print("torch_npu is installed and brings TorchAir" if has_torch_npu() else f"TorchAir is in {install_torchair()}")
    return 0


def _demo() -> int:
    from moefuse.converters.torchair.install import has_torch_npu

    from .demo import run_demo

    if has_torch_npu():
        raise RuntimeError("the demo runs its GE graph on the host, which needs an environment without torch_npu")
    _install_torchair()
    return 0 if run_demo() else 1


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="moefuse", description="Fused mixture-of-experts operators.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, run, summary in (
        ("demo", _demo, "run an MoE layer eagerly and as a GE graph, beside plain torch; fetches TorchAir if need be"),
        ("install-torchair", _install_torchair, "fetch TorchAir for a machine without an NPU"),
    ):
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
    command = parser.parse_args(arguments)
    if find_spec("torch") is None:
        sys.exit("moefuse: this command needs torch. Install moefuse with its `torch` extra")
    try:
        return command.run()
    except RuntimeError as error:
        sys.exit(f"moefuse: {error}")
