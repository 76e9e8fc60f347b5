"""The KL divergence of each row, on one rank's columns. Rows that are masked later may hold NaN."""

from dataclasses import dataclass, field

from ruda_np.autograd import Node
from ruda_np.backend import Array, DType, work_dtype
from ruda_np.backend.portable.logit_rows import kl_statistics, mass_and_log, softmax_gradient, times
from ruda_np.losses.vocabulary import Vocabulary
from ruda_np.ops.broadcasting import as_rows


@dataclass
class Divergence(Node):
    """Saves the predictions and the targets."""

    vocabulary: Vocabulary
    log_target: bool
    dtype: DType = field(init=False)

    fresh_gradients = True

    def real(self, array: Array) -> Array:
        return self.backend.cast(as_rows(array)[:, : self.vocabulary.classes], self.dtype)

    def padded(self, grad: Array, like: Array) -> Array:
        return self.vocabulary.padded(self.backend, grad, like.shape, like.dtype)

    def target_gradient(self, upstream: Array, targets: Array, log_probabilities: Array) -> Array:
        mass, log_mass = mass_and_log(self.xp, self.real(targets), self.log_target)
        slope = log_mass - log_probabilities + 1
        slope = self.xp.where(mass == 0, 0, mass * slope if self.log_target else slope)
        return self.padded(times(self.xp, upstream[:, None], slope), targets)


class KLFromLogProbabilities(Divergence):
    def forward(self, predictions: Array, targets: Array) -> Array:
        self.save(predictions, targets)
        self.dtype = self.vocabulary.agreed_dtype(work_dtype(predictions.dtype, targets.dtype))
        mass, log_mass = mass_and_log(self.xp, self.real(targets), self.log_target)
        local = times(self.xp, mass, log_mass - self.real(predictions)).sum(axis=1)
        return self.vocabulary.sum(local).reshape(predictions.shape[:-1])

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        (predictions, targets), upstream = self.saved, grad.reshape(grad.size)
        dpredictions = dtargets = None
        if self.needs_grad[0]:
            mass = self.xp.exp(self.real(targets)) if self.log_target else self.real(targets)
            dpredictions = self.padded(times(self.xp, -upstream[:, None], mass), predictions)
        if self.needs_grad[1]:
            dtargets = self.target_gradient(upstream, targets, self.real(predictions))
        return dpredictions, dtargets


class KLFromLogits(Divergence):
    """Also saves four numbers a row, so that backward needs no collective."""

    def forward(self, logits: Array, targets: Array) -> Array:
        self.save(logits, targets)
        operands = as_rows(logits), as_rows(targets), self.vocabulary.classes, self.log_target
        dtype = work_dtype(logits.dtype, targets.dtype)
        self.softmax = self.vocabulary.softmax(
            self.backend, lambda dtype: kl_statistics(self.backend, *operands, dtype), dtype
        )
        self.dtype = self.softmax.dtype
        return self.softmax.values().reshape(logits.shape[:-1])

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        softmax, (logits, targets), upstream = self.softmax, self.saved, grad.reshape(grad.size)
        dlogits = dtargets = None
        if self.needs_grad[0]:
            dlogits = self.backend.empty(logits.shape, logits.dtype)
            softmax_gradient(
                self.backend,
                as_rows(logits),
                self.vocabulary.classes,
                softmax.narrowed(softmax.peak),
                softmax.scale(upstream),
                as_rows(targets),
                upstream,
                None,
                None,
                as_rows(dlogits),
                self.log_target,
            )
        if self.needs_grad[1]:
            dtargets = self.target_gradient(
                upstream, targets, softmax.log_probabilities(self.real(logits))
            )
        return dlogits, dtargets
