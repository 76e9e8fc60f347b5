"""Losses for language models, on the batches of `load_text`."""

from typing import Any

from ruda_np import losses, models
from ruda_np.autograd import no_grad
from ruda_np.common.checks import kind_of
from ruda_np.data.batches import IGNORED, TextBatch
from ruda_np.models.parallelize import vocabulary_split
from ruda_np.training.passes import Loss, eval_mode


def next_token_loss(model: models.Decoder, batch: TextBatch) -> losses.LossTerms:
    """The cross entropy of each token, given those before it in its row and its document."""
    _require_text("next_token_loss", batch)
    return model(batch.tokens, labels=batch.labels, shift=False, cu_seqlens=batch.cu_seqlens)


def distillation_loss(
    teacher: models.Decoder, *, divergence: Any = "forward_kl", temperature: float = 1.0
) -> Loss:
    """The loss of distillation from the teacher (Hinton et al., arXiv 1503.02531).

    The teacher runs in eval mode. The options are `losses.linear_distillation`'s, and neither
    model's logits are ever whole. With tensor parallelism, `models.parallelize` the teacher over
    the student's mesh.
    """

    def divergence_from_teacher(student: models.Decoder, batch: TextBatch) -> losses.LossTerms:
        _require_text("distillation_loss", batch)
        with no_grad(), eval_mode(teacher):
            target = teacher(batch.tokens, features=True, cu_seqlens=batch.cu_seqlens)
        features = student(batch.tokens, features=True, cu_seqlens=batch.cu_seqlens)
        layout, comm = vocabulary_split(student) or (None, None)
        return losses.linear_distillation(
            *features,
            *target,
            divergence=divergence,
            temperature=temperature,
            visible=batch.labels != IGNORED,
            layout=layout,
            comm=comm,
        )

    return divergence_from_teacher


def _require_text(caller: str, batch: object) -> None:
    if not isinstance(batch, TextBatch):
        raise ValueError(
            f"{caller}: the batch is a {kind_of(batch)}, expected a TextBatch, as from "
            "load_text; for an array of ids, write `lambda model, ids: model(ids, labels=ids)`"
        )
