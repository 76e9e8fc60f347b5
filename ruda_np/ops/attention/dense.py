"""Attention that forms its whole matrix of weights, and so takes any mask."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

from ruda_np.autograd import Node, Operand, data_of
from ruda_np.autograd.recording import warn
from ruda_np.backend import Array, Backend, DType, Shape, backend_of, work_dtype
from ruda_np.backend.portable.softmax import masked_softmax_forward, softmax_backward
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.activations.dropout import dropout
from ruda_np.ops.broadcasting import unbroadcast
from ruda_np.ops.elementwise.arithmetic import where
from ruda_np.ops.elementwise.cast import cast, widened
from ruda_np.ops.linear_algebra.matmul import matmul
from ruda_np.ops.shapes.views import reshape, transpose

Arguments = ParamSpec("Arguments")


def _check_mask(op: str, mask: Operand | None, **scores: Operand) -> None:
    if mask is not None and operands.any_dtype(op, "mask", mask).kind != "b":
        check.float_dtype(op, **scores, mask=mask)


def _additive(backend: Backend, mask: Array | None, dtype: DType) -> Array | None:
    if mask is None or mask.dtype.kind != "b":
        return mask
    return backend.xp.where(mask, backend.zeros((), work_dtype(dtype)), -math.inf)


def _mask_gradient(backend: Backend, dweights: Array, weights: Array, shape: Shape) -> Array:
    dscores = softmax_backward(backend, backend.widen(dweights), backend.widen(weights), 1.0)
    return unbroadcast(backend, dscores, shape)


@dataclass
class _SoftmaxScaledMasked(Node):
    """Saves y."""

    scale: float

    fresh_gradients = True

    def forward(self, scores: Array, mask: Array | None) -> Array:
        self.mask_shape = () if mask is None else mask.shape
        mask = _additive(self.backend, mask, scores.dtype)
        y = masked_softmax_forward(self.backend, scores, mask, self.scale)
        self.save(y)
        return y

    def backward(self, grad: Array) -> tuple[Array, Array | None]:
        (y,) = self.saved
        dmask = (
            _mask_gradient(self.backend, grad, y, self.mask_shape) if self.needs_grad[1] else None
        )
        return softmax_backward(self.backend, grad, y, self.scale), dmask


def softmax_scaled_masked(scores: Operand, mask: Operand | None, scale: float) -> Operand:
    """softmax(scale·scores + mask) over the last axis. A row that is all hidden gives zeros.

    The mask broadcasts to the scores: 0 keeps and −∞ hides. A boolean mask keeps where it is True.
    """
    op = "softmax_scaled_masked"
    check.float_dtype(op, scores=scores)
    check.shape(op, "scores", scores, (..., "keys"))
    check.not_empty(op, "scores", scores, first_axis=scores.ndim - 1)
    _check_mask(op, mask, scores=scores)
    if mask is not None:
        operands.broadcasts_to(op, "mask", mask.shape, scores.shape)
    return _SoftmaxScaledMasked(check.finite(op, "scale", scale)).apply(scores, mask)


@dataclass
class _Attention(Node):
    """Saves q, k, v and the weights, which stay in the work dtype."""

    scale: float
    causal: bool
    mask_shape: Shape

    fresh_gradients = True

    def forward(self, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
        backend, xp = self.backend, self.xp
        scores = backend.matmul(q, k.swapaxes(-1, -2), dtype=work_dtype(q.dtype))
        if mask is not None:
            self.given_shape = mask.shape
            mask = backend.widen(_additive(backend, mask.reshape(self.mask_shape), q.dtype))
        if self.causal:
            past = xp.arange(q.shape[-2])[:, None] >= xp.arange(k.shape[-2])
            shown = backend.zeros((), scores.dtype) if mask is None else mask
            mask = xp.where(past, shown, -math.inf)
        weights = masked_softmax_forward(backend, scores, mask, self.scale)
        self.save(q, k, v, weights)
        return backend.matmul(weights, backend.widen(v), dtype=q.dtype)

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        backend, (q, k, v, weights) = self.backend, self.saved
        dq = dk = dv = dmask = None
        if self.needs_grad[2]:
            dv = backend.matmul(weights.swapaxes(-1, -2), backend.widen(grad))
        if self.needs_grad[0] or self.needs_grad[1] or self.needs_grad[3]:
            dweights = backend.matmul(grad, v.swapaxes(-1, -2), dtype=weights.dtype)
            dscores = softmax_backward(backend, dweights, weights, self.scale)
            if self.needs_grad[0]:
                dq = backend.matmul(dscores, backend.widen(k))
            if self.needs_grad[1]:
                dk = backend.matmul(dscores.swapaxes(-1, -2), backend.widen(q))
            if self.needs_grad[3]:
                dmask = _mask_gradient(backend, dweights, weights, self.mask_shape)
                dmask = dmask.reshape(self.given_shape)
        return dq, dk, dv, dmask


def _with_pytorchs_habits(op: Callable[Arguments, Operand]) -> Callable[Arguments, Operand]:
    """Takes its names, and notices its fifth argument: a dropout rate, which is a round number.

    The names stay out of the signature, by which `reference.check` calls other stacks' functions.
    """

    @functools.wraps(op)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Operand:
        for theirs, ours in (("attn_mask", "mask"), ("is_causal", "causal")):
            if theirs in kwargs and ours not in kwargs:
                kwargs[ours] = kwargs.pop(theirs)
        result = op(*args, **kwargs)
        given: Any = args
        scale = given[4] if len(given) > 4 else None
        is_round = scale is not None and 0 <= scale < 1 and round(scale, 3) == scale
        if is_round and not math.isclose(given[4], given[0].shape[-1] ** -0.5):
            warn(
                f"{op.__name__}: the fifth argument is scale, and it is {scale!r}, which looks "
                "like PyTorch's dropout_p; pass it by name, as dropout_p= or as scale="
            )
        return result

    return checked


@_with_pytorchs_habits
def scaled_dot_product_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    scale: float | None = None,
    causal: bool = False,
    *,
    dropout_p: float = 0.0,
) -> Operand:
    """y = softmax(scale·q·kᵀ + mask)·v, where `scale` is 1/√D by default.

    q [..., Sq, D], k [..., Sk, D], v [..., Sk, E] → [..., Sq, E]. The mask is additive, or boolean
    with True for keep. It broadcasts to [..., Sq, Sk], or is that array flattened to rows. With
    `causal`, query i also sees only keys j ≤ i. A query that sees no key gives zeros. `dropout_p`
    drops attention weights. PyTorch's `attn_mask` and `is_causal` stand for `mask` and `causal`.
    """
    op = "scaled_dot_product_attention"
    check.float_dtype(op, q=q, k=k, v=v)
    check.shape(op, "q", q, (..., "Sq", "D"))
    check.shape(op, "k", k, (*q.shape[:-2], "Sk", q.shape[-1]))
    check.shape(op, "v", v, (*k.shape[:-1], "E"))
    for name, operand in (("q", q), ("k", k), ("v", v)):
        check.not_empty(op, name, operand, first_axis=q.ndim - 2)
    _check_mask(op, mask, q=q)
    mask_shape = weights_shape = (*q.shape[:-1], k.shape[-2])
    if mask is not None and mask.shape != (math.prod(q.shape[:-1]), k.shape[-2]):
        operands.broadcasts_to(op, "mask", mask_shape := mask.shape, weights_shape)
    scale = q.shape[-1] ** -0.5 if scale is None else check.finite(op, "scale", scale)
    if not check.drop_rate(op, "dropout_p", dropout_p):
        return _Attention(scale, bool(causal), mask_shape).apply(q, k, v, mask)
    scores = matmul(widened(q), transpose(widened(k), -1, -2))
    mask = None if mask is None else reshape(widened(mask), mask_shape)
    if causal:
        past = backend_of(data_of(q)).xp.tri(*weights_shape[-2:], dtype=bool)
        if mask is not None:
            hidden = False if mask.dtype.kind == "b" else -math.inf
            past = where(past, mask, operands.constant(hidden, mask.dtype, beside=q))
        mask = past
    weights = dropout(_SoftmaxScaledMasked(scale).apply(scores, mask), dropout_p)
    return cast(matmul(weights, widened(v)), q.dtype)
