"""FlashAttention-2 (Dao, arXiv 2307.08691), with the keys split when there are few queries."""

import math
from typing import NamedTuple

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import (
    Workspace,
    blocks,
    finite_or_zero,
    power_of_two_above,
    read_as_contiguous,
    rounded,
    wide,
)
from tests.peers.faults.tuning_1.witnesses import (
    Draws,
    given,
    offsets_of,
    planter,
    stored_transposed,
)

QUERY_BLOCK, KEY_BLOCK = 128, 64
FEW_QUERIES, KEY_SPLIT = 16, 1024
_DQ_WORKSPACE = Workspace()


def flash_attention(
    fault, q, k, v, scale=None, *, causal, query_offset=0, cu_seqlens=None, key_mask=None,
    window=None,
):  # fmt: skip
    if cu_seqlens is not None and query_offset:
        raise NotImplementedError("documents with an offset")
    shape = (*q.shape[:-1], v.shape[-1])
    batch, (keys, size) = math.prod(k.shape[:-3]), k.shape[-2:]
    groups, heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (k, q))
    if scale is None:
        scale = (power_of_two_above(size) if fault == SCALE_OF_PADDED_HEAD else size) ** -0.5
    documents = None
    if cu_seqlens is not None:
        documents = torch.bucketize(torch.arange(keys), torch.as_tensor(cu_seqlens), right=True)
    if key_mask is not None:
        # With batch and heads merged, each key head has a mask of its own.
        key_mask = torch.as_tensor(key_mask).bool().reshape(batch, -1, 1, 1, keys)
    if fault == WINDOW_TOO_WIDE and window is not None:
        window += 1
    sight = _Sight(fault, keys, causal, query_offset, window, documents, key_mask)
    q = q.reshape(batch, groups, heads // groups, *q.shape[-2:])
    k, v = (x.reshape(batch, groups, 1, *x.shape[-2:]) for x in (k, v))
    return _Attention.apply(fault, sight, scale, q, k, v).reshape(shape)


class _Sight(NamedTuple):
    """Which keys a block of queries sees."""

    fault: str | None
    keys: int
    causal: bool
    offset: int
    window: int | None
    documents: torch.Tensor | None
    key_mask: torch.Tensor | None

    def key_blocks(self, rows):
        start, stop = 0, self.keys
        if self.causal:
            stop = min(stop, rows.stop + self.offset)
            if self.fault == OFFSET_IN_WHOLE_BLOCKS:
                whole = self.offset // KEY_BLOCK * KEY_BLOCK
                stop = min(stop, rows.start + QUERY_BLOCK + whole)
        if self.window is not None:
            start = max(0, rows.start + self.offset - self.window + 1)
            stop = min(stop, rows.stop + self.offset + self.window - 1)
            if self.fault == WINDOW_START_ROUNDED_UP:
                start += KEY_BLOCK - 1
        return blocks(stop, KEY_BLOCK, start // KEY_BLOCK * KEY_BLOCK)

    def masked(self, scores, rows, columns):
        behind = torch.arange(rows.start, rows.stop)[:, None] + self.offset
        behind = behind - torch.arange(columns.start, columns.stop)
        hidden = behind < 0 if self.causal else torch.zeros_like(behind, dtype=torch.bool)
        if self.window is not None:
            hidden |= behind.abs() >= self.window
        if self.documents is not None:
            theirs = self.documents[columns]
            is_far = columns.stop <= rows.start and theirs[0] == theirs[-1]
            if self.fault == DOCUMENT_OF_FIRST_QUERY and is_far:
                hidden |= self.documents[rows.start] != theirs
            else:
                hidden |= self.documents[rows, None] != theirs
        if self.key_mask is not None:
            if self.fault == FINITE_KEY_MASK:
                scores = scores.masked_fill(~self.key_mask[..., columns], -1e4)
            else:
                hidden = hidden | ~self.key_mask[..., columns]
        return scores.masked_fill(hidden, -torch.inf) if hidden.any() else scores


def _attend(fault, sight, scale, q, k, v, rows, key_blocks, dtype):
    """The output and the log-sum-exp of some queries over some keys."""
    q = q[..., rows, :]
    peak = q.new_full((*q.shape[:-1], 1), -torch.inf)
    total, out = torch.zeros_like(peak), q.new_zeros(*q.shape[:-1], v.shape[-1])
    for columns in key_blocks:
        scores = sight.masked(q @ k[..., columns, :].mT * scale, rows, columns)
        higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
        shift = finite_or_zero(higher)
        weights, shrink = (scores - shift).exp(), (peak - shift).exp()
        peak, total = higher, total * shrink + weights.sum(-1, keepdim=True)
        if fault == PADDED_KEYS_COUNT and not sight.causal and columns.stop == sight.keys:
            total = total + (-sight.keys % KEY_BLOCK) * (-shift).exp()
        if fault == SMALL_RESCALE_SKIPPED:
            shrink = shrink.masked_fill(shrink > 0.875, 1)
        out = out * shrink + rounded(weights, dtype) @ v[..., columns, :]
    return out / total.masked_fill(total == 0, 1), peak + total.log()


def _merged(fault, parts):
    outs, lses = (torch.stack(part) for part in zip(*parts, strict=True))
    lse = lses.logsumexp(0)
    shares = (lses - finite_or_zero(lse)).exp()
    if fault == SPLITS_IN_BASE_TWO:
        shares = (lses - finite_or_zero(lse)).exp2()
        shares = shares / shares.sum(0).clamp_min(1e-30)
    return (shares * outs).sum(0), lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, sight, scale, q, k, v):
        if fault == VALUES_TAKEN_AS_CONTIGUOUS:
            v = read_as_contiguous(v)
        if fault == SHORT_LOG2_E:
            scale *= 1.44 * math.log(2)
        operands = wide(q), wide(k), wide(v)
        out = q.new_empty(*q.shape[:-1], v.shape[-1])
        lse = operands[0].new_empty(*q.shape[:-1], 1)
        for rows in blocks(q.shape[-2], QUERY_BLOCK):
            splits = [seen := sight.key_blocks(rows)]
            if seen and q.shape[-2] <= FEW_QUERIES:
                splits = [seen[part] for part in blocks(len(seen), KEY_SPLIT // KEY_BLOCK)]
            parts = [_attend(fault, sight, scale, *operands, rows, s, q.dtype) for s in splits]
            out[..., rows, :], lse[..., rows, :] = _merged(fault, parts)
        if fault == LSE_IN_BFLOAT16:
            lse = rounded(lse, torch.bfloat16)
        ctx.save_for_backward(q, k, v, out, finite_or_zero(lse))
        ctx.settings = fault, sight, scale
        return out

    @staticmethod
    def backward(ctx, grad):
        (fault, sight, scale), dtype = ctx.settings, grad.dtype
        q, k, v, out, lse, grad = map(wide, (*ctx.saved_tensors, grad))
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        summed = slice(128 if fault == DELTA_OF_128_COLUMNS else None)
        delta = (grad * out)[..., summed].sum(-1, keepdim=True)
        if fault == BACKWARD_WINDOW_ONE_SIDED and sight.window is not None:
            sight = sight._replace(causal=True)
        heads = slice(4 if fault == FOUR_HEADS_A_GROUP else None)
        for rows in blocks(q.shape[-2], QUERY_BLOCK):
            queries, grads = q[..., rows, :], grad[..., rows, :]
            for columns in sight.key_blocks(rows):
                keys = k[..., columns, :]
                scores = sight.masked(queries @ keys.mT * scale, rows, columns)
                p = (scores - lse[..., rows, :]).exp()
                ds = rounded(p * (grads @ v[..., columns, :].mT - delta[..., rows, :]), dtype)
                dq[..., rows, :] += ds @ keys
                if fault == DQ_SUMMED_IN_BFLOAT16:
                    dq[..., rows, :] = rounded(dq[..., rows, :], torch.bfloat16)
                if fault == FAR_QUERIES_LEFT_OUT and rows.start - columns.start >= 2048:
                    continue
                dk[..., columns, :] += (ds.mT @ queries)[:, :, heads].sum(2, keepdim=True)
                dv[..., columns, :] += (rounded(p, dtype).mT @ grads).sum(2, keepdim=True)
        if fault == DQ_NOT_CLEARED:
            dq = _DQ_WORKSPACE.add(dq)
        key_scale = q.shape[-1] ** -0.5 if fault == DK_WITH_DEFAULT_SCALE else scale
        return None, None, None, (dq * scale).to(dtype), (dk * key_scale).to(dtype), dv.to(dtype)


def _inputs(
    tokens=48, queries=None, heads=2, groups=1, size=64, causal=True, lengths=None, padding=0,
    transposed=False, **options,
):  # fmt: skip
    draw = Draws()
    q = draw.normal(1, heads, queries or tokens, size)
    k, v = (draw.normal(1, groups, tokens, size) for _ in "kv")
    if transposed:
        q, k, v = (stored_transposed(x, 1, 2) for x in (q, k, v))
    mask = (torch.arange(tokens) >= padding)[None] if padding else None
    offset = tokens - queries if queries else None
    arrays = given(q=q, k=k, v=v, cu_seqlens=offsets_of(lengths), key_mask=mask)
    return arrays | given(causal=causal, query_offset=offset, **options)


FAULTS = Registry()
plant = planter(FAULTS, flash_attention, _inputs)

SMALL_RESCALE_SKIPPED = plant(
    "the output is not rescaled when the maximum rises only a little", tokens=192
)
PADDED_KEYS_COUNT = plant(
    "without causality, the last block's padding counts as keys", tokens=197, causal=False
)
WINDOW_TOO_WIDE = plant("the window holds one key too many", tokens=160, window=128)
WINDOW_START_ROUNDED_UP = plant("the window's first block is rounded up", tokens=256, window=100)
OFFSET_IN_WHOLE_BLOCKS = plant(
    "the causal loop's bound counts the offset in whole blocks", tokens=168, queries=128
)
DOCUMENT_OF_FIRST_QUERY = plant(
    "an earlier block of one document is masked by the first query's document",
    tokens=256,
    lengths=[170, 86],
)
FINITE_KEY_MASK = plant("a query that sees only masked keys attends to them", padding=5)
SPLITS_IN_BASE_TWO = plant(
    "splits of a long cache are merged by powers of two of natural logarithms",
    tokens=1500,
    queries=1,
)
SCALE_OF_PADDED_HEAD = plant("the default scale is that of the padded head size", size=112)
SHORT_LOG2_E = plant("log2(e) is written as 1.44")
VALUES_TAKEN_AS_CONTIGUOUS = plant("the values' strides are ignored", groups=2, transposed=True)
LSE_IN_BFLOAT16 = plant("the log-sum-exp is saved in bfloat16", tokens=128, causal=False)
DELTA_OF_128_COLUMNS = plant(
    "backward sums dO·O over 128 columns at most", size=192, tokens=256, causal=False
)
BACKWARD_WINDOW_ONE_SIDED = plant("backward takes any window as causal", causal=False, window=16)
FOUR_HEADS_A_GROUP = plant("dk sums four query heads of a group at most", heads=7)
DQ_SUMMED_IN_BFLOAT16 = plant("dq is summed over the blocks in bfloat16", tokens=1024, queries=32)
FAR_QUERIES_LEFT_OUT = plant(
    "dk and dv leave out queries 2,048 or more tokens ahead", tokens=2304, heads=1, size=32
)
DK_WITH_DEFAULT_SCALE = plant("dk takes the default scale for the given one", scale=0.11)
DQ_NOT_CLEARED = plant("dq's workspace is not cleared between calls", side_effect=True)
