"""Launches rotary.cu."""

import cupy

from ruda_np.backend import FLOAT32, Array, Backend
from ruda_np.backend.portable import rotary as portable
from ruda_np_cuda.launch import ceil_div, launcher, vector_length
from ruda_np_cuda.operands import with_dense_rows
from ruda_np_cuda.self_check import Draw, Family

_THREADS = 256


def _example(backend: Backend, draw: Draw) -> list[Array]:
    x, cos, sin = draw(2, 3, 2, 24), draw(1, 3, 8, dtype=FLOAT32), draw(1, 3, 8, dtype=FLOAT32)
    return [portable.rotate(backend, x, cos, sin, flag, flag) for flag in (False, True)]


family = Family(_example)


@family.replaces(portable.rotate)
def rotate(
    backend: Backend, x: Array, cos: Array, sin: Array, interleaved: bool, inverse: bool
) -> Array:
    (batches, tokens, heads, size), pairs = x.shape, cos.shape[-1]
    x, y = with_dense_rows(x), cupy.empty(x.shape, x.dtype)
    cos, sin = (
        cupy.broadcast_to(with_dense_rows(table)[:, :, None], (batches, tokens, 1, pairs))
        for table in (cos, sin)
    )
    vector = vector_length(x, cos, sin)
    launcher("rotary.cu", "rotate", Stored=x.dtype, VECTOR=vector)(
        ceil_div(x.size, vector * _THREADS),
        _THREADS,
        x=x,
        cos=cos,
        sin=sin,
        batches=batches,
        tokens=tokens,
        heads=heads,
        size=size,
        pairs=pairs,
        interleaved=interleaved,
        sign=-1 if inverse else 1,
        y=y,
    )
    return y
