"""The cuBLAS calls that the backend makes, on raw pointers and with cuBLAS's own conditions."""

import ctypes

import numpy as np

from ruda_np.backend import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.cuda.stand_in import real

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_GEMM_DEFAULT = -1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 77

_runtime = real.cupy.cuda.runtime
_DTYPES = {
    _runtime.CUDA_R_32F: FLOAT32,
    _runtime.CUDA_R_64F: FLOAT64,
    _runtime.CUDA_R_16F: FLOAT16,
    _runtime.CUDA_R_16BF: BFLOAT16,
}
# The compute type, the operands' and the result's, as the cuBLAS manual lists them.
_SUPPORTED = {
    (CUBLAS_COMPUTE_64F, FLOAT64, FLOAT64),
    (CUBLAS_COMPUTE_32F, FLOAT32, FLOAT32),
    (CUBLAS_COMPUTE_32F_FAST_TF32, FLOAT32, FLOAT32),
    *((CUBLAS_COMPUTE_32F, half, out) for half in (FLOAT16, BFLOAT16) for out in (half, FLOAT32)),
}


def create():
    return 1


def setMathMode(handle, mode):
    assert mode in (0, 16)


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    gemmStridedBatchedEx(
        handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta,
        C, Ctype, ldc, 0, 1, computeType, algo,
    )  # fmt: skip


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta,
    C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    assert Atype == Btype
    assert (computeType, _DTYPES[Atype], _DTYPES[Ctype]) in _SUPPORTED, (
        "CUBLAS_STATUS_NOT_SUPPORTED"
    )
    assert batchCount == 1 or strideC, "the results of a batch overlap"
    work = FLOAT64 if computeType == CUBLAS_COMPUTE_64F else FLOAT32
    a = _matrices(A, _DTYPES[Atype], transa, m, k, lda, strideA, batchCount).astype(work)
    b = _matrices(B, _DTYPES[Btype], transb, k, n, ldb, strideB, batchCount).astype(work)
    c = _matrices(C, _DTYPES[Ctype], CUBLAS_OP_N, m, n, ldc, strideC, batchCount)
    if computeType == CUBLAS_COMPUTE_32F_FAST_TF32:
        a, b = (((x.view(np.uint32) + 0x1000) >> 13 << 13).view(FLOAT32) for x in (a, b))
    alpha, beta = (memory(pointer, 1, work)[0] for pointer in (alpha, beta))
    with np.errstate(all="ignore"):
        c[...] = alpha * (a @ b) + (beta * c.astype(work) if beta else 0)


def memory(pointer, count, dtype):
    """So many elements at an address."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(
        (ctypes.c_char * size).from_address(pointer) if size else bytearray(), dtype
    )


def _matrices(pointer, dtype, operation, rows, columns, leading, stride, count):
    """[count, rows, columns], from matrices that are stored by columns."""
    if operation == CUBLAS_OP_T:
        return _matrices(pointer, dtype, CUBLAS_OP_N, columns, rows, leading, stride, count).mT
    assert min(rows, columns, count) > 0
    assert rows <= leading < 2**31, "CUBLAS_STATUS_INVALID_VALUE"
    assert stride >= 0
    flat = memory(pointer, (count - 1) * stride + (columns - 1) * leading + rows, dtype)
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    return np.ndarray((count, rows, columns), dtype, flat.view(np.uint8), strides=strides)
