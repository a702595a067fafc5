"""Lowers the operators into TorchAir's GE graphs, and runs those graphs where there is no NPU."""
