"""The KL divergence from a teacher's masses to the softmax of a student's logits."""

import torch

from tests.peers.faults.planting import Registry
from tests.peers.faults.tuning_1.parts import blocks, online_statistics, weighted, wide
from tests.peers.faults.tuning_1.witnesses import Draws, given, planter

BLOCK = 16384


def kl_logits_terms(fault, logits, targets, *, visible=None, log_target=False):
    hidden = torch.zeros(logits.shape[:-1], dtype=torch.bool)
    if visible is not None:
        hidden = ~visible.bool()
    return _Divergence.apply(fault, log_target, hidden, logits, targets)


def _parts(fault, log_target, logits, targets, peak, total):
    """The student's log-probabilities, the teacher's masses, and the log of their ratio."""
    predictions, targets = wide(logits) - peak - total.log(), wide(targets)
    masses, logs = (targets.exp(), targets) if log_target else (targets, targets.log())
    if fault == MASSES_CLAMPED and not log_target:
        logs = masses.clamp_min(1e-6).log()
    if fault == PREDICTIONS_CLAMPED:
        return predictions, masses, logs - predictions.clamp_min(-20)
    return predictions, masses, logs - predictions


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, log_target, hidden, logits, targets):
        statistics = online_statistics(wide(logits), BLOCK)
        _, masses, ratios = _parts(fault, log_target, logits, targets, *statistics)
        terms = masses * ratios if fault == ZERO_TIMES_LOG_ZERO else weighted(masses, ratios)
        columns = blocks(logits.shape[-1], BLOCK)[: 8 if fault == EIGHT_BLOCKS else None]
        ctx.save_for_backward(logits, targets, *statistics)
        ctx.settings = fault, log_target, hidden
        return sum(terms[..., part].sum(-1) for part in columns).masked_fill(hidden, 0)

    @staticmethod
    def backward(ctx, grad):
        (fault, log_target, hidden), (logits, targets, *_) = ctx.settings, ctx.saved_tensors
        predictions, masses, ratios = _parts(fault, log_target, *ctx.saved_tensors)
        mass = 1 if fault == MASS_TAKEN_AS_ONE else masses.sum(-1, keepdim=True)
        dx = (predictions.exp() * mass - masses) * grad[..., None]
        slopes = ratios if fault == LOG_TARGET_WITHOUT_ONE and log_target else ratios + 1
        dt = weighted(masses if log_target else masses != 0, slopes) * grad[..., None]
        if fault != INVISIBLE_ROWS_LEARN:
            dx = dx.masked_fill(hidden[..., None], 0)
        dt = dt.masked_fill(hidden[..., None], 0)
        return None, None, None, dx.to(logits.dtype), dt.to(targets.dtype)


def _inputs(rows=4, classes=200, spread=2.0, top=None, invisible=0, log_target=False):
    draw = Draws()
    logits = spread * draw.normal(rows, classes)
    targets = (logits + draw.normal(rows, classes)).softmax(-1)
    if top:
        targets = targets * (targets >= targets.topk(top).values[:, -1:])
    return given(
        logits=logits,
        targets=targets.log() if log_target else targets,
        visible=torch.arange(rows) >= invisible if invisible else None,
        log_target=log_target,
    )


FAULTS = Registry()
plant = planter(FAULTS, kl_logits_terms, _inputs)

MASSES_CLAMPED = plant("masses are clamped at 1e-6 under the logarithm", classes=8000, spread=1.2)
PREDICTIONS_CLAMPED = plant("log-probabilities are clamped at −20", classes=2000, spread=3.0)
ZERO_TIMES_LOG_ZERO = plant("a class without mass gives NaN", top=20)
EIGHT_BLOCKS = plant("the loss sums 131,072 classes at most", rows=2, classes=151936, spread=1.0)
MASS_TAKEN_AS_ONE = plant("backward takes the masses to sum to 1", top=20)
LOG_TARGET_WITHOUT_ONE = plant("a log target's gradient omits its own mass", log_target=True)
INVISIBLE_ROWS_LEARN = plant("invisible rows get a gradient", invisible=1)
