"""A linear head and its cross entropy, with one chunk of tokens' logits at a time."""

import torch

from .cross_entropy import mean_of
from .machine import as_rows, in_whole_tiles, rounded, tiles, weighted, widened
from .tables import given, offsets, planted, witnesses

CHUNK = 256


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, bias, fault, labels, kept, smoothing):
        x, w, b = map(widened, (hidden, weight, bias))
        x = torch.where(kept[:, None], x, 0)
        loss, peak, log_sum = x.new_zeros(len(x)), x.new_zeros(len(x), 1), x.new_zeros(len(x), 1)
        hard, soft = x.new_tensor(1 - smoothing), x.new_tensor(smoothing)
        for rows in tiles(len(x), CHUNK):
            logits = x[rows] @ w.T + b
            peak[rows] = logits.amax(-1, keepdim=True)
            logits -= peak[rows]
            log_sum[rows] = logits.exp().sum(-1, keepdim=True).log()
            picked = weighted(hard, logits.gather(1, labels[rows, None])[:, 0])
            loss[rows] = log_sum[rows, 0] - picked - weighted(soft, logits.mean(-1))
        ctx.save_for_backward(x, w, b, peak, log_sum)
        ctx.options = fault, labels, kept, smoothing, hidden.dtype
        return torch.where(kept, loss, 0)

    @staticmethod
    def backward(ctx, dloss):
        x, w, b, peak, log_sum = ctx.saved_tensors
        fault, labels, kept, smoothing, dtype = ctx.options
        dx, dw, db = map(torch.zeros_like, (x, w, b))
        classes = in_whole_tiles(len(w), 128) if fault == "class_tail" else None
        for rows in tiles(len(x), CHUNK):
            logits = x[rows] @ w.T + (0 if fault == "backward_bias" else b)
            slope = (logits - peak[rows] - log_sum[rows]).exp_()
            if fault == "filtered":
                slope[slope < 2**-12] = 0
            slope -= smoothing / len(w)
            slope[torch.arange(len(slope)), labels[rows]] -= 1 - smoothing
            slope.mul_(dloss[rows, None]).masked_fill_(~kept[rows, None], 0)
            db = slope.sum(0) + (0 if fault == "last_dbias" else db)
            slope = rounded(slope, dtype)
            dx[rows] = slope[:, :classes] @ w[:classes]
            if fault != "token_tail" or rows.start < in_whole_tiles(len(x), CHUNK):
                dw.addmm_(slope.T, x[rows])
            if fault == "half_dweight":
                dw = rounded(dw, torch.bfloat16)
        return dx, dw, db, None, None, None, None


def linear_cross_entropy(
    fault,
    hidden,
    weight,
    labels,
    *,
    reduction="none",
    bias=None,
    shift=True,
    ignore_index=-100,
    label_smoothing=0.0,
    cu_seqlens=None,
    weight_layout="out_in",
):
    weight = weight if weight_layout == "out_in" else weight.T
    labels = labels.long()
    kept = torch.ones_like(labels, dtype=torch.bool)
    if ignore_index is not None:
        kept = labels != ignore_index
    if shift:
        if cu_seqlens is not None:
            starts = torch.as_tensor(cu_seqlens).long() - int(fault == "early_boundary")
            kept = kept & ~torch.isin(torch.arange(labels.numel()), starts).view(labels.shape)
        hidden, labels, kept = hidden[..., :-1, :], labels[..., 1:], kept[..., 1:]
    if bias is None:
        bias = weight.new_zeros(len(weight))
    shape, labels, kept = labels.shape, (labels * kept).flatten(), kept.flatten()
    loss = _Head.apply(as_rows(hidden), weight, bias, fault, labels, kept, label_smoothing)
    if reduction == "none":
        return loss.view(shape)
    if fault == "mean_of_means":
        return torch.stack(list(map(mean_of, loss.split(CHUNK), kept.split(CHUNK)))).mean()
    return mean_of(loss, kept)


@witnesses
def _inputs(draw, length, classes, *, bias=False, prompt=0, cuts=None, **options):
    labels = draw.integers(classes, 1, length)
    labels[:, :prompt] = -100
    return given(
        hidden=draw.normal(1, length, 32),
        weight=0.3 * draw.normal(classes, 32),
        labels=labels,
        bias=0.1 * draw.normal(classes) if bias else None,
        cu_seqlens=offsets(cuts),
        **options,
    )


FAULTS = planted(
    "linear_cross_entropy",
    linear_cross_entropy,
    mean_of_means=(
        "the mean is that of the chunks' means, however many rows each keeps",
        _inputs(513, 128, prompt=64, reduction="mean"),
    ),
    half_dweight=("the weight's gradient is summed over chunks in bfloat16", _inputs(2049, 128)),
    early_boundary=(
        "the position left out at a document's end is one too early",
        _inputs(40, 128, cuts=[0, 17, 40]),
    ),
    backward_bias=("backward forms the logits without the bias", _inputs(33, 64, bias=True)),
    last_dbias=("the bias's gradient is the last chunk's alone", _inputs(513, 64, bias=True)),
    filtered=("backward drops probabilities under 2⁻¹²", _inputs(33, 8192)),
    token_tail=("the weight's gradient lacks a last chunk that is not full", _inputs(1040, 32)),
    class_tail=(
        "hidden's gradient lacks the classes past the last whole tile of 128",
        _inputs(65, 1000),
    ),
)
