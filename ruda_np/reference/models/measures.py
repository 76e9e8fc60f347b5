"""How far a tensor is from the float64 one, and how far rounding alone would take it.

A row is the last axis: a token, or a token's head. The same measures are taken of the port and of
our own rounded runs, and a budget is a factor times the largest of ours, or of one rounding.

- **A row's error** is the norm of its difference over its own norm.
- **Its even error** weighs each element by its own size, so that a few massive activations (Sun et
  al., arXiv 2402.17762) do not hide the rest of the row.
- **The scale** is the least-squares share of the whole tensor in the difference. Rounding averages
  out of it, so it shows a wrong factor that is below the rows' noise.
- **A branch's scale** is the same for the last term of a residual sum, however small it is beside
  the stream.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, DType, HostArray

ROW, SCALE, BRANCH, NOT_FINITE, ELEMENT = "row", "scale", "branch", "not finite", "element"

# A half-precision port sums in float32, and has only a few roundings between two points. A wider
# one rounds at each term of its sums, which over a vocabulary comes to some tens of roundings.
_FACTORS = {"float64": 2**16, "float32": 512, "float16": 4, "bfloat16": 4}
# A port also rounds inside what is one op to us, where no jitter reaches: attention's scores, and
# in backward terms that are then subtracted. So measured noise counts for more than one rounding.
_FORWARD_SLACK, _GRADIENT_SLACK = 1.25, 2.0

# A far smaller row than most is what is left when terms cancel, and has their rounding errors.
_SMALLEST_ROW = 0.25
# Fewer elements than this say little about a row's size or noise, so it borrows from the others.
_NARROW = 8
_CHUNK = 2**16

_finfo: Callable[[DType], Any] = ml_dtypes.finfo


def roundoff(dtype: DType) -> float:
    """The largest relative error of one rounding."""
    return float(_finfo(dtype).eps) / 2


class Verdict(NamedTuple):
    """A tensor by the measure that is closest to its budget, or furthest past it."""

    measure: str
    error: float
    budget: float
    bad_rows: HostArray
    factor: float
    """Of the port's tensor, or of its branch, against ours."""

    row_budgets: tuple[float, float]
    """The median and the largest."""

    scale_budget: float


class _Deviation(NamedTuple):
    rows: HostArray
    """[2, rows]: the error, and the even error."""

    along: HostArray
    """[directions, rows]: weighted products of the difference with the tensor and its branch."""


