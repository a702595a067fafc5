"""The Numba side of the kernels: which thread does which block, and in what order. It suits every target."""
