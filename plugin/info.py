"""`moefuse info`: versions, the CPU's features, and which back end each operator gets."""

import platform
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from moefuse.graph_ops import OPERATORS
from moefuse.kernels.ascend import package
from moefuse.kernels.ascend.project import missing_tools
from moefuse.kernels.cpu.targets import current_target, host_description, supported_targets

_DISTRIBUTIONS = ("moefuse", "numpy", "numba", "llvmlite", "torch", "torch_npu", "mindspore", "transformers")


def _version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "absent"


def _on_npu(what: str, device_name: str, fallback: str) -> Iterator[str]:
    by_reason = defaultdict(list)
    for operator in OPERATORS:
        by_reason[package.why_no_kernel(operator, device_name)].append(operator.name)
    for reason, names in by_reason.items():
        which = "every operator" if len(by_reason) == 1 else ", ".join(names)
        yield f"{what} on the {device_name}, {which}: {f'{fallback}, as {reason}' if reason else 'the Ascend kernels'}"


def _torch() -> Iterator[str]:
    import torch

    from moefuse.converters.torchair.install import has_torch_npu, torchair_folder

    yield f"torch on the CPU, every operator: the tuned kernels, on {torch.get_num_threads()} threads"
    device = torch.accelerator.current_accelerator(check_available=True)
    if device and device.type == "npu":
        yield from _on_npu("torch", torch.get_device_module().get_device_name(), "the portable fallback")
    elif device:
        yield f"torch on {device.type}, every operator: the portable fallback, as moefuse has no kernels for it"
    fetched = "the host runner" if torchair_folder().exists() else "absent. Run: moefuse install-torchair"
    yield f"TorchAir: {'from torch_npu' if has_torch_npu() else fetched}"


def _mindspore() -> Iterator[str]:
    from moefuse.mindspore.lowering import ascend_name, on_ascend

    if on_ascend():
        yield from _on_npu("MindSpore", ascend_name(), "refused")
    else:
        yield "MindSpore on the CPU, every operator: the tuned kernels"


def machine() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield ", ".join(f"{name} {_version(name)}" for name in _DISTRIBUTIONS)
    yield f"CPU: {host_description()}"
    yield f"CPU kernels: {current_target().name}, of {', '.join(supported_targets())}"
    soc = package.installed_soc()
    yield f"Operator package: {(package.why_unusable(soc) or f'installed for the {soc}') if soc else 'absent'}"
    yield f"`moefuse build` lacks: {'; '.join(missing_tools()) or 'nothing'}"


FRAMEWORKS = {"torch": _torch, "mindspore": _mindspore}
