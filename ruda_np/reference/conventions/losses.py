"""Other forms of cross entropy and of KL divergence."""

from typing import Any

from ruda_np import ops
from ruda_np.autograd import Operand
from ruda_np.reference.conventions.forms import Convention, Op, setting
from ruda_np.reference.functional.loss_terms import kl_terms


def _smoothing_over_wrong_classes(op: Op, **arguments: Any) -> Any:
    """α over the C − 1 wrong classes is α·C/(C − 1) over all of them."""
    if "vocabulary_size" in arguments:
        classes = arguments["vocabulary_size"]
    elif "logits" in arguments:
        classes = arguments["logits"].shape[-1]
    else:
        classes = arguments["weight"].shape[arguments.get("weight_layout") == "in_out"]
    smoothing = arguments.get("label_smoothing", 0.0) * classes / max(classes - 1, 1)
    return op(**(arguments | {"label_smoothing": smoothing}))


_SMOOTHING = [
    Convention("label smoothing spread over the wrong classes only", _smoothing_over_wrong_classes)
]


def _reverse_kl(_: Op, targets: Any, visible: Any, log_target: bool, **student: Any) -> Operand:
    classes = student.pop("vocabulary_size", None)
    ((kind, first),) = student.items()
    if classes is not None:
        first, targets = (ops.slice(ops.concat(x, -1), -1, 0, classes) for x in (first, targets))
    log_student = ops.log_softmax(first) if kind == "logits" else first
    log_teacher = targets if log_target else ops.log(targets)
    return kl_terms(log_teacher, log_student, visible=visible, log_target=True)


_KL = [
    Convention("KL in the reverse direction, KL(predictions ‖ targets)", _reverse_kl),
    setting("KL with targets as log-probabilities (log_target=True)", log_target=True),
]

_DISTILLATION = [
    setting('KL in the forward direction (divergence="forward_kl")', divergence="forward_kl"),
    setting('KL in the reverse direction (divergence="reverse_kl")', divergence="reverse_kl"),
    Convention(
        "the divergence is multiplied by the temperature squared",
        lambda op, **a: ops.scale(op(**a), a.get("temperature", 1.0) ** 2),
    ),
]


CONVENTIONS = {
    "linear_distillation": _DISTILLATION,
    **dict.fromkeys(
        ("cross_entropy_terms", "sharded_cross_entropy_terms", "linear_cross_entropy"), _SMOOTHING
    ),
    **dict.fromkeys(
        ("kl_terms", "kl_logits_terms", "sharded_kl_terms", "sharded_kl_logits_terms"), _KL
    ),
}
