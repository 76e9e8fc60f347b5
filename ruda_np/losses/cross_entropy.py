"""Cross entropy with hard or soft labels, dense or over a divided vocabulary."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ruda_np.autograd import Operand, data_of
from ruda_np.backend import FLOAT32, Array, backend_of, get_backend
from ruda_np.comm import Communicator
from ruda_np.losses import arguments
from ruda_np.losses.arguments import PIXELS, ROWS, TOKENS
from ruda_np.losses.cross_entropy_nodes import (
    HardCrossEntropy,
    ProbabilityCrossEntropy,
    SoftCrossEntropy,
    Weighting,
)
from ruda_np.losses.layout import VocabParallelLossLayout
from ruda_np.losses.terms import LossTerms
from ruda_np.losses.vocabulary import Vocabulary, shared_argument_errors
from ruda_np.ops import checks as check


class _CrossEntropy:
    """The options and the checks that the dense and the vocab-parallel loss share."""

    _layout: VocabParallelLossLayout | None = None
    _takes_logits = True

    def __init__(
        self,
        label_smoothing: float,
        ignore_index: int | None,
        class_weights: Any,
        pad_tokens: Iterable[int] = (),
    ) -> None:
        op = self._op = type(self).__name__
        self._smoothing = check.fraction(op, "label_smoothing", label_smoothing)
        self._ignored = arguments.ignored_labels(op, ignore_index, pad_tokens)
        self._least_dtype = arguments.promoted(FLOAT32, class_weights)
        self._class_weights = None
        if class_weights is not None:
            self._class_weights = arguments.host_weights(op, "class_weights", class_weights)

    def _of_any_form(
        self, logits: Operand, labels: Any, visible: Any, comm: Communicator | None
    ) -> LossTerms:
        is_soft = np.shape(labels) == np.shape(logits)
        terms = self._soft if is_soft else self._hard
        return terms(arguments.form_of(logits), logits, labels, visible, comm)

    def _hard(
        self,
        axes: Sequence[str],
        logits: Operand,
        labels: Any,
        visible: Any,
        comm: Communicator | None = None,
    ) -> LossTerms:
        op = self._op
        with shared_argument_errors(comm, logits):
            shape = arguments.terms_shape(op, axes, logits=logits)
            weighting = self._weighting(axes, logits, comm)
            labels = check.host_integers(op, "labels", labels)
            check.shape(op, "labels", labels, shape)
            visible = arguments.mask(op, "visible", visible, shape, get_backend("portable"))
            valid = visible & ~np.isin(labels, self._ignored)
            arguments.require_labels(op, labels[valid], weighting.vocabulary.size)
        labels = np.where(valid, labels, -1)
        weighting.vocabulary.check_replicated(op, labels=labels, smoothing=self._smoothing)

        logits, ids = arguments.classes_last(logits, axes), weighting.backend.asarray(labels)
        if not self._takes_logits:
            return LossTerms(*_from_probabilities(weighting, logits, ids), valid)
        values, label_weights = HardCrossEntropy(weighting, ids.reshape(ids.size)).apply(logits)
        return LossTerms(values, label_weights, valid)

    def _soft(
        self,
        axes: Sequence[str],
        logits: Operand,
        targets: Operand,
        visible: Any,
        comm: Communicator | None = None,
    ) -> LossTerms:
        with shared_argument_errors(comm, logits):
            shape = arguments.terms_shape(self._op, axes, logits=logits, targets=targets)
            weighting = self._weighting(axes, logits, comm)
            valid = arguments.mask(self._op, "visible", visible, shape, weighting.backend)
        weighting.vocabulary.check_replicated(self._op, visible=valid, smoothing=self._smoothing)
        node = SoftCrossEntropy if self._takes_logits else ProbabilityCrossEntropy
        operands = (arguments.classes_last(operand, axes) for operand in (logits, targets))
        return LossTerms(node(weighting).apply(*operands), valid=valid)

    def _weighting(
        self, axes: Sequence[str], logits: Operand, comm: Communicator | None
    ) -> Weighting:
        backend, width = backend_of(data_of(logits)), logits.shape[axes.index("C")]
        vocabulary = Vocabulary.of(self._op, width, self._layout, comm)
        weights = self._class_weights
        if weights is not None:
            check.shape(self._op, "class_weights", weights, (width,))
            arguments.require_weights(self._op, "class_weights", weights[: vocabulary.classes])
            weights = backend.asarray(weights)
        return Weighting(backend, vocabulary, self._smoothing, weights, self._least_dtype)


def _from_probabilities(
    weighting: Weighting, probabilities: Operand, labels: Array
) -> tuple[Operand, Array]:
    """The values and the labels' weights, by way of one-hot targets."""
    backend = weighting.backend
    one_hot = labels[..., None] == backend.xp.arange(weighting.vocabulary.size)
    values = ProbabilityCrossEntropy(weighting).apply(probabilities, backend.cast(one_hot, FLOAT32))
    return values, weighting.weighted(backend.cast(one_hot, values.dtype)).sum(axis=-1)


