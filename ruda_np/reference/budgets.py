"""How far an honest implementation in a given dtype may be from the float64 answer.

Each element's rounding noise is measured on the case itself, as the largest of:

1. the error of our portable tier, run in that dtype;
2. one rounding of the element;
3. how far the exact answer moves when inputs, cotangents and the results that backward reads move
   by up to one rounding. This stands for rounded intermediates, and shows cancellation that (1) was
   lucky to escape. It is Monte Carlo arithmetic (Parker, UCLA CSD-970002) at the op's edges.

A row's budget is a factor times its largest noise, and less for elements far below the rest. A
stepped weight is judged by its update.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import FLOAT64, DType, HostArray, is_float, work_dtype
from ruda_np.reference.evaluation import Evaluation, evaluate, widened
from ruda_np.reference.records import OpRecord
from ruda_np.reference.rows import as_rows, finite_magnitudes, largest_finite

__all__ = ["FACTORS", "error_budgets", "largest_finite", "unit_roundoff"]

# float64 is judged against itself, so both sides round, and (1) is 0. A half-precision kernel
# accumulates in float32, and has only a few roundings of its own.
FACTORS: Mapping[str, float] = {"float64": 256, "float32": 16, "float16": 5, "bfloat16": 5}

# TF32 keeps the 10 fraction bits of float16, and tensor cores may truncate to them.
_TF32_UNIT, _TF32_FACTOR = 2.0**-10, 4.0

_DRAWS = 3
# A few draws can understate one element's noise, so its own budget has this much more room.
_ELEMENT_MARGIN = 8
_LINEAR_RANGE = 0.5
# In full precision, fast forms of exp and tanh are off by more than one rounding.
_FULL_FLOOR = 8

_finfo: Callable[[DType], Any] = ml_dtypes.finfo


def unit_roundoff(dtype: DType) -> float:
    """The largest relative error of one rounding."""
    return float(_finfo(dtype).eps) / 2


@np.errstate(all="ignore")
def error_budgets(
    record: OpRecord,
    arguments: Mapping[str, Any],
    dtype: DType,
    exact: Evaluation,
    starts: Mapping[str, str],
    *,
    tf32: bool = False,
) -> dict[str, HostArray]:
    """The largest absolute error allowed in each element, by key. Needs the portable backend.

    `starts` gives, for each key that is an updated argument, the path of that argument.
    """
    arrays, expected = trees.arrays(dict(arguments)), exact.by_key()
    floats = {key: array for key, array in expected.items() if is_float(array.dtype)}
    origins = {key: arrays[path].astype(FLOAT64) for key, path in starts.items()}
    values = {key: y - origins[key] if key in starts else y for key, y in floats.items()}
    slopes = _slopes(record, arguments, exact, starts, values)
    rounded = evaluate(record, *record.as_a_kernel(arguments, exact.cotangents, dtype)).by_key()

    work = work_dtype(dtype)
    unit = _TF32_UNIT if tf32 else unit_roundoff(dtype)
    factor = max(
        _TF32_FACTOR if tf32 else FACTORS[dtype.name],
        # A plain running sum of n terms is honest, and its error grows as √n.
        2 * math.sqrt(_longest_sum(arrays)) * unit_roundoff(work) / unit,
    )
    floor_share = FACTORS[work.name] * unit_roundoff(work) * (_FULL_FLOOR if dtype == work else 1)
    budgets = {key: np.zeros(()) for key in expected}
    for key, value in values.items():
        stored = record.dtype_of(key.partition(".")[2], dtype)
        error, storing = finite_magnitudes(rounded[key] - floats[key]), np.zeros(())
        if key in starts:
            weights = np.maximum(finite_magnitudes(origins[key]), finite_magnitudes(floats[key]))
            # A step may round once after the decay, and once after the update.
            storing = 2 * _steps(arrays, origins[key]) * unit_roundoff(stored) * weights
            error = np.maximum(error - storing, 0)
        sizes = finite_magnitudes(value)
        noise = np.maximum(error, unit * np.maximum(sizes, slopes[key]))
        floor = max(
            floor_share * _largest_beside(key, values),
            factor * unit_roundoff(dtype) * float(_finfo(dtype).smallest_normal),
        )
        budgets[key] = np.asarray(
            np.maximum(np.hypot(_pooled(factor * noise, sizes), storing), floor)
        )
    return budgets


def _pooled(budgets: HostArray, sizes: HostArray) -> HostArray:
    """Each row's largest budget, or less for an element far below it, as beside a loss's label."""
    if not budgets.size:
        return budgets
    rows, row_sizes = as_rows(budgets), as_rows(sizes).max(axis=1, keepdims=True)
    middle, top = rows.shape[1] // 2, rows.max(axis=1, keepdims=True)
    if row_sizes.any():  # A row whose noise is a smaller share than most rows' was only lucky.
        shares = (top / row_sizes)[row_sizes > 0]
        top = np.maximum(top, row_sizes * min(float(np.median(shares)), _LINEAR_RANGE))
    own = _ELEMENT_MARGIN * np.maximum(rows, np.partition(rows, middle, axis=1)[:, middle, None])
    # Noise near a row's own size is past what slopes describe: it can move a saturated element.
    is_linear = top < _LINEAR_RANGE * row_sizes
    return np.where(is_linear, np.minimum(own, top), top).reshape(budgets.shape)


def _slopes(
    record: OpRecord,
    arguments: Mapping[str, Any],
    exact: Evaluation,
    starts: Mapping[str, str],
    values: Mapping[str, HostArray],
) -> dict[str, HostArray]:
    """Each element's largest response to a relative perturbation, over that perturbation's size."""
    size = record.perturbation
    # A response this large is a jump, at a tie or a kink, and not rounding.
    jumps = {key: _largest_beside(key, values) * size ** (-2 / 3) for key in values}
    slopes = {key: np.zeros(value.shape) for key, value in values.items()}
    for draw, perturb in enumerate(_perturbations(size)):
        moved, cotangents = trees.map_arrays(
            lambda _, x, perturb=perturb: perturb(x) if is_float(x.dtype) else x,  # type: ignore[misc]
            widened((dict(arguments), exact.cotangents)),
        )
        origins = {key: trees.arrays(moved)[path].copy() for key, path in starts.items()}
        # One draw leaves saved results alone, for a backward pass that finds a maximum by `==`.
        results = evaluate(
            record, moved, cotangents, perturb_saved=perturb if draw else None
        ).by_key()
        for key, value in values.items():
            slope = finite_magnitudes((results[key] - origins.get(key, 0.0) - value) / size)
            np.maximum(slopes[key], _without_jumps(slope, jumps[key]), out=slopes[key])
    return slopes


def _without_jumps(slopes: HostArray, jump: float) -> HostArray:
    """A chaotic recurrence gets as steep as a jump too, but by degrees."""
    is_chaotic = np.count_nonzero((slopes > jump / 16) & (slopes < jump)) >= 16
    return slopes if is_chaotic else np.where(slopes < jump, slopes, 0)


def _perturbations(size: float) -> Iterator[Callable[[HostArray], HostArray]]:
    """The first leans towards 0, as equal values all round one way. The others lean to no side."""
    rng = np.random.default_rng(0)
    for draw in range(_DRAWS):

        def perturb(x: HostArray, width: int = 2 if draw else 1) -> HostArray:
            moved = x * (1 + size * (width * rng.random(x.shape) - 1))
            return np.where(np.abs(x) == 1, np.clip(moved, -1, 1), moved)  # a probability stays one

        yield perturb


def _largest_beside(key: str, values: Mapping[str, HostArray]) -> float:
    """A gradient's terms may cancel to nothing, and are then as large as the other gradients."""
    keys = [k for k in values if k.startswith("grad.")] if key.startswith("grad.") else [key]
    return max(largest_finite(values[other]) for other in keys)


def _longest_sum(arrays: Mapping[str, HostArray]) -> int:
    """Along a row, or over all rows."""
    shapes = (array.shape for array in arrays.values() if array.ndim)
    return max((max(shape[-1], math.prod(shape[:-1])) for shape in shapes), default=1)


def _steps(arrays: Mapping[str, HostArray], weight: HostArray) -> int:
    """The length of a stack of gradients for the weight. With none there is one step."""
    stacks = (x for x in arrays.values() if x.ndim and x.shape[1:] == weight.shape)
    return max(map(len, stacks), default=1)
