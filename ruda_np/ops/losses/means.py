"""Losses that give one mean, of shape (), or by `reduction` their sum or each of their terms."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ruda_np.autograd import Node, Operand
from ruda_np.backend import FLOAT64, Array, HostArray, work_dtype
from ruda_np.backend.portable.logit_rows import softmax_gradient, softmax_statistics
from ruda_np.common import checks
from ruda_np.ops import checks as check
from ruda_np.ops import reductions
from ruda_np.ops.activations.pointwise import softplus
from ruda_np.ops.elementwise.arithmetic import add, mul, sub
from ruda_np.ops.elementwise.cast import cast
from ruda_np.ops.operands import any_dtype, broadcasts_to

_BCE_CLIP = 1e-7


Reduction: TypeAlias = Literal["mean", "sum", "none"]


@dataclass
class _ElementwiseLoss(Node, ABC):
    """One term for each element. Saves its arguments."""

    reduction: Reduction

    fresh_gradients = True

    @abstractmethod
    def terms(self, *arguments: Any, **_: Any) -> Array:
        """From the op's arrays, widened."""

    @abstractmethod
    def slopes(self, *arguments: Any, **_: Any) -> Array:
        """The terms' derivatives by the first array."""

    def target_slopes(self, pred: Array, target: Array) -> Array:
        """For a loss that depends on the difference alone."""
        return -self.slopes(pred, target)

    def forward(self, *arguments: Array) -> Array:
        self.save(*arguments)
        terms = self.terms(*map(self.backend.widen, arguments))
        if self.reduction != "none":
            terms = terms.mean() if self.reduction == "mean" else terms.sum()
        return self.backend.cast(terms, arguments[0].dtype)

    def backward(self, grad: Array) -> list[Array | None]:
        grad, *arguments = map(self.backend.widen, (grad, *self.saved))
        share = grad / arguments[0].size if self.reduction == "mean" else grad
        gradients: list[Array | None] = [None] * len(arguments)
        for place, slopes in enumerate((self.slopes, self.target_slopes)):
            if self.needs_grad[place]:
                gradients[place] = self.backend.cast(slopes(*arguments) * share, grad.dtype)
        return gradients


def check_reduction(op: str, reduction: Reduction) -> Reduction:
    check.option(op, "reduction", reduction, get_args(Reduction))
    return reduction


class _Mse(_ElementwiseLoss):
    def terms(self, pred: Array, target: Array) -> Array:
        return self.xp.square(pred - target)

    def slopes(self, pred: Array, target: Array) -> Array:
        return 2 * (pred - target)


def mse(pred: Operand, target: Operand, *, reduction: Reduction = "mean") -> Operand:
    """The mean of (pred − target)². The shapes are equal."""
    _check_alike("mse", pred=pred, target=target)
    return _Mse(check_reduction("mse", reduction)).apply(pred, target)


class _L1(_ElementwiseLoss):
    def terms(self, pred: Array, target: Array) -> Array:
        return abs(pred - target)

    def slopes(self, pred: Array, target: Array) -> Array:
        return self.xp.sign(pred - target)


def l1(pred: Operand, target: Operand, *, reduction: Reduction = "mean") -> Operand:
    """The mean of |pred − target|. The shapes are equal."""
    _check_alike("l1", pred=pred, target=target)
    return _L1(check_reduction("l1", reduction)).apply(pred, target)


class _SmoothL1(_ElementwiseLoss):
    def terms(self, pred: Array, target: Array) -> Array:
        error = abs(pred - target)
        return self.xp.where(error < 1, error * error / 2, error - 0.5)

    def slopes(self, pred: Array, target: Array) -> Array:
        return self.xp.clip(pred - target, -1, 1)


def smooth_l1(pred: Operand, target: Operand, *, reduction: Reduction = "mean") -> Operand:
    """With e = pred − target, the mean of ½e² where |e| < 1 and of |e| − ½ elsewhere.

    Girshick, arXiv:1504.08083.
    """
    _check_alike("smooth_l1", pred=pred, target=target)
    return _SmoothL1(check_reduction("smooth_l1", reduction)).apply(pred, target)


