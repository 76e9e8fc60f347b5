"""Functions that only move elements: reshaping, joining, splitting, padding, sorting and taking.

Where no op does the job, NumPy's own function runs on the elements' positions and says what goes
where. So its arguments and its errors hold as they are.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ruda_np import ops
from ruda_np.arrays.table import (
    Unsupported,
    axes_of,
    common,
    full,
    implements,
    numpy_function,
    on_host,
    operand,
    require,
    wide_values,
)
from ruda_np.autograd import Operand, data_of, is_recorded, trees
from ruda_np.backend import Array, HostArray, backend_of, is_float
from ruda_np.ops.shapes.views import Expand


def _shaped_like(x: Operand) -> HostArray:
    return np.broadcast_to(False, x.shape)


def _by_numpy(*names: str) -> Callable[[Callable[..., Any]], None]:
    """Enter a function that takes NumPy's own as its first argument, under each name."""

    def enter(function: Callable[..., Any]) -> None:
        for name in names:
            bound = functools.partial(function, numpy_function(name))
            bound.__module__ = __name__
            implements(name)(bound)

    return enter


def _first_and_rest(theirs: Any, args: Any, kwargs: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The array of a call, and the same call on another array."""
    first = args[0] if args else kwargs.pop(next(iter(inspect.signature(theirs).parameters)))
    if any(map(is_recorded, trees.leaves((args[1:], kwargs)).values())):
        raise Unsupported("a tensor for an option")
    rest, options = trees.map_leaves(lambda _, value: on_host(value), (args[1:], kwargs))
    return operand(first), lambda array: theirs(array, *rest, **options)


# Views


@implements("reshape")
def reshape(a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Operand:
    require("order", order, "C", "F", None)
    shape = _shaped_like(a).reshape(newshape if shape is None else shape).shape
    return ops.reshape(a.T, shape[::-1]).T if order == "F" else ops.reshape(a, shape)


@implements("ravel")
def ravel(a: Any, order: str = "C") -> Operand:
    require("order", order, "C", "F", None)
    return ops.reshape(a.T if order == "F" else a, a.size)


def _reshaped(theirs: Any, *args: Any, **kwargs: Any) -> Operand:
    x, call = _first_and_rest(theirs, args, kwargs)
    return ops.reshape(x, call(_shaped_like(x)).shape)


def _at_least(theirs: Any, *arrays: Any) -> Any:
    results = tuple(_reshaped(theirs, x) for x in arrays)
    return results[0] if len(results) == 1 else results


def _permuted(theirs: Any, *args: Any, **kwargs: Any) -> Operand:
    """On an array whose axis i has size i, the result's shape is the permutation."""
    x, call = _first_and_rest(theirs, args, kwargs)
    return ops.permute(x, call(np.empty(range(x.ndim))).shape)


_by_numpy("squeeze", "expand_dims")(_reshaped)
_by_numpy("atleast_1d", "atleast_2d", "atleast_3d")(_at_least)
_by_numpy("transpose", "swapaxes", "moveaxis", "rollaxis", "matrix_transpose")(_permuted)
_by_numpy("linalg.matrix_transpose")(_permuted)


def moveaxis(x: Operand, source: Any, destination: Any) -> Operand:
    return _permuted(np.moveaxis, x, source, destination)


@implements("broadcast_to")
def broadcast_to(array: Any, shape: Any) -> Operand:
    return Expand(np.broadcast_to(_shaped_like(array), shape).shape).apply(array)


@implements("broadcast_arrays")
def broadcast_arrays(*args: Any) -> tuple[Operand, ...]:
    arrays = list(map(operand, args))
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


@implements("meshgrid")
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    lines = list(map(operand, xi))
    grids = np.meshgrid(*map(_shaped_like, lines), sparse=True, indexing=indexing)
    lines = [ops.reshape(x, grid.shape) for x, grid in zip(lines, grids, strict=True)]
    return tuple(lines) if sparse else broadcast_arrays(*lines)


@implements("full")
def filled(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: None = None
) -> Operand:
    return ops.copy(broadcast_to(operand(fill_value, dtype), shape))


@implements("full_like")
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Operand:
    value = common(a, fill_value, dtype=a.dtype if dtype is None else dtype)[1]
    return filled(a.shape if shape is None else shape, value)


@implements("flip")
def flip(m: Any, axis: Any = None) -> Operand:
    axes = axes_of(m, axis)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@implements("flipud")
def flipud(m: Any) -> Operand:
    return flip(m, 0)


@implements("fliplr")
def fliplr(m: Any) -> Operand:
    return flip(m, 1)


# Joining and splitting


@implements("concatenate")
def concatenate(arrays: Any, axis: Any = 0, out: None = None, *, dtype: Any = None) -> Operand:
    pieces = common(*arrays, dtype=dtype)
    return ops.concat([ravel(x) for x in pieces], 0) if axis is None else ops.concat(pieces, axis)


@implements("stack")
def stack(arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None) -> Operand:
    return ops.stack(common(*map(operand, arrays), dtype=dtype), axis)


@implements("append")
def append(arr: Any, values: Any, axis: Any = None) -> Operand:
    return concatenate([operand(arr), operand(values)], axis)


def _stacked(theirs: Any, tup: Any, *, dtype: Any = None) -> Operand:
    """Each piece takes the shape that NumPy gives it when it is stacked alone."""
    pieces = common(*map(operand, tup), dtype=dtype)
    pieces = [ops.reshape(x, theirs([_shaped_like(x)]).shape) for x in pieces]
    axis = {np.vstack: 0, np.dstack: 2}.get(theirs, int(pieces[0].ndim > 1))
    return ops.concat(pieces, axis)


_by_numpy("vstack", "hstack", "dstack", "column_stack")(_stacked)


def _split(theirs: Any, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Operand]:
    axis = {np.hsplit: int(ary.ndim > 1), np.dsplit: 2}.get(theirs, axis)
    axis = normalize_axis_index(axis, ary.ndim)
    cut = theirs if theirs is np.array_split else np.split
    pieces = cut(np.arange(ary.shape[axis]), on_host(indices_or_sections))
    if sum(map(len, pieces)) == ary.shape[axis]:
        return list(ops.split(ary, list(map(len, pieces)), axis))
    return [picked(ary, piece, axis) for piece in pieces]  # Falling indices make them overlap.


_by_numpy("split", "array_split", "vsplit", "hsplit", "dsplit")(_split)


@implements("unstack")
def unstack(x: Any, *, axis: int = 0) -> tuple[Operand, ...]:
    pieces = ops.split(x, 1, axis) if x.shape[normalize_axis_index(axis, x.ndim)] else ()
    return tuple(ops.squeeze(piece, axis) for piece in pieces)


@implements("tile")
def tile(A: Any, reps: Any) -> Operand:
    counts = np.atleast_1d(on_host(reps)).tolist()
    shape = (1,) * (len(counts) - A.ndim) + A.shape
    pairs = list(zip([1] * (len(shape) - len(counts)) + counts, shape, strict=True))
    spread = ops.reshape(A, [size for _, own in pairs for size in (1, own)])
    copies = ops.copy(broadcast_to(spread, list(itertools.chain(*pairs))))
    return ops.reshape(copies, list(map(math.prod, pairs)))


@implements("roll")
def roll(a: Any, shift: Any, axis: Any = None) -> Operand:
    if axis is None:
        return ops.reshape(roll(ravel(a), shift, 0), a.shape)
    for steps, each in np.broadcast(on_host(shift), axis):
        size = a.shape[normalize_axis_index(each, a.ndim)]
        moved = int(steps) % max(size, 1)
        a = ops.concat(ops.split(a, [size - moved, moved], each)[::-1], each)
    return a


# Taking


def picked(x: Operand, positions: Any, axis: int) -> Operand:
    """The entries at those positions along one axis, which are valid and not negative."""
    if not is_float(x.dtype) or not x.size:
        return ops.index(x, (*[slice(None)] * axis, np.asarray(positions)))
    front = moveaxis(x, axis, 0)
    rows = ops.embedding(positions, ops.reshape(front, (len(front), -1)))
    places = range(np.ndim(positions))
    y = ops.reshape(rows, (*np.shape(positions), *front.shape[1:]))
    return moveaxis(y, places, [axis + place for place in places])


def _picked_by(a: Any, axis: Any, choose: Callable[[HostArray], Any]) -> Operand:
    x = ravel(a) if axis is None else operand(a)
    axis = normalize_axis_index(axis or 0, x.ndim)
    return picked(x, choose(np.arange(x.shape[axis])), axis)


@implements("take")
def take(a: Any, indices: Any, axis: Any = None, out: None = None, mode: Any = "raise") -> Operand:
    return _picked_by(a, axis, lambda places: np.take(places, on_host(indices), mode=mode))


@implements("repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Operand:
    axis = axis if operand(a).ndim else None
    if type(repeats) is int and repeats > 0:
        return ops.repeat_interleave(ravel(a) if axis is None else a, repeats, axis or 0)
    return _picked_by(a, axis, lambda places: np.repeat(places, on_host(repeats)))


@implements("delete")
def delete(arr: Any, obj: Any, axis: Any = None) -> Operand:
    return _picked_by(arr, axis, lambda places: np.delete(places, on_host(obj)))


@implements("compress")
def compress(condition: Any, a: Any, axis: Any = None, out: None = None) -> Operand:
    return _picked_by(operand(a), axis, lambda places: np.compress(on_host(condition), places))


@implements("extract")
def extract(condition: Any, arr: Any) -> Operand:
    return compress(np.ravel(on_host(condition)), arr)


@implements("trim_zeros")
def trim_zeros(filt: Any, trim: Any = "fb") -> Operand:
    if filt.ndim != 1:
        raise Unsupported("several axes")
    is_zero, places = on_host(filt) == 0, np.arange(len(filt))
    front = len(filt) - len(np.trim_zeros(~is_zero, "f")) if "f" in trim.lower() else 0
    return picked(filt, places[front:][: len(np.trim_zeros(~is_zero, trim))], 0)


@implements("take_along_axis")
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Operand:
    x, indices = ravel(arr) if axis is None else arr, np.asarray(on_host(indices))
    axis = normalize_axis_index(axis or 0, x.ndim)
    np.take_along_axis(_shaped_like(x), indices, axis)  # for NumPy's checks
    grid = np.indices(x.shape, sparse=True)
    return ops.index(x, (*grid[:axis], indices, *grid[axis + 1 :]))


def argsort(x: Operand, axis: int, *, descending: bool = False) -> Array:
    """Stable. NaN counts as the largest."""
    xp, values = wide_values(x)
    if not descending:
        return xp.argsort(values, axis, kind="stable")
    return x.shape[axis] - 1 - xp.flip(argsort(xp.flip(values, axis), axis), axis)


@implements("sort")
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Operand:
    x = ravel(a) if axis is None else a
    return take_along_axis(x, argsort(x, axis or 0), axis or 0)


@implements("partition")
def partition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Operand:
    """The sorted elements, put in the order in which the array's library leaves them."""
    x, axis = ravel(a) if axis is None else a, axis or 0
    xp, values = wide_values(x)
    theirs = xp.partition(values, kth, axis)
    return take_along_axis(sort(x, axis), argsort(argsort(theirs, axis), axis), axis)


def _rearranged(arrange: Callable[..., Any], *arrays: Any) -> Operand:
    """`arrange` of the arrays. Positions count from 1, so that a 0 that it fills in stays 0."""
    sources = common(*arrays)
    starts = itertools.accumulate([x.size for x in sources], initial=1)
    places = (start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, sources))  # noqa: B905
    elements = ops.concat([full([1], 0, like=sources[0]), *map(ravel, sources)], 0)
    return ops.index(elements, np.asarray(arrange(*places)))


def _by_positions(theirs: Any, *args: Any, **kwargs: Any) -> Operand:
    x, call = _first_and_rest(theirs, args, kwargs)
    return _rearranged(call, x)


_by_numpy("resize", "rot90", "lib.stride_tricks.sliding_window_view")(_by_positions)


@implements("diagonal")
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Operand:
    steps = np.arange(np.diagonal(_shaped_like(a), offset, axis1, axis2).shape[-1])
    matrices = moveaxis(a, (axis1, axis2), (-2, -1))
    return ops.index(matrices, (..., steps + max(-offset, 0), steps + max(offset, 0)))


@implements("linalg.diagonal")
def matrix_diagonal(x: Any, *, offset: int = 0) -> Operand:
    return diagonal(x, offset, -2, -1)


@implements("diagflat")
def diagflat(v: Any, k: int = 0) -> Operand:
    columns = ops.pad(ravel(v), (max(k, 0), max(-k, 0)))
    is_on_diagonal = backend_of(data_of(v)).xp.eye(len(columns), k=k, dtype=bool)
    return ops.where(is_on_diagonal, columns, 0)


@implements("diag")
def diag(v: Any, k: int = 0) -> Operand:
    if v.ndim not in (1, 2):
        raise ValueError(f"diag: v has shape {list(v.shape)}, expected a vector or a matrix")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


@implements("insert")
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Operand:
    sources = common(arr, values, dtype=operand(arr).dtype)
    return _rearranged(lambda old, new: np.insert(old, on_host(obj), new, axis), *sources)


@implements("choose")
def choose(a: Any, choices: Any, out: None = None, mode: Any = "raise") -> Operand:
    return _rearranged(lambda *places: np.choose(on_host(a), places, mode=mode), *choices)


@implements("block")
def block(arrays: Any) -> Operand:
    pieces = trees.leaves(arrays)

    def arrange(*places: HostArray) -> HostArray:
        by_path = dict(zip(pieces, places, strict=True))
        return np.block(trees.map_leaves(lambda path, _: by_path[path], arrays))

    return _rearranged(arrange, *map(operand, pieces.values()))


def _triangle(theirs: Any, m: Any, k: int = 0) -> Operand:
    matrices = broadcast_to(m, m.shape * 2) if m.ndim == 1 else m
    return (ops.tril if theirs is np.tril else ops.triu)(matrices, k)


_by_numpy("tril", "triu")(_triangle)


@implements("pad")
def pad(
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = 0,
    reflect_type: str = "even",
) -> Operand:
    require("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    require("reflect_type", reflect_type, "even")
    if isinstance(pad_width, dict):
        raise Unsupported("a dict of widths")
    widths = np.broadcast_to(on_host(pad_width), (array.ndim, 2)).tolist()
    if mode != "constant":
        for axis, sides in enumerate(widths):
            if any(sides):
                array = picked(array, np.pad(np.arange(array.shape[axis]), sides, mode), axis)
        return array
    if isinstance(constant_values, int | float):
        return ops.pad(array, list(itertools.chain(*widths[::-1])), constant_values)
    sources = common(array, constant_values, dtype=array.dtype)
    return _rearranged(lambda inner, outer: np.pad(inner, widths, constant_values=outer), *sources)
