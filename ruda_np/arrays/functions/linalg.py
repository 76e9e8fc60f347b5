"""`np.linalg`: norms, and nodes around the array library's own factorisations.

The gradients are those of Giles, "Collected Matrix Derivative Results for Forward and Reverse Mode
Algorithmic Differentiation" (2008), and of Seeger et al., arXiv:1710.08717.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ruda_np import ops
from ruda_np.arrays.functions import shapes
from ruda_np.arrays.functions.elementwise import by_rule
from ruda_np.arrays.functions.reductions import axes_last, kept_shape, reduce, trace
from ruda_np.arrays.table import Unsupported, axes_of, beside, common, implements, rounded_once
from ruda_np.autograd import Node, Operand, data_of
from ruda_np.backend import Array
from ruda_np.ops.broadcasting import unbroadcast
from ruda_np.ops.elementwise.cast import widened


class SlogdetResult(NamedTuple):
    sign: Operand
    logabsdet: Operand


class EigResult(NamedTuple):
    eigenvalues: Operand
    eigenvectors: Operand


class SVDResult(NamedTuple):
    U: Operand
    S: Operand
    Vh: Operand


class QRResult(NamedTuple):
    Q: Operand
    R: Operand


def _t(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


class _Factorisation(Node):
    def eye(self, like: Array) -> Array:
        return self.xp.eye(like.shape[-1], dtype=like.dtype)

    def on_triangle(self, grad: Array, upper: bool) -> Array:
        """NumPy reads one triangle of a symmetric matrix, so that one gets the whole gradient."""
        both = grad + _t(grad) - grad * self.eye(grad)
        return self.xp.triu(both) if upper else self.xp.tril(both)

    def over_gaps(self, matrix: Array, values: Array) -> Array:
        """matrix[i, j]/(values[j] − values[i]) off the diagonal. 0 stays 0 where values repeat."""
        gaps = values[..., None, :] - values[..., None]
        return self.xp.where((matrix == 0) | (self.eye(matrix) == 1), 0.0, matrix / gaps)


class _Solve(_Factorisation):
    """Saves a and the solution."""

    def forward(self, a: Array, b: Array) -> Array:
        self.save(a, x := self.xp.linalg.solve(a, b))
        self.b_shape = b.shape
        return x

    def backward(self, grad: Array) -> tuple[Array, Array]:
        a, x = self.saved
        db = self.xp.linalg.solve(_t(a), grad)
        da = unbroadcast(self.backend, -db @ _t(x), a.shape)
        return da, unbroadcast(self.backend, db, self.b_shape)


@implements("linalg.solve")
def solve(a: Any, b: Any) -> Operand:
    a, b = common(a, b)
    x = _Solve().apply(widened(a), widened(b[:, None] if b.ndim == 1 else b))
    return ops.cast(x[..., 0] if b.ndim == 1 else x, a.dtype)


class _Inverse(_Factorisation):
    """Saves the inverse."""

    def forward(self, a: Array) -> Array:
        self.save(y := self.xp.linalg.inv(a))
        return y

    def backward(self, grad: Array) -> Array:
        (y,) = self.saved
        return -_t(y) @ grad @ _t(y)


@implements("linalg.inv")
@rounded_once
def inv(a: Any) -> Operand:
    return _Inverse().apply(a)


@dataclass
class _PseudoInverse(_Factorisation):
    """At constant rank (Golub and Pereyra, 1973). Saves a and the result."""

    cutoff: float

    def forward(self, a: Array) -> Array:
        self.save(a, y := self.xp.linalg.pinv(a, self.cutoff))
        return y

    def backward(self, grad: Array) -> Array:
        a, y = self.saved
        outside_rows, outside_columns = grad - y @ (a @ grad), grad - (grad @ a) @ y
        return _t(-y @ _t(grad) @ y + y @ _t(y) @ outside_columns + outside_rows @ _t(y) @ y)


@implements("linalg.pinv")
@rounded_once
def pinv(a: Any, rcond: float | None = None) -> Operand:
    return _PseudoInverse(1e-15 if rcond is None else rcond).apply(a)


@dataclass
class _Cholesky(_Factorisation):
    """The lower factor. Saves it. Murray, arXiv:1602.07527."""

    def forward(self, a: Array) -> Array:
        self.save(factor := self.xp.linalg.cholesky(a))
        return factor

    def backward(self, grad: Array) -> Array:
        xp, (factor,) = self.xp, self.saved
        inner = xp.tril(_t(factor) @ grad) * (1 - self.eye(grad) / 2)
        right = _t(xp.linalg.solve(_t(factor), _t(inner)))
        return self.on_triangle(xp.linalg.solve(_t(factor), right), upper=False)


@implements("linalg.cholesky")
@rounded_once
def cholesky(a: Any, *, upper: bool = False) -> Operand:
    return _Cholesky().apply(a.mT).mT if upper else _Cholesky().apply(a)


class _Slogdet(_Factorisation):
    """Saves a and the sign."""

    constant_outputs = (0,)

    def forward(self, a: Array) -> tuple[Array, ...]:
        sign, logarithm = self.xp.linalg.slogdet(a)
        self.save(a, sign)
        return sign, logarithm

    def backward(self, _: None, grad: Array) -> Array:
        xp, (a, sign), grad = self.xp, self.saved, grad[..., None, None]
        is_singular = (sign == 0)[..., None, None]  # which has no gradient, and may need none
        inverse = xp.linalg.inv(xp.where(is_singular, self.eye(a), a))
        return xp.where(is_singular & (grad != 0), math.nan, grad * _t(inverse))


@implements("linalg.slogdet")
@rounded_once
def slogdet(a: Any) -> SlogdetResult:
    return SlogdetResult(*_Slogdet().apply(a))


class _Determinant(_Factorisation):
    """Saves a and the result. The cofactors of a singular matrix come from its SVD."""

    def forward(self, a: Array) -> Array:
        self.save(a, y := self.xp.linalg.det(a))
        return y

    def backward(self, grad: Array) -> Array:
        xp, (a, y) = self.xp, self.saved
        if (y != 0).all():
            return (grad * y)[..., None, None] * _t(xp.linalg.inv(a))
        u, s, vh = xp.linalg.svd(a)
        others = xp.where(self.eye(s) == 1, 1.0, s[..., None, :]).prod(-1)
        scale = grad * xp.sign(xp.linalg.det(u @ vh))
        return (u * (scale[..., None] * others)[..., None, :]) @ vh


@implements("linalg.det")
@rounded_once
def det(a: Any) -> Operand:
    return _Determinant().apply(a)


@dataclass
class _Eigh(_Factorisation):
    """Saves its results."""

    triangle: str

    def forward(self, a: Array) -> tuple[Array, ...]:
        self.save(*self.xp.linalg.eigh(a, self.triangle))
        return self.saved

    def backward(self, dvalues: Array, dvectors: Array) -> Array:
        values, vectors = self.saved
        inner = self.over_gaps(_t(vectors) @ dvectors, values)
        inner = inner + self.eye(inner) * dvalues[..., None, :]
        return self.on_triangle(vectors @ inner @ _t(vectors), self.triangle.upper() == "U")


@implements("linalg.eigh")
@rounded_once
def eigh(a: Any, UPLO: str = "L") -> EigResult:
    return EigResult(*_Eigh(UPLO).apply(a))


@implements("linalg.eigvalsh")
def eigvalsh(a: Any, UPLO: str = "L") -> Operand:
    return eigh(a, UPLO).eigenvalues


class _Eig(_Factorisation):
    """Saves its results. Boeddeker et al., arXiv:1701.00392."""

    def forward(self, a: Array) -> tuple[Array, ...]:
        values, vectors = self.xp.linalg.eig(a)  # From NumPy 2.5 on, their dtype is complex.
        if values.imag.any():
            raise Unsupported("complex eigenvalues")
        self.save(values.real, vectors.real)
        return self.saved

    def backward(self, dvalues: Array, dvectors: Array) -> Array:
        values, vectors = self.saved
        # The vectors have length 1, so they do not move along themselves.
        across = dvectors - vectors * (vectors * dvectors).sum(-2, keepdims=True)
        inner = self.over_gaps(_t(vectors) @ across, values)
        inner = inner + self.eye(inner) * dvalues[..., None, :]
        return self.xp.linalg.solve(_t(vectors), inner @ _t(vectors))


@implements("linalg.eig")
@rounded_once
def eig(a: Any) -> EigResult:
    return EigResult(*_Eig().apply(a))


@implements("linalg.eigvals")
def eigvals(a: Any) -> Operand:
    return eig(a).eigenvalues


class _Svd(_Factorisation):
    """The reduced form. Saves its results. Townsend, "Differentiating the SVD", 2016."""

    takes_absent_gradients = True

    def forward(self, a: Array) -> tuple[Array, ...]:
        self.save(*self.xp.linalg.svd(a, False))
        return self.saved

    def backward(self, du: Array | None, ds: Array | None, dvh: Array | None) -> Array:
        u, _, vh = self.saved
        da = 0 if ds is None else (u * ds[..., None, :]) @ vh
        if du is not None:
            da = da + self.through(u, du) @ vh
        if dvh is not None:
            da = da + u @ _t(self.through(_t(vh), _t(dvh)))
        return da

    def through(self, vectors: Array, grad: Array) -> Array:
        s, within = self.saved[1], _t(vectors) @ grad
        turned = vectors @ (self.over_gaps(within - _t(within), s * s) * s[..., None, :])
        is_square = vectors.shape[-1] == vectors.shape[-2]
        return turned if is_square else turned + (grad - vectors @ within) / s[..., None, :]


@implements("linalg.svd")
@rounded_once
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if compute_uv and full_matrices and a.shape[-2:] != a.shape[-2:][::-1]:
        raise Unsupported("full_matrices=True, of a matrix that is not square,")
    result = SVDResult(*_Svd().apply(a))
    return result if compute_uv else result.S


@implements("linalg.svdvals")
def svdvals(x: Any) -> Operand:
    return svd(x, compute_uv=False)


class _Qr(_Factorisation):
    """The reduced form, of a matrix that is not wide. Saves its results."""

    def forward(self, a: Array) -> tuple[Array, ...]:
        self.save(*self.xp.linalg.qr(a))
        return self.saved

    def backward(self, dq: Array, dr: Array) -> Array:
        xp, (q, r) = self.xp, self.saved
        inner = r @ _t(dr) - _t(dq) @ q
        return _t(xp.linalg.solve(r, _t(dq + q @ (xp.tril(inner) + _t(xp.tril(inner, -1))))))


@implements("linalg.qr")
@rounded_once
def qr(a: Any, mode: str = "reduced") -> QRResult:
    if mode != "reduced" or a.ndim < 2 or a.shape[-2] < a.shape[-1]:
        raise Unsupported(f"mode={mode!r} and shape {a.shape}")
    return QRResult(*_Qr().apply(a))


@implements("linalg.matrix_power")
@rounded_once
def matrix_power(a: Any, n: int) -> Operand:
    np.linalg.matrix_power(np.broadcast_to(0.0, a.shape), 0 * n)  # for NumPy's checks
    if not (n := int(n)):
        return ops.copy(shapes.broadcast_to(beside(np.eye(a.shape[-1]), a, a.dtype), a.shape))
    squares = [inv(a) if n < 0 else a]
    for _ in range(abs(n).bit_length() - 1):
        squares.append(ops.matmul(squares[-1], squares[-1]))
    return functools.reduce(ops.matmul, (x for bit, x in enumerate(squares) if abs(n) >> bit & 1))


@implements("linalg.trace")
def matrix_trace(x: Any, *, offset: int = 0, dtype: Any = None) -> Operand:
    return trace(x, offset, -2, -1, dtype)


@implements("linalg.vector_norm")
@rounded_once
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Operand:
    """The gradient of a norm that is 0 is 0."""
    if isinstance(ord, str):
        raise ValueError(f"norm: ord is {ord!r}, expected a number for vectors")
    if ord in (math.inf, -math.inf):
        return reduce(np.maximum if ord > 0 else np.minimum, ops.abs(x), axis, None, keepdims)
    total = functools.partial(reduce, np.add, axis=axis, keepdims=keepdims)
    if ord in (None, 2):
        return by_rule("root", total(ops.mul(x, x)))
    if ord in (0, 1):
        return total(ops.abs(x) if ord else ops.cast(data_of(x) != 0, x.dtype))
    powers = total(ops.pow(ops.abs(x), ord))
    is_zero = data_of(powers) == 0
    return ops.where(is_zero, 0, ops.pow(ops.where(is_zero, 1, powers), 1 / ord))


@implements("linalg.norm")
@rounded_once
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Operand:
    axes = axes_of(x, axis)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"norm: there are {len(axes)} axes to reduce, expected 1 or 2")
    matrices = shapes.moveaxis(x, axes, (-2, -1))
    if ord in (None, "fro", "f"):
        y = vector_norm(axes_last(x, axes), axis=-1)
    elif ord == "nuc":
        y = reduce(np.add, svdvals(matrices), -1)
    elif ord in (2, -2, 1, -1, math.inf, -math.inf):
        if abs(ord) == 2:
            candidates = svdvals(matrices)
        else:
            candidates = reduce(np.add, ops.abs(matrices), -2 if abs(ord) == 1 else -1)
        y = reduce(np.maximum if ord > 0 else np.minimum, candidates, -1)
    else:
        raise ValueError(
            f'norm: ord is {ord!r}, expected "fro", "nuc", ±1, ±2 or ±inf for matrices'
        )
    return ops.reshape(y, kept_shape(x, axes)) if keepdims else y


@implements("linalg.matrix_norm")
def matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Operand:
    return norm(x, ord, (-2, -1), keepdims)