class Tally:
    """The measures of one tensor."""

    def __init__(
        self,
        exact: HostArray,
        found: HostArray,
        dtype: DType,
        branch: HostArray | None = None,
        least_size: float = 0.0,
    ) -> None:
        self.shape, self._dtype = exact.shape, dtype
        self._work = FLOAT32 if dtype.itemsize == 2 else FLOAT64
        exact, found = _rows(exact), _rows(found)
        finite = np.isfinite(exact)
        self._judged = None if finite.all() else finite
        self._not_finite = np.flatnonzero((finite != np.isfinite(found)).any(axis=1))
        self._exact = self._finite(exact.astype(self._work))
        self._directions = [self._exact]
        if branch is not None:
            self._directions.append(self._finite(_rows(branch).astype(self._work)))
        self._find_sizes(max(least_size, float(_finfo(dtype).smallest_normal), 1e-100))
        self._found = self._deviation(found)
        self._noise = np.zeros_like(self._found.rows)
        self._slope_noise = np.zeros(len(self._directions))

    def _finite(self, array: HostArray) -> HostArray:
        return array if self._judged is None else np.where(self._judged, array, 0)

    def _chunks(self) -> Iterator[slice]:
        step = max(1, _CHUNK // self._exact.shape[1])
        return (slice(start, start + step) for start in range(0, len(self._exact), step))

    def _find_sizes(self, least: float) -> None:
        count, width = self._exact.shape
        sizes, typical = np.empty((2, count))
        for part in self._chunks():
            magnitudes = np.abs(self._exact[part])
            mean = magnitudes.mean(axis=1, keepdims=True)
            unit = magnitudes / np.maximum(mean, least)
            sizes[part] = np.sqrt(_dot(unit, unit) / width) * np.maximum(mean[:, 0], least)
            for _ in range(2):  # without the massive elements
                mean = np.minimum(magnitudes, 4 * mean).mean(axis=1, keepdims=True)
            typical[part] = mean[:, 0]
        self._live = sizes > 0 if sizes.any() else np.ones(count, bool)
        share = 1.0 if width < _NARROW else _SMALLEST_ROW
        self._sizes, typical = (
            np.maximum(each, max(share * float(np.median(each[self._live])), least))
            for each in (sizes, typical)
        )
        self._typical = typical.astype(self._work)[:, None]
        # For each direction: its weighted products with itself, and with the tensor.
        self._norms, self._overlaps = np.empty((2, len(self._directions), count))
        for part in self._chunks():
            exact, weights = self._weights(part)
            for index, direction in enumerate(self._directions):
                scaled = direction[part] / self._typical[part]
                weighted = scaled * weights
                self._norms[index, part] = _dot(weighted, scaled)
                self._overlaps[index, part] = _dot(weighted, exact)

    def _weights(self, part: slice) -> tuple[HostArray, HostArray]:
        exact = self._exact[part] / self._typical[part]
        return exact, 1 / (1 + exact * exact)

    def _deviation(self, array: HostArray) -> _Deviation:
        count, width = self._exact.shape
        squares, along = np.empty((2, count)), np.empty((len(self._directions), count))
        for part in self._chunks():
            difference = (array[part].astype(self._work) - self._exact[part]) / self._typical[part]
            if self._judged is not None:
                difference[~self._judged[part]] = 0
            weighted = difference * self._weights(part)[1]
            squares[:, part] = _dot(difference, difference), _dot(weighted, difference)
            for index, direction in enumerate(self._directions):
                along[index, part] = _dot(weighted, direction[part]) / self._typical[part, 0]
        rows = np.sqrt(squares / width)
        rows[0] *= self._typical[:, 0] / self._sizes
        return _Deviation(rows, along)

    def add_noise(self, rounded: HostArray) -> None:
        """Count the deviation of one of our own rounded runs."""
        rows, along = (
            np.nan_to_num(x, posinf=0, neginf=0) for x in self._deviation(_rows(rounded))
        )
        self._noise = np.maximum(self._noise, rows)
        # This run's slope, and its spread if rows, or elements, err independently.
        by_rows = np.sqrt((along**2).sum(axis=1))
        by_elements = np.sqrt((rows[1] ** 2 * self._norms).sum(axis=1))
        spread = np.max([np.abs(along.sum(axis=1)), by_rows, by_elements], axis=0)
        self._slope_noise = np.maximum(self._slope_noise, self._per_norm(spread))

    def _per_norm(self, sums: HostArray) -> HostArray:
        return sums / np.maximum(self._norms.sum(axis=1), 1e-300)

    def verdict(self, is_gradient: bool) -> Verdict:
        unit, name = roundoff(self._dtype), self._dtype.name
        quantile = 0.9 if self._exact.shape[1] < _NARROW else 0.5
        slack = _GRADIENT_SLACK if is_gradient else _FORWARD_SLACK
        noise = slack * self._noise
        usual = np.quantile(noise[:, self._live], quantile, axis=1, keepdims=True)
        budgets = _FACTORS[name] * np.maximum(noise, np.maximum(usual, unit))
        ratios = np.nan_to_num(self._found.rows / budgets, nan=np.inf, posinf=np.inf)
        worst = np.unravel_index(np.argmax(ratios), ratios.shape)
        slopes = self._per_norm(self._found.along.sum(axis=1))
        # Rounding that always goes one way scales the sum, and so any branch that is like it.
        biases = unit * np.maximum(1, np.abs(self._per_norm(self._overlaps.sum(axis=1))))
        slope_budgets = _FACTORS[name] * np.maximum(slack * self._slope_noise, biases)

        candidates = [(ROW, self._found.rows[worst], budgets[worst], 1 + slopes[0])]
        # A tensor of nearly zeros has no scale to speak of.
        if self._norms[0].sum() > unit:
            for measure, slope, budget in zip((SCALE, BRANCH), slopes, slope_budgets, strict=False):
                candidates.append((measure, abs(slope), budget, 1 + slope))
        measure, error, budget, factor = max(candidates, key=lambda each: each[1] / each[2])
        bad_rows = np.flatnonzero((ratios > 1).any(axis=0))
        if self._not_finite.size:
            measure, error, budget, bad_rows = (
                NOT_FINITE,
                math.inf,
                budgets[worst],
                self._not_finite,
            )
        live = budgets[0, self._live]
        margins = (float(np.median(live)), float(live.max())), float(slope_budgets[0])
        return Verdict(measure, float(error), float(budget), bad_rows, float(factor), *margins)


def by_tolerance(exact: HostArray, found: HostArray, tolerance: float, least: float) -> Verdict:
    """The largest difference of an element, over the tensor's largest value or `least`."""
    exact, found = _rows(exact).astype(FLOAT64), _rows(found).astype(FLOAT64)
    errors = np.where(
        (exact == found) | (np.isnan(exact) & np.isnan(found)), 0.0, np.abs(found - exact)
    )
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(axis=1)
    errors /= max(largest(exact), least) or 1.0
    measure = ELEMENT if np.isfinite(errors).all() else NOT_FINITE
    bad_rows, margins = np.flatnonzero(errors > tolerance), (tolerance, tolerance)
    return Verdict(measure, float(errors.max()), tolerance, bad_rows, 1.0, margins, tolerance)


def largest(array: HostArray) -> float:
    magnitudes = np.abs(array)
    return float(np.max(magnitudes, initial=0.0, where=np.isfinite(magnitudes)))


def _rows(array: HostArray) -> HostArray:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def _dot(a: HostArray, b: HostArray) -> HostArray:
    return np.einsum("ij,ij->i", a, b)
