"""The operators inside TorchAir's GE graphs.

Importing this module makes `torchair` importable, with or without an NPU, and registers the converters with it.
"""

from collections.abc import Callable
from typing import Any

import torch

import moefuse.torch  # noqa: F401  (defines the operators)
from moefuse.converters.torchair.install import has_torch_npu
from moefuse.converters.torchair.loader import load_torchair
from moefuse.converters.torchair.runner import record_graphs

__all__ = ["get_backend", "record_graphs"]

_torchair = load_torchair()

from moefuse.converters.torchair import lowering  # noqa: E402  (it imports TorchAir)

lowering.register_converters()


def get_backend(**options: Any) -> Callable[..., Any]:
    """A torch.compile backend: TorchAir on the NPU where there is one, else TorchAir with the host runner.

    The options are those of torchair.get_npu_backend, such as compiler_config.
    """
    if has_torch_npu() and not torch.get_device_module("npu").is_available():
        raise RuntimeError(
            "torch_npu is installed but finds no NPU. To run GE graphs on the host, "
            "use an environment without torch_npu and run: moefuse install-torchair"
        )
    backend = _torchair.get_npu_backend(**options)

    def moefuse_torchair(module: torch.fx.GraphModule, example_inputs: list[Any], **settings: Any) -> Any:
        lowering.refuse_data_dependent_splits(module.graph)
        return backend(module, example_inputs, **settings)

    return moefuse_torchair
