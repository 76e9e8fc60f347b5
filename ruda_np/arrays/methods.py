"""Tensor's methods. They are PyTorch's, and NumPy's `axis=` and `keepdims=` work too."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ruda_np import ops
from ruda_np.arrays.functions import elementwise, linalg, products, reductions, shapes, statistics
from ruda_np.arrays.table import beside, operand, wide_values
from ruda_np.autograd import Operand, Tensor, data_of
from ruda_np.backend import DTypeLike, backend_of
from ruda_np.ops import checks as check
from ruda_np.ops.conversion import dtype_and_device
from ruda_np.ops.elementwise.cast import converted
from ruda_np.ops.operands import Axes
from ruda_np.ops.scattering import key_along


class Sorted(NamedTuple):
    values: Operand
    indices: Operand


def _sizes(given: tuple[Any, ...]) -> Any:
    """From `x.f(2, 3)` or `x.f((2, 3))`."""
    return given[0] if len(given) == 1 else given


def _either(op: str, dim: Any, axis: Any) -> Any:
    if dim is not None and axis is not None:
        raise ValueError(f"{op}: dim and axis are both given, expected one of them")
    return axis if dim is None else dim


def _on_arrays(name: str) -> Callable[..., Tensor]:
    """A reduction to indices or flags, which the array's own library does."""

    def reduce(x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
        _, values = wide_values(x)
        return Tensor(getattr(values, name)(axis=dim, keepdims=keepdim))

    return reduce


def _reduction(name: str, op: Callable[[Tensor, Any, bool], Operand]) -> Callable[..., Operand]:
    def method(
        self: Tensor,
        dim: Axes = None,
        keepdim: bool = False,
        *,
        axis: Axes = None,
        keepdims: bool = False,
        dtype: DTypeLike | None = None,
    ) -> Operand:
        if isinstance(keepdim, type | np.dtype):  # NumPy's x.sum(0, np.float64)
            keepdim, dtype = False, keepdim
        return op(operand(self, dtype), _either(name, dim, axis), keepdim or keepdims)

    method.__doc__ = op.__doc__
    return method


def _mean(x: Tensor, dim: Axes, keepdim: bool) -> Operand:
    """`ops.mean`. Flags and integers give float64."""
    return ops.mean(x.double() if x.dtype.kind in "biu" else x, dim, keepdim)


def _spread(name: str, function: Callable[..., Operand]) -> Callable[..., Operand]:
    def method(
        self: Tensor,
        dim: Axes = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
        **numpys: Any,
    ) -> Operand:
        """Over n − 1 as in PyTorch, but over n as in NumPy if given `axis` or `keepdims`."""
        if isinstance(dim, bool):  # PyTorch's x.var(False)
            dim, unbiased = None, dim
        lost = next(n for n in (correction, unbiased, not numpys) if n is not None)
        axis = _either(name, dim, numpys.pop("axis", None))
        return function(self, axis, **{"ddof": lost, "keepdims": keepdim} | numpys)

    return method


def _along(name: str, op: Callable[[Any, Any], Operand], default: int | None) -> Callable[..., Any]:
    """Without a default, no axis means the flattened tensor."""

    def method(
        self: Tensor,
        dim: int | None = None,
        dtype: DTypeLike | None = None,
        *,
        axis: int | None = None,
    ) -> Operand:
        self = operand(self, dtype)
        if (dim := _either(name, dim, axis)) is None and default is None:
            return op(shapes.ravel(self), 0)
        return op(self, default if dim is None else dim)

    method.__doc__ = op.__doc__
    return method


def _to(
    self: Tensor,
    *targets: DTypeLike,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    non_blocking: bool = False,
) -> Operand:
    """The tensor in another dtype, on another device, or both; itself if nothing changes."""
    dtype, device = dtype_and_device(targets, dtype, device)
    elsewhere = None if device == self.device else device
    return converted("to", self, self.dtype if dtype is None else dtype, elsewhere)


def _to_target(target: str) -> Callable[[Tensor], Operand]:
    return lambda self: _to(self, target)


def _reshape(self: Tensor, *shape: Any) -> Operand:
    """`ops.reshape`, as `x.reshape(2, 3)` or `x.reshape((2, 3))`."""
    return ops.reshape(self, _sizes(shape))


def _permute(self: Tensor, *dims: Any) -> Operand:
    """`ops.permute`, as `x.permute(1, 0)` or `x.permute((1, 0))`."""
    return ops.permute(self, _sizes(dims))


def _transpose(self: Tensor, dim0: Any = None, dim1: int | None = None, *more: int) -> Operand:
    """Two axes swapped. Given none, a tuple, or more than two, it permutes as NumPy's does."""
    if dim1 is not None and not more:
        return ops.transpose(self, dim0, dim1)
    axes: Any = range(self.ndim)[::-1] if dim0 is None else (dim0, dim1, *more) if more else dim0
    return ops.permute(self, axes)


def _squeeze(self: Tensor, dim: Axes = None, *, axis: Axes = None) -> Operand:
    """Drop the axes of size 1: all of them, or those among `dim`."""
    return ops.squeeze(self, _either("squeeze", dim, axis))


def _unflatten(self: Tensor, dim: int, sizes: Any) -> Operand:
    axis = check.axis("unflatten", "dim", dim, self.ndim)
    return ops.reshape(self, (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))


def _expand(self: Tensor, *sizes: Any) -> Operand:
    """A broadcast view. A size of −1 keeps the axis as it is."""
    shape = np.atleast_1d(_sizes(sizes)).tolist()
    own = [-1] * (len(shape) - self.ndim) + list(self.shape)
    return shapes.broadcast_to(
        self, [a if n == -1 else n for n, a in zip(shape, own, strict=False)]
    )


def _repeat(self: Tensor, *sizes: Any, axis: int | None = None) -> Operand:
    """Copies of the whole tensor as in PyTorch, but of each element as in NumPy if given `axis`."""
    if axis is not None:
        return shapes.repeat(self, _sizes(sizes), axis)
    if np.size(_sizes(sizes)) < self.ndim:
        raise ValueError(
            f"repeat: the counts are {_sizes(sizes)}, expected one for each of {self.ndim} axes; "
            "np.repeat repeats elements"
        )
    return shapes.tile(self, _sizes(sizes))


def _split(self: Tensor, split_size: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    """`ops.split`: pieces of that size, or of those sizes."""
    return ops.split(self, split_size, dim if axis is None else axis)


def _chunk(self: Tensor, chunks: int, dim: int = 0, *, axis: int | None = None) -> Any:
    """At most `chunks` pieces, all of one size but the last."""
    dim = check.axis("chunk", "dim", dim if axis is None else axis, self.ndim)
    size = math.ceil(self.shape[dim] / check.integer("chunk", "chunks", chunks))
    return ops.split(self, max(size, 1), dim)


def _masked_fill(self: Tensor, mask: Operand, value: Any) -> Operand:
    """`value` where the boolean mask holds. The mask broadcasts to the tensor."""
    if isinstance(value, bool):
        value = beside(value, self, self.dtype)
    return ops.where(shapes.broadcast_to(beside(mask, self), self.shape), value, self)


def _gather(self: Tensor, dim: int, index: Any) -> Operand:
    """y[i, j] = x[index[i, j], j] if `dim` is 0, and likewise for other axes."""
    return ops.index(self, key_along("gather", self.shape, dim, index))


def _argsort(self: Tensor, dim: int = -1, descending: bool = False, *, axis: Any = None) -> Tensor:
    dim = check.axis("argsort", "dim", dim if axis is None else axis, self.ndim)
    return Tensor(shapes.argsort(self, dim, descending=descending))


def _sort(self: Tensor, dim: int = -1, descending: bool = False) -> Sorted:
    """The sorted values and their indices. The tensor stays as it is."""
    indices = _argsort(self, dim, descending)
    return Sorted(shapes.take_along_axis(self, indices, dim), indices)


def _topk(self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """`ops.top_k`, along any axis."""
    if not largest:
        values, indices = _topk(-self, k, dim)
        return ops.TopK(-values, indices)
    found = ops.top_k(ops.transpose(self, dim, -1), k)
    return ops.TopK(*(ops.transpose(part, dim, -1) for part in found))


def _norm(self: Tensor, p: Any = 2, dim: Axes = None, keepdim: bool = False) -> Operand:
    """The p-norm of the elements along `dim`, or of all."""
    return linalg.vector_norm(self, axis=dim, keepdims=keepdim, ord=2 if p == "fro" else p)


def _flat_function(name: str) -> Callable[..., Tensor]:
    """A function whose gradient is 0, so that it records nothing."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        xp, values = wide_values(self)
        y = getattr(xp, name)(values, *args, **kwargs)
        return Tensor(y if y.dtype == bool else backend_of(y).cast(y, self.dtype))

    return method


def _new_full(self: Tensor, size: Any, fill_value: Any, *, dtype: Any = None) -> Tensor:
    return Tensor(shapes.filled(size, beside(fill_value, self, dtype or self.dtype)))


def _new(value: float) -> Callable[..., Tensor]:
    return lambda self, *size, dtype=None: _new_full(self, _sizes(size), value, dtype=dtype)


def _compared(relation: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    return lambda self, other: relation(Tensor(data_of(self)), other)


def _by_rule(name: str) -> Callable[[Tensor], Operand]:
    return lambda self: elementwise.by_rule(name, self)


_OPS = (
    "abs add bmm clamp clamp_max clamp_min cos div exp flatten log matmul maximum minimum mul pow "
    "reciprocal relu scatter_add sigmoid sin sqrt sub tanh tril triu unsqueeze"
)
_REDUCTIONS: dict[str, Callable[[Tensor, Any, bool], Operand]] = {
    "sum": ops.sum,
    "mean": _mean,
    "max": ops.max,
    "min": ops.min,
    "amax": ops.max,
    "amin": ops.min,
    "logsumexp": ops.logsumexp,
    "prod": lambda x, dim, keepdim: reductions.reduce(np.multiply, x, dim, None, keepdim),
    **{name: _on_arrays(name) for name in ("argmax", "argmin", "any", "all")},
}
_TARGETS = {"double": "float64", "float": "float32", "half": "float16", "long": "int64"}
_TARGETS |= {"int": "int32"} | {name: name for name in ("bfloat16", "bool", "cpu", "cuda")}

MEMBERS: dict[str, Any] = {
    **{name: getattr(ops, name) for name in _OPS.split()},
    **{name: _reduction(name, op) for name, op in _REDUCTIONS.items()},
    **{name: _to_target(target) for name, target in _TARGETS.items()},
    **{name: _by_rule(name) for name in ("expm1", "log1p", "log2", "log10", "square")},
    **{name: _flat_function(name) for name in ("ceil", "floor", "round", "sign")},
    **{name: _flat_function(name) for name in ("isfinite", "isinf", "isnan")},
    "rsqrt": lambda self: ops.pow(self, -0.5),
    "neg": lambda self: ops.scale(self, -1),
    **{name: _compared(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "clip": ops.clamp,
    "masked_fill": _masked_fill,
    "softmax": _along("softmax", ops.softmax, -1),
    "log_softmax": _along("log_softmax", ops.log_softmax, -1),
    "cumsum": _along("cumsum", ops.cumsum, None),
    "cumprod": _along("cumprod", functools.partial(reductions.accumulate, np.multiply), None),
    "var": _spread("var", statistics.var),
    "std": _spread("std", statistics.std),
    "norm": _norm,
    "dot": products.dot,
    "mm": ops.matmul,
    "to": _to,
    "astype": elementwise.astype,
    "type_as": lambda self, other: _to(self, other.dtype),
    "clone": ops.copy,
    "copy": ops.copy,
    "contiguous": lambda self: self if data_of(self).flags.c_contiguous else ops.copy(self),
    "new_zeros": _new(0),
    "new_ones": _new(1),
    "new_full": _new_full,
    "dim": lambda self: self.ndim,
    "numel": lambda self: int(self.size),
    "reshape": _reshape,
    "view": _reshape,
    "view_as": lambda self, other: ops.reshape(self, other.shape),
    "ravel": shapes.ravel,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "permute": _permute,
    "transpose": _transpose,
    "swapaxes": ops.transpose,
    "t": _transpose,
    "T": property(_transpose),
    "mT": property(lambda self: ops.transpose(self, -2, -1)),
    "expand": _expand,
    "expand_as": lambda self, other: shapes.broadcast_to(self, other.shape),
    "repeat": _repeat,
    "repeat_interleave": lambda self, repeats, dim=None: shapes.repeat(self, repeats, dim),
    "flip": lambda self, *given, dims=None: shapes.flip(self, _sizes(given) if given else dims),
    "roll": lambda self, shifts, dims=None: shapes.roll(self, shifts, dims),
    "split": _split,
    "chunk": _chunk,
    "unbind": lambda self, dim=0: shapes.unstack(self, axis=dim),
    "gather": _gather,
    "index_select": lambda self, dim, index: shapes.take(self, index, dim),
    "sort": _sort,
    "argsort": _argsort,
    "topk": _topk,
}
