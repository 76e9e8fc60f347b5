"""Cross entropy by an online softmax over blocks of the vocabulary."""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import online_statistics, overwrite, weighted, wide
from tests.peers.faults.tuning_1.witnesses import Draws, given, planter

BLOCK = 32768


def cross_entropy_terms(
    fault, logits, labels, *, class_weights=None, visible=None, label_smoothing=0.0,
    ignore_index=-100, reduction="none",
):  # fmt: skip
    kept = kept_rows(labels, ignore_index, visible)
    if fault == ONLY_NEGATIVE_IGNORED:
        kept = kept_rows(labels, None, visible) & (labels >= 0) & (labels < logits.shape[-1])
    labels = labels.long().masked_fill(~kept, 0)
    if fault == LABELS_IN_16_BITS:
        labels = labels % 65536
    weights = wide(logits).new_ones(logits.shape[-1])
    if class_weights is not None:
        weights = class_weights.detach().to(weights.dtype)
    terms = _CrossEntropy.apply(fault, label_smoothing, logits, labels, kept, weights)
    if reduction == "none":
        return terms
    shares = weights[labels] * kept
    if fault == MEAN_WITHOUT_WEIGHTS:
        shares = kept
    if fault == MEAN_COUNTS_INVISIBLE and visible is not None:
        shares = torch.where(visible.bool(), shares, 1)
    return terms.sum() / shares.sum() if fault == MEAN_OF_NOTHING else mean_of(terms, shares)


def kept_rows(labels, ignore_index, visible=None):
    kept = torch.ones_like(labels, dtype=torch.bool) if visible is None else visible.bool()
    return kept if ignore_index is None else kept & (labels.long() != ignore_index)


def mean_of(terms, shares):
    total = shares.sum()
    return terms.sum() / total if total else terms.nan_to_num(0, 0, 0).sum() * 0


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, smoothing, logits, labels, kept, weights):
        x, classes = wide(logits), logits.shape[-1]
        peak, total = online_statistics(x, BLOCK, rescale=fault != SUM_NOT_RESCALED)
        if fault == NO_MAXIMUM:
            peak, total = peak * 0, x.float().exp().sum(-1, keepdim=True).to(x.dtype)
        surprises = total.log() - (x - peak)
        hard = (1 - smoothing) * weights[labels]
        soft = weights * smoothing / (max(classes - 1, 1) if fault == OTHER_CLASSES else classes)
        terms = weighted(hard, surprises.gather(-1, labels[..., None])[..., 0])
        if smoothing:
            summed = slice(BLOCK if fault == SMOOTHING_OF_FIRST_BLOCK else None)
            terms = terms + weighted(soft, surprises)[..., summed].sum(-1)
        ctx.save_for_backward(logits, labels, kept, peak, total, hard, soft)
        ctx.fault = fault
        return terms.masked_fill(~kept, 0)

    @staticmethod
    def backward(ctx, grad):
        fault, (logits, labels, kept, peak, total, hard, soft) = ctx.fault, ctx.saved_tensors
        p = (wide(logits) - peak).exp() / total
        if fault == SMALL_PROBABILITIES_FLUSHED:
            p = p.masked_fill(p < 2**-14, 0)
        if fault == SOFTMAX_OF_WHOLE_BLOCKS and p.shape[-1] > BLOCK:
            p[..., p.shape[-1] // BLOCK * BLOCK :] = 0
        dx = p * (hard[..., None] + soft.sum()) - soft
        dx.scatter_add_(-1, labels[..., None], -hard[..., None])
        if fault == ONE_UPSTREAM_GRADIENT and grad.numel():
            grad = grad.flatten()[0]
        dx = (dx * grad[..., None]).masked_fill(~kept[..., None], 0)
        if fault == GRADIENT_OVER_LOGITS:
            overwrite(logits, dx)
        return None, None, dx.to(logits.dtype), None, None, None


def _inputs(
    rows=8, classes=100, spread=2.0, mean=0.0, ignored=0, invisible=0, weights=False, **options
):
    draw = Draws()
    logits, labels = mean + spread * draw.normal(rows, classes), draw.integers(classes, rows)
    labels[:ignored] = options.get("ignore_index", -100)
    return given(
        logits=logits,
        labels=labels,
        class_weights=draw.uniform(0.5, 2, classes) if weights else None,
        visible=torch.arange(rows) >= invisible if invisible else None,
        **options,
    )


FAULTS = Registry()
plant = planter(FAULTS, cross_entropy_terms, _inputs)

ONLY_NEGATIVE_IGNORED = plant("an ignore_index that is a class counts", ignored=2, ignore_index=0)
LABELS_IN_16_BITS = plant("labels are held in 16 bits", rows=4, classes=128256)
MEAN_WITHOUT_WEIGHTS = plant("a weighted mean divides by the count", weights=True, reduction="mean")
MEAN_COUNTS_INVISIBLE = plant("the mean counts invisible rows", invisible=1, reduction="mean")
MEAN_OF_NOTHING = plant("the mean of no rows is NaN", ignored=8, reduction="mean")
SUM_NOT_RESCALED = plant("the sum is not rescaled between blocks", rows=4, classes=50257)
NO_MAXIMUM = plant("float32 exponentials are taken without the maximum", mean=-120.0)
OTHER_CLASSES = plant("smoothing divides by C − 1", classes=10, label_smoothing=0.1)
SMOOTHING_OF_FIRST_BLOCK = plant(
    "the loss smooths over the first block only", rows=2, classes=100352, label_smoothing=0.1
)
SMALL_PROBABILITIES_FLUSHED = plant(
    "backward flushes probabilities below float16's normal range", rows=2, classes=32000
)
SOFTMAX_OF_WHOLE_BLOCKS = plant(
    "the gradient omits the softmax in a last, partial block", rows=4, classes=50257, spread=3.0
)
ONE_UPSTREAM_GRADIENT = plant("all rows take the first row's upstream gradient")
GRADIENT_OVER_LOGITS = plant("the gradient is stored over the logits", side_effect=True)
