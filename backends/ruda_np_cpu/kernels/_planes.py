"""Image kernels that give each vector lane a plane of its own, so no image is too narrow for them.

An item is a bundle of planes and a strip of output rows. It transposes the pixels that it reads.
"""

import math

from ruda_np.backend import Array, Backend
from ruda_np.backend.portable.windows import Pair
from ruda_np_cpu.runtime import inline, lanes, transpose
from ruda_np_cpu.runtime.processor import VECTOR_BYTES

_STRIP_PIXELS = 1024


def as_planes(backend: Backend, images: Array) -> Array:
    """[N, C, H, W] → [N·C, H·W], C-ordered and in the work dtype."""
    return backend.contiguous(backend.widen(images)).reshape(-1, math.prod(images.shape[2:]))


def strips(planes: Array, output_size: Pair) -> tuple[int, int, int]:
    """The number of items, the cost of one, and the output rows in one."""
    height, width = output_size
    row_pixels = max(planes.shape[1] // height, width)
    rows, bundle = min(-(-_STRIP_PIXELS // row_pixels), height), VECTOR_BYTES // planes.itemsize
    return -(-len(planes) // bundle) * -(-height // rows), bundle * rows * row_pixels, rows


@inline
def locate(item: int, planes: Array, height: int, rows: int) -> tuple[int, int, int, int]:
    """An item's first plane, its number of planes, and the start and stop of its output rows."""
    count = -(-height // rows)
    first, top = item // count * lanes(planes), item % count * rows
    return first, min(lanes(planes), len(planes) - first), top, min(top + rows, height)


@inline
def load_strip(buffer: Array, planes: Array, first: int, count: int, start: int, stop: int) -> None:
    transpose(buffer[: stop - start, :count], planes[first : first + count, start:stop])


@inline
def store_strip(
    buffer: Array, planes: Array, first: int, count: int, start: int, stop: int
) -> None:
    transpose(planes[first : first + count, start:stop], buffer[: stop - start, :count])
