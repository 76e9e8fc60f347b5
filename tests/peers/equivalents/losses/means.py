import torch
from torch.nn import functional as F

DIFFERENT = {("bce", "clipped"): "PyTorch floors the logarithms, and refuses pred outside [0, 1]"}


def mse(pred, target):
    return F.mse_loss(pred, target)


def l1(pred, target):
    return F.l1_loss(pred, target)


def smooth_l1(pred, target):
    return F.smooth_l1_loss(pred, target)


def bce(pred, target):
    return F.binary_cross_entropy(pred, target)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets)


def masked_cross_entropy(logits, targets, mask, valid_count=None):
    kept = mask != 0
    total = F.cross_entropy(logits[kept], targets[kept], reduction="sum")
    return total / (valid_count or max(kept.sum(), 1))


def ppo_clipped_policy(new_logp, old_logp, advantage, clip_epsilon=0.2):
    ratio = torch.exp(new_logp - old_logp).detach()
    clipped = ratio.clamp(1 - clip_epsilon, 1 + clip_epsilon) * advantage
    unclipped = ratio * advantage <= clipped
    # Choosing before the exponential keeps an overflow in the other branch out of the gradient.
    plain = torch.exp((new_logp - old_logp).where(unclipped, 0)) * advantage
    return -torch.where(unclipped, plain, clipped).mean()


def binary_cross_entropy_with_logits(
    logits, target, weight=None, reduction="mean", pos_weight=None
):
    """PyTorch's own refuses weights that need a gradient."""
    terms = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    if pos_weight is not None:
        terms = terms - (pos_weight - 1) * target * F.logsigmoid(logits)
    terms = terms if weight is None else terms * weight
    return terms.mean() if reduction == "mean" else terms
