"""The constants of stretches.cuh."""

from ruda_np.backend import DType
from ruda_np_cuda.launch import VECTOR_BYTES

THREADS = 256
STRETCH = 8192


def vector_for(*dtypes: DType) -> int:
    """The widest arrays move in whole vectors, so that a warp leaves no gaps in any."""
    return VECTOR_BYTES // max(dtype.itemsize for dtype in dtypes)
