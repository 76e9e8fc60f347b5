"""Reductions over one axis, several or all (`dim=None`), and the running sum."""

import math
from dataclasses import dataclass

from ruda_np.autograd import Node, Operand
from ruda_np.backend import FLOAT64, Array, DType, is_float
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.operands import Axes


def _total_dtype(x: Array) -> DType | None:
    """NumPy adds term by term along most axes, which in float32 drifts on long ones."""
    return FLOAT64 if is_float(x.dtype) else None


@dataclass
class _Reduction(Node):
    axes: tuple[int, ...]
    keepdim: bool

    takes_wide_gradients = True

    def with_kept_axes(self, grad: Array, shape: tuple[int, ...]) -> Array:
        return grad.reshape([1 if axis in self.axes else size for axis, size in enumerate(shape)])


@dataclass
class Sum(_Reduction):
    """The sum over `divisor`. Saves nothing."""

    divisor: float = 1

    def forward(self, x: Array) -> Array:
        self.shape = x.shape
        total = self.backend.widen(x).sum(self.axes, _total_dtype(x), keepdims=self.keepdim)
        if not is_float(x.dtype):
            return total
        return self.backend.cast(total if self.divisor == 1 else total / self.divisor, x.dtype)

    def backward(self, grad: Array) -> Array:
        if self.divisor != 1:
            grad = self.backend.widen(grad) / self.divisor
        return self.xp.broadcast_to(self.with_kept_axes(grad, self.shape), self.shape)


@dataclass
class Extreme(_Reduction):
    """Saves x and the result."""

    largest: bool

    fresh_gradients = True

    def forward(self, x: Array) -> Array:
        reduce = self.xp.max if self.largest else self.xp.min
        y = reduce(self.backend.widen(x), axis=self.axes, keepdims=self.keepdim)
        self.save(x, y := self.backend.cast(y, x.dtype))
        return y

    def backward(self, grad: Array) -> Array:
        x, y = self.saved
        grad, y = (self.backend.widen(self.with_kept_axes(a, x.shape)) for a in (grad, y))
        winners = self.backend.cast(self.backend.widen(x) == y, grad.dtype)
        return winners * (grad / winners.sum(axis=self.axes, keepdims=True))


def _reduced_axes(op: str, x: Operand, dim: Axes) -> tuple[int, ...]:
    operands.any_dtype(op, "x", x)
    check.not_empty(op, "x", x)
    return operands.axes(op, "dim", dim, x.ndim)


def sum(x: Operand, dim: Axes = None, keepdim: bool = False) -> Operand:
    """Σx. Booleans and integers give integers."""
    return Sum(_reduced_axes("sum", x, dim), bool(keepdim)).apply(x)


def mean(x: Operand, dim: Axes = None, keepdim: bool = False) -> Operand:
    """Σx over the number of terms."""
    check.float_dtype("mean", x=x)
    axes = _reduced_axes("mean", x, dim)
    return Sum(axes, bool(keepdim), math.prod(x.shape[axis] for axis in axes)).apply(x)


def max(x: Operand, dim: Axes = None, keepdim: bool = False) -> Operand:
    """The largest values, without indices. Ties share the gradient evenly."""
    return Extreme(_reduced_axes("max", x, dim), bool(keepdim), largest=True).apply(x)


def min(x: Operand, dim: Axes = None, keepdim: bool = False) -> Operand:
    """The smallest values, without indices. Ties share the gradient evenly."""
    return Extreme(_reduced_axes("min", x, dim), bool(keepdim), largest=False).apply(x)


class LogSumExp(_Reduction):
    """Saves x, and the peak and the sum of exponentials of what each result covers."""

    fresh_gradients = True

    def forward(self, x: Array) -> Array:
        xp, wide = self.xp, self.backend.widen(x)
        peak = xp.max(wide, axis=self.axes, keepdims=True)
        peak = xp.where(xp.isfinite(peak), peak, 0.0)
        total = xp.exp(wide - peak).sum(self.axes, FLOAT64, keepdims=True)
        self.save(x, peak, self.backend.cast(total, wide.dtype))
        y = self.backend.cast(peak + xp.log(total), x.dtype)
        return y if self.keepdim else y.squeeze(self.axes)

    def backward(self, grad: Array) -> Array:
        xp, widen, (x, peak, total) = self.xp, self.backend.widen, self.saved
        share = xp.where(total == 0, 0.0, widen(self.with_kept_axes(grad, x.shape)) / total)
        return xp.exp(widen(x) - peak) * share


def logsumexp(x: Operand, dim: Axes = None, keepdim: bool = False) -> Operand:
    """ln Σeˣ, without overflow. Where every term is −∞, so is the result, and the gradient is 0."""
    check.float_dtype("logsumexp", x=x)
    return LogSumExp(_reduced_axes("logsumexp", x, dim), bool(keepdim)).apply(x)


@dataclass
class _Cumsum(Node):
    """Saves nothing."""

    axis: int

    fresh_gradients = True
    takes_wide_gradients = True

    def forward(self, x: Array) -> Array:
        y = self.backend.widen(x).cumsum(self.axis, _total_dtype(x))
        return self.backend.cast(y, x.dtype) if is_float(x.dtype) else y

    def backward(self, grad: Array) -> Array:
        flip = self.xp.flip
        grad = self.backend.widen(grad)
        totals = flip(grad, self.axis).cumsum(self.axis, _total_dtype(grad))
        return flip(self.backend.cast(totals, grad.dtype), self.axis)


def cumsum(x: Operand, dim: int) -> Operand:
    """y[i] = x[0] + … + x[i] along one axis."""
    operands.any_dtype("cumsum", "x", x)
    return _Cumsum(check.axis("cumsum", "dim", dim, x.ndim)).apply(x)


@dataclass
class Cumprod(Node):
    """Saves x."""

    axis: int

    fresh_gradients = True
    takes_wide_gradients = True

    def forward(self, x: Array) -> Array:
        self.save(x)
        y = self.backend.widen(x).cumprod(self.axis)
        return self.backend.cast(y, x.dtype) if is_float(x.dtype) else y

    def backward(self, grad: Array) -> Array:
        xp, axis = self.xp, self.axis
        grad, x = self.backend.widen(grad), self.backend.widen(*self.saved)

        def through(factors: Array) -> Array:
            terms = xp.flip(grad * factors.cumprod(axis), axis)
            return xp.flip(terms.cumsum(axis), axis) / factors

        # The first 0 cannot be divided out, so it is left out. After it, the gradient is 0.
        zeros = (x == 0).cumsum(axis)
        is_first = (x == 0) & (zeros == 1)
        from_first = xp.where(is_first, through(xp.where(is_first, 1.0, x)), 0.0)
        return xp.where(zeros == 0, through(x), from_first)
