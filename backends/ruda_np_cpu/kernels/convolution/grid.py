"""The layout that turns a convolution into a matrix product without unfolding the image.

The images of a batch are laid end to end on one flat grid, with enough zeros after each row and
each image to serve as padding on both sides. A tap is then a constant shift along the grid. With a
stride, the image is first split into phases, `image[a::stride, b::stride]`, each on its own grid,
and a tap is a shift along one phase. Kernels copy one cache-sized block of the grid at a time.
Shifting in place of im2col is the idea of kn2row (Vasudevan et al., arXiv 1704.04428).
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ruda_np.backend import Array, HostArray
from ruda_np.backend.portable.windows import Axis, Pair, Windows
from ruda_np_cpu.kernels._fetching import prefetch_element
from ruda_np_cpu.runtime import inline, lanes, routine, scratch, vload, vstore


class Grid(NamedTuple):
    """The cells that one image takes, and each tap's phase and shift."""

    height: int
    width: int
    phases: list[Pair]
    shifts: list[int]


class Side(NamedTuple):
    """How an array [N, C, H, W] lies on the grid, and a block of one channel in a buffer."""

    shape: tuple[int, int, int, int]
    stride: Pair
    phases: HostArray
    grid: Pair
    margins: Pair
    """The cells that the buffer holds before and after the block."""

    pitch: int
    """The distance between phases in the buffer."""


@functools.lru_cache
def grid_of(windows: Windows) -> Grid:
    height, width = map(_cells, windows)
    taps = list(itertools.product(*map(_shifts_and_phases, windows)))
    phases = [(row[1], column[1]) for row, column in taps]
    return Grid(height, width, phases, [row[0] * width + column[0] for row, column in taps])


def _shifts_and_phases(axis: Axis) -> list[Pair]:
    return [divmod(offset, axis.stride) for offset in axis.offsets()]


def _cells(axis: Axis) -> int:
    """So many that a shift past either end of a row lands on zeros."""
    shifts = [shift for shift, _ in _shifts_and_phases(axis)]
    pixels = -(-axis.pixels // axis.stride)
    return max(pixels - min(*shifts, 0), axis.windows + max(*shifts, 0))


@routine
def find_runs(side: Side, first: int, last: int) -> Array:
    """The real pixels of cells `first` to `last` and the margins.

    Each run is its place in the buffer, its place in the array's first channel, and its length.
    """
    batch, channels, height, width = side.shape
    (row_step, step), (grid_height, grid_width) = side.stride, side.grid
    low, high = first - side.margins[0], last + side.margins[1]
    top, bottom = max(low // grid_width, 0), min((high - 1) // grid_width + 1, batch * grid_height)
    runs, count = scratch(((bottom - top) * len(side.phases), 3), np.int64), 0
    for row in range(top, bottom):
        image, origin = row // grid_height, row * grid_width
        for phase in range(len(side.phases)):
            y = (row - image * grid_height) * row_step + side.phases[phase, 0]
            x = side.phases[phase, 1]
            left = max(low - origin, 0)
            length = min(high - origin, (width - x + step - 1) // step) - left
            if y >= height or length <= 0:
                continue
            cell = phase * side.pitch + origin + left - low
            pixel = (image * channels * height + y) * width + x + left * step
            before = runs[count - 1, 2] if count else -1
            if (
                before > 0
                and cell - runs[count - 1, 0] == before
                and pixel - runs[count - 1, 1] == before * step
            ):
                runs[count - 1, 2] += length
            else:
                runs[count, 0], runs[count, 1], runs[count, 2] = cell, pixel, length
                count += 1
    return runs[:count]


@inline
def _prefetch_run(array: Array, first: int, count: int) -> None:
    """A block is too short a piece of each channel for the hardware to see the next one coming."""
    for pixel in range(first, first + count, lanes(array)):
        prefetch_element(array, pixel)


@routine
def copy_in(buffer: Array, array: Array, side: Side, runs: Array, first: int, count: int) -> None:
    """Copy `count` channels of the flat array, from `first` on, into the buffer's rows."""
    plane, step, width = side.shape[2] * side.shape[3], side.stride[1], lanes(array)
    for row in range(count):
        for run in range(len(runs)):
            cell, pixel, length = runs[run, 0], runs[run, 1] + (first + row) * plane, runs[run, 2]
            _prefetch_run(array, pixel + plane, length * step)
            if step == 1:
                rest = length % width
                whole = length - rest
                for j in range(0, whole, width):
                    vstore(buffer, (row, cell + j), vload(array, pixel + j))
                vstore(buffer, (row, cell + whole), vload(array, pixel + whole, rest), rest)
            else:
                for j in range(length):
                    buffer[row, np.uintp(cell + j)] = array[np.uintp(pixel + j * step)]


@routine
def copy_out(
    buffer: Array, array: Array, side: Side, runs: Array, first: int, count: int, bias: Array
) -> None:
    """The reverse of `copy_in`, adding each channel's bias."""
    plane, step, width = side.shape[2] * side.shape[3], side.stride[1], lanes(array)
    for row in range(count):
        shift = bias[first + row]
        for run in range(len(runs)):
            cell, pixel, length = runs[run, 0], runs[run, 1] + (first + row) * plane, runs[run, 2]
            _prefetch_run(array, pixel + plane, length * step)
            if step == 1:
                rest = length % width
                whole = length - rest
                for j in range(0, whole, width):
                    vstore(array, pixel + j, vload(buffer, (row, cell + j)) + shift)
                vstore(array, pixel + whole, vload(buffer, (row, cell + whole), rest) + shift, rest)
            else:
                for j in range(length):
                    array[np.uintp(pixel + j * step)] = buffer[row, np.uintp(cell + j)] + shift
