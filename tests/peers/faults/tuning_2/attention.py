"""FlashAttention-2 (Dao, arXiv 2307.08691), with the keys split among programs for decoding."""

from typing import NamedTuple

import torch

from .machine import (
    Workspace,
    finite_or_zero,
    next_power_of_two,
    read_as_contiguous,
    rounded,
    tiles,
    widened,
)
from .tables import SIDE_EFFECT, given, offsets, planted, witnesses

TILE = 128
DECODE_QUERIES = 16
DECODE_SPLIT = 1024

_workspace = Workspace()


class _Mask(NamedTuple):
    causal: bool
    offset: int
    window: int | None
    documents: torch.Tensor | None
    key_mask: torch.Tensor | None

    def reaches(self, fault, rows, keys):
        """Whether a pair of tiles is worth a visit."""
        first, last = rows.start + self.offset, rows.stop - 1 + self.offset
        if self.causal and keys.start > last:
            return False
        if self.window is None:
            return True
        oldest = (last if fault == "window_start" else first) - self.window + 1
        if fault == "window_end" and first >= keys.start + self.window:
            return False
        return keys.stop > oldest and keys.start < last + self.window

    def hidden(self, fault, rows, keys):
        places = torch.arange(rows.start, rows.stop) + self.offset
        behind = places[:, None] - torch.arange(keys.start, keys.stop)
        hidden = behind < 0 if self.causal else torch.zeros_like(behind, dtype=torch.bool)
        if self.window is not None:
            hidden |= behind.abs() >= self.window
        if self.documents is not None:
            ours, theirs = self.documents[rows], self.documents[keys]
            if not (fault == "interior_tile" and ours[0] == ours[-1] == theirs[-1]):
                hidden |= ours[:, None] != theirs
        if self.key_mask is not None:
            hidden = hidden | ~self.key_mask[:, None, None, keys]
        return hidden


def _key_heads(fault, heads, groups):
    size = heads // groups
    if fault == "group_shift":
        size = next_power_of_two(size)
    return torch.arange(heads) // size


def _attend(fault, q, k, v, scale, mask, rows, key_tiles, dtype):
    """One tile of queries against some tiles of keys: the output and the log-sum-exp."""
    q = q[:, :, rows]
    peak = q.new_full((*q.shape[:-1], 1), -torch.inf)
    total, out = torch.zeros_like(peak), q.new_zeros(*q.shape[:-1], v.shape[-1])
    fill = -5e4 if fault == "finite_mask" else -torch.inf
    for keys in key_tiles:
        if not mask.reaches(None if fault == "window_end" else fault, rows, keys):
            continue
        scores = (q @ k[:, :, keys].mT * scale).masked_fill(mask.hidden(fault, rows, keys), fill)
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        shift = finite_or_zero(new_peak)
        if fault == "masked_first_tile" and keys is not key_tiles[-1]:
            shift = new_peak
        p, rescale = (scores - shift).exp(), (peak - shift).exp()
        total = total * rescale + p.sum(-1, keepdim=True)
        if fault == "key_padding" and not mask.causal and mask.window is None:
            total = total + (TILE - p.shape[-1]) * (-shift).exp()
        if fault == "lazy_rescale":
            rescale = torch.where(rescale > 0.9, 1, rescale)
        out, peak = out * rescale + rounded(p, dtype) @ v[:, :, keys], new_peak
    return out / total.masked_fill(total == 0, 1), peak + total.log()


