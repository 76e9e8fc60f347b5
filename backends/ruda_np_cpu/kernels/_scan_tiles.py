"""Pieces of the chunked scans, on C-ordered tiles with rows zero-padded to whole vectors."""

import math
from typing import NamedTuple

import numpy as np

from ruda_np.backend import Array, DType, HostArray
from ruda_np_cpu.runtime import (
    Rows,
    exp,
    fetch_tile,
    inline,
    lane_numbers,
    lanes,
    like,
    routine,
    select,
    splat,
    vload,
    vstore,
    vsum,
)
from ruda_np_cpu.runtime.vectors import VECTOR_BYTES
from ruda_np_cpu.threads import thread_count

# A decay this small is dropped before it turns subnormal, which many CPUs compute slowly.
_NEGLIGIBLE = 2.0**-80


def padded(size: int, dtype: DType) -> int:
    step = VECTOR_BYTES // dtype.itemsize
    return -(-size // step) * step


def column_parts(heads: int, width: int, dtype: DType) -> tuple[int, int]:
    """Into how many parts, of what width, to cut each state so that every thread has one."""
    part_width = padded(-(-width // math.ceil(thread_count() / heads)), dtype)
    return -(-width // part_width), part_width


class Sequences(NamedTuple):
    """Where each sequence starts among all B·T tokens, and among the saved states."""

    first_token: HostArray
    first_saved: HostArray

    @classmethod
    def of(
        cls, batch: int, tokens: int, boundaries: HostArray | None, saved_every: int
    ) -> "Sequences":
        if boundaries is None:
            numbers = np.arange(batch + 1)
            return cls(numbers * tokens, numbers * -(-tokens // saved_every))
        counts = -(-np.diff(boundaries, prepend=0) // saved_every)
        return cls(boundaries, np.cumsum(counts))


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
    total = splat(like(0, a))
    for j in range(0, a.shape[1], lanes(a)):
        total += vload(a, (i, j)) * vload(b, (i, j))
    return vsum(total)


@routine
def row_dots(out: Array, a: Array, b: Array) -> None:
    for i in range(a.shape[0]):
        out[i] = row_dot(a, b, i)


@routine
def tile_dot(a: Array, b: Array) -> float:
    total = splat(like(0, a))
    for i in range(a.shape[0]):
        row = splat(like(0, a))
        for j in range(0, a.shape[1], lanes(a)):
            row += vload(a, (i, j)) * vload(b, (i, j))
        total += row
    return vsum(total)


@routine
def fill_decays(between: Array, so_far: Array, g: Array) -> None:
    """The decays of the portable `Decays`, as running products. Its `to_end` is between[-1].

    `between` has a row for each token, and is undefined above its diagonal. g is overwritten.
    """
    count, step = len(between), lanes(g)
    for j in range(0, count, step):
        vstore(g, j, exp(vload(g, j, count - j)))
    for j in range(0, count, step):
        row, columns = splat(like(0, g)), lane_numbers(g) + j
        for i in range(j, count):
            row = select(columns == i, 1, select(row < _NEGLIGIBLE, 0, row) * g[i])
            vstore(between, (i, j), row)
    running = like(1, g)
    for i in range(count):
        running = select(running < _NEGLIGIBLE, like(0, g), running) * g[i]
        so_far[i] = running


@routine
def decay_gradient(dg: Array, between: Array, so_far: Array, to_end: Array, whole: float) -> None:
    """As the portable `Decays.backward`. `to_end` is overwritten."""
    step, running = lanes(dg), whole
    for i in range(len(between) - 1, -1, -1):
        running += so_far[i]
        spanning = splat(like(0, dg))
        for j in range(0, i, step):
            later_rows = vload(to_end, j, i - j) + vload(between, (i, j), i - j)
            vstore(to_end, j, later_rows)
            spanning += later_rows
        dg[i] = running + vsum(spanning)
