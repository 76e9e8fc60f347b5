"""The default host backend: NumPy arrays, Numba kernels."""

from ruda_np_cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
