"""Attention with what serving and long-context kernels add: sinks, a soft cap and the log-sum-exp.

The masks, the blocks of queries and the backward pass are `flash_attention`'s (Dao, arXiv
2307.08691). Sinks are gpt-oss's (arXiv 2508.10925), and the cap is Gemma 2's (arXiv 2408.00118).
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array
from ruda_np.backend.portable.attention import Pattern, _blocks, _by_group, _product, _scores
from ruda_np.ops import checks as check
from ruda_np.ops.attention.flash import _check_shapes, _key_mask, _visible_keys, _with_heads

_OP = "attention"


class AttentionResult(NamedTuple):
    output: Operand
    log_sum_exp: Operand


@dataclass
class _Attention(Node):
    """Saves its inputs and both results. No array is larger than a block of queries by the keys."""

    scale: float
    soft_cap: float | None
    pattern: Pattern

    def forward(self, q: Array, k: Array, v: Array, sinks: Array | None) -> tuple[Array, Array]:
        backend, xp = self.backend, self.xp
        queries, keys, values, sink = self._laid_out(q, k, v, sinks)
        y = backend.empty((*queries.shape[:3], v.shape[-1]), queries.dtype)
        lse = backend.empty((*queries.shape[:3], 1), queries.dtype)
        for rows, columns in _blocks(self.pattern, k.shape[-2]):
            scores, _ = self._scores_and_slopes(queries, keys, rows, columns)
            peak = self._zero_if_empty(xp.maximum(scores.max(axis=3, keepdims=True), sink))
            weights = xp.exp(scores - peak)
            total = weights.sum(axis=3, keepdims=True) + xp.exp(sink - peak)
            weighted = _product(backend, weights, values[:, :, columns])
            y[:, :, rows] = weighted / xp.where(total == 0, 1.0, total)
            lse[:, :, rows] = peak + xp.log(total)
        y = backend.cast(y, q.dtype)
        self.save(q, k, v, sinks, y, lse)
        return y.reshape(*q.shape[:-1], v.shape[-1]), lse.reshape(q.shape[:-1])

    def backward(self, grad: Array, grad_lse: Array) -> tuple[Array | None, ...]:
        backend, xp = self.backend, self.xp
        q, k, v, sinks, y, lse = self.saved
        queries, keys, values, sink = self._laid_out(q, k, v, sinks)
        grad = backend.widen(_with_heads(grad, k))
        # The slope of the log-sum-exp in a score is that score's weight, so it joins delta.
        delta = (grad * backend.widen(y)).sum(axis=3, keepdims=True) - grad_lse.reshape(lse.shape)
        delta, lse = xp.where(lse == -math.inf, 0.0, delta), self._zero_if_empty(lse)

        def summed_over_queries(per_key: Array, per_query: Array) -> Array:
            left, right = (_by_group(x, keys.shape[1]) for x in (per_key, per_query))
            return backend.matmul(left.swapaxes(2, 3), right)

        dq, dk, dv = (backend.zeros(x.shape, x.dtype) for x in (queries, keys, values))
        for rows, columns in _blocks(self.pattern, k.shape[-2]):
            scores, slopes = self._scores_and_slopes(queries, keys, rows, columns)
            weights = xp.exp(scores - lse[:, :, rows])
            dscores = _product(backend, grad[:, :, rows], values[:, :, columns].swapaxes(2, 3))
            dscores -= delta[:, :, rows]
            dscores *= weights if slopes is None else weights * slopes
            dq[:, :, rows] = _product(backend, dscores, keys[:, :, columns]) * self.scale
            dk[:, :, columns] += summed_over_queries(dscores, queries[:, :, rows])
            dv[:, :, columns] += summed_over_queries(weights, grad[:, :, rows])
        dsinks = None
        if sinks is not None:
            by_head = -(xp.exp(sink - lse) * delta).sum(axis=(2, 3))
            dsinks = by_head.reshape(math.prod(q.shape[:-3]), *sinks.shape).sum(axis=0)
        return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape), dsinks

    def _laid_out(self, q: Array, k: Array, v: Array, sinks: Array | None) -> tuple[Any, ...]:
        """Wide [B, H, S, ·] arrays, with q scaled. No sink is the same as one of −∞."""
        queries, keys, values = (self.backend.widen(_with_heads(x, k)) for x in (q, k, v))
        if sinks is None:
            sink = self.xp.full((), -math.inf, queries.dtype)
        else:
            sink = self.xp.broadcast_to(self.backend.widen(sinks), q.shape[:-2])
            sink = sink.reshape(*queries.shape[:2], 1, 1)
        return queries * self.scale, keys, values, sink

    def _scores_and_slopes(
        self, queries: Array, keys: Array, rows: slice, columns: slice
    ) -> tuple[Array, Array | None]:
        """One block's scores, −∞ where hidden, and the cap's slopes if there is one."""
        scores = _scores(self.backend, queries, keys, self.pattern, rows, columns)
        if self.soft_cap is None:
            return scores, None
        bent = self.xp.tanh(scores / self.soft_cap)
        return self.xp.where(scores == -math.inf, scores, self.soft_cap * bent), 1 - bent * bent

    def _zero_if_empty(self, shift: Array) -> Array:
        return self.xp.where(shift == -math.inf, 0.0, shift)


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    scale: float | None = None,
    *,
    causal: bool,
    query_offset: int = 0,
    cu_seqlens: Any = None,
    key_mask: Any = None,
    window: int | None = None,
    sinks: Operand | None = None,
    soft_cap: float | None = None,
) -> AttentionResult:
    """`flash_attention` with sinks and a soft cap, which also gives each query's log-sum-exp.

    q [B, H, Sq, D], k [B, G, Sk, D], v [B, G, Sk, E], sinks [H] → [B, H, Sq, E] and [B, H, Sq].
    The other ranks, `scale` and the masks are those of `flash_attention`.

    The scores are s = scale·q·kᵀ, or soft_cap·tanh(s / soft_cap). Over the keys that a query sees,
    log_sum_exp = ln(exp(sink) + Σ exp(s)) and output = Σ exp(s − log_sum_exp)·v. So a sink is a key
    with no value, neither scaled nor capped, and it is in the log-sum-exp, as in FlashAttention-4.

    A query that sees no key gives zeros, and its sink as the log-sum-exp. With no sinks that is −∞,
    as in FlexAttention and FlashAttention-4; FlashAttention-2 writes +∞.
    """
    check.float_dtype(_OP, q=q, k=k, v=v, **check.given(sinks=sinks))
    _check_shapes(q, k, v)
    check.shape(_OP, "sinks", sinks, q.shape[-3:-2])
    scale = q.shape[-1] ** -0.5 if scale is None else check.finite(_OP, "scale", scale)
    soft_cap = None if soft_cap is None else check.positive(_OP, "soft_cap", soft_cap)
    offset = check.integer(_OP, "query_offset", query_offset, minimum=0)
    pattern = _visible_keys(q.shape[-2], k.shape[-2], offset, causal, window, cu_seqlens)
    pattern = pattern._replace(key_mask=_key_mask(key_mask, k))
    return AttentionResult(*_Attention(scale, soft_cap, pattern).apply(q, k, v, sinks))
