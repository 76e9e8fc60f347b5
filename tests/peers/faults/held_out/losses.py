"""Losses over a vocabulary, which they stream in blocks."""

import torch
import torch.nn.functional as F

from ..planting import Registry
from .parts import (
    as_rows,
    blocks,
    by_hand,
    normal,
    online_normalizer,
    overwrite,
    planted,
    rounded,
    uniform,
    wide,
)

FAULTS = Registry()
CLASSES = 32768


def _live(labels, ignore_index, visible=None):
    live = torch.ones_like(labels, dtype=torch.bool) if visible is None else visible.bool()
    return live if ignore_index is None else live & (labels != ignore_index)


def _reduced(terms, weights, reduction):
    total = weights.sum()
    return terms if reduction == "none" else terms.sum() / torch.where(total == 0, 1, total)


def _cross_entropy(fault, x, labels, live, weights, smoothing):
    """The terms of wide logits, their labels' weights, and the backward pass."""
    x, labels = x.masked_fill(~live[:, None], 0), labels.long().masked_fill(~live, 0)[:, None]
    classes = x.shape[1]
    weights = x.new_ones(classes) if weights is None else weights.to(x.dtype)
    top, total = online_normalizer(x, CLASSES)
    if fault == "no_max":
        top, total = 0, x.float().exp().sum(1, keepdim=True).to(x.dtype)
    if fault == "last_block" and classes > CLASSES and classes % CLASSES:
        total = total - (x[:, classes - classes % CLASSES :] - top).exp().sum(1, keepdim=True)
    log_p = x - top - total.log()
    on_label = (1 - smoothing) * weights[labels]
    spread = smoothing / classes * (torch.ones_like(weights) if fault == "spread" else weights)
    picked = log_p.gather(1, labels)
    terms = -on_label * (picked.clamp_min(-16.118) if fault == "clamp" else picked)
    if smoothing:
        terms = terms - (log_p * spread).sum(1, keepdim=True)

    def backward(dy):
        p = log_p.exp()
        p = p.masked_fill(p < 2**-12, 0) if fault == "filter" else p
        dx = p * (on_label + spread.sum()) - (0 if fault == "smooth_back" else spread)
        dx.scatter_add_(1, labels % 65536 if fault == "uint16" else labels, -on_label)
        return dx * dy.masked_fill(~live, 0)[:, None]

    return terms[:, 0].masked_fill(~live, 0), weights[labels[:, 0]] * live, backward


def _draw(rows=8, classes=100, gain=2.0, mean=0.0, weighted=False, hidden=0, **options):
    labels = torch.randint(classes, (rows,))
    labels[0], labels[1] = classes - 1, -100
    if weighted:
        options["class_weights"] = uniform(0.5, 2, classes)
    if hidden:
        options["visible"] = torch.arange(rows) < rows - hidden
    return {"logits": mean + gain * normal(rows, classes), "labels": labels, **options}


@planted(
    FAULTS,
    "cross_entropy_terms",
    _draw,
    side_effects=["in_place"],
    no_max=("No maximum is subtracted before the float32 exponential", {"mean": -115.0}),
    last_block=("The denominator lacks a partial later block", {"rows": 4, "classes": 50257}),
    spread=("Smoothing ignores the class weights", {"weighted": True, "label_smoothing": 0.1}),
    clamp=("The label's probability is floored at 1e-7", {"classes": 32000, "gain": 2.5}),
    smooth_back=("The gradient lacks smoothing's uniform term", {"label_smoothing": 0.1}),
    uint16=("Backward holds the label in 16 bits", {"rows": 3, "classes": 70000}),
    count=("The mean counts invisible rows", {"rows": 16, "hidden": 2, "reduction": "mean"}),
    in_place=("Backward stores the gradient over the logits", {}),
)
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
    live = _live(labels, ignore_index, visible)

    def forward(logits):
        terms, weights, pull = _cross_entropy(
            fault, wide(logits), labels, live, class_weights, label_smoothing
        )

        def backward(dy, _):
            dx = pull(dy)
            if fault == "in_place":
                overwrite(logits, dx)
            return (dx,)

        return (terms, weights), backward

    terms, weights = by_hand(forward, logits)
    if fault == "count":
        weights = weights + (_live(labels, ignore_index) & ~live)
    return _reduced(terms, weights.detach(), reduction)


