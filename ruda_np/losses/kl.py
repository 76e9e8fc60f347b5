"""The KL divergence from targets to predictions, dense or over a divided vocabulary."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ruda_np.autograd import Operand, data_of
from ruda_np.backend import backend_of
from ruda_np.comm import Communicator
from ruda_np.common.checks import FLAG
from ruda_np.losses import arguments
from ruda_np.losses.arguments import PIXELS, ROWS, TOKENS
from ruda_np.losses.kl_nodes import Divergence, KLFromLogits, KLFromLogProbabilities
from ruda_np.losses.layout import VocabParallelLossLayout as Layout
from ruda_np.losses.terms import LossTerms
from ruda_np.losses.vocabulary import Vocabulary, shared_argument_errors

_Method: TypeAlias = Callable[..., LossTerms]


def _dense(axes: Sequence[str], *, from_logits: bool = False) -> _Method:
    def of_predictions(
        self: "KLDivLoss", predictions: Operand, targets: Operand, visible: Any = None
    ) -> LossTerms:
        return self._terms(KLFromLogProbabilities, axes, predictions, targets, visible)

    def of_logits(
        self: "KLDivLoss", logits: Operand, targets: Operand, visible: Any = None
    ) -> LossTerms:
        return self._terms(KLFromLogits, axes, logits, targets, visible)

    return _described(of_logits if from_logits else of_predictions, axes, "C")


def _sharded(axes: Sequence[str], *, from_logits: bool = False) -> _Method:
    def of_predictions(
        self: "KLDivLoss",
        predictions: Operand,
        targets: Operand,
        layout: Layout,
        comm: Communicator,
        visible: Any = None,
    ) -> LossTerms:
        node = KLFromLogProbabilities
        return self._terms(node, axes, predictions, targets, visible, layout, comm)

    def of_logits(
        self: "KLDivLoss",
        logits: Operand,
        targets: Operand,
        layout: Layout,
        comm: Communicator,
        visible: Any = None,
    ) -> LossTerms:
        return self._terms(KLFromLogits, axes, logits, targets, visible, layout, comm)

    return _described(of_logits if from_logits else of_predictions, axes, "w_r")


def _described(method: _Method, axes: Sequence[str], classes: str) -> _Method:
    given = ", ".join(classes if axis == "C" else axis for axis in axes)
    method.__doc__ = f"[{given}] → terms [{', '.join(axis for axis in axes if axis != 'C')}]."
    return method


class KLDivLoss:
    """Σ_c m_c·(log m_c − p_c) for each visible row, which weighs 1 in the mean.

    p are log-probabilities: given as `predictions`, or the log-softmax of `logits`. The targets are
    the masses m, or log m with `log_target`. They need not sum to 1, and they get a gradient. A
    class without mass adds 0, whatever p holds.

    The sharded forms take this rank's w_r columns, of predictions that are normalised over all
    ranks, and give the whole loss on every rank. They issue two all-reduces of a few numbers for
    each row, and none in backward.
    """

    def __init__(self, log_target: bool = False) -> None:
        self.log_target = FLAG("KLDivLoss", "log_target", log_target)

    def __call__(self, predictions: Operand, targets: Operand, visible: Any = None) -> Operand:
        """The mean of the terms of rows, tokens or pixels. For rows, PyTorch's "batchmean"."""
        axes = arguments.form_of(predictions)
        return self._terms(KLFromLogProbabilities, axes, predictions, targets, visible).mean()

    forward_terms = _dense(ROWS)
    forward_token_terms = _dense(TOKENS)
    forward_pixel_terms = _dense(PIXELS)
    forward_logits_terms = _dense(ROWS, from_logits=True)
    forward_token_logits_terms = _dense(TOKENS, from_logits=True)
    forward_sharded_terms = _sharded(ROWS)
    forward_sharded_token_terms = _sharded(TOKENS)
    forward_sharded_pixel_terms = _sharded(PIXELS)
    forward_sharded_logits_terms = _sharded(ROWS, from_logits=True)
    forward_sharded_token_logits_terms = _sharded(TOKENS, from_logits=True)

    def _terms(
        self,
        node: type[Divergence],
        axes: Sequence[str],
        first: Operand,
        targets: Operand,
        visible: Any,
        layout: Layout | None = None,
        comm: Communicator | None = None,
    ) -> LossTerms:
        op, from_logits, class_axis = "KLDivLoss", node is KLFromLogits, axes.index("C")
        name = "logits" if from_logits else "predictions"
        with shared_argument_errors(comm, first if from_logits else None):
            shape = arguments.terms_shape(op, axes, **{name: first, "targets": targets})
            vocabulary = Vocabulary.of(op, first.shape[class_axis], layout, comm)
            valid = arguments.mask(op, "visible", visible, shape, backend_of(data_of(first)))
        vocabulary.check_replicated(op, visible=valid, log_target=self.log_target)
        operands = (arguments.classes_last(operand, axes) for operand in (first, targets))
        return LossTerms(node(vocabulary, self.log_target).apply(*operands), valid=valid)


for _name, _method in vars(KLDivLoss).items():
    if _name.startswith("forward"):  # for tracebacks, and for a wrong call's TypeError
        _method.__name__, _method.__qualname__ = _name, f"KLDivLoss.{_name}"
