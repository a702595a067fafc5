"""A CPU model of the Ascend C API, which runs the Ascend kernels' own source. model/ holds it."""

from .chips import CHIPS, Chip
from .launch import CoreCounts, SimulatorFault, prepare, run, workspace_size

__all__ = ["CHIPS", "Chip", "CoreCounts", "SimulatorFault", "prepare", "run", "workspace_size"]
