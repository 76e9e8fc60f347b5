"""Fetching the memory that later work will need: at once, or spread through a product.

One head's rows lie too far apart for the processor to fetch them ahead by itself. And few requests
can be open at once, so a burst of prefetches waits almost as long as the loads would.
"""

from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.core import cgutils

from ruda_np.backend import Array
from ruda_np_cpu.runtime import Rows, inline, lanes, product, routine
from ruda_np_cpu.runtime.compiler import intrinsic, strided_routine
from ruda_np_cpu.runtime.memory import make_array
from ruda_np_cpu.runtime.processor import VECTOR_BYTES
from ruda_np_cpu.runtime.rows import stored
from ruda_np_cpu.runtime.tiles import WIDE_HEIGHT, WIDE_VECTORS
from ruda_np_cpu.runtime.vectors import prefetch

Wanted: TypeAlias = tuple[Array, ...]
"""Results of `bytes_of` and `tile_bytes`."""

_CACHE_LINE = 64
_BAND = WIDE_VECTORS * WIDE_HEIGHT  # 12 or 24, which the lower tiles divide too


def prefetcher(ahead: int = 0) -> Any:
    """An intrinsic `(array, i)` that asks for the memory `ahead` bytes past element i."""

    def fetch(_typing: Any, array: Any, i: Any) -> Any:
        return types.none(array, types.intp), emit

    def emit(context: Any, builder: Any, signature: Any, raws: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, raws[0]).data
        at = builder.gep(data, [raws[1]])
        prefetch(builder, cgutils.pointer_add(builder, at, ahead) if ahead else at)

    return intrinsic(fetch)


prefetch_element = prefetcher()
"""Start loading an element into the cache. It may lie outside the array."""


@intrinsic
def _fetch_line(_typing: Any, tile: Any, i: Any, j: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, raws: Any) -> None:
        array = context.make_array(tile)(context, builder, raws[0])
        pointer = cgutils.get_item_pointer(context, builder, tile, array, raws[1:])
        prefetch(builder, pointer, level=2)

    return types.none(tile, types.intp, types.intp), emit


@inline
def bytes_of(source: Rows, row: int, count: int) -> Array:
    """Rows to be fetched, which need not exist."""
    size = source.width * (2 if source.storage else VECTOR_BYTES // lanes(source))
    return stored(source, row, 0, (count, size), np.uint8)


@intrinsic
def tile_bytes(_typing: Any, tile: Any, first: Any, count: Any) -> Any:
    """The same for rows of a C-ordered array."""
    kind = types.Array(types.uint8, 2, "A")

    def emit(context: Any, builder: Any, _signature: Any, raws: Any) -> Any:
        array = context.make_array(tile)(context, builder, raws[0])
        size = builder.extract_value(array.strides, 0)
        data = cgutils.pointer_add(builder, array.data, builder.mul(raws[1], size))
        return make_array(context, builder, kind, data, [raws[2], size], None)

    return kind(tile, types.intp, types.intp), emit


@inline
def _fetch_row(tile: Array, i: int) -> None:
    for j in range(0, tile.shape[1], _CACHE_LINE):
        _fetch_line(tile, i, j)
    _fetch_line(tile, i, tile.shape[1] - 1)  # a row may start within a line


@routine
def prefetch_rows(source: Rows, row: int, count: int) -> None:
    """Start to fetch rows, which need not exist."""
    tile = bytes_of(source, row, count)
    for i in range(count):
        _fetch_row(tile, i)


@strided_routine
def fetching_product(c: Array, a: Array, b: Array, beta: float, wanted: Wanted) -> None:
    """c = a@b + beta·c in bands of rows, with a share of the `wanted` bytes fetched before each."""
    bands = -(-len(c) // _BAND)
    for band in range(bands):
        for tile in wanted:
            for i in range(band, len(tile), bands):
                _fetch_row(tile, i)
        rows = slice(band * _BAND, (band + 1) * _BAND)
        product(c[rows], a[rows], b, 1.0, beta)
