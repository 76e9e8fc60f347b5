"""A student's and a teacher's head and the divergence between their predictions, fused.

Distillation is from Hinton et al., arXiv:1503.02531, and the generalised Jensen-Shannon divergence
from Agarwal et al., arXiv:2306.13649.
"""

from dataclasses import dataclass
from typing import Any, Literal

from ruda_np.autograd import Operand
from ruda_np.backend import Array, get_backend
from ruda_np.backend.portable.logit_rows import (
    divergence_in_place,
    softmax_gradient,
    softmax_statistics,
)
from ruda_np.comm import Communicator
from ruda_np.common.checks import number
from ruda_np.losses import arguments
from ruda_np.losses.chunked_head import (
    ChunkedHead,
    ChunkLoss,
    Chunks,
    Projection,
    WeightLayout,
    chunk_limit,
    head_width,
    in_agreed_dtype,
)
from ruda_np.losses.layout import VocabParallelLossLayout
from ruda_np.losses.terms import LossTerms
from ruda_np.losses.vocabulary import RowSoftmax, Vocabulary, shared_argument_errors
from ruda_np.ops import checks as check


@dataclass
class _LinearDistillation(ChunkedHead):
    teacher_layout: WeightLayout
    divergence: str
    temperature: float
    teacher_share: float

    constant_inputs = (3, 4, 5)

    def chunk_loss(self) -> ChunkLoss:
        hidden, weight, bias = self.saved[3:]
        teacher = Projection(self.backend, self.chunks, hidden, weight, bias, self.teacher_layout)
        return lambda logits, chunk, upstream, out: self._loss(
            logits, self.backend.cast(teacher.logits(chunk), logits.dtype), upstream, out
        )

    def _loss(self, student: Array, teacher: Array, upstream: Array | None, out: Array) -> Array:
        backend, vocabulary, rows = self.backend, self.chunks.vocabulary, len(student)
        if self.temperature != 1:
            student /= self.temperature
            teacher /= self.temperature
        softmax = self._joint_softmax(student, teacher)
        both = softmax.normalizers()
        normalizers = self.xp.concatenate([both[:, :rows], both[:, rows:]])
        options = self.divergence, self.teacher_share
        values, mass = vocabulary.sum(
            divergence_in_place(
                backend, student, teacher, vocabulary.classes, normalizers, *options
            )
        )
        if upstream is not None:
            slope = upstream / self.temperature
            scale = softmax.narrowed(slope * mass / softmax.total[:rows])
            peak, classes = normalizers[0], vocabulary.classes
            softmax_gradient(
                backend, student, classes, peak, scale, teacher, slope, None, None, out
            )
        return softmax.narrowed(values)

    def _joint_softmax(self, student: Array, teacher: Array) -> RowSoftmax:
        """The student's rows and then the teacher's, so that they share the collectives."""
        backend, vocabulary = self.backend, self.chunks.vocabulary
        parts = [
            softmax_statistics(backend, logits, vocabulary.classes, None, student.dtype)
            for logits in (student, teacher)
        ]
        local = self.xp.concatenate(parts, axis=1)
        return vocabulary.softmax(backend, lambda _: local, student.dtype, agreed=True)


def linear_distillation(
    student_hidden: Operand,
    student_weight: Operand,
    teacher_hidden: Operand,
    teacher_weight: Operand,
    *,
    student_bias: Operand | None = None,
    teacher_bias: Operand | None = None,
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl",
    temperature: float = 1.0,
    teacher_share: float = 0.5,
    visible: Any = None,
    token_chunk_size: int | None = None,
    one_pass: bool = True,
    weight_layout: WeightLayout = "out_in",
    teacher_weight_layout: WeightLayout | None = None,
    layout: VocabParallelLossLayout | None = None,
    comm: Communicator | None = None,
) -> LossTerms:
    """A divergence between two heads' predictions, holding one chunk of each one's logits.

    With P and Q the softmaxes of the student's and the teacher's logits over the temperature,
    "forward_kl" is KL(Q‖P) and "reverse_kl" is KL(P‖Q). "jsd" is β·KL(Q‖M) + (1 − β)·KL(P‖M), with
    M = β·Q + (1 − β)·P and β the `teacher_share`. Nothing is multiplied by the temperature squared.

    Hidden states [..., H] and [..., H′], weights [V, H] and [V, H′], visible [...] → terms [...],
    in the student's work dtype. The teacher is a constant, and may have another dtype. The other
    options are those of `linear_cross_entropy`; a `layout` costs three all-reduces a chunk.
    """
    op, teacher_layout = "linear_distillation", teacher_weight_layout or weight_layout
    student = student_hidden, student_weight, student_bias
    teacher = teacher_hidden, teacher_weight, teacher_bias
    check.option(op, "divergence", divergence, ("forward_kl", "reverse_kl", "jsd"))
    teacher_share = number(above=0, below=1)(op, "teacher_share", teacher_share)
    options = divergence, check.positive(op, "temperature", temperature), teacher_share
    with shared_argument_errors(comm):
        width = head_width(op, "student_", *student, weight_layout)
        if (other := head_width(op, "teacher_", *teacher, teacher_layout)) != width:
            raise ValueError(
                f"{op}: the teacher's head has {other} classes, expected the student's {width}"
            )
        shape = student_hidden.shape[:-1]
        check.shape(op, "teacher_hidden", teacher_hidden, (*shape, "H"))
        vocabulary = Vocabulary.of(op, width, layout, comm)
        limit = chunk_limit(op, token_chunk_size, vocabulary, student_hidden)
        valid = arguments.mask(op, "visible", visible, shape, get_backend("portable"))
    check.constants(
        op, teacher_hidden=teacher_hidden, teacher_weight=teacher_weight, teacher_bias=teacher_bias
    )
    vocabulary.check_replicated(op, visible=valid, options=(*options, limit))

    chunks = Chunks(vocabulary, valid.reshape(-1).nonzero()[0], valid, limit)
    node = _LinearDistillation(chunks, weight_layout, one_pass, teacher_layout, *options)
    values, loss_sum = node.apply(*in_agreed_dtype(vocabulary, *student), *teacher)
    return LossTerms._with_sum(values, loss_sum, valid)