class _Bce(_ElementwiseLoss):
    def clipped(self, pred: Array) -> Array:
        # In float64, because the nearest float32 to the upper bound is 19% further from 1.
        return self.xp.clip(self.backend.cast(pred, FLOAT64), _BCE_CLIP, 1 - _BCE_CLIP)

    def terms(self, pred: Array, target: Array) -> Array:
        p = self.clipped(pred)
        return -(target * self.xp.log(p) + (1 - target) * self.xp.log1p(-p))

    def slopes(self, pred: Array, target: Array) -> Array:
        p = self.clipped(pred)
        return (p - target) / (p * (1 - p))

    def target_slopes(self, pred: Array, target: Array) -> Array:
        p = self.clipped(pred)
        return self.xp.log1p(-p) - self.xp.log(p)


def bce(pred: Operand, target: Operand, *, reduction: Reduction = "mean") -> Operand:
    """−mean(target·ln p + (1 − target)·ln(1 − p)), for probabilities pred of target's shape.

    p is pred clipped to [1e-7, 1 − 1e-7]. Where it is clipped, the gradient is that at the bound.
    """
    _check_alike("bce", pred=pred, target=target)
    return _Bce(check_reduction("bce", reduction)).apply(pred, target)


def binary_cross_entropy_with_logits(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Operand | None = None,
) -> Operand:
    """−mean(weight·(pos_weight·target·ln σ(logits) + (1 − target)·ln σ(−logits))).

    The target has the logits' shape, and may hold integers or booleans. The weights broadcast.
    """
    op, weights = "binary_cross_entropy_with_logits", {"weight": weight, "pos_weight": pos_weight}
    dtype = check.float_dtype(op, logits=logits)
    check.not_empty(op, "logits", logits)
    for name, operand in {"target": target, **check.given(**weights)}.items():
        any_dtype(op, name, operand)
        broadcasts_to(op, name, operand.shape, logits.shape)
    check.shape(op, "target", target, logits.shape)
    check_reduction(op, reduction)

    logits, target = (cast(x, work_dtype(dtype)) for x in (logits, target))
    positive = target if pos_weight is None else mul(target, cast(pos_weight, logits.dtype))
    terms = add(mul(positive, softplus(mul(logits, -1.0))), mul(sub(1, target), softplus(logits)))
    terms = terms if weight is None else mul(terms, cast(weight, logits.dtype))
    if reduction != "none":
        terms = reductions.mean(terms) if reduction == "mean" else reductions.sum(terms)
    return cast(terms, dtype)


@dataclass
class _PpoClippedPolicy(_ElementwiseLoss):
    epsilon: float

    constant_inputs = (1, 2)

    def terms(self, new_logp: Array, old_logp: Array, advantage: Array) -> Array:
        xp, ratio = self.xp, self.xp.exp(new_logp - old_logp)
        # Choosing the ratio before the product keeps an infinite one away from a zero advantage.
        capped, floored = xp.minimum(ratio, 1 + self.epsilon), xp.maximum(ratio, 1 - self.epsilon)
        return -advantage * xp.where(advantage >= 0, capped, floored)

    def slopes(self, new_logp: Array, old_logp: Array, advantage: Array) -> Array:
        xp, ratio = self.xp, self.xp.exp(new_logp - old_logp)
        clipped = xp.where(advantage >= 0, ratio > 1 + self.epsilon, ratio < 1 - self.epsilon)
        return xp.where(clipped, 0, -advantage * ratio)


def ppo_clipped_policy(
    new_logp: Operand, old_logp: Operand, advantage: Operand, clip_epsilon: float = 0.2
) -> Operand:
    """−mean min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A), with ρ = exp(new_logp − old_logp).

    The shapes are equal. The advantage A is used as given, not normalised. It and `old_logp` are
    constants.
    Schulman et al., arXiv:1707.06347.
    """
    op = "ppo_clipped_policy"
    _check_alike(op, new_logp=new_logp, old_logp=old_logp, advantage=advantage)
    epsilon = checks.number(at_least=0, below=1, bools=True)(op, "clip_epsilon", clip_epsilon)
    check.constants(op, old_logp=old_logp, advantage=advantage)
    return _PpoClippedPolicy("mean", epsilon).apply(new_logp, old_logp, advantage)


