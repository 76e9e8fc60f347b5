"""How far an honest implementation in a given dtype may be from the float64 answer.

Each element's rounding noise is measured on the case itself, as the largest of:

1. the error of our portable tier, run in that dtype;
2. the rounding of the element itself;
3. how far the exact answer moves when inputs, cotangents and the results that backward reads move
   by up to one rounding. This stands for rounded intermediates, and shows cancellation that (1) was
   lucky to escape.

A row's budget is a factor times its largest noise, and less for elements far below the rest. A
stepped weight is judged by its update.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import FLOAT64, DType, HostArray, is_float, is_half, work_dtype
from ruda_np.reference import pooling
from ruda_np.reference.evaluation import Evaluation, evaluate
from ruda_np.reference.records import OpRecord
from ruda_np.reference.rows import finite_magnitudes, largest_finite
from ruda_np.reference.sensitivity import slopes_of

# float64 is judged against itself, so both sides round, and (1) is 0. A half-precision kernel
# accumulates in float32, and has only a few roundings of its own.
FACTORS: Mapping[str, float] = {"float64": 256, "float32": 16, "float16": 5, "bfloat16": 5}

# TF32 keeps the 10 fraction bits of float16, and tensor cores may truncate to them.
# Its budgets stay below the error of bfloat16 operands.
_TF32_UNIT, _TF32_FACTOR = 2.0**-10, 2.5

# A chain of elementwise ops, as JAX runs it, rounds more often than the inputs' few draws show.
_OWN_ROUNDINGS = 1.5
# A result that hardly follows its inputs, such as a loss or a log-sum-exp, rounds only at the end.
_FLAT_SLOPE, _FLAT_ROUNDINGS, _FLAT_WIDE_ROUNDINGS = 0.25, 0.8, 0.5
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
    scales = {key: _largest_beside(key, values) for key in values}
    slopes = slopes_of(
        record, arguments, exact.cotangents, starts, values, scales, ones_are_exact=is_half(dtype)
    )
    rounded = evaluate(record, *record.as_a_kernel(arguments, exact.cotangents, dtype)).by_key()

    work = work_dtype(dtype)
    unit = _TF32_UNIT if tf32 else unit_roundoff(dtype)
    factor = record.leeway * max(
        _TF32_FACTOR if tf32 else FACTORS[dtype.name],
        # A plain running sum of n terms is honest, and its error grows as √n.
        2 * math.sqrt(_longest_sum(arrays)) * unit_roundoff(work) / unit,
    )
    floor_share = FACTORS[work.name] * unit_roundoff(work) * (_FULL_FLOOR if dtype == work else 1)
    allowances = record.allowance(arguments, exact.cotangents) if record.allowance else {}
    budgets = {key: np.zeros(()) for key in expected}
    for key, value in values.items():
        stored = record.dtype_of(key.partition(".")[2], dtype)
        error, storing = finite_magnitudes(rounded[key] - floats[key]), np.zeros(())
        if key in starts:
            weights = np.maximum(finite_magnitudes(origins[key]), finite_magnitudes(floats[key]))
            # A step may round after the decay and the update, and in full precision their factors.
            roundings = (4 if stored == work else 2) * _steps(arrays, origins[key])
            storing = roundings * unit_roundoff(stored) * weights
            error = np.maximum(error - storing / 2, 0)
        sizes = finite_magnitudes(value)
        is_final = key.startswith("out.") and key not in starts
        is_flat = is_final and 0 < slopes[key].sum() < _FLAT_SLOPE * sizes.sum()
        few = _FLAT_WIDE_ROUNDINGS if stored == work else _FLAT_ROUNDINGS
        own = 1 if tf32 else few if is_flat else _OWN_ROUNDINGS
        noise = np.maximum(error, unit * np.maximum(own * sizes, slopes[key]))
        floor = max(
            record.leeway * floor_share * scales[key],
            factor * unit_roundoff(dtype) * float(_finfo(dtype).smallest_normal),
        )
        pooled = _pooled(record, key, np.asarray(factor * noise), sizes)
        pooled = pooled + unit * allowances.get(key, 0.0)
        budgets[key] = np.asarray(np.maximum(np.hypot(pooled, storing), floor))
    return budgets


def _pooled(record: OpRecord, key: str, budgets: HostArray, sizes: HostArray) -> HostArray:
    kind, _, name = key.partition(".")
    if not budgets.size:
        return budgets
    if name in record.time_axes and budgets.ndim > 1:
        axis, is_sum = record.time_axes[name] % budgets.ndim, name in record.running_sums
        budgets = pooling.along_time(budgets, axis, is_running_sum=is_sum)
    is_alike = kind == "grad" and name not in record.time_axes
    return pooling.by_rows(budgets, sizes, small_by_chance=is_alike)


def _largest_beside(key: str, values: Mapping[str, HostArray]) -> float:
    """A gradient's terms may cancel to nothing, and are then as large as the other gradients."""
    keys = [k for k in values if k.startswith("grad.")] if key.startswith("grad.") else [key]
    return max(largest_finite(values[other]) for other in keys)


def _longest_sum(arrays: Mapping[str, HostArray]) -> int:
    """Along a row, or over all rows."""
    shapes = (array.shape for array in arrays.values() if array.ndim)
    return max((max(shape[-1], math.prod(shape[:-1])) for shape in shapes), default=1)


def _steps(arrays: Mapping[str, HostArray], weight: HostArray) -> int:
    """The gradients in the weight's stack, from the first that is not 0. With no stack, 1."""
    stacks = (x for x in arrays.values() if x.size and x.ndim and x.shape[1:] == weight.shape)
    return max(
        (len(x) - int(x.reshape(len(x), -1).any(axis=1).argmax()) for x in stacks), default=1
    )
