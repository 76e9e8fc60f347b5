"""Arithmetic with NumPy's broadcasting. Either operand may be a number or an integer array."""

from dataclasses import dataclass
from typing import Any

from ruda_np.autograd import Node, Operand, Parameter, Tensor
from ruda_np.backend import Array, Backend, DType, Shape, work_dtype
from ruda_np.backend.dtypes import FLOATS
from ruda_np.backend.portable import elementwise
from ruda_np.common.checks import kind_of
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.broadcasting import unbroadcast
from ruda_np.ops.operands import float_array, is_number

# Below this many elements, choosing a kernel costs more than the arithmetic. Half precision
# always goes through the kernels, which widen it.
_SMALL = 4096
_ORDINARY = (Tensor, Parameter)


def _times(backend: Backend, a: Array, b: Array) -> Array:
    return a * b if a.size < _SMALL and a.itemsize > 2 else elementwise.multiply(backend, a, b)


def _summed_product(backend: Backend, grad: Array, other: Array, shape: Shape) -> Array:
    if grad.shape == shape:
        return _times(backend, grad, other)
    return unbroadcast(backend, _times(backend, backend.widen(grad), backend.widen(other)), shape)


class _Binary(Node):
    shapes: tuple[Shape, Shape] | None = None
    """The operands', if they differ."""

    _checks_gradient_shapes = False

    def broadcast(self, op: str, a: Shape, b: Shape) -> None:
        if a[-len(b) :] != b[-len(a) :]:
            operands.broadcast_shape(op, a=a, b=b)
        self.shapes = a, b


class _Add(_Binary):
    """Saves nothing."""

    takes_wide_gradients = True

    def forward(self, a: Array, b: Array) -> Array:
        if (first := a.shape) != (second := b.shape):
            self.broadcast("add", first, second)
        return a + b if a.size < _SMALL and a.itemsize > 2 else elementwise.add(self.backend, a, b)

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        if self.shapes is None:
            return grad, grad
        a_shape, b_shape = self.shapes
        return (
            unbroadcast(self.backend, grad, a_shape) if self.needs_grad[0] else None,
            unbroadcast(self.backend, grad, b_shape) if self.needs_grad[1] else None,
        )


class _Sub(_Add):
    """Saves nothing."""

    def forward(self, a: Array, b: Array) -> Array:
        if (first := a.shape) != (second := b.shape):
            self.broadcast("sub", first, second)
        if a.size < _SMALL and a.itemsize > 2:
            return a - b
        return elementwise.subtract(self.backend, a, b)

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        da, db = super().backward(grad)
        return da, _affine(self.backend, db, -1.0, 0.0) if self.needs_grad[1] else None


class _Mul(_Binary):
    """Saves each operand if the other needs a gradient."""

    fresh_gradients = True

    def forward(self, a: Array, b: Array) -> Array:
        if (first := a.shape) != (second := b.shape):
            self.broadcast("mul", first, second)
        self.save(a if self.needs_grad[1] else None, b if self.needs_grad[0] else None)
        return _times(self.backend, a, b)

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        a, b = self.saved
        if self.shapes is None and grad.size < _SMALL and grad.itemsize > 2:
            return None if b is None else grad * b, None if a is None else grad * a
        backend, (a_shape, b_shape) = self.backend, self.shapes or (grad.shape, grad.shape)
        return (
            _summed_product(backend, grad, b, a_shape) if self.needs_grad[0] else None,
            _summed_product(backend, grad, a, b_shape) if self.needs_grad[1] else None,
        )


@dataclass
class _Div(Node):
    """Saves a and b."""

    dtype: DType

    fresh_gradients = True

    def forward(self, a: Array, b: Array) -> Array:
        self.save(a, b)
        return self.backend.cast(self.backend.widen(a) / self.backend.widen(b), self.dtype)

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        backend, (a, b) = self.backend, self.saved
        b = backend.widen(b)
        share = backend.widen(grad) / b
        da = db = None
        if self.needs_grad[0]:
            da = unbroadcast(backend, share, a.shape)
        if self.needs_grad[1]:
            # Dividing twice stays in range where b² would not.
            db = unbroadcast(backend, -share * (backend.widen(a) / b), b.shape)
        return da, db


@dataclass
class _Pow(Node):
    """Saves x and the exponent."""

    dtype: DType

    fresh_gradients = True

    def forward(self, x: Array, exponent: Array) -> Array:
        self.save(x, exponent)
        return self.backend.cast(self.backend.widen(x) ** self.backend.widen(exponent), self.dtype)

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        backend, xp = self.backend, self.xp
        grad, x, exponent = map(backend.widen, (grad, *self.saved))
        dx = dexponent = None
        if self.needs_grad[0]:
            slope = xp.where(exponent == 0, 0.0, exponent * x ** (exponent - 1))
            dx = unbroadcast(backend, grad * slope, x.shape)
        if self.needs_grad[1]:
            slope = xp.where((x == 0) & (exponent >= 0), 0.0, x**exponent * xp.log(x))
            dexponent = unbroadcast(backend, grad * slope, exponent.shape)
        return dx, dexponent


def _affine(backend: Backend, x: Array, factor: float, shift: float) -> Array:
    if x.size >= _SMALL or x.itemsize <= 2:
        return elementwise.affine(backend, x, factor, shift)
    if not shift:
        return x * factor
    return x + shift if factor == 1 else x * factor + shift


