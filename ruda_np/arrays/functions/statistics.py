"""Means, spreads and quantiles, and differences and integrals of samples."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ruda_np import ops
from ruda_np.arrays.functions import shapes
from ruda_np.arrays.functions.elementwise import by_rule, is_nan
from ruda_np.arrays.functions.reductions import axes_last, kept_shape, reduce
from ruda_np.arrays.table import (
    Unsupported,
    axes_of,
    beside,
    common,
    implements,
    on_host,
    operand,
    rounded_once,
)
from ruda_np.autograd import Operand, is_recorded
from ruda_np.backend import FLOAT64, is_float
from ruda_np.ops.reductions import Sum


def _floats(a: Any, dtype: Any = None) -> Operand:
    x = operand(a, dtype)
    if dtype is not None and not is_float(x.dtype):
        raise Unsupported("dtype=")
    return x if is_float(x.dtype) else ops.cast(x, FLOAT64)


def _averaged(x: Operand, axis: Any, keepdims: bool, where: Any, lost: float = 0) -> Operand:
    """The sum over the number of terms, less `lost` degrees of freedom."""
    axes = axes_of(x, axis)
    if where is True:
        count = max(math.prod(x.shape[axis] for axis in axes) - lost, 0)
        return Sum(axes, bool(keepdims), count).apply(x)
    counts = reduce(
        np.add, shapes.broadcast_to(beside(where, x, x.dtype), x.shape), axes, None, keepdims
    )
    total = reduce(np.add, x, axes, None, keepdims, None, where)
    return ops.div(total, ops.clamp_min(ops.sub(counts, lost), 0))


@implements("mean")
@rounded_once
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Operand:
    return _averaged(_floats(a, dtype), axis, keepdims, where)


def _spread(finish: Callable[[Operand], Operand]) -> Callable[..., Operand]:
    @rounded_once
    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Operand:
        x = _floats(a, dtype)
        centre = _averaged(x, axis, True, where) if mean is None else mean
        deviations = ops.sub(*common(x, centre, dtype=x.dtype))
        if where is not True:  # before the square, whose gradient at a NaN is NaN
            deviations = ops.where(beside(where, x, bool), deviations, 0)
        lost = ddof if correction is None else correction
        return finish(_averaged(ops.mul(deviations, deviations), axis, keepdims, where, lost))

    return spread


var = implements("var")(_spread(lambda variance: variance))
std = implements("std")(_spread(functools.partial(by_rule, "root")))


def _enter_skipping_nan(name: str, function: Callable[..., Operand]) -> None:
    @implements(name)
    @functools.wraps(function)
    def skipping(a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Operand:
        return function(a, *args, where=~is_nan(a) & beside(where, a, bool), **kwargs)


for _name, _function in {"nanmean": mean, "nanvar": var, "nanstd": std}.items():
    _enter_skipping_nan(_name, _function)


@implements("average")
@rounded_once
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x, weights = common(_floats(a), 1 if weights is None else weights)
    axes = axes_of(x, axis)
    if weights.ndim and weights.shape != x.shape:
        if axis is None or weights.shape != tuple(x.shape[axis] for axis in axes):
            raise ValueError(
                f"average: weights has shape {weights.shape}, expected that of a, {x.shape}, or "
                "of the axes that `axis` names"
            )
        sizes = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        weights = ops.reshape(ops.permute(weights, np.argsort(axes).tolist()), sizes)
    total = reduce(np.add, shapes.broadcast_to(weights, x.shape), axes, None, keepdims)
    result = ops.div(reduce(np.add, ops.mul(x, weights), axes, None, keepdims), total)
    return (result, total) if returned else result


def _quantiles(theirs: Any) -> Callable[..., Operand]:
    @rounded_once
    def quantiles(
        a: Any,
        q: Any,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: Any = "linear",
        keepdims: bool = False,
    ) -> Operand:
        """Of 0, 1, 2, …, NumPy's quantile is the place between two sorted elements."""
        if is_recorded(q):
            raise Unsupported("a tensor for q")
        axes = axes_of(a, axis)
        ordered = shapes.moveaxis(shapes.sort(axes_last(_floats(a), axes)), -1, 0)
        place = np.asarray(theirs(np.arange(len(ordered), dtype=float), on_host(q), method=method))
        below, above = (
            shapes.picked(ordered, f(place).astype(int), 0) for f in (np.floor, np.ceil)
        )
        share = beside((place % 1).reshape(place.shape + (1,) * (ordered.ndim - 1)), a, below.dtype)
        between = ops.add(ops.mul(below, 1 - share), ops.mul(above, share))
        y = ops.where(is_nan(ordered[-1]), math.nan, ops.where(share == 0, below, between))
        return ops.reshape(y, [*place.shape, *kept_shape(a, axes)]) if keepdims else y

    return quantiles


