"""The backend itself. Small work stays with NumPy, and Numba is imported only for the rest."""

import functools
import importlib
import math
from collections.abc import Collection, Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ruda_np.backend import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Array,
    Backend,
    DType,
    HostBackend,
    is_float,
    is_half,
)
from ruda_np.backend.findings import Finding
from ruda_np.common.exact_math import ExactNumPy
from ruda_np_cpu.buffers import BUFFERS, MIN_POOLED_BYTES

_MIN_COPIED = 1 << 15
_MIN_CONVERTED = 1 << 12
_MIN_MULTIPLY_ADDS = 1 << 18  # OpenBLAS starts its own threads above this
_MIN_HALF_MULTIPLY_ADDS = 1 << 14
_MIN_FOR_ONE_ROW = {FLOAT32: 1 << 16, BFLOAT16: 1 << 12, FLOAT16: 1 << 12}


@functools.cache
def _compiled(name: str) -> ModuleType:
    return importlib.import_module(f"ruda_np_cpu.{name}")


class CpuBackend(HostBackend):
    name = "cpu"
    tuned_package = "ruda_np_cpu.kernels"

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        if (count := math.prod(shape)) < MIN_POOLED_BYTES // 16:  # small in any dtype
            return np.empty(shape, dtype)
        count, dtype = int(count), np.dtype(dtype)
        if count * dtype.itemsize < MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        return BUFFERS.take(count, dtype).reshape(shape)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Array:
        if math.prod(shape) * np.dtype(dtype).itemsize < MIN_POOLED_BYTES:
            return np.zeros(shape, dtype)
        array = self.empty(shape, dtype)
        array.view(np.uint8).fill(0)
        return array

    def cast(self, array: Array, dtype: DType) -> Array:
        if array.dtype == dtype:
            return array
        return array.astype(dtype) if array.size < _MIN_CONVERTED else self.copy(array, dtype)

    def copy(self, array: Array, dtype: DType | None = None) -> Array:
        result = self.empty(array.shape, array.dtype if dtype is None else dtype)
        least = _MIN_COPIED if result.dtype == array.dtype else _MIN_CONVERTED
        if array.size >= least and _is_single_or_half(array) and _is_single_or_half(result):
            _compiled("copying").copy_into(result, array)
        else:
            result[...] = array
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
        if out is None and dtype is None and b.ndim == 2 and a.shape == (1, len(b)):
            # A decoded token takes hundreds of these, for which the choices below are too slow.
            least = _MIN_FOR_ONE_ROW.get(a.dtype) if a.dtype is b.dtype else None
            if least and b.size >= least and b.flags.f_contiguous:
                return _compiled("matmul.few_rows").times_row(a, b)
            if least and b.size < least and a.dtype is FLOAT32:
                return a @ b
        work = max(a.size * b.shape[-1], b.size * a.shape[-2]) if a.size and b.size else 0
        least = _MIN_HALF_MULTIPLY_ADDS if is_half(a.dtype) else _MIN_MULTIPLY_ADDS
        if work >= least and is_float(a.dtype) and is_float(b.dtype):
            return _compiled("matmul").matmul(self, a, b, dtype, out, accumulate)
        if out is None and dtype is None and a.dtype == b.dtype and not is_half(a.dtype):
            return a @ b
        return super().matmul(a, b, dtype=dtype, out=out, accumulate=accumulate)

    def exact_form(self) -> Backend:
        return self._exact_form

    @functools.cached_property
    def _exact_form(self) -> Backend:
        return ExactCpuBackend()

    def examine(self) -> Iterable[Finding]:
        return _compiled("health").examine()

    def describe(self, dtype: DType) -> str:
        return _compiled("health").describe(dtype)


class ExactCpuBackend(CpuBackend):
    """It leaves nothing to BLAS or to NumPy's own exp, and kernels ask it before they cut a sum."""

    is_exact = True
    xp: Any = ExactNumPy()

    def matmul(
        self,
        a: Array,
        b: Array,
        *,
        dtype: DType | None = None,
        out: Array | None = None,
        accumulate: bool = False,
    ) -> Array:
        if a.size and b.size and is_float(a.dtype) and is_float(b.dtype):
            return _compiled("matmul").matmul(self, a, b, dtype, out, accumulate)
        return HostBackend.matmul(self, a, b, dtype=dtype, out=out, accumulate=accumulate)

    def exact_form(self) -> Backend:
        return self

    def same_bits_on(self, dtypes: Collection[DType]) -> str:
        return _compiled("health").same_bits_on(dtypes)


def _is_single_or_half(array: Array) -> bool:
    return is_float(array.dtype) and array.dtype != FLOAT64
