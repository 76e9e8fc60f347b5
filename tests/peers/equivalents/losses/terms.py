import math

import torch
from torch.nn import functional as F

DIFFERENT = {
    ("cross_entropy_terms", "nothing_visible"): "a mean over no weight is NaN",
    ("linear_cross_entropy", "all_ignored"): "a mean over no weight is NaN",
    **{
        (op, case): "a class without mass gives NaN"
        for op in ("kl_terms", "kl_logits_terms")
        for case in ("zero_targets", "minus_infinity")
    },
}


def _on_visible(loss, visible, *rows):
    """The loss of the visible rows alone, with zeros for the others."""
    if visible is None:
        return loss(*rows)
    values = loss(*(operand[visible] for operand in rows))
    return (
        values.new_zeros(visible.shape).masked_scatter(visible, values) if values.ndim else values
    )


def cross_entropy_terms(logits, labels, *, class_weights=None, visible=None, **options):
    options = {"reduction": "none", "weight": class_weights, **options}
    return _on_visible(lambda z, y: F.cross_entropy(z, y, **options), visible, logits, labels)


def soft_cross_entropy_terms(logits, targets, **options):
    return cross_entropy_terms(logits, targets, **options)


def kl_terms(predictions, targets, *, visible=None, log_target=False):
    def loss(p, t):
        return F.kl_div(p, t, reduction="none", log_target=log_target).sum(-1)

    return _on_visible(loss, visible, predictions, targets)


def kl_logits_terms(logits, targets, *, visible=None, log_target=False):
    def loss(z, t):
        return kl_terms(F.log_softmax(z, -1), t, log_target=log_target)

    return _on_visible(loss, visible, logits, targets)


def linear_cross_entropy(
    hidden,
    weight,
    labels,
    *,
    bias=None,
    shift=True,
    cu_seqlens=None,
    token_chunk_size=None,
    weight_layout="out_in",
    reduction="none",
    **options,
):
    logits = F.linear(hidden, weight if weight_layout == "out_in" else weight.T, bias)
    if shift and cu_seqlens is not None:
        starts = cu_seqlens[cu_seqlens < labels.numel()]
        labels = (
            labels.flatten()
            .index_fill(0, starts, options.get("ignore_index", -100))
            .view_as(labels)
        )
    if shift:
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    values = F.cross_entropy(
        logits.flatten(0, -2), labels.flatten(), reduction=reduction, **options
    )
    return values.view_as(labels) if reduction == "none" else values


def _kl(log_a, log_b):
    """KL(a‖b), leaving out the classes where a has no mass."""
    has_mass = log_a > -math.inf
    log_a, log_b = (x.where(has_mass, 0) for x in (log_a, log_b))
    return (log_a.exp() * (log_a - log_b)).sum(-1)


def linear_distillation(
    student_hidden,
    student_weight,
    teacher_hidden,
    teacher_weight,
    *,
    student_bias=None,
    teacher_bias=None,
    divergence="forward_kl",
    temperature=1.0,
    teacher_share=0.5,
    visible=None,
    token_chunk_size=None,
    weight_layout="out_in",
    reduction="none",
):
    if weight_layout == "in_out":
        student_weight, teacher_weight = student_weight.T, teacher_weight.T
    p = F.log_softmax(F.linear(student_hidden, student_weight, student_bias) / temperature, -1)
    q = F.log_softmax(F.linear(teacher_hidden, teacher_weight, teacher_bias) / temperature, -1)
    if divergence == "jsd":
        mix = teacher_share * q.exp() + (1 - teacher_share) * p.exp()
        mix = mix.where(mix > 0, 1).log()
        values = teacher_share * _kl(q, mix) + (1 - teacher_share) * _kl(p, mix)
    else:
        values = _kl(q, p) if divergence == "forward_kl" else _kl(p, q)
    visible = torch.ones(values.shape, dtype=bool) if visible is None else visible
    values = values.where(visible, 0)
    return values if reduction == "none" else values.sum() / max(visible.sum(), 1)


def _real(parts, vocabulary_size):
    return parts and torch.cat(parts, -1)[..., :vocabulary_size]


def sharded_log_softmax(logits, *, vocabulary_size, visible=None):
    widths, real = [part.shape[-1] for part in logits], _real(logits, vocabulary_size)
    keep = torch.ones(len(real), 1, dtype=bool) if visible is None else visible[:, None]
    result = F.log_softmax(real.where(keep, 0), -1)
    result = F.pad(result, (0, sum(widths) - vocabulary_size), value=-math.inf)
    return list(result.where(keep, 0).split(widths, -1))


def sharded_cross_entropy_terms(logits, labels, *, vocabulary_size, class_weights=None, **options):
    logits, weights = _real(logits, vocabulary_size), _real(class_weights, vocabulary_size)
    values = cross_entropy_terms(logits, labels, class_weights=weights, **options)
    nothing_visible = "visible" in options and not options["visible"].any()
    return values.nan_to_num(0) if nothing_visible else values


def sharded_soft_cross_entropy_terms(logits, targets, *, vocabulary_size, **options):
    targets = _real(targets, vocabulary_size)
    return sharded_cross_entropy_terms(logits, targets, vocabulary_size=vocabulary_size, **options)


def _sharded_kl(normalize, first, targets, *, vocabulary_size, visible=None, log_target=False):
    def loss(p, t):
        return _kl(
            t if log_target else t.where(t > 0, 1).log().where(t > 0, -math.inf), normalize(p)
        )

    return _on_visible(
        loss, visible, _real(first, vocabulary_size), _real(targets, vocabulary_size)
    )


def sharded_kl_terms(predictions, targets, **options):
    return _sharded_kl(lambda p: p, predictions, targets, **options)


def sharded_kl_logits_terms(logits, targets, **options):
    return _sharded_kl(lambda z: F.log_softmax(z, -1), logits, targets, **options)
