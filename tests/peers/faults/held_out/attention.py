"""Attention by tiles, with an online softmax and a recomputing backward (arXiv 2307.08691)."""

import torch

from ..planting import Registry
from .parts import (
    BF16,
    as_if_contiguous,
    blocks,
    by_hand,
    normal,
    planted,
    power_of_two,
    rounded,
    wide,
)

FAULTS = Registry()
QUERIES, KEYS = 256, 128


def _draw(t=48, keys=None, heads=(2, 1), d=32, gain=1.0, padding=0, transposed=False, **options):
    keys = keys or t
    v = normal(1, keys, heads[1], d).transpose(1, 2)
    if padding:
        options["key_mask"] = torch.arange(keys)[None] >= padding
    if keys != t:
        options["query_offset"] = keys - t
    q, k = gain * normal(1, heads[0], t, d), normal(1, heads[1], keys, d)
    return {"q": q, "k": k, "v": v if transposed else v.contiguous(), "causal": True, **options}


@planted(
    FAULTS,
    "flash_attention",
    _draw,
    window_tiles=("A long window's first key tile is rounded up", {"t": 640, "window": 300}),
    window_back=("Backward's window is one too wide", {"t": 200, "window": 128, "gain": 0.5}),
    window_offset=("The window ignores the offset", {"t": 4, "keys": 160, "window": 128}),
    tail=("A later tile's padding is summed unless causal", {"t": 200, "causal": False}),
    group=("Key and value gradients sum only a power of two of a group's heads", {"heads": (7, 1)}),
    lse=("The log-sum-exp is saved in bfloat16", {"t": 256, "gain": 2.0}),
    split=(
        "Decoding splits a cache of over 1,024 keys in eight and drops the remainder",
        {"t": 1, "keys": 1287, "d": 64},
    ),
    delta=("Backward's row sum of dO·O covers only 128 columns", {"d": 192}),
    scale=("The default scale is that of a head over 64 padded to a power of two", {"d": 112}),
    blind=("A query that sees only padding gets the mean of the values", {"padding": 5}),
    documents=(
        "A query tile loads only its first eight document boundaries",
        {"t": 200, "cu_seqlens": torch.arange(0, 201, 20)},
    ),
    lazy=("A small rise of the maximum rescales only the denominator", {"t": 400}),
    strides=("The values are read as if contiguous", {"heads": (2, 2), "transposed": True}),
    far=("Backward visits at most 16 key tiles", {"t": 2304, "heads": (1, 1), "d": 16}),
)
def flash_attention(
    fault,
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
):
    if q.ndim != 4:
        raise NotImplementedError("q must be [B, H, S, D]")
    dtype, (_, heads, length, d), keys = q.dtype, q.shape, k.shape[2]
    group = heads // k.shape[1]
    if scale is None:
        scale = (power_of_two(d) if fault == "scale" and d > 64 else d) ** -0.5
    if fault == "split" and length <= 8 and keys > 1024:
        keys -= keys % 8

    def tiles(rows, back=False):
        """The key tiles that these queries see, each with its mask."""
        i = torch.arange(rows.start, rows.stop)[:, None] + query_offset
        j = torch.arange(keys)
        seen = (j <= i if causal else torch.ones(len(i), keys, dtype=torch.bool))[None, None]
        if window is not None:
            reach = window + (fault == "window_back" and back)
            seen = seen & ((i - j - query_offset * (fault == "window_offset")).abs() < reach)
            if fault == "window_tiles" and window > KEYS:
                seen = seen & (j >= -((window - 1 - i[0]) // KEYS) * KEYS)
        if cu_seqlens is not None:
            cuts = torch.as_tensor(cu_seqlens).long()
            cuts = cuts[cuts > i[0]][:8] if fault == "documents" else cuts
            same = torch.bucketize(i, cuts, right=True) == torch.bucketize(j, cuts, right=True)
            seen = seen & same & (j >= max(c for c in [0, *cu_seqlens] if c <= max(i[0], 0)))
        if key_mask is not None:
            seen = seen & key_mask[:, None, None, :keys].bool()
        found = [(part, seen[..., part]) for part in blocks(keys, KEYS) if seen[..., part].any()]
        return found[-16:] if fault == "far" and back else found

    def forward(q, k, v):
        v = as_if_contiguous(v) if fault == "strides" else v
        q, k, v = wide(q), *(wide(x).repeat_interleave(group, 1) for x in (k, v))

        def scores(rows, part, seen):
            return (q[:, :, rows] @ k[:, :, part].mT * scale).masked_fill(~seen, -torch.inf)

        out = q.new_zeros(*q.shape[:3], v.shape[3])
        lse = q.new_zeros(*q.shape[:3], 1)
        for rows in blocks(length, QUERIES):
            acc, total = out[:, :, rows], lse[:, :, rows]
            top = torch.full_like(total, torch.finfo(q.dtype).min)
            for part, seen in tiles(rows):
                s = scores(rows, part, seen)
                new = torch.maximum(top, s.amax(-1, keepdim=True))
                p, shrink, top = (s - new).exp(), (top - new).exp(), new
                total = total * shrink + p.sum(-1, keepdim=True)
                if fault == "tail" and not causal and part.start:
                    total = total + (KEYS - s.shape[-1]) * (-top.clamp_min(-50)).exp()
                shrink = shrink.masked_fill(shrink > 0.88, 1) if fault == "lazy" else shrink
                acc = acc * shrink + rounded(p, dtype) @ v[:, :, part]
            empty = v.mean(2, keepdim=True) if fault == "blind" and key_mask is not None else 0
            out[:, :, rows] = torch.where(total == 0, empty, acc / total)
            lse[:, :, rows] = torch.where(total == 0, 0, top + total.log())
        out = out.to(dtype)

        def backward(do):
            dq, dk, dv = map(torch.zeros_like, (q, k, v))
            delta = (do * out)[..., : 128 if fault == "delta" else None].sum(-1, keepdim=True)
            saved = rounded(lse, BF16) if fault == "lse" else lse
            for rows in blocks(length, QUERIES):
                for part, seen in tiles(rows, back=True):
                    p = (scores(rows, part, seen) - saved[:, :, rows]).exp()
                    dp = do[:, :, rows] @ v[:, :, part].mT
                    ds = rounded(p * (dp - delta[:, :, rows]), dtype)
                    dv[:, :, part] += rounded(p, dtype).mT @ do[:, :, rows]
                    dk[:, :, part] += ds.mT @ q[:, :, rows] * scale
                    dq[:, :, rows] += ds @ k[:, :, part] * scale
            summed = power_of_two(group + 1) // 2 if fault == "group" else group
            return dq, *(x.unflatten(1, (-1, group))[:, :, :summed].sum(2) for x in (dk, dv))

        return out, backward

    return by_hand(forward, q, k, v)
