"""SciPy's BLAS, callable from kernels on 2-D float32 or float64 arrays."""

import functools
import os
import threading
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from ruda_np.backend import Array
from ruda_np_cpu.runtime.caching import external_symbol
from ruda_np_cpu.runtime.compiler import inline, intrinsic, strided_routine

_PLAIN, _TRANSPOSED = b"NT"


class _SingleThreadedBlas:
    """Holds BLAS to one thread while any kernel calls it, and then restores the user's setting."""

    def __init__(self) -> None:
        self._callers = 0
        self._settings: list[tuple[Any, int]] = []
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                found = ((library, library.get_num_threads()) for library in _libraries())
                self._settings = [setting for setting in found if setting[1] != 1]
                for library, _ in self._settings:
                    library.set_num_threads(1)
            self._callers += 1

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                for library, threads in self._settings:
                    library.set_num_threads(threads)

    def forget_callers(self) -> None:
        self._lock = threading.Lock()
        if self._callers:
            self._callers = 1
            self.__exit__()


SINGLE_THREADED_BLAS = _SingleThreadedBlas()
os.register_at_fork(after_in_child=SINGLE_THREADED_BLAS.forget_callers)


@functools.cache
def _libraries() -> list[Any]:
    """The BLAS that SciPy's wheel brings, or else every one that is loaded."""
    import scipy.linalg.cython_blas  # noqa: F401
    from threadpoolctl import ThreadpoolController

    loaded = ThreadpoolController().select(user_api="blas").lib_controllers
    folders = {"scipy.libs", "scipy"}
    return [each for each in loaded if folders & {*Path(each.filepath).parts[-3:-1]}] or loaded


def _blas_address(name: str) -> int:
    return extending.get_cython_function_address("scipy.linalg.cython_blas", name)


def _fortran_function(name: str) -> Any:
    """Calls s<name> or d<name>, by the dtype of its arrays, with every argument by reference."""

    def call(_typing: Any, *kinds: Any) -> Any:
        kinds = tuple(map(types.unliteral, kinds))
        dtype = next(kind.dtype for kind in kinds if isinstance(kind, types.Array))

        def reference(context: Any, builder: Any, kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            # A letter's code goes as an integer too: its first byte is the letter.
            wanted = dtype if isinstance(kind, types.Float) else types.intc
            return cgutils.alloca_once_value(builder, context.cast(builder, value, kind, wanted))

        def emit(context: Any, builder: Any, _signature: Any, packed: Any) -> None:
            values = zip(kinds, cgutils.unpack_tuple(builder, packed[0]), strict=True)
            pointers = [
                builder.bitcast(reference(context, builder, *pair), cgutils.voidptr_t)
                for pair in values
            ]
            symbol = external_symbol(_blas_address, ("s" if dtype == types.float32 else "d") + name)
            prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
            builder.call(
                cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers
            )

        return types.none(types.StarArgTuple.from_types(kinds)), emit

    return intrinsic(call)


_gemm = _fortran_function("gemm")


@inline
def _layout(matrix: Array) -> tuple[int, int]:
    """BLAS's flag and leading dimension for the transpose: BLAS is column-major."""
    rows, columns = matrix.shape
    row_step, column_step = (
        matrix.strides[0] // matrix.itemsize,
        matrix.strides[1] // matrix.itemsize,
    )
    if (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1):
        return _PLAIN, max(row_step if rows > 1 else columns, 1)
    return _TRANSPOSED, max(column_step if columns > 1 else rows, 1)


@strided_routine
def gemm(c: Array, a: Array, b: Array, alpha: float, beta: float) -> None:
    """c = alpha·a@b + beta·c. c has contiguous rows; a and b have contiguous rows or columns."""
    (a_flag, a_step), (b_flag, b_step), (_, c_step) = _layout(a), _layout(b), _layout(c)
    m, n, k = c.shape[0], c.shape[1], a.shape[1]
    _gemm(b_flag, a_flag, n, m, k, float(alpha), b, b_step, a, a_step, float(beta), c, c_step)
