"""Imports TorchAir: torch_npu's own where that is installed, else the fetched one, with the host runner under it."""

import enum
import importlib
import importlib.util
import signal
import sys
from types import ModuleType
from typing import Any

from moefuse.graph_ops import OPERATORS
from moefuse.kernels.cpu.disk_cache import require_private

from .install import has_torch_npu, torchair_folder
from .nodes import NODES
from .runner import HostGraph

_NATIVE = "torchair.core._torchair"
_TORCH_DATA_TYPES = (
    "BOOL UINT8 INT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 BF16 FLOAT16 FLOAT32 FLOAT64 COMPLEX64 COMPLEX128"
)


def _registered_ir(ge_type: str) -> tuple[str, list[Any], list[Any], list[Any]]:
    known = ge_type in NODES or any(operator.ge_type == ge_type for operator in OPERATORS)
    return "SUCCESS" if known else "ERROR", [], [], []


def _no_export(*_: Any) -> None:
    raise RuntimeError("writing an .air file needs CANN; the host runner can only execute a graph")


def _native_stand_in() -> ModuleType:
    """Replaces the one module of TorchAir that links CANN."""
    module = ModuleType(_NATIVE)
    vars(module).update(
        TorchNpuGraphBase=HostGraph,
        TorchDataType=enum.Enum("TorchDataType", _TORCH_DATA_TYPES),
        InitializeGraphEngine=lambda options: None,
        FinalizeGraphEngine=lambda: None,
        SetDebugLogPath=lambda path: None,
        check_cann_compat=lambda *_: "",
        get_registered_ir_def=_registered_ir,
        export=_no_export,
    )
    return module


def _load_fetched() -> ModuleType:
    source = torchair_folder() / "__init__.py"
    spec = importlib.util.spec_from_file_location("torchair", source)
    if not source.exists() or spec is None or spec.loader is None:
        raise ImportError("TorchAir is not installed for this torch. Run: moefuse install-torchair")
    require_private(torchair_folder().parent)
    # TorchAir installs handlers that swallow these signals.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    sys.modules[_NATIVE] = _native_stand_in()
    sys.modules["torchair"] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        for name in [name for name in sys.modules if name.partition(".")[0] == "torchair"]:
            del sys.modules[name]
        raise
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
    return module


def load_torchair() -> Any:
    if has_torch_npu():
        importlib.import_module("torch_npu")  # which makes `torchair` importable
    elif "torchair" not in sys.modules:
        return _load_fetched()
    return importlib.import_module("torchair")
