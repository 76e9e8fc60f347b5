"""Bring arrays into the layouts that kernels read, copying only those that are not."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np

from ruda_np.backend import Array, DType, HostArray, Shape
from ruda_np_cuda.launch import has_dense_rows, is_aligned


def dense(array: Array | None, dtype: DType | None = None) -> Array:
    """In C order. None stays None, here and below."""
    if array is None or (array.flags.c_contiguous and (dtype is None or dtype == array.dtype)):
        return array
    return array.astype(array.dtype if dtype is None else dtype, order="C")


def with_dense_rows(array: Array | None) -> Array:
    return array if array is None or has_dense_rows(array) else array.copy()


def aligned(array: Array, elements: int) -> Array:
    """With rows that move in vectors of so many elements. Their length must allow it."""
    return array if is_aligned(array, elements) else array.copy()


def empty_heads(like: Array, dtype: DType, shape: tuple[int, ...] | None = None) -> Array:
    """[B, H, T, ...], in token-major memory if `like` is, so that heads merge without a copy."""
    batch, heads, tokens, *rest = shape or like.shape
    if like.strides[1] < like.strides[2]:
        return cupy.empty((batch, tokens, heads, *rest), dtype).swapaxes(1, 2)
    return cupy.empty((batch, heads, tokens, *rest), dtype)


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In bytes, for each array; 0 for one that is broadcast along it."""


def merged_axes(whole: Shape, layouts: Sequence[tuple[Shape, Shape]]) -> list[Axis]:
    """The axes of `whole` that are longer than 1, merged where every array allows it.

    The arrays are given by their shapes and strides, and broadcast to `whole`.
    """
    axes: list[Axis] = []
    for axis in range(-len(whole), 0):
        if (size := whole[axis]) == 1:
            continue
        steps = tuple(
            strides[axis] if len(shape) >= -axis and shape[axis] > 1 else 0
            for shape, strides in layouts
        )
        if axes and axes[-1].strides == tuple(size * step for step in steps):
            size *= axes.pop().size
        axes.append(Axis(size, steps))
    return axes


class Spans(NamedTuple):
    """Tables of the kernels' `Span`: batch row, start, length, sequence and first piece."""

    sequences: Array
    pieces: Array


def spans(batch: int, boundaries: HostArray, piece_length: int, *, fewest: int = 0) -> Spans:
    """Cut each batch row at the boundaries, and each sequence into at least `fewest` pieces."""
    stream = cupy.cuda.get_current_stream().ptr  # no other stream waits for the tables' upload
    return _spans(batch, boundaries.astype(np.int64).tobytes(), piece_length, fewest, stream)


@functools.lru_cache(maxsize=32)  # every layer of a model asks for the same tables
def _spans(batch: int, boundaries: bytes, piece_length: int, fewest: int, _stream: int) -> Spans:
    edges = np.frombuffer(boundaries, np.int64)
    if edges[-1] > np.iinfo(np.int32).max:
        raise ValueError(f"a row has {edges[-1]} tokens, expected fewer than 2^31 on a GPU")
    rows = np.repeat(np.arange(batch), len(edges) - 1)
    starts, lengths = np.tile(edges[:-1], batch), np.tile(np.diff(edges), batch)
    counts = np.maximum(-(-lengths // piece_length), fewest)
    numbers, first_pieces = np.arange(len(rows)), np.cumsum(counts) - counts

    owners, pieces = np.repeat(numbers, counts), np.arange(counts.sum())
    offsets = (pieces - first_pieces[owners]) * piece_length
    piece_lengths = np.minimum(lengths[owners] - offsets, piece_length)
    tables = (
        (rows, starts, lengths, numbers, first_pieces),
        (rows[owners], starts[owners] + offsets, piece_lengths, owners, pieces),
    )
    return Spans(*(cupy.asarray(np.stack(table, axis=1).astype(np.int32)) for table in tables))


@functools.cache
def device_attribute(name: str) -> int:
    return cupy.cuda.Device().attributes[name]
