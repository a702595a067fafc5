"""The operator package that `moefuse build` has installed for this user, and whether it can serve a call."""

import hashlib
import os
import shlex
import shutil
import tempfile
from functools import cache
from pathlib import Path

from moefuse import graph_ops
from moefuse.graph_ops import Operator
from moefuse.kernels.cpu.disk_cache import data_folder, make_private, require_private

from .sources import KERNELS, SOCS, kernel_sources

VENDOR = "moefuse"
_SEARCH_PATH = "ASCEND_CUSTOM_OPP_PATH"
_STAMP = "moefuse.stamp"


def folder() -> Path:
    return data_folder() / "vendors" / VENDOR


def soc_of(device_name: str) -> str | None:
    """From a name such as Ascend910B3. The first generation's plain Ascend910B is another chip."""
    return next((soc for soc in SOCS if device_name.lower().startswith(soc) and device_name != "Ascend910B"), None)


@cache
def _stamp(soc: str) -> str:
    """A package built from other definitions could take other arguments, and corrupt memory."""
    definitions = [path.read_text() for path in sorted(Path(graph_ops.__file__).parent.rglob("*.py"))]
    return f"{soc} {hashlib.sha256(repr((definitions, kernel_sources(soc))).encode()).hexdigest()}"


def install(built: Path, soc: str) -> Path:
    """Replaces an earlier package only once the new one is whole."""
    target = folder()
    make_private(target.parent)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        new = Path(shutil.copytree(built, Path(scratch, "new"), symlinks=True))
        (new / _STAMP).write_text(_stamp(soc))
        script = new / "bin" / "set_env.bash"  # the installer's names the folder that it was staged in
        script.unlink()
        script.write_text(f'export {_SEARCH_PATH}={shlex.quote(str(target))}":${{{_SEARCH_PATH}}}"\n')
        if target.exists():
            target.rename(Path(scratch, "old"))
        new.rename(target)
    return target


def installed_soc() -> str | None:
    stamp = folder() / _STAMP
    return stamp.read_text().split()[0] if stamp.exists() else None


def why_unusable(soc: str) -> str | None:
    if installed_soc() is None:
        return "moefuse's operator package is not installed"
    if installed_soc() != soc:
        return f"the installed operator package is for the {installed_soc()}"
    if (folder() / _STAMP).read_text() != _stamp(soc):
        return "the installed operator package was built by another version of moefuse"
    return None


def why_no_kernel(operator: Operator, device_name: str) -> str | None:
    """With the command that helps, if one does."""
    soc = soc_of(device_name)
    if soc is None:
        return f"moefuse has kernels for the {' and the '.join(SOCS)}, not for the {device_name}"
    if soc not in KERNELS[operator.name].socs:
        return f"the {soc} lacks this operator's formats"
    reason = why_unusable(soc)
    return reason and f"{reason}. Run: moefuse build --soc {soc}"


def require(operator: Operator, device_name: str) -> None:
    """For graphs, which have no fallback."""
    if reason := why_no_kernel(operator, device_name):
        raise RuntimeError(f"{operator.name} cannot be compiled into an Ascend graph: {reason}")


def announce() -> None:
    """CANN reads its search path when it first needs an operator, so this runs when moefuse is imported."""
    known = os.environ.get(_SEARCH_PATH, "")
    if installed_soc() and str(folder()) not in known.split(os.pathsep):
        require_private(folder().parent)
        os.environ[_SEARCH_PATH] = os.pathsep.join(filter(None, (str(folder()), known)))
