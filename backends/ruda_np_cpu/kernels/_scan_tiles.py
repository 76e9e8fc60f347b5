"""Work on C-ordered tiles with rows zero-padded to whole vectors, mostly for the chunked scans."""

import math
from typing import Any

from ruda_np.backend import Array, Backend, DType
from ruda_np_cpu.kernels._spans import put, take
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    add_product,
    exp,
    fetch_tile,
    inline,
    lane_numbers,
    lanes,
    like,
    new_total,
    parallel,
    routine,
    select,
    span_count,
    splat,
    vload,
    vstore,
    vsum,
)
from ruda_np_cpu.runtime.processor import VECTOR_BYTES
from ruda_np_cpu.threads import thread_count

# A decay this small is dropped before it turns subnormal, which many CPUs compute slowly.
_NEGLIGIBLE = 2.0**-60


def padded(size: int, dtype: DType) -> int:
    step = VECTOR_BYTES // dtype.itemsize
    return -(-size // step) * step


def wanted_parts(backend: Backend, heads: int) -> int:
    """How many parts of each head give every thread one. Cutting changes the order of sums."""
    return 1 if backend.is_exact else math.ceil(thread_count() / heads)


def column_parts(backend: Backend, heads: int, width: int, dtype: DType) -> tuple[int, int]:
    """Into how many parts, of what width, to cut each state."""
    part_width = padded(-(-width // wanted_parts(backend, heads)), dtype)
    return -(-width // part_width), part_width


def sum_parts(backend: Backend, parts: Array, axis: int) -> Array:
    """Add up a gradient of which several items each wrote a part, along `axis`."""
    leading, trailing = parts.shape[:axis], parts.shape[axis + 1 :]
    if parts.shape[axis] == 1:
        return parts.reshape(leading + trailing)
    count, size = math.prod(leading), math.prod(trailing)
    totals = backend.empty((count, size), parts.dtype)
    parts = parts.reshape(count, parts.shape[axis], size)
    _add_parts.run(count * span_count(size), parts.shape[1] * min(size, SPAN), parts, totals)
    return totals.reshape(leading + trailing)


@parallel
def _add_parts(start: int, stop: int, parts: Array, totals: Array) -> None:
    """[count, parts, size] → [count, size]. An item is a span of one total."""
    size = totals.shape[1]
    for item in range(start, stop):
        i, span = divmod(item, -(-size // SPAN))
        for j in range(span * SPAN, min((span + 1) * SPAN, size), lanes(totals)):
            total = take(parts[i, 0], j)
            for part in range(1, parts.shape[1]):
                total += take(parts[i, part], j)
            put(totals[i], j, total)


@routine
def clear(tile: Array) -> None:
    for i in range(tile.shape[0]):
        for j in range(0, tile.shape[1], lanes(tile)):
            vstore(tile, (i, j), splat(like(0, tile)))


@routine
def load_padded(tile: Array, source: Rows, row: int, first: int, width: int) -> None:
    """Fill the tile's first `width` columns from the source, and the rest with zeros."""
    for j in range(width - width % lanes(tile), tile.shape[1], lanes(tile)):
        for i in range(tile.shape[0]):
            vstore(tile, (i, j), splat(like(0, tile)))
    fetch_tile(source, row, tile[:, :width], first)


@routine
def copy_tile(out: Array, tile: Array) -> None:
    for i in range(tile.shape[0]):
        for j in range(0, tile.shape[1], lanes(tile)):
            vstore(out, (i, j), vload(tile, (i, j)))


@routine
def scale_rows(out: Array, tile: Array, factors: Array, constant: float) -> None:
    """out[i] = constant·factors[i]·tile[i]."""
    for i in range(tile.shape[0]):
        factor = factors[i] * like(constant, tile)
        for j in range(0, tile.shape[1], lanes(tile)):
            vstore(out, (i, j), vload(tile, (i, j)) * factor)


@inline
def row_dot(a: Array, b: Array, i: int) -> float:
    total = new_total(a)
    for j in range(0, a.shape[1], lanes(a)):
        total = add_product(total, vload(a, (i, j)), vload(b, (i, j)))
    return vsum(total)


@routine
def row_dots(out: Array, a: Array, b: Array) -> None:
    for i in range(a.shape[0]):
        out[i] = row_dot(a, b, i)


@routine
def tile_dot(a: Array, b: Array) -> float:
    total = new_total(a)
    for i in range(a.shape[0]):
        row = new_total(a)
        for j in range(0, a.shape[1], lanes(a)):
            row = add_product(row, vload(a, (i, j)), vload(b, (i, j)))
        total += row
    return vsum(total)


@inline
def decay_further(running: Any, decay: Any) -> Any:
    """The next in a running product of decays."""
    return select(running < _NEGLIGIBLE, 0, running) * decay


@routine
def fill_decays(mask: Array, cumulative: Array, g: Array) -> None:
    """The decays of the portable `HeadDecay`, as running products. Its `remaining` is mask[-1].

    `mask` has a row for each token, and is undefined above its diagonal. g is overwritten.
    """
    count, step = len(mask), lanes(g)
    for j in range(0, count, step):
        vstore(g, j, exp(vload(g, j, count - j)))
    for j in range(0, count, step):
        row, columns = splat(like(0, g)), lane_numbers(g) + j
        for i in range(j, count):
            row = select(columns == i, 1, decay_further(row, g[i]))
            vstore(mask, (i, j), row)
    running = like(1, g)
    for i in range(count):
        running = decay_further(running, g[i])
        cumulative[i] = running


@routine
def decay_gradient(
    dg: Array, mask: Array, cumulative: Array, remaining: Array, total: float
) -> None:
    """The portable `backward` plus `mask_backward`. `remaining` is overwritten."""
    step, running = lanes(dg), total
    for i in range(len(mask) - 1, -1, -1):
        running += cumulative[i]
        spanning = new_total(dg)
        for j in range(0, i, step):
            later_rows = vload(remaining, j, i - j) + vload(mask, (i, j), i - j)
            vstore(remaining, j, later_rows)
            spanning += later_rows
        dg[i] = running + vsum(spanning)
