"""Softmax and log-softmax over the last axis."""

import math
from typing import Any

from ruda_np.backend.kernel import kernel
from ruda_np.backend.protocol import Array, Backend


def attention_weights(xp: Any, scores: Array) -> tuple[Array, Array]:
    """The softmax and the logsumexp of wide scores. A row of −∞ gives zeros and 0."""
    peak = scores.max(axis=-1, keepdims=True)
    hidden = peak == -math.inf
    peak = xp.where(hidden, 0.0, peak)
    weights = xp.exp(scores - peak)
    total = xp.where(hidden, 1.0, weights.sum(axis=-1, keepdims=True))
    weights /= total
    return weights, (peak + xp.log(total))[..., 0]


def _below_peak(backend: Backend, x: Array) -> Array:
    x = backend.widen(x)
    return x - x.max(axis=-1, keepdims=True)


@kernel
def softmax_forward(backend: Backend, x: Array) -> Array:
    weights = backend.xp.exp(_below_peak(backend, x))
    return backend.cast(weights / weights.sum(axis=-1, keepdims=True), x.dtype)


@kernel
def masked_softmax_forward(backend: Backend, x: Array, mask: Array | None, scale: float) -> Array:
    """softmax(scale·x + mask), or zeros where a whole row is −∞. The mask broadcasts to x."""
    scores = backend.widen(x) * scale
    if mask is not None:
        scores += backend.widen(mask)
    return backend.cast(attention_weights(backend.xp, scores)[0], x.dtype)


@kernel
def softmax_backward(backend: Backend, grad: Array, y: Array, scale: float) -> Array:
    grad, y = backend.widen(grad), backend.widen(y)
    return scale * y * (grad - (grad * y).sum(axis=-1, keepdims=True))


@kernel
def log_softmax_forward(backend: Backend, x: Array) -> Array:
    xp, shifted = backend.xp, _below_peak(backend, x)
    return backend.cast(shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True)), x.dtype)


@kernel
def log_softmax_backward(backend: Backend, grad: Array, y: Array) -> Array:
    grad = backend.widen(grad)
    return grad - backend.xp.exp(backend.widen(y)) * grad.sum(axis=-1, keepdims=True)
