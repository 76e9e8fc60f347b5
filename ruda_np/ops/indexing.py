"""Picking elements and rows. Backward adds each gradient at the place it was picked from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np.autograd import Node, Operand, Tensor, data_of
from ruda_np.autograd.lazy_gradients import LazyGradient
from ruda_np.backend import (
    Array,
    Backend,
    DType,
    HostArray,
    Shape,
    backend_of,
    to_backend,
    work_dtype,
)
from ruda_np.backend.portable.embedding import add_rows_into, scatter_rows, take_rows
from ruda_np.common.checks import integer
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.broadcasting import unbroadcast


def _scatter_added(backend: Backend, grad: Array, key: tuple[Any, ...], shape: Shape) -> Array:
    dx = backend.zeros(shape, work_dtype(grad.dtype))
    backend.xp.add.at(dx, key, backend.widen(grad))
    return dx


@dataclass
class _Index(Node):
    """Saves the key."""

    key: tuple[Any, ...]
    has_arrays: bool

    fresh_gradients = _only_moves_data = True
    _checks_gradient_shapes = False

    def forward(self, x: Array) -> Array:
        self.shape, y = x.shape, x[self.key]
        if isinstance(y, np.generic):  # One element is a copy, in which a write would be lost.
            y = np.asarray(y)
            y.flags.writeable = False
        return y

    def backward(self, grad: Array) -> Array:
        if self.has_arrays:
            return _scatter_added(self.backend, grad, self.key, self.shape)
        dx = self.backend.zeros(self.shape, grad.dtype)
        dx[self.key] = grad
        return dx


def _is_array(part: Any) -> bool:
    return isinstance(part, list | tuple | range | bool) or hasattr(part, "__dlpack__")


def _host_index(part: Any) -> Any:
    array = check.host_array("index", "key", part).copy()
    return array.astype(np.int64) if not array.size and array.dtype.kind == "f" else array


def _host_slice(backend: Backend, part: slice) -> slice:
    bounds = part.start, part.stop, part.step
    return slice(*[backend.to_host(n)[()] if backend.owns(n) else n for n in bounds])


def _device_key(key: tuple[Any, ...], x: Operand) -> tuple[Any, ...]:
    """A host key for x's device, where a mask would make it wait. NumPy judges the key first:
    CuPy would wrap a bad index round, and take 1.0 for 1."""
    backend, moved = backend_of(data_of(x)), []
    key = tuple([_host_slice(backend, part) if type(part) is slice else part for part in key])
    np.broadcast_to(False, x.shape)[key]
    for part in key:
        if isinstance(part, np.ndarray):
            is_mask = part.dtype.kind == "b" and part.ndim
            moved += [to_backend(a, backend) for a in (part.nonzero() if is_mask else [part])]
        else:
            moved.append(part)
    return tuple(moved)


def array_key(key: Any, x: Operand) -> tuple[tuple[Any, ...], bool]:
    """A key that x's array takes, with its own copy of each array in it, and whether it has any."""
    key = key if isinstance(key, tuple) else (key,)
    if has_arrays := any(map(_is_array, key)):
        key = tuple(_host_index(part) if _is_array(part) else part for part in key)
    return key if isinstance(data_of(x), np.ndarray) else _device_key(key, x), has_arrays


def index(x: Operand, key: Any) -> Operand:
    """x[key] by NumPy's rules: integers, slices, None, `...`, integer arrays and masks.

    Negative indices count from the end. Without arrays in the key, the result is a view.
    """
    if operands.float_array(x) is None:
        operands.any_dtype("index", "x", x)
    if type(key) is int or (type(key) is slice and isinstance(data_of(x), np.ndarray)):
        return _Index((key,), False).apply(x)
    return _Index(*array_key(key, x)).apply(x)


