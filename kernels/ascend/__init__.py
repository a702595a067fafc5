"""The Ascend C kernels: op_kernel/ runs on the device, and op_host/ holds their tiling."""

from .sources import KERNELS, SOCS, AscendKernel, entry_name, kernel_sources, operators_on

__all__ = ["KERNELS", "SOCS", "AscendKernel", "entry_name", "kernel_sources", "operators_on"]