@dataclass
class _Scale(Node):
    """factor·x + shift. Saves nothing."""

    factor: float
    shift: float = 0

    takes_wide_gradients = True
    _checks_gradient_shapes = False

    def forward(self, x: Array) -> Array:
        return _affine(self.backend, x, self.factor, self.shift)

    def backward(self, grad: Array) -> Array:
        return grad if self.factor == 1 else _affine(self.backend, grad, self.factor, 0.0)


def _are_alike(a: Any, b: Any) -> bool:
    """Whether both are Tensors of one float dtype: `float_array` of each, without two calls."""
    if type(b) not in _ORDINARY or type(a) not in _ORDINARY:
        return False
    x, y = a._data, b._data
    return x is not None and y is not None and x.dtype is y.dtype and x.dtype in FLOATS


def _floats(op: str, a: Operand | float, b: Operand | float) -> tuple[DType, Operand, Operand]:
    """The result's dtype and two arrays. A number is kept in the work dtype, unrounded."""
    if is_number(b):
        dtype = check.float_dtype(op, a=a)
        return dtype, a, operands.constant(b, work_dtype(dtype), beside=a)
    if is_number(a):
        dtype = check.float_dtype(op, b=b)
        return dtype, operands.constant(a, work_dtype(dtype), beside=b), b
    a, b = operands.in_one_dtype(op, a, b)
    if a.shape != b.shape:
        operands.broadcast_shape(op, a=a.shape, b=b.shape)
    return check.float_dtype(op, a=a), a, b


def add(a: Operand | float, b: Operand | float) -> Operand:
    """a + b."""
    if _are_alike(a, b):
        return _Add().apply(a, b)
    if is_number(b):
        return _Scale(1, operands.number_for("add", b, a)).apply(a)
    if is_number(a):
        return _Scale(1, operands.number_for("add", a, b)).apply(b)
    return _Add().apply(*operands.in_one_dtype("add", a, b))


def sub(a: Operand | float, b: Operand | float) -> Operand:
    """a − b."""
    if _are_alike(a, b):
        return _Sub().apply(a, b)
    if is_number(b):
        if operands.any_dtype("sub", "a", a).kind != "u":
            return _Scale(1, -operands.number_for("sub", b, a)).apply(a)
        b = operands.number_like("sub", b, a)  # an unsigned dtype has no negative shift or factor
    elif is_number(a):
        if operands.any_dtype("sub", "b", b).kind != "u":
            return _Scale(-1, operands.number_for("sub", a, b)).apply(b)
        a = operands.number_like("sub", a, b)
    return _Sub().apply(*operands.in_one_dtype("sub", a, b))


def mul(a: Operand | float, b: Operand | float) -> Operand:
    """a·b."""
    if type(b) is float and float_array(a) is not None:
        return _Scale(b).apply(a)
    if _are_alike(a, b):
        return _Mul().apply(a, b)
    if is_number(b):
        return _Scale(operands.number_for("mul", b, a)).apply(a)
    if is_number(a):
        return _Scale(operands.number_for("mul", a, b)).apply(b)
    return _Mul().apply(*operands.in_one_dtype("mul", a, b))


def div(a: Operand | float, b: Operand | float) -> Operand:
    """a/b, with IEEE results where b is 0."""
    dtype, a, b = _floats("div", a, b)
    return _Div(dtype).apply(a, b)


def pow(a: Operand | float, b: Operand | float) -> Operand:
    """a to the power b."""
    dtype, a, b = _floats("pow", a, b)
    return _Pow(dtype).apply(a, b)


def scale(x: Operand, s: float) -> Operand:
    """s·x, for a number s."""
    if not is_number(s):
        raise ValueError(f"scale: s is a {kind_of(s)}, expected a number; use mul for arrays")
    return _Scale(operands.number_for("scale", s, x)).apply(x)


class _Where(Node):
    """Saves the condition."""

    fresh_gradients = True
    takes_wide_gradients = True

    def forward(self, condition: Array, a: Array, b: Array) -> Array:
        self.shapes = a.shape, b.shape
        self.save(condition)
        widen = self.backend.widen
        return self.backend.cast(self.xp.where(condition, widen(a), widen(b)), a.dtype)

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        backend, grad, (condition,) = self.backend, self.backend.widen(grad), self.saved
        da = db = None
        if self.needs_grad[1]:
            da = unbroadcast(backend, self.xp.where(condition, grad, 0.0), self.shapes[0])
        if self.needs_grad[2]:
            db = unbroadcast(backend, self.xp.where(condition, 0.0, grad), self.shapes[1])
        return None, da, db


def where(condition: Operand, a: Operand | float, b: Operand | float) -> Operand:
    """a where the boolean condition holds, b elsewhere. All three broadcast."""
    if operands.any_dtype("where", "condition", condition).kind != "b":
        raise ValueError(f"where: condition has dtype {condition.dtype}, expected booleans")
    if is_number(a) and is_number(b):
        raise ValueError("where: a and b are both numbers, expected an array to give the dtype")
    first, second = operands.pair("where", a, b)
    operands.broadcast_shape("where", condition=condition.shape, a=first.shape, b=second.shape)
    return _Where().apply(condition, first, second)
