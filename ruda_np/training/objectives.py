"""Losses for language models, on the batches of `load_text`."""

import functools
from typing import Any

from ruda_np import losses, models
from ruda_np.autograd import Tensor, data_of, no_grad
from ruda_np.backend import backend_of
from ruda_np.comm import Communicator
from ruda_np.common.checks import kind_of, number
from ruda_np.data.batches import IGNORED, TextBatch
from ruda_np.models.parallelize import vocabulary_split
from ruda_np.training.passes import Loss, eval_mode


def next_token_loss(model: models.Decoder, batch: TextBatch) -> losses.LossTerms:
    """The cross entropy of each token, given those before it in its row and its document."""
    require_text("next_token_loss", batch)
    return model(batch.tokens, labels=batch.labels, shift=False, cu_seqlens=batch.cu_seqlens)


def distillation_loss(
    teacher: models.Decoder,
    *,
    divergence: Any = "forward_kl",
    temperature: float = 1.0,
    cross_entropy: float = 0.0,
) -> Loss:
    """The loss of distillation from the teacher (Hinton et al., arXiv 1503.02531).

    The teacher runs in eval mode. `divergence` and `temperature` are as in
    `losses.linear_distillation`, and neither model's logits are ever whole. If the two heads differ
    in size, the tokens that both have are compared. With tensor parallelism, `models.parallelize`
    the teacher over the student's mesh.

    `cross_entropy` is the share of the loss that is `next_token_loss`. If it is above 0, the two
    parts are also given as metrics.
    """
    share = number(at_least=0, at_most=1)("distillation_loss", "cross_entropy", cross_entropy)

    def divergence_from_teacher(student: models.Decoder, batch: TextBatch) -> Any:
        require_text("distillation_loss", batch)
        layout, comm = shared = vocabulary_split(student) or (None, None)
        tokens = student.token_share(batch.tokens)
        labels = tokens.cut(batch.labels)
        with no_grad(), eval_mode(teacher):
            target = own_features(teacher, batch, tokens)
            if teacher.config.vocab_size != student.config.vocab_size:
                head, shared = _in_students_layout(target.weight, teacher, student)
                target = target._replace(weight=head)
        features = own_features(student, batch, tokens)
        terms = losses.linear_distillation(
            *features,
            *target,
            divergence=divergence,
            temperature=temperature,
            visible=labels != IGNORED,
            layout=shared[0],
            comm=shared[1],
        )
        terms = tokens.join(terms)
        if not share:
            return terms
        on_labels = losses.linear_cross_entropy(
            features.hidden, features.weight, labels, shift=False, layout=layout, comm=comm
        )
        on_labels = tokens.join(on_labels)
        return _mixed(terms, on_labels, share), {"divergence": terms, "cross_entropy": on_labels}

    return divergence_from_teacher


def own_features(
    model: models.Decoder, batch: TextBatch, share: models.TokenShare
) -> models.Features:
    """Of the tokens in `share`, which may be another model's."""
    call = functools.partial(model, batch.tokens, features=True, cu_seqlens=batch.cu_seqlens)
    if share.stretch and model._context is share.stretch.context:
        return call(joined=False)
    hidden, weight = call()
    return models.Features(share.cut(hidden), weight)


def _mixed(first: losses.LossTerms, second: losses.LossTerms, share: float) -> losses.LossTerms:
    """Through the sums too, whose gradients the fused heads have formed already."""
    values = (1 - share) * first.values + share * second.values
    total = (1 - share) * first.loss_sum() + share * second.loss_sum()
    return losses.LossTerms._with_sum(values, total, data_of(first.valid))


def _in_students_layout(
    weight: Tensor, teacher: models.Decoder, student: models.Decoder
) -> tuple[Tensor, tuple[losses.VocabParallelLossLayout, Communicator]]:
    """The teacher's rows for the tokens that this rank has in the student, and their layout."""
    (theirs, _), (own, comm) = _layout(teacher), _layout(student)
    size, width = min(own.vocabulary_size, theirs.vocabulary_size), weight.shape[1]

    def elements(sender: int, receiver: int) -> int:
        starts, stops = zip(theirs.interval(sender), own.interval(receiver), strict=True)
        return max(min(*stops, size) - max(starts), 0) * width

    sent = [elements(comm.rank, rank) for rank in range(comm.size)]
    received = [elements(rank, comm.rank) for rank in range(comm.size)]
    backend = backend_of(rows := data_of(weight))
    head = backend.zeros((own.widths[comm.rank] * width,), rows.dtype)
    head[: sum(received)] = comm.all_to_all(rows.reshape(-1)[: sum(sent)], sent, received)
    return Tensor(head.reshape(-1, width)), (losses.VocabParallelLossLayout(own.widths, size), comm)


def _layout(model: models.Decoder) -> tuple[losses.VocabParallelLossLayout, Communicator]:
    whole = losses.VocabParallelLossLayout.even(model.config.vocab_size, 1)
    return vocabulary_split(model) or (whole, Communicator())


def require_text(caller: str, batch: object) -> None:
    if not isinstance(batch, TextBatch):
        raise ValueError(
            f"{caller}: the batch is a {kind_of(batch)}, expected a TextBatch, as from "
            "load_text; for an array of ids, write `lambda model, ids: model(ids, labels=ids)`"
        )