@dataclass
class _CrossEntropy(Node):
    """Saves the logits, the targets, and each row's peak and sum of exponentials."""

    targets: Array
    kept: HostArray
    divisor: int

    fresh_gradients = True

    def forward(self, logits: Array) -> Array:
        backend, xp, (rows, classes) = self.backend, self.xp, logits.shape
        statistics = softmax_statistics(backend, logits, classes, None, work_dtype(logits.dtype))
        peak, total = statistics[0], statistics[1]
        self.save(logits, peak, total)
        chosen = backend.widen(logits[xp.arange(rows), self.targets])
        losses = xp.where(backend.asarray(self.kept), peak - chosen + xp.log(total), 0)
        return backend.cast(losses.sum() / self.divisor, logits.dtype)

    def backward(self, grad: Array) -> Array:
        backend, kept = self.backend, self.backend.asarray(self.kept)
        logits, peak, total = self.saved
        share = backend.widen(grad) / self.divisor
        peak, scale, target_scale = (
            backend.cast(self.xp.where(kept, column, 0), work_dtype(logits.dtype))
            for column in (peak, share / total, share)
        )
        dlogits, classes = backend.empty(logits.shape, logits.dtype), logits.shape[1]
        softmax_gradient(
            backend, logits, classes, peak, scale, None, scale, self.targets, target_scale, dlogits
        )
        return dlogits


def cross_entropy(logits: Operand, targets: Operand, *, ignore_index: int | None = None) -> Operand:
    """The mean over rows of logsumexp(logits[i]) − logits[i, targets[i]].

    logits [N, C], integer targets [N]. Rows whose target is `ignore_index` are left out, and with
    none left the loss is 0. `nn.CrossEntropyLoss` has weights, smoothing and soft targets.
    """
    op = "cross_entropy"
    kept = np.ones(_check_logits(op, logits), bool)
    targets = check.host_integers(op, "targets", targets)
    check.shape(op, "targets", targets, kept.shape)
    if ignore_index is None and targets.min() == -100:
        raise IndexError(
            f"{op}: targets holds -100; to leave those rows out, pass ignore_index=-100"
        )
    if ignore_index is not None:
        kept = targets != check.integer(op, "ignore_index", ignore_index, minimum=-(2**63))
    return _cross_entropy(op, logits, targets, kept, max(int(kept.sum()), 1))


def masked_cross_entropy(
    logits: Operand, targets: Operand, mask: Operand, valid_count: int | None = None
) -> Operand:
    """The sum of `cross_entropy`'s terms over the rows where mask is not 0, over `valid_count`.

    logits [N, C], integer targets [N], mask [N]. The mask is on or off, not a weight, and the
    other rows may hold anything. `valid_count` is by default the number of kept rows, or 1.
    """
    op = "masked_cross_entropy"
    rows = _check_logits(op, logits)
    flags = check.host_array(op, "mask", mask)
    if flags.dtype.kind not in "biu":
        check.float_dtype(op, mask=flags)
    check.shape(op, "mask", flags, (rows,))
    kept = flags != 0
    if valid_count is None:
        valid_count = max(int(kept.sum()), 1)
    elif check.integer(op, "valid_count", valid_count) > rows:
        raise ValueError(f"{op}: valid_count is {valid_count}, expected at most {rows} rows")
    return _cross_entropy(op, logits, targets, kept, int(valid_count))


def _cross_entropy(
    op: str, logits: Operand, targets: Operand, kept: HostArray, divisor: int
) -> Operand:
    classes = check.host_integers(op, "targets", targets)
    check.shape(op, "targets", classes, kept.shape)
    checked = check.indices(op, "targets", classes * kept, logits.shape[1], beside=logits)
    return _CrossEntropy(checked, kept, divisor).apply(logits)


def _check_logits(op: str, logits: Operand) -> int:
    """Returns the number of rows."""
    check.float_dtype(op, logits=logits)
    check.shape(op, "logits", logits, ("N", "C"))
    check.not_empty(op, "logits", logits)
    return len(logits)


def _check_alike(op: str, **operands: Operand) -> None:
    check.alike(op, **operands)
    name, first = next(iter(operands.items()))
    check.not_empty(op, name, first)
