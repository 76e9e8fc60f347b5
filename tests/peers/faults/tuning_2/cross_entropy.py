"""Cross entropy over parts of the vocabulary: the tiles of one device, or the shards of several."""

from itertools import accumulate
from typing import NamedTuple

import torch

from .machine import overwrite, rounded, weighted, widened
from .softmax import peak_and_sum
from .tables import SIDE_EFFECT, given, planted, witnesses

TILE = 32768


class _Targets(NamedTuple):
    labels: torch.Tensor
    kept: torch.Tensor
    class_weights: list[torch.Tensor]
    smoothing: float
    classes: int

    def masses(self, fault, index, part):
        """What the label and the smoothing put on each class of one part."""
        weights, width = self.class_weights[index], part.shape[1]
        start = sum(map(len, self.class_weights[:index]))
        local = self.labels[:, None] - (index * width if fault == "equal_shards" else start)
        if fault == "int16_column":
            local = torch.where(local < width, local.short(), -1).masked_fill(local < 0, -1)
        if fault == "closed_range":
            local = torch.where(local == width, width - 1, local)
        hard = (local == torch.arange(width)) * weights * (1 - self.smoothing)
        if fault == "unweighted_smoothing":
            weights = torch.ones_like(weights)
        classes = max(width, 1) if fault == "local_smoothing" else self.classes
        return hard, weights * (self.smoothing / classes)


def _normaliser(fault, parts):
    if fault == "local_peaks":
        peaks, totals = zip(*(peak_and_sum(None, [part]) for part in parts), strict=True)
        return torch.stack(peaks).amax(0), sum(totals).log()
    peak, total = peak_and_sum(None, parts)
    return peak, (rounded(total, torch.bfloat16) if fault == "half_reduce" else total).log()


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, targets, *logits):
        parts = [widened(part) for part in logits]
        peak, log_sum = _normaliser(fault, parts)
        loss, mass = 0, 0
        for index, part in enumerate(parts):
            hard, soft = targets.masses(fault, index, part)
            surprise = log_sum - (part - peak)
            if fault == "probability_floor":
                surprise = surprise.clamp_max(20.7)
            counted = hard if fault == "smoothing_first_tile" and index else hard + soft
            loss = loss + weighted(counted, surprise).sum(-1)
            mass = mass + hard.sum(-1, keepdim=True) + soft.sum()
        if fault == "half_lse":
            log_sum = rounded(peak + log_sum, torch.bfloat16) - peak
        ctx.save_for_backward(peak, log_sum, mass, *logits)
        ctx.options = fault, targets
        return torch.where(targets.kept, loss, 0)

    @staticmethod
    def backward(ctx, dloss):
        peak, log_sum, mass, *logits = ctx.saved_tensors
        fault, targets = ctx.options
        if fault == "scalar_upstream":
            dloss = dloss[:1]
        gradients = []
        for index, part in enumerate(logits):
            hard, soft = targets.masses(fault, index, part)
            slope = weighted(mass, (widened(part) - peak - log_sum).exp()) - hard
            if fault != "smoothing_gradient":
                slope = slope - soft
            gradient = slope * dloss[:, None]
            if fault != "hidden_gradient":
                gradient = torch.where(targets.kept[:, None], gradient, 0)
            if fault == "logits_in_place":
                overwrite(part, gradient)
            gradients.append(gradient)
        return None, None, *gradients


def mean_of(loss, weights):
    total = weights.sum()
    return loss.sum() / total if total else loss.masked_fill(weights == 0, 0).sum() * 0


def _terms(fault, parts, labels, weights, visible, smoothing, ignore_index, reduction, classes):
    labels = labels.long()
    kept = torch.ones_like(labels, dtype=torch.bool) if visible is None else visible.bool()
    if fault == "negative_only":
        kept = kept & (labels >= 0)
    elif ignore_index is not None:
        kept = kept & (labels != ignore_index)
    if fault == "uint16_labels":
        labels = labels % 65536
    work = torch.promote_types(parts[0].dtype, torch.float32)
    weights = weights or [torch.ones(part.shape[1]) for part in parts]
    weights = [part.detach().to(work) for part in weights]
    loss = _CrossEntropy.apply(fault, _Targets(labels, kept, weights, smoothing, classes), *parts)
    if reduction == "none":
        return loss
    counts = torch.cat(weights)[labels.clamp(0, classes - 1)]
    if fault == "mean_by_count":
        counts = torch.ones_like(counts)
    return mean_of(loss, counts if fault == "mean_of_all" else counts * kept)


