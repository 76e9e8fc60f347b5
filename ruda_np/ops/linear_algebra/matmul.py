"""Matrix products."""

from dataclasses import dataclass

from ruda_np.autograd import Node, Operand
from ruda_np.autograd.tensor import _NDARRAY
from ruda_np.backend import Array, Backend, Shape, work_dtype
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.broadcasting import as_rows, unbroadcast
from ruda_np.ops.operands import float_array

# Below this many elements in each matrix, NumPy is done before a backend has chosen a kernel.
_TINY = 1024


def _flipped(matrices: Array, wanted: bool = True) -> Array:
    return matrices.swapaxes(-1, -2) if wanted else matrices


def _product(backend: Backend, a: Array, b: Array) -> Array:
    if b.ndim == 2 < a.ndim:  # one large product in place of many small ones
        return backend.matmul(as_rows(a), b).reshape(*a.shape[:-1], b.shape[1])
    return backend.matmul(a, b)


def _summed_product(backend: Backend, a: Array, b: Array, shape: Shape) -> Array:
    """a·b, summed over the leading axes that `shape` lacks."""
    if a.shape[:-2] == shape[:-2] and b.shape[:-2] in (shape[:-2], ()):
        return _product(backend, a, b)
    if len(shape) == 2 and a.shape[:-2] == b.shape[:-2]:
        return backend.matmul(as_rows(_flipped(a)).T, as_rows(b), dtype=work_dtype(a.dtype))
    return unbroadcast(backend, backend.matmul(a, b, dtype=work_dtype(a.dtype)), shape)


@dataclass
class _Matmul(Node):
    """a·b, with either one transposed first. Saves a and b."""

    flip_a: bool = False
    flip_b: bool = False

    fresh_gradients = True

    def matrices(self) -> tuple[Array, Array]:
        """The factors, with a vector as a row on the left and as a column on the right."""
        a, b = self.saved
        a = a[None] if a.ndim == 1 else _flipped(a, self.flip_a)
        b = b[:, None] if b.ndim == 1 else _flipped(b, self.flip_b)
        return a, b

    def forward(self, a: Array, b: Array) -> Array:
        self.save(a, b)
        y = _product(self.backend, *self.matrices())
        self.shape = (*leading, rows, columns) = y.shape
        return y.reshape([*leading, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)])

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        (a, b), grad = self.matrices(), grad.reshape(self.shape)
        da = db = None
        if self.needs_grad[0]:
            da = _flipped(self.gradient(grad, _flipped(b), a), self.flip_a)
            da = da.reshape(self.saved[0].shape)
        if self.needs_grad[1]:
            db = _flipped(self.gradient(_flipped(a), grad, b), self.flip_b)
            db = db.reshape(self.saved[1].shape)
        return da, db

    def gradient(self, left: Array, right: Array, factor: Array) -> Array:
        """Laid out as the factor is, so that undoing a permutation needs no copy."""
        if factor.strides[-2] == factor.itemsize != factor.strides[-1]:
            return _flipped(self.gradient(_flipped(right), _flipped(left), _flipped(factor)))
        is_broadcast = not left.shape[:-2] == right.shape[:-2] == factor.shape[:-2]
        if is_broadcast or factor.flags.c_contiguous:
            return _summed_product(self.backend, left, right, factor.shape)
        order = sorted(range(factor.ndim - 1), key=lambda axis: -abs(factor.strides[axis]))
        order.append(factor.ndim - 1)
        out = self.backend.empty([factor.shape[axis] for axis in order], left.dtype)
        out = out.transpose([order.index(axis) for axis in range(factor.ndim)])
        return self.backend.matmul(left, right, out=out)


class _TinyMatmul(Node):
    """a·b, for two small matrices. Saves a and b."""

    fresh_gradients = True
    _checks_gradient_shapes = False

    def forward(self, a: Array, b: Array) -> Array:
        self.save(a, b)
        return a.dot(b)

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        a, b = self.saved
        return (
            grad.dot(b.T) if self.needs_grad[0] else None,
            a.T.dot(grad) if self.needs_grad[1] else None,
        )


def _are_tiny_factors(a: object, b: object) -> bool:
    x, y = float_array(a), float_array(b)
    if not type(x) is type(y) is _NDARRAY or x.dtype is not y.dtype:
        return False
    if x.itemsize <= 2 or not x.ndim == y.ndim == 2:
        return False
    (rows, inner), (same, columns) = x.shape, y.shape
    return inner == same and x.size < _TINY and y.size < _TINY and rows * columns < _TINY


def matmul(a: Operand, b: Operand) -> Operand:
    """a @ b by NumPy's rules: [..., M, K] times [..., K, N] → [..., M, N].

    Leading axes broadcast. A vector counts as one row on the left, and as one column on the right.
    """
    if _are_tiny_factors(a, b):
        return _TinyMatmul().apply(a, b)
    check.float_dtype("matmul", a=a, b=b)
    check.shape("matmul", "a", a, (..., "K"))
    check.shape("matmul", "b", b, a.shape[-1:] if b.ndim == 1 else (..., a.shape[-1], "N"))
    if a.ndim > 2 and b.ndim > 2:
        leading = {"the batch of a": a.shape[:-2], "the batch of b": b.shape[:-2]}
        operands.broadcast_shape("matmul", **leading)
    return _Matmul().apply(a, b)


def matmul_nt(a: Operand, b: Operand) -> Operand:
    """a·bᵀ: [M, K], [N, K] → [M, N]."""
    check.float_dtype("matmul_nt", a=a, b=b)
    check.shape("matmul_nt", "a", a, ("M", "K"))
    check.shape("matmul_nt", "b", b, ("N", a.shape[1]))
    return _Matmul(flip_b=True).apply(a, b)


def _batched(op: str, a: Operand, b: Operand, node: _Matmul) -> Operand:
    check.float_dtype(op, a=a, b=b)
    check.shape(op, "a", a, ("N", "K", "M") if node.flip_a else ("N", "M", "K"))
    count, inner = a.shape[0], a.shape[1 if node.flip_a else 2]
    check.shape(op, "b", b, (count, "P", inner) if node.flip_b else (count, inner, "P"))
    check.not_empty(op, "a", a, first_axis=1)
    check.not_empty(op, "b", b, first_axis=1)
    return node.apply(a, b)


def bmm(a: Operand, b: Operand) -> Operand:
    """a·b for each of N pairs: [N, M, K], [N, K, P] → [N, M, P]."""
    return _batched("bmm", a, b, _Matmul())


def bmm_nt(a: Operand, b: Operand) -> Operand:
    """a·bᵀ for each of N pairs: [N, M, K], [N, P, K] → [N, M, P]."""
    return _batched("bmm_nt", a, b, _Matmul(flip_b=True))


def bmm_tn(a: Operand, b: Operand) -> Operand:
    """aᵀ·b for each of N pairs: [N, K, M], [N, K, P] → [N, M, P]."""
    return _batched("bmm_tn", a, b, _Matmul(flip_a=True))
