import math

import torch

from ruda_np.reference.functional.attention import AttentionResult
from tests.peers.equivalents.attention.flash import _visible


def attention(
    q,
    k,
    v,
    scale=None,
    *,
    causal,
    query_offset=0,
    cu_seqlens=None,
    key_mask=None,
    window=None,
    sinks=None,
    soft_cap=None,
):
    """All scores at once, with the sink as one more column."""
    hidden = ~_visible(q.shape[-2], k.shape[-2], query_offset, causal, cu_seqlens, window)
    if key_mask is not None:
        if q.ndim == 3:  # each key head has its own mask
            key_mask = key_mask.repeat_interleave(len(q) // len(k), 0)
        hidden = hidden | ~key_mask.bool().reshape(len(q), *[1] * (q.ndim - 2), -1)
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if soft_cap is not None:
        scores = soft_cap * (scores / soft_cap).tanh()
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., : k.shape[-2]]
    return AttentionResult(weights @ v, scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf))