@dataclass
class Assign(Node):
    """A copy of x, with `values` at the key. Saves the key."""

    key: tuple[Any, ...]
    has_arrays: bool

    def forward(self, x: Array, values: Array) -> Array:
        y, self.values_shape = self.backend.copy(x), values.shape
        y[self.key] = values
        return y

    def backward(self, grad: Array) -> tuple[Array, Array | None]:
        backend, dx, dvalues = self.backend, self.backend.copy(grad), None
        dx[self.key] = backend.zeros((), grad.dtype)
        if self.needs_grad[1]:
            dvalues = backend.widen(backend.asarray(grad[self.key]))
            if self.has_arrays:  # Of several writes to one place, the last counts.
                turns = self.xp.arange(dvalues.size).reshape(dvalues.shape)
                last = backend.empty(grad.shape, turns.dtype)
                last[self.key] = turns
                dvalues = self.xp.where(last[self.key] == turns, dvalues, 0.0)
            kept = self.values_shape[max(len(self.values_shape) - dvalues.ndim, 0) :]
            dvalues = unbroadcast(backend, dvalues, kept).reshape(self.values_shape)
        return dx, dvalues


@dataclass
class _LazyRows(LazyGradient):
    """A table's gradient. If the table is tied to a head, only these rows need adding."""

    shape: Shape
    rows: Array
    indices: HostArray
    padding_idx: int | None

    def materialize(self, backend: Backend, dtype: DType) -> Array:
        table = scatter_rows(backend, self.rows, self.indices, self.shape[0])
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        return backend.cast(table, dtype)

    def add_to(self, backend: Backend, total: Array) -> None:
        padding = None if self.padding_idx is None else backend.copy(total[self.padding_idx])
        add_rows_into(backend, total, self.rows, self.indices)
        if padding is not None:
            total[self.padding_idx] = padding


@dataclass
class _TakeRows(Node):
    """Saves the indices."""

    indices: HostArray
    leading_shape: Shape
    padding_idx: int | None = None

    fresh_gradients = True

    def forward(self, table: Array) -> Array:
        self.count, self.width = table.shape
        rows = take_rows(self.backend, table, self.backend.asarray(self.indices))
        return rows.reshape(*self.leading_shape, self.width)

    def backward(self, grad: Array) -> LazyGradient:
        rows = grad.reshape(len(self.indices), self.width)
        return _LazyRows((self.count, self.width), rows, self.indices, self.padding_idx)


def _row_indices(op: str, name: str, table: Operand, indices: Any) -> HostArray:
    check.float_dtype(op, **{name: table})
    check.shape(op, name, table, ("V", "D"))
    check.not_empty(op, name, table)
    return check.host_indices(op, "indices", indices, table.shape[0])


def _like(indices: Any, rows: Operand) -> Operand:
    """Indices in a Tensor make the result a Tensor, as any input of an op does."""
    return Tensor(rows) if isinstance(indices, Tensor) and not isinstance(rows, Tensor) else rows


def embedding(indices: Any, weight: Operand, *, padding_idx: int | None = None) -> Operand:
    """Rows of weight [V, D] for integer indices [...] → [..., D].

    Row `padding_idx` is read like any other, but gets no gradient.
    """
    ids = _row_indices("embedding", "weight", weight, indices)
    if padding_idx is not None:
        integer(0, weight.shape[0] - 1)("embedding", "padding_idx", padding_idx, IndexError)
    return _like(indices, _TakeRows(ids.reshape(-1), ids.shape, padding_idx).apply(weight))


def gather(table: Operand, indices: Any) -> Operand:
    """Rows of table [V, D] for n indices in any shape of rank 1 or more → [n, D]."""
    ids = _row_indices("gather", "table", table, indices)
    check.shape("gather", "indices", ids, (..., "n"))
    return _like(indices, _TakeRows(ids.reshape(-1), (ids.size,)).apply(table))


class GatherLastDim(Node):
    """Saves the indices."""

    fresh_gradients = True

    def forward(self, x: Array, indices: Array) -> Array:
        self.shape = x.shape
        self.save(self.xp.arange(len(x))[:, None], indices)
        return x[self.saved]

    def backward(self, grad: Array) -> tuple[Array, None]:
        return _scatter_added(self.backend, grad, self.saved, self.shape), None


def gather_last_dim(x: Operand, indices: Any) -> Operand:
    """y[r, k] = x[r, indices[r, k]], for x [R, C] and indices [R, K]."""
    check.float_dtype("gather_last_dim", x=x)
    check.shape("gather_last_dim", "x", x, ("R", "C"))
    indices = check.indices("gather_last_dim", "indices", indices, x.shape[1], beside=x)
    check.shape("gather_last_dim", "indices", indices, (x.shape[0], "K"))
    return GatherLastDim().apply(x, indices)
