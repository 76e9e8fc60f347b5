"""The backend for NVIDIA GPUs: CuPy arrays, cuBLAS products and CUDA C++ kernels."""

from ruda_np_cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