quantile = implements("quantile")(_quantiles(np.quantile))
implements("percentile")(_quantiles(np.percentile))


@implements("median")
def median(
    a: Any,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Operand:
    return quantile(a, 0.5, axis, keepdims=keepdims)


@implements("cov")
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Operand:
    parts = common(m, *([] if y is None else [y]), dtype=dtype or FLOAT64)
    x = ops.concat(
        [part[None] if part.ndim == 1 else part if rowvar else part.T for part in parts], 0
    )
    deviations = ops.sub(x, mean(x, 1, keepdims=True))
    count = max(x.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return ops.squeeze(ops.div(ops.matmul(deviations, deviations.T), count))


@implements("corrcoef")
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Operand:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return ops.div(covariance, covariance)
    spreads = ops.sqrt(shapes.diagonal(covariance, 0, 0, 1))
    return ops.clamp(ops.div(ops.div(covariance, spreads[:, None]), spreads), -1, 1)


def _neighbours(x: Operand, axis: int) -> tuple[Operand, Operand]:
    """All but the first, and all but the last."""
    before = (slice(None),) * normalize_axis_index(axis, x.ndim)
    return x[(*before, slice(1, None))], x[(*before, slice(-1))]


@implements("diff")
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Operand:
    if n < 0:
        raise ValueError(f"diff: n is {n}, expected 0 or more")
    x = operand(a)
    if n and (prepend is not None or append is not None):
        edge = kept_shape(x, axes_of(x, axis))
        parts = common(*(part for part in (prepend, x, append) if part is not None))
        x = ops.concat([p if p.ndim else shapes.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        x = ops.sub(*_neighbours(x, axis))
    return x


@implements("trapezoid")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Operand:
    y, widths = common(y, dx if x is None else x)
    if x is not None and widths.ndim == 1:
        widths = ops.reshape(diff(widths), (-1, *[1] * (y.ndim - 1 - axis % y.ndim)))
    elif x is not None:
        widths = diff(widths, 1, axis)
    return ops.mul(reduce(np.add, ops.mul(ops.add(*_neighbours(y, axis)), widths), axis), 0.5)


@implements("gradient")
@rounded_once
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    axes = axes_of(f, axis)
    spacings = (varargs or (1.0,)) * (len(axes) if len(varargs) < 2 else 1)
    if len(spacings) != len(axes) or any(map(is_recorded, spacings)):
        raise Unsupported("these spacings")
    slopes = [_slopes(f, *each, edge_order) for each in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(f: Operand, axis: int, spacing: Any, edge_order: Any) -> Operand:
    """Each result weighs three neighbours, so NumPy's result for every third place is a weight."""
    places = np.arange(size := f.shape[axis])
    first = np.clip(places - 1, 0, max(size - 3, 0))
    terms = []
    for third in range(min(size, 3)):
        weights = np.gradient(1.0 * (places % 3 == third), on_host(spacing), edge_order=edge_order)
        weights = beside(weights.reshape(-1, *[1] * (f.ndim - 1 - axis)), f, f.dtype)
        terms.append(ops.mul(shapes.picked(f, first + (third - first) % 3, axis), weights))
    return functools.reduce(ops.add, terms)


@implements("linspace")
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None, axis: int = 0
) -> Operand:
    start, stop = shapes.broadcast_arrays(*common(start, stop))
    shares = np.linspace(0, 1, num, endpoint).reshape(num, *[1] * start.ndim)
    kept, moved = (beside(part, start, start.dtype) for part in (1 - shares, shares))
    return operand(
        shapes.moveaxis(ops.add(ops.mul(start, kept), ops.mul(stop, moved)), 0, axis), dtype
    )
