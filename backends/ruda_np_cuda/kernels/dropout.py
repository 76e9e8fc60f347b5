"""Launches dropout.cu."""

from typing import NamedTuple

import cupy

from ruda_np.backend import Array, Backend
from ruda_np.backend.portable import dropout as portable
from ruda_np_cuda.launch import ceil_div, launcher, vector_length
from ruda_np_cuda.operands import with_dense_rows
from ruda_np_cuda.self_check import Draw, Family

_THREADS = 256


class Dropout(NamedTuple):
    """As the kernels' struct."""

    seed: int
    threshold: int
    start: int
    gain: float

    @classmethod
    def of(cls, p: float, seed: int, start: int) -> "Dropout":
        return cls(seed % 2**64, int(portable.threshold_of(p)), start, 1 / (1 - p))


def _example(backend: Backend, draw: Draw) -> list[Array]:
    return [portable.drop(backend, draw(3, 40), 0.3, 5, 7, 50)]


family = Family(_example)


@family.replaces(portable.drop)
def drop(backend: Backend, x: Array, p: float, seed: int, start: int, pitch: int) -> Array:
    y, x = cupy.empty(x.shape, x.dtype), with_dense_rows(x)
    if pitch == x.shape[1] and pitch % 8 and x.flags.c_contiguous:
        x = x.reshape(1, x.size)  # one long row may move in vectors where the short ones cannot
    vector, (rows, width) = vector_length(x), x.shape
    launcher("dropout.cu", "drop", Stored=x.dtype, VECTOR=vector)(
        ceil_div(x.size, vector * _THREADS),
        _THREADS,
        x=x,
        rows=rows,
        width=width,
        pitch=pitch,
        dropout=Dropout.of(p, seed, start),
        y=y,
    )
    return y