def cross_entropy_terms(
    fault,
    logits,
    labels,
    *,
    class_weights=None,
    visible=None,
    label_smoothing=0.0,
    ignore_index=-100,
    reduction="none",
):
    weights = None if class_weights is None else class_weights.split(TILE)
    options = visible, label_smoothing, ignore_index, reduction, logits.shape[1]
    return _terms(fault, logits.split(TILE, 1), labels, weights, *options)


def sharded_cross_entropy_terms(
    fault,
    logits,
    labels,
    *,
    vocabulary_size,
    class_weights=None,
    visible=None,
    label_smoothing=0.0,
    ignore_index=-100,
    reduction="none",
):
    widths = [part.shape[1] for part in logits]
    if fault != "padding_counts":
        widths = [max(vocabulary_size - start, 0) for start in accumulate(widths[:-1], initial=0)]

    def real(parts):
        return [part[..., :width] for part, width in zip(parts, widths, strict=True)]

    weights = None if class_weights is None else real(class_weights)
    options = visible, label_smoothing, ignore_index, reduction, vocabulary_size
    return _terms(fault, real(logits), labels, weights, *options)


@witnesses
def _inputs(
    draw, rows, classes, *, spread=2.0, lead=0.0, ignored=0, hidden=0, weights=False, **options
):
    """`lead` is how far a trained model lifts the logit of the label."""
    logits, labels = spread * draw.normal(rows, classes), draw.integers(classes, rows)
    logits[torch.arange(rows), labels] += lead
    labels[:ignored] = options.get("ignore_index", -100)
    return given(
        logits=logits,
        labels=labels,
        class_weights=0.5 + 1.5 * draw.uniform(classes) if weights else None,
        visible=torch.arange(rows) >= hidden if hidden else None,
        **options,
    )


@witnesses
def _shards(draw, widths, classes, *, label=None, **options):
    arguments = _inputs(16, classes, **options)()
    if label is not None:
        arguments["labels"][-1] = label
    whole = torch.cat([arguments["logits"], 0.1 * draw.normal(16, sum(widths) - classes)], 1)
    arguments["logits"] = [part.contiguous() for part in whole.split(widths, 1)]
    return {**arguments, "vocabulary_size": classes}


FAULTS = [
    *planted(
        "cross_entropy_terms",
        cross_entropy_terms,
        uint16_labels=("labels pass through uint16", _inputs(4, 128256)),
        mean_of_all=(
            "the mean counts the ignored rows too",
            _inputs(32, 256, ignored=3, reduction="mean"),
        ),
        mean_by_count=(
            "the mean divides by the count of rows, not by their labels' weights",
            _inputs(32, 100, weights=True, reduction="mean"),
        ),
        smoothing_gradient=(
            "the gradient lacks smoothing's even share",
            _inputs(8, 1000, label_smoothing=0.1),
        ),
        smoothing_first_tile=(
            "the loss's smoothing term covers only the first 32,768 classes",
            _inputs(4, 50257, lead=8.0, label_smoothing=0.1),
        ),
        unweighted_smoothing=(
            "smoothing ignores the class weights",
            _inputs(8, 100, weights=True, label_smoothing=0.1),
        ),
        scalar_upstream=("every row takes the first row's incoming gradient", _inputs(8, 256)),
        half_lse=("the log-sum-exp is saved in bfloat16", _inputs(16, 4096, lead=8.0)),
        negative_only=(
            "only negative labels are ignored, whatever ignore_index is",
            _inputs(8, 256, ignored=2, ignore_index=0),
        ),
        probability_floor=(
            "a probability is clamped at 1e-9 before its logarithm",
            _inputs(32, 4096, spread=4.0),
        ),
        logits_in_place=("the gradient is written over the logits", _inputs(8, 256), SIDE_EFFECT),
    ),
    *planted(
        "sharded_cross_entropy_terms",
        sharded_cross_entropy_terms,
        padding_counts=("the padding joins the softmax", _shards([512, 512], 1000, spread=1.0)),
        local_smoothing=(
            "smoothing divides by the shard's classes, not by all",
            _shards([256, 256], 512, label_smoothing=0.1),
        ),
        equal_shards=(
            "a shard's start is its rank times its own real width",
            _shards([256, 256], 500),
        ),
        closed_range=(
            "a label on a shard's first column is also claimed by the rank before",
            _shards([256, 256], 512, label=256),
        ),
        int16_column=(
            "a label's column within its shard is held in int16",
            _shards([37984, 37984], 75968, label=36000),
        ),
        local_peaks=("the ranks' sums are added at their own maxima", _shards([256] * 4, 1024)),
        half_reduce=("the sum of exponentials travels in bfloat16", _shards([256, 256], 512)),
        hidden_gradient=("rows that are left out get a gradient", _shards([64, 64], 128, hidden=3)),
    ),
]
