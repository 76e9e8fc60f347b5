"""Attention in memory that is linear in the sequence length (Dao et al., arXiv 2205.14135)."""

import functools
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np.autograd import Node, Operand, data_of
from ruda_np.autograd.seeds import holding_tokens
from ruda_np.backend import Array, Shape, backend_of, to_backend
from ruda_np.backend.portable.attention import Pattern, flash_backward, flash_forward
from ruda_np.ops import checks as check
from ruda_np.ops.attention.over_ranks import AttentionOverRanks
from ruda_np.ops.dropout_masks import seed_and_offset
from ruda_np.ops.operands import float_array
from ruda_np.ops.stretches import Group, Stretch

_OP = "flash_attention"


def _batch_axes(k: Operand) -> Shape:
    """The axes before the heads. At rank 3 each key head counts as a batch row."""
    return k.shape[:-3] if k.ndim > 3 else k.shape[:-2]


@dataclass
class _FlashAttention(Node):
    """Saves q, k, v, y and each query's logsumexp."""

    scale: float
    pattern: Pattern

    fresh_gradients = True

    def forward(self, q: Array, k: Array, v: Array) -> Array:
        inputs = _with_heads(q, k), _with_heads(k, k), _with_heads(v, k)
        y, lse = flash_forward(self.backend, *inputs, self.scale, self.pattern)
        self.save(q, k, v, y, lse)
        return y if q.ndim == 4 else y.reshape(*q.shape[:-1], v.shape[-1])

    def backward(self, grad: Array) -> tuple[Array, ...]:
        q, k, v, y, lse = self.saved
        grad, queries, keys, values = (_with_heads(x, k) for x in (grad, q, k, v))
        dq, dk, dv = flash_backward(
            self.backend, grad, queries, keys, values, y, lse, self.scale, self.pattern
        )
        return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)


def _with_heads(array: Array, k: Array) -> Array:
    """Any rank as [B, H, S, ·]."""
    if array.ndim == 4:
        return array
    batch = math.prod(_batch_axes(k))
    heads = math.prod(array.shape[:-2]) // batch if batch else 1
    return array.reshape(batch, heads, *array.shape[-2:])


def _are_usual(q: Array | None, k: Array | None, v: Array | None) -> bool:
    if q is None or k is None or v is None or not (q.dtype is k.dtype is v.dtype):
        return False
    fits = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    return fits and q.size > 0 and k.size > 0 and not q.shape[1] % k.shape[1]


def _check_shapes(q: Operand, k: Operand, v: Operand, *, may_be_empty: bool = False) -> None:
    check.float_dtype(_OP, q=q, k=k, v=v)
    check.shape(_OP, "q", q, (..., "Sq", "D"))
    if q.ndim != k.ndim:
        raise ValueError(
            f"{_OP}: q has shape {list(q.shape)} and k has shape {list(k.shape)}, expected one rank"
        )
    leading = (*q.shape[:-3], "G") if q.ndim > 2 else ()
    check.shape(_OP, "k", k, (*leading, "Sk", q.shape[-1]))
    check.shape(_OP, "v", v, (*k.shape[:-1], "E"))
    for name, operand in (("q", q), ("k", k), ("v", v)):
        check.not_empty(_OP, name, operand, first_axis=-1 if may_be_empty else len(_batch_axes(k)))
    heads, groups = (q.shape[-3], k.shape[-3]) if q.ndim > 2 else (1, 1)
    if heads != groups and (not 0 < groups < heads or heads % groups):
        raise ValueError(f"{_OP}: k has {groups} heads, expected a divisor of q's {heads}")


def _visible_keys(
    queries: int, keys: int, offset: int, causal: bool, window: int | None, cu_seqlens: Any
) -> Pattern:
    low, high = -queries, keys
    if window is not None:
        window = check.integer(_OP, "window", window)
        low, high = min(max(offset - window + 1, low), keys), min(offset + window, high)
    if causal:
        high = min(offset + 1, high)
    banded = _banded(queries, keys, low, high)
    if cu_seqlens is None:
        return banded
    if queries != keys:
        raise ValueError(
            f"{_OP}: k has {keys} positions, expected q's {queries} when cu_seqlens is given"
        )
    edges = check.boundaries(_OP, "cu_seqlens", cu_seqlens, keys)
    starts, ends = edges[:-1].repeat(np.diff(edges)), edges[1:].repeat(np.diff(edges))
    first = banded.first.clip(starts, ends)
    return Pattern(first, banded.stop.clip(first, ends))