class CrossEntropyLoss(_CrossEntropy):
    """−Σ_c ω_c·((1 − α)·t_c + α/C)·ℓ_c for each row, with ℓ the log-softmax of the logits.

    t is one-hot at a label, and the row then weighs ω at that label in the mean. Rows that are
    invisible, or whose label is `ignore_index` or among `pad_tokens`, are left out. Soft targets
    t need not sum to 1 and get a gradient, and their rows weigh 1. With `logits=False` the input
    is probabilities, and ℓ is its logarithm. No form shifts its labels.
    """

    def __init__(
        self,
        label_smoothing: float = 0.0,
        ignore_index: int | None = -100,
        *,
        class_weights: Any = None,
        pad_tokens: Iterable[int] = (),
        logits: bool = True,
    ) -> None:
        super().__init__(label_smoothing, ignore_index, class_weights, pad_tokens)
        self._takes_logits = logits

    def __call__(self, logits: Operand, labels: Any, visible: Any = None) -> Operand:
        """The mean of the terms of rows, tokens or pixels, by the number of the logits' axes."""
        return self._of_any_form(logits, labels, visible, None).mean()

    def forward_terms(self, logits: Operand, labels: Any, visible: Any = None) -> LossTerms:
        """logits [R, C], labels [R] → terms [R]."""
        return self._hard(ROWS, logits, labels, visible)

    def forward_token_terms(self, logits: Operand, labels: Any, visible: Any = None) -> LossTerms:
        """logits [B, T, C], labels [B, T] → terms [B, T]."""
        return self._hard(TOKENS, logits, labels, visible)

    def forward_pixel_terms(self, logits: Operand, labels: Any, visible: Any = None) -> LossTerms:
        """logits [N, C, height, width], labels [N, height, width] → terms like the labels."""
        return self._hard(PIXELS, logits, labels, visible)

    def forward_soft_terms(
        self, logits: Operand, targets: Operand, visible: Any = None
    ) -> LossTerms:
        """[R, C] → terms [R]."""
        return self._soft(ROWS, logits, targets, visible)

    def forward_soft_token_terms(
        self, logits: Operand, targets: Operand, visible: Any = None
    ) -> LossTerms:
        """[B, T, C] → terms [B, T]."""
        return self._soft(TOKENS, logits, targets, visible)

    def forward_soft_pixel_terms(
        self, logits: Operand, targets: Operand, visible: Any = None
    ) -> LossTerms:
        """[N, C, height, width] → terms [N, height, width]."""
        return self._soft(PIXELS, logits, targets, visible)


class VocabParallelCrossEntropy(_CrossEntropy):
    """`CrossEntropyLoss` on this rank's columns of the logits. Every rank gets the whole loss.

    Labels are global ids, the same on every rank. Soft targets and `class_weights` are this rank's
    columns. Smoothing spreads over the real classes of all ranks. A call issues two all-reduces of
    a few numbers for each row, and none in backward.
    """

    def __init__(
        self,
        layout: VocabParallelLossLayout,
        label_smoothing: float = 0.0,
        ignore_index: int | None = -100,
        *,
        class_weights: Any = None,
    ) -> None:
        super().__init__(label_smoothing, ignore_index, class_weights)
        self._layout = layout

    def __call__(
        self, logits: Operand, labels: Any, comm: Communicator, visible: Any = None
    ) -> Operand:
        """The mean of the terms of rows or tokens, by the number of the logits' axes."""
        return self._of_any_form(logits, labels, visible, comm).mean()

    def forward_terms(
        self, logits: Operand, labels: Any, comm: Communicator, visible: Any = None
    ) -> LossTerms:
        """logits [R, w_r], labels [R] → terms [R]."""
        return self._hard(ROWS, logits, labels, visible, comm)

    def forward_token_terms(
        self, logits: Operand, labels: Any, comm: Communicator, visible: Any = None
    ) -> LossTerms:
        """logits [B, T, w_r], labels [B, T] → terms [B, T]."""
        return self._hard(TOKENS, logits, labels, visible, comm)

    def forward_soft_terms(
        self, logits: Operand, targets: Operand, comm: Communicator, visible: Any = None
    ) -> LossTerms:
        """[R, w_r] → terms [R]."""
        return self._soft(ROWS, logits, targets, visible, comm)

    def forward_soft_token_terms(
        self, logits: Operand, targets: Operand, comm: Communicator, visible: Any = None
    ) -> LossTerms:
        """[B, T, w_r] → terms [B, T]."""
        return self._soft(TOKENS, logits, targets, visible, comm)
