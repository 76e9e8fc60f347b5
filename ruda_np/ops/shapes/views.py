"""The same elements under another shape or axis order. Results are views where they can be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array, Backend, Shape
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.broadcasting import unbroadcast
from ruda_np.ops.operands import Axes


class View(Node):
    """A node that only rearranges elements, both ways."""

    takes_wide_gradients = _only_moves_data = True
    _checks_gradient_shapes = False


@dataclass
class _Reshape(View):
    """Saves nothing."""

    shape: Shape

    def forward(self, x: Array) -> Array:
        self.source_shape = x.shape
        return x.reshape(self.shape)

    def backward(self, grad: Array) -> Array:
        return grad.reshape(self.source_shape)


def reshape(x: Operand, shape: int | Sequence[int]) -> Operand:
    """The same elements in the same order. One size may be −1, which takes what is left."""
    operands.any_dtype("reshape", "x", x)
    given = operands.listed(shape)
    sizes = [check.integer("reshape", "a size", size, minimum=-1) for size in given]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = x.size // -math.prod(sizes)
    if -1 in sizes or math.prod(sizes) != x.size:
        raise ValueError(
            f"reshape: shape is {list(given)}, expected one that holds the {x.size} elements of "
            f"{list(x.shape)}, with at most one −1 and no 0 beside it"
        )
    return _Reshape(tuple(sizes)).apply(x)


def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1) -> Operand:
    """Axes `start_dim` to `end_dim`, both included, as one."""
    operands.any_dtype("flatten", "x", x)
    shape = x.shape or (1,)
    start = check.axis("flatten", "start_dim", start_dim, len(shape))
    stop = check.axis("flatten", "end_dim", end_dim, len(shape)) + 1
    if start >= stop:
        raise ValueError(f"flatten: start_dim is {start_dim}, expected at most end_dim, {end_dim}")
    return _Reshape((*shape[:start], math.prod(shape[start:stop]), *shape[stop:])).apply(x)


def squeeze(x: Operand, dim: Axes = None) -> Operand:
    """Drop the axes of size 1: all of them, or those among `dim`."""
    operands.any_dtype("squeeze", "x", x)
    axes = operands.axes("squeeze", "dim", dim, x.ndim)
    shape = tuple(size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes)
    return _Reshape(shape).apply(x)


def unsqueeze(x: Operand, dim: int) -> Operand:
    """Insert an axis of size 1, which is axis `dim` of the result."""
    operands.any_dtype("unsqueeze", "x", x)
    axis = check.axis("unsqueeze", "dim", dim, x.ndim + 1)
    return _Reshape((*x.shape[:axis], 1, *x.shape[axis:])).apply(x)


@dataclass
class Expand(View):
    """Broadcasts to a shape. Saves nothing."""

    shape: Shape

    def forward(self, x: Array) -> Array:
        self.source_shape = x.shape
        return self.xp.broadcast_to(x, self.shape)

    def backward(self, grad: Array) -> Array:
        return unbroadcast(self.backend, grad, self.source_shape)


@dataclass
class _Permute(View):
    """Saves nothing."""

    axes: Sequence[int]

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Array) -> Array:
        return grad.transpose([self.axes.index(axis) for axis in range(grad.ndim)])


def permute(x: Operand, dims: Sequence[int]) -> Operand:
    """Axis i of the result is axis dims[i] of x."""
    operands.any_dtype("permute", "x", x)
    axes = operands.axes("permute", "dims", dims, x.ndim)
    if len(axes) != x.ndim:
        raise ValueError(f"permute: dims is {dims!r}, expected all {x.ndim} axes of x")
    return _Permute(axes).apply(x)


@dataclass
class _Transpose(View):
    """Saves nothing."""

    first: int
    second: int

    def forward(self, x: Array) -> Array:
        return x.swapaxes(self.first, self.second)

    backward = forward


def transpose(x: Operand, dim0: int, dim1: int) -> Operand:
    """Two axes swapped."""
    if (array := operands.float_array(x)) is None:
        operands.any_dtype("transpose", "x", array := x)
    ndim = array.ndim
    first = check.axis("transpose", "dim0", dim0, ndim)
    return _Transpose(first, check.axis("transpose", "dim1", dim1, ndim)).apply(x)


def _swap_middle(backend: Backend, x: Array, sizes: Shape, shape: Shape) -> Array:
    return backend.contiguous(x.reshape(sizes).swapaxes(1, 2)).reshape(shape)


@dataclass
class _SwapMiddle(Node):
    """Reads x as four axes, swaps the middle two and reshapes. Saves nothing."""

    sizes: Shape
    shape: Shape

    def forward(self, x: Array) -> Array:
        self.source_shape = x.shape
        return _swap_middle(self.backend, x, self.sizes, self.shape)

    def backward(self, grad: Array) -> Array:
        outer, second, third, inner = self.sizes
        return _swap_middle(self.backend, grad, (outer, third, second, inner), self.source_shape)


def _head_sizes(op: str, x: Operand, batch: int, seq_len: int, num_heads: int) -> Shape:
    check.float_dtype(op, x=x)
    sizes = (
        check.integer(op, "batch", batch, minimum=0),
        check.integer(op, "seq_len", seq_len),
        check.integer(op, "num_heads", num_heads),
    )
    check.not_empty(op, "x", x, first_axis=1)
    return sizes


def split_heads(x: Operand, batch: int, seq_len: int, num_heads: int) -> Operand:
    """[B·S, H·D] → [B·H, S, D]."""
    batch, seq_len, num_heads = _head_sizes("split_heads", x, batch, seq_len, num_heads)
    check.shape("split_heads", "x", x, (batch * seq_len, "H·D"))
    width, left_over = divmod(x.shape[1], num_heads)
    if left_over:
        raise ValueError(
            f"split_heads: num_heads is {num_heads}, expected a divisor of x's width, {x.shape[1]}"
        )
    sizes = (batch, seq_len, num_heads, width)
    return _SwapMiddle(sizes, (batch * num_heads, seq_len, width)).apply(x)


def merge_heads(x: Operand, batch: int, seq_len: int, num_heads: int) -> Operand:
    """[B·H, S, D] → [B·S, H·D]."""
    batch, seq_len, num_heads = _head_sizes("merge_heads", x, batch, seq_len, num_heads)
    check.shape("merge_heads", "x", x, (batch * num_heads, seq_len, "D"))
    sizes = (batch, num_heads, seq_len, x.shape[2])
    return _SwapMiddle(sizes, (batch * seq_len, num_heads * x.shape[2])).apply(x)
