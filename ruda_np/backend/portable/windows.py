"""Where the windows of a convolution or a pool lie on an image."""

import itertools
from typing import NamedTuple, TypeAlias

Pair: TypeAlias = tuple[int, int]
Region: TypeAlias = tuple[slice, slice]


class Axis(NamedTuple):
    """Along one axis, tap k of window t reads pixel t·stride − padding + k·dilation."""

    pixels: int
    windows: int
    kernel: int
    stride: int
    padding: int
    dilation: int = 1

    def offsets(self) -> list[int]:
        """The pixel that each tap of the first window reads."""
        return [tap * self.dilation - self.padding for tap in range(self.kernel)]

    def overlap(self, offset: int) -> tuple[slice, slice]:
        """The windows in which the tap at `offset` meets a real pixel, and those pixels."""
        first = max(0, -(offset // self.stride))
        stop = min(self.windows, (self.pixels - 1 - offset) // self.stride + 1)
        if stop <= first:
            return slice(0, 0), slice(0, 0)
        start = first * self.stride + offset
        return slice(first, stop), slice(start, start + (stop - first) * self.stride, self.stride)


class Tap(NamedTuple):
    """One kernel position: `windows` of the output meet `pixels` of the image, one to one."""

    windows: Region
    pixels: Region


class Windows(NamedTuple):
    """The two axes of an image. A sequence is an image of one row."""

    rows: Axis
    columns: Axis

    @property
    def image_size(self) -> Pair:
        return self.rows.pixels, self.columns.pixels

    @property
    def output_size(self) -> Pair:
        return self.rows.windows, self.columns.windows

    @property
    def kernel_size(self) -> Pair:
        return self.rows.kernel, self.columns.kernel

    def taps(self) -> list[Tap]:
        """In row-major order."""
        overlaps = ([axis.overlap(offset) for offset in axis.offsets()] for axis in self)
        return [Tap(*zip(*pair, strict=True)) for pair in itertools.product(*overlaps)]
