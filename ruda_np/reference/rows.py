"""A tensor as rows, each of which is judged at its own size."""

import math

import numpy as np

from ruda_np.backend import FLOAT64, HostArray

# The size of a shorter row is too often small by chance.
_MIN_LENGTH = 16


def as_rows(array: HostArray) -> HostArray:
    """A row is the last axis, joined with the axes before it until it has 16 elements."""
    lengths = (math.prod(array.shape[start:]) for start in reversed(range(array.ndim)))
    length = next((n for n in lengths if n >= _MIN_LENGTH), array.size)
    return array.reshape(-1, max(length, 1))


def finite_magnitudes(array: HostArray) -> HostArray:
    """Absolute values in float64, with 0 for infinities and NaN."""
    magnitudes = np.array(np.abs(array), FLOAT64, copy=None)
    magnitudes[~np.isfinite(magnitudes)] = 0
    return magnitudes


def largest_finite(array: HostArray) -> float:
    return float(finite_magnitudes(array).max(initial=0.0))
