"""The rotation of rotary position embeddings."""

from ruda_np.backend import Array, Backend, replaces
from ruda_np.backend.portable import rotary as portable
from ruda_np_cpu.kernels._spans import forward_is_tuned, put, take
from ruda_np_cpu.runtime import (
    Rows,
    fma,
    lanes,
    like,
    parallel,
    read,
    read_tile,
    row_of,
    scratch,
    target_tile,
    write_tile,
)


@parallel
def _rotate(
    start: int,
    stop: int,
    x: Rows,
    cos: Rows,
    sin: Rows,
    out: Rows,
    heads: int,
    sign: float,
    interleaved: bool,
) -> None:
    """An item is a token."""
    buffers, pairs = scratch((2, heads, x.width), x.dtype), cos.width
    unused = scratch((1, pairs), x.dtype)  # the tables need no widening
    for token in range(start, stop):
        cosines = read(cos, token % cos.count, row_of(unused, 0))
        sines = read(sin, token % cos.count, row_of(unused, 0))
        rows = read_tile(x, token * heads, buffers[0])
        ys = target_tile(out, token * heads, buffers[1])
        for head in range(heads):
            row, y = row_of(rows, head), row_of(ys, head)
            if interleaved:
                for j in range(pairs):
                    cosine, sine = cosines[j], sines[j] * like(sign, x)
                    y[2 * j] = row[2 * j] * cosine - row[2 * j + 1] * sine
                    y[2 * j + 1] = row[2 * j] * sine + row[2 * j + 1] * cosine
            else:
                for j in range(0, pairs, lanes(row)):
                    c, s = take(cosines, j), take(sines, j) * sign
                    a, b = take(row[:pairs], j), take(row[pairs : 2 * pairs], j)
                    put(y[:pairs], j, fma(a, c, -b * s))
                    put(y[pairs : 2 * pairs], j, fma(a, s, b * c))
            for j in range(2 * pairs, x.width, lanes(row)):
                put(y, j, take(row, j))
        write_tile(out, token * heads, ys)


@replaces(portable.rotate, when=forward_is_tuned)
def rotate(
    backend: Backend, x: Array, cos: Array, sin: Array, interleaved: bool, inverse: bool
) -> Array:
    y, (batch, length, heads, width) = backend.empty(x.shape, x.dtype), x.shape
    arrays = Rows(x), Rows(cos), Rows(sin), Rows(y)
    _rotate.run(
        batch * length, 2 * heads * width, *arrays, heads, -1.0 if inverse else 1.0, interleaved
    )
    return y