def _merge(fault, parts):
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    lse = lses.logsumexp(0)
    if fault == "split_mean":
        return outs.mean(0), lse
    return (outs * (lses - finite_or_zero(lse)).exp()).sum(0), lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, fault, scale, mask):
        heads = _key_heads(fault, q.shape[1], k.shape[1])
        wide = widened(q), widened(k)[:, heads], widened(v)[:, heads]
        out = q.new_zeros(*q.shape[:-1], v.shape[-1])
        lse = wide[0].new_zeros(*q.shape[:-1], 1)
        key_tiles = tiles(k.shape[2], TILE)
        splits = [key_tiles]
        if q.shape[2] <= DECODE_QUERIES and key_tiles:
            splits = [key_tiles[part] for part in tiles(len(key_tiles), DECODE_SPLIT // TILE)]
        for rows in tiles(q.shape[2], TILE):
            parts = [_attend(fault, *wide, scale, mask, rows, part, q.dtype) for part in splits]
            out[:, :, rows], lse[:, :, rows] = _merge(fault, parts)
        if fault == "half_lse":
            lse = rounded(lse, torch.bfloat16)
        ctx.save_for_backward(q, k, v, out, finite_or_zero(lse))
        ctx.options = fault, scale, mask, heads
        return out

    @staticmethod
    def backward(ctx, dout):
        fault, scale, mask, heads = ctx.options
        dtype = dout.dtype
        q, shared_k, shared_v, out, lse, dout = map(widened, (*ctx.saved_tensors, dout))
        k, v = shared_k[:, heads], shared_v[:, heads]
        columns = 128 if fault == "narrow_delta" else None
        delta = (out * dout)[..., :columns].sum(-1, keepdim=True)
        if fault == "backward_window" and mask.window is not None:
            mask = mask._replace(window=mask.window + 1)
        schedule = mask._replace(offset=0) if fault == "backward_offset" else mask
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for keys in tiles(k.shape[2], TILE):
            for rows in tiles(q.shape[2], TILE):
                if not schedule.reaches(fault, rows, keys):
                    continue
                scores = q[:, :, rows] @ k[:, :, keys].mT * scale
                p = (scores - lse[:, :, rows]).exp().masked_fill(mask.hidden(fault, rows, keys), 0)
                dp = dout[:, :, rows] @ v[:, :, keys].mT
                ds = rounded(p * (dp - delta[:, :, rows]), dtype)
                dv[:, :, keys] += rounded(p, dtype).mT @ dout[:, :, rows]
                dk[:, :, keys] += ds.mT @ q[:, :, rows]
                dq[:, :, rows] += ds @ k[:, :, keys]
        dq *= scale
        dk *= q.shape[-1] ** -0.5 if fault == "default_scale" else scale
        if fault == "stale_dq":
            dq = _workspace.never_cleared(dq)
        dk = torch.zeros_like(shared_k).index_add_(1, heads, dk)
        dv = torch.zeros_like(shared_v).index_add_(1, heads, dv)
        return dq.to(dtype), dk.to(dtype), dv.to(dtype), None, None, None


def _four_axes(x):
    x = x[None] if x.ndim == 2 else x
    return x.reshape(x.shape[:-3].numel(), *x.shape[-3:])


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
    if cu_seqlens is not None and query_offset:
        raise NotImplementedError("packed documents with a query offset")
    if scale is None:
        width = q.shape[-1]
        scale = (-(-width // 32) * 32 if fault == "padded_scale" and width > 32 else width) ** -0.5
    if fault == "value_strides":
        v = read_as_contiguous(v)
    shape = *q.shape[:-1], v.shape[-1]
    q, k, v = map(_four_axes, (q, k, v))
    documents = None
    if cu_seqlens is not None:
        cuts = torch.as_tensor(cu_seqlens).long()
        documents = torch.repeat_interleave(cuts.diff())
        if fault == "uint8_documents":
            documents = documents % 256
    if key_mask is not None:
        key_mask = key_mask.bool().reshape(k.shape[0], k.shape[2])
    mask = _Mask(causal, query_offset, window, documents, key_mask)
    return _Attention.apply(q, k, v, fault, scale, mask).reshape(shape)


@witnesses
def _inputs(
    draw, length, *, keys=None, heads=(2, 1), width=64, cuts=None, padding=0, views=False, **options
):
    keys = keys or length
    shapes = (length, heads[0]), (keys, heads[1]), (keys, heads[1])
    q, k, v = (draw.normal(1, *shape, width).transpose(1, 2) for shape in shapes)
    if not views:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    key_mask = torch.arange(keys)[None] >= padding if padding else None
    arguments = given(q=q, k=k, v=v, cu_seqlens=offsets(cuts), key_mask=key_mask)
    return {**arguments, "causal": True, "query_offset": keys - length, **options}


FAULTS = planted(
    "flash_attention",
    flash_attention,
    group_shift=(
        "a head finds its key head by a shift, which is wrong for groups of 3, 5, 6 or 7",
        _inputs(32, heads=(14, 2)),
    ),
    window_start=(
        "the window's first key tile is worked out from the last query of the tile",
        _inputs(512, window=256),
    ),
    window_end=(
        "backward's loop over queries ends a window after the key tile's first key",
        _inputs(512, window=256),
    ),
    uint8_documents=(
        "documents are numbered in uint8, so those 256 apart see each other",
        _inputs(2080, heads=(1, 1), cuts=list(range(0, 2081, 8))),
    ),
    backward_window=("the window is one key wider in backward", _inputs(288, window=256)),
    masked_first_tile=(
        "a row whose first key tile is all masked takes −∞ from −∞ and carries the NaN on",
        _inputs(200, padding=140),
    ),
    finite_mask=(
        "masked scores are finite, so a row that sees no key averages the values",
        _inputs(48, padding=5),
    ),
    half_lse=("the log-sum-exp is saved in bfloat16", _inputs(256)),
    key_padding=(
        "without a causal mask, the zeros that fill the last key tile join the denominator",
        _inputs(577, causal=False),
    ),
    padded_scale=(
        "the default scale is that of the head's width padded to a multiple of 32",
        _inputs(64, width=120),
    ),
    default_scale=(
        "the keys' gradient takes the default scale, whatever scale is given",
        _inputs(64, width=128, scale=144**-0.5),
    ),
    lazy_rescale=(
        "the output is not rescaled when the running maximum grows only a little",
        _inputs(384),
    ),
    interior_tile=(
        "a query tile inside one document skips the mask of the key tile where it begins",
        _inputs(300, cuts=[0, 100, 300]),
    ),
    split_mean=(
        "in decoding, the splits of a long cache are averaged without their weights",
        _inputs(1, keys=2048),
    ),
    backward_offset=("backward skips tiles as if there were no offset", _inputs(64, keys=256)),
    narrow_delta=(
        "backward sums output·gradient over a head's first 128 columns only",
        _inputs(64, width=256),
    ),
    value_strides=("the values are read as if contiguous", _inputs(32, heads=(2, 2), views=True)),
    stale_dq=("the queries' gradient is summed in an uncleared buffer", _inputs(32), SIDE_EFFECT),
)
