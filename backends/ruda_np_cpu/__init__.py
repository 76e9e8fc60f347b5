"""The default host backend: NumPy arrays, Numba kernels."""

from ruda_np.backend import ReferenceBackend


class CpuBackend(ReferenceBackend):
    name = "cpu"
    tuned_package = "ruda_np_cpu.kernels"
