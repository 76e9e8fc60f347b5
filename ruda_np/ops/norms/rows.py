"""Norms over the last axis. Variances are biased, and eps sits inside the root."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array
from ruda_np.backend.portable import norms as kernels
from ruda_np.ops import checks as check
from ruda_np.ops.broadcasting import as_rows
from ruda_np.ops.operands import float_array

Arguments = ParamSpec("Arguments")


def _width(op: str, x: Operand) -> int:
    if not (shape := x.shape) or not shape[-1]:
        check.shape(op, "x", x, (..., "D"))
        check.not_empty(op, "x", x, first_axis=x.ndim - 1)
    return shape[-1]


@dataclass
class _RmsNorm(Node):
    """Saves x and weight."""

    eps: float
    weight_offset: float

    fresh_gradients = True

    def forward(self, x: Array, weight: Array) -> Array:
        self.save(x, weight)
        y = kernels.rms_norm_forward(self.backend, as_rows(x), weight, self.eps, self.weight_offset)
        return y.reshape(x.shape)

    def backward(self, grad: Array) -> tuple[Array, Array]:
        x, weight = self.saved
        dx, dweight = kernels.rms_norm_backward(
            self.backend, as_rows(grad), as_rows(x), weight, self.eps, self.weight_offset
        )
        return dx.reshape(grad.shape), dweight


def rms_norm(
    x: Operand, weight: Operand, eps: float = 1e-5, *, weight_offset: float = 0.0
) -> Operand:
    """y = x/√(mean(x²) + eps)·(weight + weight_offset), for x [..., D] and weight [D].

    Qwen3.5 and Gemma store their weights around 0 and use an offset of 1.
    Zhang and Sennrich, arXiv:1910.07467.
    """
    check.float_dtype("rms_norm", x=x, weight=weight)
    check.shape("rms_norm", "weight", weight, (_width("rms_norm", x),))
    eps = check.positive("rms_norm", "eps", eps)
    return _RmsNorm(eps, check.finite("rms_norm", "weight_offset", weight_offset)).apply(x, weight)


@dataclass
class _LayerNorm(Node):
    """Saves x and weight."""

    eps: float

    fresh_gradients = True

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        self.save(x, weight)
        y = kernels.layer_norm_forward(self.backend, as_rows(x), weight, bias, self.eps)
        return y.reshape(x.shape)

    def backward(self, grad: Array) -> tuple[Array, Array, Array]:
        x, weight = self.saved
        dx, dweight, dbias = kernels.layer_norm_backward(
            self.backend, as_rows(grad), as_rows(x), weight, self.eps
        )
        return dx.reshape(grad.shape), dweight, dbias


def _or_in_pytorchs_order(op: Callable[Arguments, Operand]) -> Callable[Arguments, Operand]:
    """PyTorch has the normalised shape after x, where a weight could never be."""

    @functools.wraps(op)
    def either(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Operand:
        given: Any = args
        if len(given) > 1 and type(given[1]) is tuple:
            check.shape(op.__name__, "x", given[0], (..., *given[1]))
            given = given[0], *given[2:]
        return op(*given, **kwargs)

    return either


@_or_in_pytorchs_order
def layer_norm(
    x: Operand, weight: Operand, bias: Operand | None = None, eps: float = 1e-5
) -> Operand:
    """y = (x − mean)/√(variance + eps)·weight + bias, for x [..., D], weight and bias [D].

    Ba et al., arXiv:1607.06450. PyTorch's `layer_norm(x, (D,), weight, bias, eps)` works too.
    """
    check.float_dtype("layer_norm", x=x, weight=weight, **check.given(bias=bias))
    check.shape("layer_norm", "weight", weight, (_width("layer_norm", x),))
    check.shape("layer_norm", "bias", bias, weight.shape)
    return _LayerNorm(check.positive("layer_norm", "eps", eps)).apply(x, weight, bias)


class NormalizedSum(NamedTuple):
    total: Operand
    normalized: Operand


@dataclass
class _AddNorm(Node):
    """Saves the sum and weight."""

    eps: float
    weight_offset: float
    centred: bool

    takes_absent_gradients = True
    takes_wide_gradients = True

    def forward(
        self, x: Array, branch: Array | None, weight: Array, bias: Array | None
    ) -> tuple[Array, Array]:
        rows, added = as_rows(x), None if branch is None else as_rows(branch)
        self.options = self.eps, self.weight_offset, self.centred
        total, y = kernels.add_norm_forward(self.backend, rows, added, weight, bias, *self.options)
        self.save(total, weight)
        return total.reshape(x.shape), y.reshape(x.shape)

    def backward(self, dtotal: Array | None, grad: Array | None) -> tuple[Array | None, ...]:
        if grad is None:
            return dtotal, dtotal, None, None
        dtotal, has_branch = None if dtotal is None else as_rows(dtotal), self.needs_grad[1]
        total, weight = self.saved
        dx, dbranch, dweight, dbias = kernels.add_norm_backward(
            self.backend, dtotal, as_rows(grad), total, weight, *self.options, has_branch
        )
        dbranch = None if dbranch is None else dbranch.reshape(grad.shape)
        return dx.reshape(grad.shape), dbranch, dweight, dbias


def _are_usual(x: Operand, branch: Operand, weight: Operand) -> bool:
    rows, added, gains = float_array(x), float_array(branch), float_array(weight)
    if rows is None or added is None or gains is None:
        return False
    fits = added.shape == rows.shape and gains.shape == rows.shape[-1:] not in ((), (0,))
    return fits and rows.dtype is added.dtype is gains.dtype


def _add_norm(
    op: str,
    node: _AddNorm,
    x: Operand,
    branch: Operand | None,
    weight: Operand,
    bias: Operand | None,
) -> NormalizedSum:
    if bias is not None or not _are_usual(x, x if branch is None else branch, weight):
        check.float_dtype(op, x=x, weight=weight, **check.given(branch=branch, bias=bias))
        check.shape(op, "weight", weight, (_width(op, x),))
        check.shape(op, "branch", branch, x.shape)
        check.shape(op, "bias", bias, weight.shape)
    return NormalizedSum(*node.apply(x, branch, weight, bias))


def add_rms_norm(
    x: Operand,
    branch: Operand | None,
    weight: Operand,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
) -> NormalizedSum:
    """total = x + branch and `rms_norm(total)`, in one pass each way, for two arrays [..., D].

    Without a branch, total is x. Use it in x's place all the same: backward then adds the residual
    stream's gradient in the norm's own pass. That gradient stays in float32 for half precision.
    """
    op = "add_rms_norm"
    eps, offset = check.positive(op, "eps", eps), check.finite(op, "weight_offset", weight_offset)
    return _add_norm(op, _AddNorm(eps, offset, centred=False), x, branch, weight, None)


def add_layer_norm(
    x: Operand,
    branch: Operand | None,
    weight: Operand,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> NormalizedSum:
    """total = x + branch and `layer_norm(total)`. See `add_rms_norm`."""
    node = _AddNorm(check.positive("add_layer_norm", "eps", eps), 0.0, centred=True)
    return _add_norm("add_layer_norm", node, x, branch, weight, bias)


@dataclass
class _RmsNormGated(Node):
    """Saves x, weight, bias and gate."""

    eps: float

    fresh_gradients = True

    def as_rows(self) -> list[Array]:
        width = self.saved[0].shape[-1]
        return [None if a is None else a.reshape(a.size // width, width) for a in self.saved]

    def forward(self, x: Array, weight: Array, bias: Array | None, gate: Array) -> Array:
        self.save(x, weight, bias, gate)
        x_rows, weight, bias, gate = self.as_rows()
        y = kernels.rms_norm_gated_forward(self.backend, x_rows, weight, bias, gate, self.eps)
        return y.reshape(x.shape)

    def backward(self, grad: Array) -> tuple[Array, ...]:
        x, weight, bias, gate = self.as_rows()
        grads = kernels.rms_norm_gated_backward(
            self.backend, as_rows(grad), x, weight, bias, gate, self.eps
        )
        shapes = grad.shape, self.saved[1].shape, self.saved[1].shape, grad.shape
        return tuple([array.reshape(shape) for array, shape in zip(grads, shapes, strict=True)])


def rms_norm_gated(
    x: Operand, weight: Operand, bias: Operand | None, gate: Operand, eps: float = 1e-5
) -> Operand:
    """y = (x/√(mean(x²) + eps)·weight + bias)·silu(gate): the norm first, the gate last.

    x and gate are [..., D]. weight and bias hold G·D numbers, read as [G, D], and row i of the
    flattened x uses their row i mod G. So x [B, T, H, D] with weight [H, D] is a norm per head.
    """
    op = "rms_norm_gated"
    check.float_dtype(op, x=x, weight=weight, gate=gate, **check.given(bias=bias))
    width, rows = _width(op, x), math.prod(x.shape[:-1])
    groups, left_over = divmod(weight.size, width)
    if left_over or not groups or rows % groups:
        raise ValueError(
            f"{op}: weight has shape {list(weight.shape)}, expected G·{width} numbers, for a G "
            f"that divides the {rows} rows of x"
        )
    check.shape(op, "bias", bias, weight.shape)
    check.shape(op, "gate", gate, x.shape)
    return _RmsNormGated(check.positive(op, "eps", eps)).apply(x, weight, bias, gate)
