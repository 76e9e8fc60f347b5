"""Cross entropy over a vocabulary that is divided among ranks (Shoeybi et al., arXiv 1909.08053).

The ranks run in turn, and a sum over them stands for an all-reduce.
"""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.cross_entropy import kept_rows, mean_of
from tests.peers.faults.tuning_1.parts import online_statistics, rounded, weighted, wide
from tests.peers.faults.tuning_1.witnesses import Draws, given, planter

BLOCK = 8192


def sharded_cross_entropy_terms(
    fault, logits, labels, *, vocabulary_size, class_weights=None, visible=None,
    label_smoothing=0.0, ignore_index=-100, reduction="none",
):  # fmt: skip
    kept = kept_rows(labels, ignore_index, visible)
    labels = labels.long().masked_fill(~kept, 0)
    weights = wide(logits[0]).new_ones(sum(part.shape[-1] for part in logits))
    if class_weights is not None:
        weights = torch.cat(list(class_weights)).detach().to(weights.dtype)
    settings = fault, vocabulary_size, label_smoothing
    terms = _ShardedCrossEntropy.apply(settings, labels, kept, weights, *logits)
    return terms if reduction == "none" else mean_of(terms, weights[labels] * kept)


def _ranks(logits, classes):
    """Each rank's first class, and its columns that are no padding."""
    start = 0
    for part in logits:
        yield start, wide(part[..., : max(classes - start, 0)])
        start += part.shape[-1]


def _local_labels(fault, labels, rank, start, widths, real):
    """Each label's column on this rank, and whether the rank owns it."""
    local = labels - (rank * widths[rank] if fault == EQUAL_SHARDS_ASSUMED else start)
    if fault == LOCAL_LABELS_IN_INT16:
        local = local.masked_fill(local >= 2**15, -1)
    owned = (local >= 0) & (local < real + (fault == OWNS_ONE_TOO_MANY))
    return local.clamp(0, real - 1)[..., None], owned


class _ShardedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, settings, labels, kept, weights, *logits):
        (fault, classes, smoothing), widths = settings, [part.shape[-1] for part in logits]
        summed = sum(widths) if fault == PADDING_IN_SUM else classes
        local = [online_statistics(x, BLOCK) for _, x in _ranks(logits, summed)]
        peaks, totals = (torch.stack(part) for part in zip(*local, strict=True))
        peak = peaks.amax(0)
        shares = totals * (peaks - peak).exp()
        if fault == RANK_OF_PADDING:
            shares = shares.masked_fill(totals == 0, torch.nan)
        total = shares.sum(0)
        if fault == MAXIMA_IN_BFLOAT16:
            total = (totals * (rounded(peaks, torch.bfloat16) - peak).exp()).sum(0)
        hard = (1 - smoothing) * weights[labels]
        count = sum(widths) if fault == SMOOTHING_OF_PADDED_SIZE else classes
        soft, terms = weights[:classes] * smoothing / count, torch.zeros_like(hard)
        for rank, (start, x) in enumerate(_ranks(logits, classes)):
            if real := x.shape[-1]:
                surprises = total.log() - (x - peak)
                column, owned = _local_labels(fault, labels, rank, start, widths, real)
                terms += weighted(hard * owned, surprises.gather(-1, column)[..., 0])
                if smoothing and not (fault == SMOOTHING_NOT_REDUCED and rank):
                    terms += weighted(soft[start : start + real], surprises).sum(-1)
        ctx.save_for_backward(labels, kept, peak, total, hard, soft, *logits)
        ctx.settings = fault, classes, widths
        return terms.masked_fill(~kept, 0)

    @staticmethod
    def backward(ctx, grad):
        labels, kept, peak, total, hard, soft, *logits = ctx.saved_tensors
        (fault, classes, widths), grads = ctx.settings, [torch.zeros_like(x) for x in logits]
        for rank, (start, x) in enumerate(_ranks(logits, classes)):
            if real := x.shape[-1]:
                own = soft[start : start + real]
                mass = hard[..., None] + (own if fault == MASS_OF_OWN_CLASSES else soft).sum()
                dx = (x - peak).exp() / total * mass - own
                column, owned = _local_labels(fault, labels, rank, start, widths, real)
                dx.scatter_add_(-1, column, -(hard * owned)[..., None])
                grads[rank][..., :real] = (dx * grad[..., None]).masked_fill(~kept[..., None], 0)
        return None, None, None, None, *grads


def _inputs(widths=(64, 64), padding=0, rows=8, spread=2.0, label=None, **options):
    draw, classes = Draws(), sum(widths) - padding
    logits, labels = spread * draw.normal(rows, sum(widths)), draw.integers(classes, rows)
    logits[:, classes:] = 0
    if label is not None:
        labels[0] = label
    shards = [part.clone() for part in logits.split(widths, -1)]
    return given(logits=shards, labels=labels, vocabulary_size=classes, **options)


FAULTS = Registry()
plant = planter(FAULTS, sharded_cross_entropy_terms, _inputs)

EQUAL_SHARDS_ASSUMED = plant(
    "a rank's first class is its number times its width", widths=(65, 64), label=100
)
LOCAL_LABELS_IN_INT16 = plant(
    "a label's column on its rank overflows int16", widths=(64128, 64128), rows=2, label=40000
)
OWNS_ONE_TOO_MANY = plant("a rank also claims the next one's first class", label=64)
PADDING_IN_SUM = plant("padding is summed as classes", padding=20, spread=1.0)
RANK_OF_PADDING = plant("a rank that holds only padding gives NaN", widths=(128,) * 4, padding=200)
MAXIMA_IN_BFLOAT16 = plant("the ranks exchange their maxima in bfloat16")
SMOOTHING_OF_PADDED_SIZE = plant(
    "smoothing divides by the padded size", padding=20, label_smoothing=0.1
)
SMOOTHING_NOT_REDUCED = plant("the smoothing term is the first rank's alone", label_smoothing=0.1)
MASS_OF_OWN_CLASSES = plant(
    "backward sums the smoothing's mass over a rank's own classes", label_smoothing=0.1
)