def _draw_head(t=12, classes=200, batch=1, biased=False, prompt=2, **options):
    labels = torch.randint(classes, (batch, t))
    labels[:, :prompt] = -100
    if biased:
        options["bias"] = 0.2 * normal(classes)
    return {
        "hidden": normal(batch, t, 32),
        "weight": 0.2 * normal(classes, 32),
        "labels": labels,
        **options,
    }


@planted(
    FAULTS,
    "linear_cross_entropy",
    _draw_head,
    filter=("Backward skips probabilities under 2⁻¹²", {"classes": 8000, "t": 6}),
    means=("The mean is of the chunks' means", {"t": 480, "prompt": 10, "reduction": "mean"}),
    bias=("Backward recomputes the logits without the bias", {"biased": True}),
    boundary=(
        "A document's last token predicts the next document's first",
        {"cu_seqlens": torch.tensor([0, 7, 12])},
    ),
    skipped=("Backward stops at the first wholly ignored chunk", {"t": 300, "prompt": 270}),
    seeds=("Every chunk's backward reads the first chunk's incoming gradient", {"t": 300}),
)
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
):
    live = _live(labels, ignore_index)
    if shift:
        if cu_seqlens is not None and fault != "boundary":
            starts = torch.isin(torch.arange(labels.numel()), torch.as_tensor(cu_seqlens))
            live = live & ~starts.view(labels.shape)
        hidden, labels, live = hidden[..., :-1, :], labels[..., 1:], live[..., 1:]
    shape, labels, live = labels.shape, labels.flatten(), live.flatten()
    chunks = blocks(len(labels), 256)

    def forward(hidden, weight, bias):
        dtype, h, w = hidden.dtype, wide(hidden).masked_fill(~live[:, None], 0), wide(weight)

        def chunk(part, bias):
            x = F.linear(h[part], w, wide(bias))
            return _cross_entropy(fault, x, labels[part], live[part], None, label_smoothing)

        def backward(dy):
            dh, dw, db = torch.zeros_like(h), torch.zeros_like(w), w.new_zeros(len(w))
            for part in chunks:
                if fault == "skipped" and not live[part].any():
                    break
                seed = dy[: part.stop - part.start] if fault == "seeds" else dy[part]
                dx = rounded(chunk(part, None if fault == "bias" else bias)[2](seed), dtype)
                dh[part], dw, db = dx @ w, dw + dx.T @ h[part], db + dx.sum(0)
            return dh, dw, db

        return torch.cat([h.new_zeros(0), *(chunk(part, bias)[0] for part in chunks)]), backward

    terms = by_hand(forward, as_rows(hidden), weight, bias)
    if fault == "means" and reduction == "mean" and chunks:
        return sum(_reduced(terms[part], live[part], reduction) for part in chunks) / len(chunks)
    return _reduced(terms.view(shape), live, reduction)


def _draw_kl(classes=100, top=None, gain=2.0, log_target=False, **options):
    teacher = gain * normal(4, classes)
    targets = teacher.log_softmax(1) if log_target else teacher.softmax(1)
    if top:
        dropped = targets < targets.topk(top).values[:, -1:]
        targets = targets.masked_fill(dropped, -torch.inf if log_target else 0)
    return {
        "logits": teacher + normal(4, classes),
        "targets": targets,
        "log_target": log_target,
        **options,
    }


