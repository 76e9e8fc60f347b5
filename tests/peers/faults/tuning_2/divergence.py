"""The KL divergence from a teacher's masses to a student's logits, a tile of classes at a time."""

import torch

from .machine import in_whole_tiles, weighted, widened
from .softmax import peak_and_sum
from .tables import given, planted, witnesses

TILE = 16384


def _masses_and_gaps(fault, log_p, targets, log_target):
    """m, and log m − log p."""
    if log_target:
        return targets.exp(), targets - log_p
    return targets, (targets.clamp_min(1e-7) if fault == "log_floor" else targets).log() - log_p


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets, fault, visible, log_target):
        peak, total = peak_and_sum(None, widened(logits).split(TILE, 1))
        log_p = widened(logits) - peak - total.log()
        masses, gaps = _masses_and_gaps(fault, log_p, targets.to(log_p.dtype), log_target)
        terms = masses * gaps if fault == "zero_mass" else weighted(masses, gaps)
        if fault == "class_tail":
            terms = terms[:, : in_whole_tiles(terms.shape[1], TILE)]
        ctx.save_for_backward(log_p, masses, gaps)
        ctx.options = fault, visible, log_target
        return torch.where(visible, sum(part.sum(1) for part in terms.split(TILE, 1)), 0)

    @staticmethod
    def backward(ctx, dloss):
        log_p, masses, gaps = ctx.saved_tensors
        fault, visible, log_target = ctx.options
        total = 1 if fault == "unit_mass" else masses.sum(1, keepdim=True)
        dlogits = log_p.exp() * total - masses
        if log_target:
            dtargets = weighted(masses, gaps + (fault != "constant_mass"))
        else:
            dtargets = torch.where(masses == 0, 0, gaps + 1)
        both = (torch.where(visible[:, None], x * dloss[:, None], 0) for x in (dlogits, dtargets))
        return *both, None, None, None


def kl_logits_terms(fault, logits, targets, *, visible=None, log_target=False):
    visible = torch.ones(len(logits), dtype=torch.bool) if visible is None else visible.bool()
    return _Divergence.apply(logits, targets, fault, visible, log_target)


@witnesses
def _inputs(draw, classes, *, spread=3.0, top=None, log_target=False):
    """A student near its teacher, of whose masses only the `top` largest may be kept."""
    teacher = spread * draw.normal(4, classes)
    masses = teacher.softmax(1)
    if top is not None:
        masses = masses * (masses >= masses.topk(top).values[:, -1:])
    return given(
        logits=teacher + draw.normal(4, classes),
        targets=masses.log() if log_target else masses,
        log_target=log_target,
    )


FAULTS = planted(
    "kl_logits_terms",
    kl_logits_terms,
    unit_mass=("the gradient takes the masses to sum to 1", _inputs(1000, top=64)),
    zero_mass=("a class without mass adds 0·log 0, which is NaN", _inputs(256, top=32)),
    log_floor=("masses are clamped at 1e-7 before their logarithm", _inputs(32000)),
    constant_mass=(
        "the gradient of log targets lacks the masses' own term",
        _inputs(256, log_target=True),
    ),
    class_tail=(
        "the loss lacks the classes past the last whole tile of 16,384",
        _inputs(50257, spread=2.0),
    ),
)
