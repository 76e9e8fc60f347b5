"""Average pooling and upsampling, which are one banded linear map along each image axis."""

import functools
from dataclasses import dataclass

import numpy as np

from ruda_np.backend.kernel import kernel
from ruda_np.backend.protocol import Array, Backend, HostArray


@dataclass(frozen=True, eq=False)
class Band:
    """A matrix whose row i is zero outside columns `starts[i]` to `stops[i]`; neither ever falls.

    `weights[i, k]` is the entry in column `starts[i] + k`. All three are host arrays.
    """

    starts: HostArray
    stops: HostArray
    weights: HostArray
    width: int

    @classmethod
    def of_means(cls, starts: HostArray, stops: HostArray, width: int) -> "Band":
        counts = (stops - starts)[:, None]
        return cls(starts, stops, (np.arange(counts.max()) < counts) / counts, width)

    def __len__(self) -> int:
        return len(self.starts)

    @functools.cached_property
    def columns(self) -> HostArray:
        """The column of each weight, or `width` past the end of its row."""
        return _spans(self.starts, self.stops, self.weights.shape[1], self.width)

    @functools.cached_property
    def transposed(self) -> "Band":
        columns = np.arange(self.width)
        starts = np.searchsorted(self.stops, columns, side="right")
        stops = np.searchsorted(self.starts, columns, side="right")
        rows = _spans(starts, stops, int((stops - starts).max()), -1)
        places = np.where(rows < 0, 0, columns[:, None] - self.starts[rows])
        return Band(starts, stops, np.where(rows < 0, 0, self.weights[rows, places]), len(self))


@kernel
def resample(backend: Backend, x: Array, rows: Band, columns: Band) -> Array:
    """rows·x·columnsᵀ for each plane of x [N, C, H, W], in the work dtype."""
    across = _along_rows(backend, backend.widen(x).swapaxes(2, 3), columns)
    return _along_rows(backend, across.swapaxes(2, 3), rows)


def _along_rows(backend: Backend, x: Array, band: Band) -> Array:
    # Short rows of the band read an added row of zeros: a zero weight would not stop a NaN.
    padded = backend.zeros((*x.shape[:2], band.width + 1, x.shape[3]), x.dtype)
    padded[:, :, :-1] = x
    columns, weights = backend.asarray(band.columns), backend.asarray(band.weights, x.dtype)
    y = backend.zeros((*x.shape[:2], len(band), x.shape[3]), x.dtype)
    for tap in range(weights.shape[1]):
        y += weights[:, tap, None] * backend.xp.take(padded, columns[:, tap], axis=2)
    return y


def _spans(starts: HostArray, stops: HostArray, length: int, filler: int) -> HostArray:
    spans = starts[:, None] + np.arange(length)
    return np.where(spans < stops[:, None], spans, filler)