@functools.lru_cache(maxsize=8)  # every layer of a model asks for the same
def _banded(queries: int, keys: int, low: int, high: int) -> Pattern:
    if queries == 1:  # as in decoding, where each token asks anew
        ends = np.array([[min(max(end, 0), keys)] for end in (low, high)])
    else:
        ends = np.minimum(np.maximum(np.arange(queries) + np.array([[low], [high]]), 0), keys)
    ends.flags.writeable = False
    return Pattern(ends[0], ends[1], band=(low, high))


def _stretch_of(context: Group | Stretch, q: Operand, k: Operand, offset: int) -> Stretch | None:
    """None in a group of one."""
    if q.ndim != 4 or q.shape[2] != k.shape[2] or offset:
        raise ValueError(
            f"{_OP}: q has shape {list(q.shape)}, k has shape {list(k.shape)} and query_offset is "
            f"{offset}, expected [B, heads, S, D] with one S and no offset when context is given"
        )
    stretch = Stretch._of(_OP, context, q.shape[2])
    if not stretch.length:
        raise ValueError(f"{_OP}: no rank of the context has a token, expected at least one")
    return stretch if stretch.context.size > 1 else None


def _key_mask(given: Any, k: Operand) -> Array | None:
    if given is None:
        return None
    if isinstance(given, list | tuple):
        given = check.host_array(_OP, "key_mask", given)
    mask = to_backend(data_of(given), backend_of(data_of(k)))
    if mask.dtype.kind not in "biu":
        raise ValueError(
            f"{_OP}: key_mask has dtype {mask.dtype}, expected booleans or 0 and 1; for an "
            "additive mask use scaled_dot_product_attention"
        )
    check.shape(_OP, "key_mask", mask, (*_batch_axes(k), k.shape[-2]))
    return (mask != 0).reshape(math.prod(_batch_axes(k)), k.shape[-2])


def flash_attention(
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
    dropout: float = 0.0,
    seed: int | None = None,
    head_offset: int = 0,
    context: Group | Stretch | None = None,
) -> Operand:
    """y = softmax(scale·q·kᵀ)·v by blocks, with no [Sq, Sk] array. `scale` is 1/√D by default.

    q [B, H, Sq, D], k [B, G, Sk, D], v [B, G, Sk, E] → [B, H, Sq, E], or all with their first two
    axes merged or left out, or with B as several axes. G divides H, and head h reads key head
    h // (H/G). Transposed views of [B, S, H, D] arrays are read in place, and the result is then
    laid out as they are.

    Query i stands at key i + `query_offset`; pass Sk − Sq to decode with a cache. A query sees
    - with `causal`, no later key;
    - with `window`, only keys fewer than that many positions away;
    - with `cu_seqlens`, offsets that cut the sequence axis into documents, only its own;
    - with `key_mask`, shaped like k without its head and last axes, only keys marked True.
    One that sees no key gives zeros.

    `dropout` drops weights after the softmax, with `seed` as in `ops.dropout`. Under tensor
    parallelism, `head_offset` is the number of q's first head, so masks do not depend on the split.

    With `context`, q, k, v and `key_mask` hold this rank's stretch of the tokens, as does the
    result. They have four axes, and `cu_seqlens` covers all ranks' tokens.
    """
    if not _are_usual(float_array(q), float_array(k), float_array(v)):
        _check_shapes(q, k, v, may_be_empty=context is not None)
    scale = q.shape[-1] ** -0.5 if scale is None else check.finite(_OP, "scale", scale)
    offset = check.integer(_OP, "query_offset", query_offset, minimum=0)
    queries, keys = q.shape[-2], k.shape[-2]
    stretch = None if context is None else _stretch_of(context, q, k, offset)
    if stretch:
        queries = keys = stretch.length
    pattern = _visible_keys(queries, keys, offset, causal, window, cu_seqlens)
    if (mask := _key_mask(key_mask, k)) is not None:
        pattern = pattern._replace(key_mask=stretch.join(mask) if stretch else mask)
    dropout = check.drop_rate(_OP, "dropout", dropout)
    first_head = check.integer(_OP, "head_offset", head_offset, minimum=0)
    if dropout:
        with holding_tokens(None) if stretch else nullcontext():
            seed, first_token = seed_and_offset(_OP, seed, math.prod(_batch_axes(k)) * queries)
        pattern = pattern._replace(
            dropout=dropout, seed=seed, first_token=first_token, first_head=first_head
        )
    if stretch:
        return AttentionOverRanks(scale, pattern, stretch).apply(q, k, v)
    return _FlashAttention(scale, pattern).apply(q, k, v)
