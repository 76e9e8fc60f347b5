"""Cutting arrays into pieces, joining them, and stretching them."""

import functools
import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array, Shape, is_float
from ruda_np.backend.portable.elementwise import copy_into
from ruda_np.ops import checks as check
from ruda_np.ops import operands


def _at(axis: int, part: Any) -> tuple[Any, ...]:
    """The key that takes a part of one axis."""
    return (*[np.s_[:]] * axis, part, ...)


@functools.lru_cache(maxsize=64)  # a model asks for the same ones at every token
def _keys(axis: int, sizes: tuple[int, ...]) -> list[Any]:
    """The keys of consecutive pieces along an axis."""
    edges = itertools.accumulate(sizes, initial=0)
    return [_at(axis, np.s_[start:stop]) for start, stop in itertools.pairwise(edges)]


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass
class _Slice(Node):
    """Saves nothing."""

    key: Any

    fresh_gradients = True

    def forward(self, x: Array) -> Array:
        self.shape = x.shape
        return self.backend.copy(x[self.key])

    def backward(self, grad: Array) -> Array:
        dx = self.backend.zeros(self.shape, grad.dtype)
        copy_into(self.backend, dx[self.key], grad)
        return dx


def slice(x: Operand, dim: int, start: int, end: int) -> Operand:
    """A copy of positions start to end − 1 along one axis, for 0 ≤ start < end ≤ size."""
    operands.any_dtype("slice", "x", x)
    axis = check.axis("slice", "dim", dim, x.ndim)
    start = check.integer("slice", "start", start, minimum=0)
    if check.integer("slice", "end", end, minimum=start + 1) > x.shape[axis]:
        raise ValueError(f"slice: end is {end}, expected at most the axis's size, {x.shape[axis]}")
    return _Slice(_at(axis, np.s_[start:end])).apply(x)


@dataclass
class _Split(Node):
    """Saves nothing."""

    keys: Sequence[Any]

    fresh_gradients = takes_absent_gradients = _only_moves_data = True

    def forward(self, x: Array) -> tuple[Array, ...]:
        self.shape, self.dtype = x.shape, x.dtype
        return tuple([x[key] for key in self.keys])

    def backward(self, *grads: Array | None) -> Array:
        dx = self.backend.empty(self.shape, self.dtype)
        for key, grad in zip(self.keys, grads, strict=True):
            if grad is None:
                dx[key] = self.backend.zeros((), self.dtype)
            else:
                copy_into(self.backend, dx[key], grad)
        return dx


def split(x: Operand, sizes: int | Sequence[int], dim: int = 0) -> tuple[Operand, ...]:
    """Views of consecutive pieces along one axis.

    `sizes` lists their sizes, or is one size for all; then the last piece may be shorter.
    """
    operands.any_dtype("split", "x", x)
    axis = check.axis("split", "dim", dim, x.ndim)
    total = x.shape[axis]
    if isinstance(sizes, Sequence) or (isinstance(sizes, np.ndarray) and sizes.ndim):
        pieces = [check.integer("split", "a size", size, minimum=0) for size in sizes]
    else:
        size = check.integer("split", "sizes", sizes)
        pieces = [min(size, total - start) for start in range(0, max(total, 1), size)]
    if not pieces or sum(pieces) != total:
        raise ValueError(f"split: sizes is {pieces}, expected sizes that add up to {total}")
    return _Split(_keys(axis, tuple(pieces))).apply(x)


@dataclass
class _Join(Node):
    """Puts each input at its key. Saves nothing."""

    shape: Shape
    keys: Sequence[Any]

    takes_wide_gradients = True

    def forward(self, *xs: Array) -> Array:
        y = self.backend.empty(self.shape, xs[0].dtype)
        for key, x in zip(self.keys, xs, strict=True):
            copy_into(self.backend, y[key], x)
        return y

    def backward(self, grad: Array) -> tuple[Array, ...]:
        return tuple([grad[key] for key in self.keys])


def concat(xs: Sequence[Operand], dim: int) -> Operand:
    """The arrays joined along an axis that they have. Pieces may be empty."""
    shape = operands.first_of("concat", "xs", xs).shape
    axis = check.axis("concat", "dim", dim, len(shape))
    for position, x in enumerate(xs):
        check.shape("concat", f"xs[{position}]", x, (*shape[:axis], "any", *shape[axis + 1 :]))
    sizes = [x.shape[axis] for x in xs]
    return _Join(_resized(shape, axis, sum(sizes)), _keys(axis, tuple(sizes))).apply(*xs)


def stack(xs: Sequence[Operand], dim: int = 0) -> Operand:
    """Arrays of one shape, joined along a new axis."""
    shape = operands.first_of("stack", "xs", xs).shape
    axis = check.axis("stack", "dim", dim, len(shape) + 1)
    for position, x in enumerate(xs):
        check.shape("stack", f"xs[{position}]", x, shape)
    keys = [_at(axis, position) for position in range(len(xs))]
    return _Join((*shape[:axis], len(xs), *shape[axis:]), keys).apply(*xs)


@dataclass
class _Pad(Node):
    """Saves nothing."""

    shape: Shape
    key: Any

    takes_wide_gradients = True

    def forward(self, x: Array, value: Array) -> Array:
        y = self.backend.empty(self.shape, x.dtype)
        y[...] = value
        copy_into(self.backend, y[self.key], x)
        return y

    def backward(self, grad: Array) -> tuple[Array, None]:
        return grad[self.key], None


def pad(x: Operand, padding: Sequence[int], value: float = 0) -> Operand:
    """x inside a border of `value`.

    `padding` lists (before, after) for the last axis, then for the one before it, and so on.
    """
    dtype = operands.any_dtype("pad", "x", x)
    if not isinstance(padding, Sequence) or len(padding) % 2 or len(padding) > 2 * x.ndim:
        raise ValueError(
            f"pad: padding is {padding!r}, expected (before, after) for up to {x.ndim} axes"
        )
    if not isinstance(value, numbers.Real if is_float(dtype) else numbers.Integral):
        raise ValueError(f"pad: value is {value!r}, expected a number that {dtype} can hold")
    widths = [check.integer("pad", "a width", width, minimum=0) for width in padding]
    widths = [*widths, *[0] * (2 * x.ndim - len(widths))][::-1]
    sides = list(zip(widths[1::2], x.shape, widths[::2], strict=True))
    key = (*[np.s_[before : before + size] for before, size, _ in sides], ...)
    return _Pad(tuple(map(sum, sides)), key).apply(x, operands.constant(value, dtype, beside=x))


@dataclass
class _RepeatInterleave(Node):
    """Saves nothing."""

    repeats: int
    axis: int

    fresh_gradients = True

    def forward(self, x: Array) -> Array:
        before, after = x.shape[: self.axis + 1], x.shape[self.axis + 1 :]
        self.repeated = (*before, self.repeats, *after)
        y = self.backend.copy(self.xp.broadcast_to(x.reshape(*before, 1, *after), self.repeated))
        return y.reshape(_resized(x.shape, self.axis, before[-1] * self.repeats))

    def backward(self, grad: Array) -> Array:
        return self.backend.widen(grad).reshape(self.repeated).sum(axis=self.axis + 1)


def repeat_interleave(x: Operand, repeats: int, dim: int) -> Operand:
    """y[i] = x[⌊i/repeats⌋] along one axis."""
    operands.any_dtype("repeat_interleave", "x", x)
    repeats = check.integer("repeat_interleave", "repeats", repeats)
    return _RepeatInterleave(repeats, check.axis("repeat_interleave", "dim", dim, x.ndim)).apply(x)
