"""Losses as modules, with PyTorch's arguments. Each is called on a prediction and a target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ruda_np import losses, ops
from ruda_np.autograd import Operand, tensor
from ruda_np.backend import is_float
from ruda_np.losses.arguments import ignored_labels
from ruda_np.nn.module import Module
from ruda_np.ops import checks as check
from ruda_np.ops.losses.means import Reduction, check_reduction


class _Loss(Module):
    weight: Any

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        self.reduction = check_reduction(type(self).__name__, reduction)

    def _keep(self, **weights: Any) -> None:
        """As buffers, so that they move with the module."""
        for name, value in weights.items():
            self.register_buffer(name, None if value is None else tensor(value))

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"


class _OfOneOp(_Loss):
    _op: ClassVar[Callable[..., Operand]]

    def forward(self, input: Operand, target: Operand) -> Operand:
        return type(self)._op(input, target, reduction=self.reduction)


class MSELoss(_OfOneOp):
    """`ops.mse`."""

    _op = ops.mse


class L1Loss(_OfOneOp):
    """`ops.l1`."""

    _op = ops.l1


class SmoothL1Loss(_OfOneOp):
    """`ops.smooth_l1`."""

    _op = ops.smooth_l1


class BCELoss(_OfOneOp):
    """`ops.bce`."""

    _op = ops.bce


class BCEWithLogitsLoss(_Loss):
    """`ops.binary_cross_entropy_with_logits`."""

    pos_weight: Any

    def __init__(
        self, weight: Any = None, *, reduction: Reduction = "mean", pos_weight: Any = None
    ) -> None:
        super().__init__(reduction=reduction)
        self._keep(weight=weight, pos_weight=pos_weight)

    def forward(self, input: Operand, target: Operand) -> Operand:
        return ops.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class _OverClasses(_Loss, ABC):
    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        ignored_labels(type(self).__name__, ignore_index)
        self.ignore_index = ignore_index
        self._keep(weight=weight)

    @abstractmethod
    def _terms(self, rows: Operand, target: Any) -> losses.LossTerms:
        """Of [rows, C], against labels [rows] or probabilities of the same shape."""

    def forward(self, input: Operand, target: Any) -> Operand:
        """input [N, C, ...] and target [N, ...]. The loss is float32 for half precision."""
        layer = type(self).__name__
        check.float_dtype(layer, input=input)
        if input.ndim < 2:
            raise ValueError(f"{layer}: input has shape {list(input.shape)}, expected [N, C, ...]")
        shape = (len(input), *input.shape[2:])
        dtype = getattr(target, "dtype", None)
        if isinstance(dtype, np.dtype) and is_float(dtype) and target.ndim == input.ndim:
            check.shape(layer, "target", target, input.shape)
            target = _as_rows(target)
        else:
            target = check.host_integers(layer, "target", target)
            check.shape(layer, "target", target, shape)
            target = target.reshape(-1)
        terms = self._terms(_as_rows(input), target)
        if self.reduction == "none":
            return terms.values.reshape(shape)
        return terms.mean() if self.reduction == "mean" else terms.loss_sum()


def _as_rows(x: Operand) -> Operand:
    """[N, C, ...] → [rows, C]."""
    classes_last = ops.permute(x, (0, *range(2, x.ndim), 1))
    return ops.reshape(classes_last, (math.prod(classes_last.shape[:-1]), x.shape[1]))


class CrossEntropyLoss(_OverClasses):
    """`losses.CrossEntropyLoss` of logits, against labels or probabilities of the input's shape."""

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        self.label_smoothing = check.fraction(
            "CrossEntropyLoss", "label_smoothing", label_smoothing
        )

    def _terms(self, rows: Operand, target: Any) -> losses.LossTerms:
        weights = None if self.weight is None else self.weight.tolist()
        loss = losses.CrossEntropyLoss(
            self.label_smoothing, self.ignore_index, class_weights=weights
        )
        return (loss.forward_terms if target.ndim == 1 else loss.forward_soft_terms)(rows, target)


class NLLLoss(_OverClasses):
    """−input[n, target[n]], for log-probabilities."""

    def _terms(self, rows: Operand, target: Any) -> losses.LossTerms:
        labels = check.host_integers("NLLLoss", "target", target)
        labels = labels * (valid := labels != self.ignore_index)
        picked = ops.scale(ops.gather_last_dim(rows, labels[:, None]), -1)
        terms = losses.LossTerms(ops.squeeze(picked, 1), valid=valid)
        if self.weight is None:
            return terms
        check.shape("NLLLoss", "weight", self.weight, rows.shape[1:])
        return terms.reweighted(self.weight[labels].tolist())
