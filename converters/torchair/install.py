"""Fetches TorchAir for a machine without CANN.

TorchAir ships only inside the torch_npu wheel. Installed the usual way, that wheel makes `import torch` load CANN,
and fail. So its TorchAir folder is kept apart from the environment.
"""

import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from moefuse.kernels.cpu.disk_cache import data_folder, make_private


def has_torch_npu() -> bool:
    return "torch_npu" in sys.modules or find_spec("torch_npu") is not None


def torch_release() -> str:
    return version("torch").split("+")[0]


def torchair_folder() -> Path:
    return data_folder() / f"torch-{torch_release()}" / "torchair"


def install_torchair() -> Path:
    """Does nothing if it is there already."""
    folder = torchair_folder()
    if folder.exists():
        return folder
    make_private(folder.parent)
    with tempfile.TemporaryDirectory(dir=folder.parent) as unpacked:
        wheel = f"torch_npu=={torch_release()}.*"
        options = ["--no-deps", "--only-binary", ":all:", "--no-compile", "--target", unpacked]
        pip = subprocess.run([sys.executable, "-m", "pip", "install", *options, wheel], capture_output=True, text=True)
        if pip.returncode:
            raise RuntimeError(f"pip could not fetch {wheel}, which holds TorchAir for this torch:\n{pip.stderr}")
        try:
            Path(unpacked, "torch_npu", "dynamo", "torchair").rename(folder)
        except OSError:
            if not folder.exists():  # else another process was faster
                raise
    return folder
