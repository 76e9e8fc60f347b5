"""The backend protocol on CuPy. Modules that import CuPy are loaded once it is known to work."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ruda_np.backend import Array, Backend, DType, DTypeLike, HostArray, HostBackend, as_dtype
from ruda_np.backend.dlpack import CUDA_DEVICE_TYPES
from ruda_np.backend.findings import Finding
from ruda_np.backend.portable.elementwise import copy_into
from ruda_np.backend.transport import MpiTransport, Transport, local_rank
from ruda_np.common.memory import MemoryLimit
from ruda_np_cuda.findings import examine
from ruda_np_cuda.requirements import working_cupy
from ruda_np_cuda.self_check import check_products

_AMPERE = 80  # the first compute capability with bfloat16 and asynchronous copies
_FEW_ELEMENTS = 4096  # which CuPy copies sooner than one of our kernels could be chosen


class CudaBackend(Backend):
    """One GPU for each process. All work is queued on CuPy's current stream.

    CUDA's current device belongs to a thread, starts as device 0, and can be changed by any
    library. So each way in, by finding an array's backend or by making an array, selects the GPU.
    """

    name = "cuda"
    device = "cuda"
    product_multiple = 8  # the tensor cores read rows in pieces of 16 bytes

    allow_tf32: bool
    """Let float32 products round their operands to 10 bits. Off, unless CUPY_TF32=1."""

    def __init__(self) -> None:
        self.xp = cupy = working_cupy()
        self._array_type = cupy.ndarray
        from ruda_np_cuda.products import Products

        if rank := local_rank():  # the first rank keeps the device that the program may have chosen
            cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
        self.gpu = cupy.cuda.Device()
        is_recent = int(self.gpu.compute_capability) >= _AMPERE
        self.tuned_package = "ruda_np_cuda.kernels" if is_recent else None
        self.allow_tf32 = os.environ.get("CUPY_TF32", "0") not in ("", "0")
        self._products = Products(has_bfloat16=is_recent)
        self._peak_bytes = 0
        check_products(self)

    def owns(self, array: object) -> bool:
        if is_own := isinstance(array, self._array_type):
            self.gpu.use()
        return is_own

    def asarray(self, data: Any, dtype: DTypeLike | None = None) -> Array:
        self.gpu.use()  # to which CuPy also copies an array of another GPU
        if not isinstance(data, self._array_type):
            locate = getattr(data, "__dlpack_device__", None)
            if locate and locate()[0] in CUDA_DEVICE_TYPES:
                # PyTorch exports no tensor that requires a gradient.
                data = self.xp.from_dlpack(data.detach() if hasattr(data, "detach") else data)
            else:
                data = HostBackend().asarray(data, dtype)
        return self.xp.asarray(data, None if dtype is None else as_dtype(dtype))

    def to_host(self, array: Array) -> HostArray:
        return np.asarray(self.xp.asnumpy(array))

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        self.gpu.use()
        return self.xp.empty(tuple(shape), dtype)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        self.gpu.use()
        return self.xp.zeros(tuple(shape), dtype)

    def cast(self, array: Array, dtype: DType) -> Array:
        if array.dtype == dtype:
            return array
        return self.copy(array, dtype) if array.flags.c_contiguous else array.astype(dtype)

    def copy(self, array: Array, dtype: DType | None = None) -> Array:
        dtype = array.dtype if dtype is None else dtype
        if array.size < _FEW_ELEMENTS:
            return array.astype(dtype, order="C")
        result = self.empty(array.shape, dtype)
        copy_into(self, result, array)  # both of its forms on a GPU convert
        return result

    def matmul(
        self,
        a: Array,
        b: Array,
        *,
        dtype: DType | None = None,
        out: Array | None = None,
        accumulate: bool = False,
    ) -> Array:
        if out is None:
            batch = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            shape = (*batch, a.shape[-2], b.shape[-1])
            out, accumulate = self.empty(shape, a.dtype if dtype is None else dtype), False
        self._products.multiply(a, b, out, accumulate=accumulate, tf32=self.allow_tf32)
        return out

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def peak_memory_bytes(self) -> int:
        self.gpu.use()
        # The pool keeps what is freed, so its size only falls when someone empties it.
        self._peak_bytes = max(self._peak_bytes, self.xp.get_default_memory_pool().total_bytes())
        return self._peak_bytes

    def _memory_limits(self) -> Iterable[MemoryLimit]:
        self.gpu.use()
        if limit := self.xp.get_default_memory_pool().get_limit():
            yield MemoryLimit(limit, "CuPy's memory pool is limited to", None)
        # The parts of a GPU that MIG has divided have one address, and each its own memory.
        pool = f"{self.gpu.pci_bus_id} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
        yield MemoryLimit(self.gpu.mem_info[1], f"GPU {self.gpu.id} has", pool)

    def examine(self) -> Iterable[Finding]:
        return examine(self.xp, has_kernels=bool(self.tuned_package), allow_tf32=self.allow_tf32)

    def make_transport(self, host: MpiTransport) -> Transport:
        from ruda_np_cuda.collectives import choose_transport

        return choose_transport(self, host)