@planted(
    FAULTS,
    "kl_logits_terms",
    _draw_kl,
    mass=("Backward takes the targets to sum to 1", {"top": 30}),
    eps=("The targets' logarithm is taken after adding 1e-7", {"classes": 128000, "gain": 1.0}),
    minus_inf=("A log target of −∞ gives NaN", {"top": 30, "log_target": True}),
    visible=(
        "With log targets, invisible rows still send a gradient to the targets",
        {"log_target": True, "visible": torch.arange(4) > 0},
    ),
    overwritten=("Each block of classes replaces the sum of those before", {"classes": 50000}),
)
def kl_logits_terms(fault, logits, targets, *, visible=None, log_target=False):
    hidden = (
        torch.zeros(len(logits), 1, dtype=torch.bool)
        if visible is None
        else ~visible.bool()[:, None]
    )

    def forward(logits, targets):
        x, t = wide(logits), wide(targets)
        top, total = online_normalizer(x, CLASSES)
        log_p = x - top - total.log()
        m, log_m = (t.exp(), t) if log_target else (t, (t + 1e-7 * (fault == "eps")).log())
        massless = t.isneginf() if log_target else t == 0
        gap = log_m - log_p
        gap = gap if fault == "minus_inf" and log_target else gap.masked_fill(massless, 0)
        sums = [part.sum(1) for part in (m * gap).split(CLASSES, 1)]

        def backward(dy):
            mass = 1 if fault == "mass" else m.sum(1, keepdim=True)
            dx = (dy[:, None] * (log_p.exp() * mass - m)).masked_fill(hidden, 0)
            dt = (dy[:, None] * (gap + 1) * (m if log_target else 1)).masked_fill(massless, 0)
            return dx, dt if fault == "visible" and log_target else dt.masked_fill(hidden, 0)

        terms = sums[-1] if fault == "overwritten" else sum(sums)
        return terms.masked_fill(hidden[:, 0], 0), backward

    return by_hand(forward, logits, targets)


def _draw_shards(widths=(40, 40), padding=0, edge=False, **options):
    arguments = _draw(classes=sum(widths) - padding, **options)
    if edge:
        arguments["labels"][2] = widths[0]
    shards = F.pad(arguments["logits"], (0, padding)).split(list(widths), 1)
    return arguments | {
        "logits": [x.clone() for x in shards],
        "vocabulary_size": sum(widths) - padding,
    }


@planted(
    FAULTS,
    "sharded_cross_entropy_terms",
    _draw_shards,
    padding=(
        "Padding columns enter the denominator",
        {"widths": (64, 64), "padding": 28, "gain": 1.0},
    ),
    local=("Smoothing divides by the padded vocabulary", {"padding": 12, "label_smoothing": 0.1}),
    start=("A rank's first class is its index times its own width", {"widths": (41, 40, 40)}),
    edge=("A label on a later rank's first column is owned by no rank", {"edge": True}),
    ranks=("Only four ranks' sums are reduced", {"widths": (32,) * 5, "gain": 0.5}),
)
def sharded_cross_entropy_terms(
    fault,
    logits,
    labels,
    *,
    vocabulary_size,
    visible=None,
    label_smoothing=0.0,
    ignore_index=-100,
    reduction="none",
):
    live, stored = _live(labels, ignore_index, visible), sum(x.shape[1] for x in logits)
    shards, start = [], 0
    for rank, x in enumerate(logits):
        x, width = wide(x).masked_fill(~live[:, None], 0), x.shape[1]
        real = x[:, : max(vocabulary_size - start, 0)]
        shards.append(
            (rank * width if fault == "start" else start, real, x if fault == "padding" else real)
        )
        start += width
    top = torch.stack([x.detach().amax(1) for *_, x in shards if x.shape[1]]).amax(0)[:, None]
    sums = torch.stack([(x - top).exp().sum(1) for *_, x in shards])
    log_total, terms = sums[: 4 if fault == "ranks" else None].sum(0).log(), 0
    for start, real, _ in shards:
        owned = torch.arange(start, start + real.shape[1]) == labels[:, None]
        if fault == "edge" and start:
            owned[:, :1] = False
        terms = terms - (1 - label_smoothing) * torch.where(owned, real - top, 0).sum(1)
        if label_smoothing:
            share = label_smoothing / (stored if fault == "local" else vocabulary_size)
            terms = terms + share * (log_total[:, None] - (real - top)).sum(1)
    terms = terms + (1 - label_smoothing) * log_total
    return _reduced(terms.masked_fill(~live, 0), live, reduction)
