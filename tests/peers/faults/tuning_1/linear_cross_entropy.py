"""A linear head and its cross entropy, with one chunk of tokens' logits held at a time."""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.cross_entropy import kept_rows, mean_of
from tests.peers.faults.tuning_1.parts import blocks, online_statistics, rounded, wide
from tests.peers.faults.tuning_1.witnesses import Draws, given, offsets_of, planter

CHUNK, BLOCK = 128, 8192


def linear_cross_entropy(
    fault, hidden, weight, labels, *, reduction="none", bias=None, shift=True, ignore_index=-100,
    label_smoothing=0.0, cu_seqlens=None, weight_layout="out_in",
):  # fmt: skip
    kept = kept_rows(labels, ignore_index)
    if shift:
        if cu_seqlens is not None:
            starts = torch.as_tensor(cu_seqlens)
            if fault == EDGES_OF_FIRST_CHUNK:
                starts = starts[starts < CHUNK]
            kept = kept & ~torch.isin(torch.arange(labels.numel()), starts).view(labels.shape)
        if fault == MASK_NOT_SHIFTED:
            kept = kept & kept_rows(labels, ignore_index).roll(1, -1)
        hidden, labels, kept = hidden[..., :-1, :], labels[..., 1:], kept[..., 1:]
    shape, kept = labels.shape, kept.flatten()
    labels = labels.flatten().long().masked_fill(~kept, 0)
    weight = weight if weight_layout == "out_in" else weight.T
    hidden = hidden.reshape(-1, hidden.shape[-1])
    terms = _Head.apply(fault, label_smoothing, hidden, weight, bias, labels, kept)
    if reduction == "none":
        return terms.view(shape)
    if fault == MEAN_OF_CHUNK_MEANS and len(terms):
        return torch.stack([mean_of(terms[c], kept[c]) for c in blocks(len(terms), CHUNK)]).mean()
    return mean_of(terms, kept)


def _logits(fault, hidden, weight, bias):
    logits = hidden @ weight.T if bias is None else hidden @ weight.T + bias
    return rounded(logits, torch.bfloat16) if fault == LOGITS_IN_BFLOAT16 else logits


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, smoothing, hidden, weight, bias, labels, kept):
        h, w, b = wide(hidden), wide(weight), wide(bias)
        terms, (peaks, totals) = h.new_empty(len(h)), h.new_empty(2, len(h), 1)
        for rows in blocks(len(h), CHUNK):
            logits = _logits(fault, h[rows], w, b)
            summed = len(w)
            if fault == VOCABULARY_IN_WHOLE_TILES and summed > 1024:
                summed = summed // 256 * 256
            peaks[rows], totals[rows] = online_statistics(logits[:, :summed], BLOCK)
            surprises = totals[rows].log() - (logits - peaks[rows])
            terms[rows] = (1 - smoothing) * surprises.gather(1, labels[rows, None])[:, 0]
            if smoothing:
                terms[rows] += smoothing * surprises.mean(1)
        ctx.save_for_backward(hidden, weight, bias, labels, kept, peaks, totals)
        ctx.settings = fault, smoothing
        return terms.masked_fill(~kept, 0)

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, bias, labels, kept, peaks, totals = ctx.saved_tensors
        (fault, smoothing), dtype = ctx.settings, hidden.dtype
        h, w, b = wide(hidden).masked_fill(~kept[:, None], 0), wide(weight), wide(bias)
        dh, dw, db = torch.zeros_like(h), torch.zeros_like(w), w.new_zeros(len(w))
        if fault == BACKWARD_WITHOUT_SMOOTHING:
            smoothing = 0.0
        for index, rows in enumerate(blocks(len(h), CHUNK)):
            logits = _logits(fault, h[rows], w, None if fault == RECOMPUTED_WITHOUT_BIAS else b)
            dx = (logits - peaks[rows]).exp() / totals[rows] - smoothing / len(w)
            dx[torch.arange(len(dx)), labels[rows]] -= 1 - smoothing
            if fault == SMALL_GRADIENTS_FILTERED:
                dx = dx.masked_fill(dx.abs() < 2**-12, 0)
            dx = rounded((dx * grad[rows, None]).masked_fill(~kept[rows, None], 0), dtype)
            dh[rows] = dx @ w
            if not (fault == DW_OF_WHOLE_CHUNKS and index and len(dx) < CHUNK):
                dw.addmm_(dx.T, h[rows])
            if fault == DW_SUMMED_IN_BFLOAT16:
                dw = rounded(dw, torch.bfloat16)
            db = dx.sum(0) if fault == DB_OF_LAST_CHUNK else db + dx.sum(0)
        db = None if bias is None else db.to(bias.dtype)
        return None, None, dh.to(dtype), dw.to(dtype), db, None, None


def _inputs(tokens=24, classes=200, spread=2.0, bias=False, ignored=0, lengths=None, **options):
    draw, width = Draws(), 32
    labels = draw.integers(classes, 1, tokens)
    labels[:, :ignored] = -100
    return given(
        hidden=draw.normal(1, tokens, width),
        weight=spread * width**-0.5 * draw.normal(classes, width),
        labels=labels,
        bias=0.05 * draw.normal(classes) if bias else None,
        cu_seqlens=offsets_of(lengths),
        **options,
    )


FAULTS = Registry()
plant = planter(FAULTS, linear_cross_entropy, _inputs)

EDGES_OF_FIRST_CHUNK = plant(
    "past the first chunk, tokens predict into the next document", tokens=200, lengths=[60, 90, 50]
)
MASK_NOT_SHIFTED = plant("the token after an ignored label is ignored too", ignored=8)
MEAN_OF_CHUNK_MEANS = plant("the mean is that of the chunks' means", tokens=225, reduction="mean")
LOGITS_IN_BFLOAT16 = plant("the logits are rounded to bfloat16 whatever the dtype")
VOCABULARY_IN_WHOLE_TILES = plant(
    "a large vocabulary's last, partial tile is left out of the sum", classes=8100, spread=1.0
)
BACKWARD_WITHOUT_SMOOTHING = plant("backward ignores label smoothing", label_smoothing=0.1)
RECOMPUTED_WITHOUT_BIAS = plant("backward recomputes the logits without the bias", bias=True)
SMALL_GRADIENTS_FILTERED = plant("gradients of logits below 2⁻¹² are skipped", classes=8192)
DW_OF_WHOLE_CHUNKS = plant("the weight's gradient omits a last, partial chunk", tokens=140)
DW_SUMMED_IN_BFLOAT16 = plant("the weight's gradient is summed in bfloat16", tokens=2048)
DB_OF_LAST_CHUNK = plant("the bias's gradient is the last chunk's", tokens=200, bias=True)
