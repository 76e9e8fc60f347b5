"""Row kernels of the losses on logits: statistics on the way forward, gradients on the way back.

Logits are [R, w], one rank's columns. The first `classes` are real, possibly none. The others are
padding, which is never read and gets zero gradient. A row's `peak` is its largest logit. Statistics
are taken relative to it, or to 0 where it is −∞, so that ranks can combine theirs afterwards, as
in Megatron-LM's vocabulary-parallel cross entropy (Shoeybi et al., arXiv 1909.08053).

A factor of exactly 0 selects: whatever it multiplies, even NaN, the product is 0.
"""

import math
from typing import Any

from ruda_np.backend.dtypes import FLOAT64, DType
from ruda_np.backend.kernel import kernel
from ruda_np.backend.protocol import Array, Backend


def times(xp: Any, factor: Array, value: Array) -> Array:
    """factor · value, where 0 · anything is 0."""
    return xp.where(factor == 0, 0, factor * value)


def reference_level(xp: Any, peak: Array) -> Array:
    """What a row's statistics are relative to."""
    return xp.where(peak == -math.inf, 0, peak)


def mass_and_log(xp: Any, targets: Array, log_target: bool) -> tuple[Array, Array]:
    return (xp.exp(targets), targets) if log_target else (targets, xp.log(targets))


@kernel
def softmax_statistics(
    backend: Backend, logits: Array, classes: int, coefficients: Array | None, dtype: DType
) -> Array:
    """Float64 [4, R], computed in `dtype`: peak, Σ exp(z − peak), Σ a and Σ a·(peak − z).

    The coefficients a are [w] or [R, w], in `dtype`. None stands for zeros.
    """
    xp = backend.xp
    statistics, gaps = _peaks_and_totals(backend, logits, classes, dtype)
    if coefficients is not None:
        statistics[2] = coefficients[..., :classes].sum(axis=-1)
        statistics[3] = times(xp, coefficients[..., :classes], gaps).sum(axis=1)
    return statistics


@kernel
def kl_statistics(
    backend: Backend, logits: Array, targets: Array, classes: int, log_target: bool, dtype: DType
) -> Array:
    """Float64 [4, R], computed in `dtype`: peak, Σ exp(z − peak), Σ m and Σ m·(log m + peak − z).

    The targets [R, w], in any float dtype, are the masses m or their logarithms.
    """
    xp = backend.xp
    statistics, gaps = _peaks_and_totals(backend, logits, classes, dtype)
    mass, log_mass = mass_and_log(xp, backend.cast(targets[:, :classes], dtype), log_target)
    statistics[2] = mass.sum(axis=1)
    statistics[3] = times(xp, mass, log_mass + gaps).sum(axis=1)
    return statistics


@kernel
def softmax_gradient(
    backend: Backend,
    logits: Array,
    classes: int,
    peak: Array,
    scale: Array,
    coefficients: Array | None,
    coefficient_scale: Array,
    labels: Array | None,
    label_scale: Array | None,
    out: Array,
    log_coefficients: bool = False,
) -> None:
    """out = scale·exp(z − peak) − coefficient_scale·a − label_scale·[c = label].

    `peak` and the scales are [R], in the dtype to compute in. The coefficients, in any float dtype,
    are a or its logarithm; for a KL divergence, a is the masses. An int64 label outside the real
    columns matches none. `out` is C-ordered, and may be `logits`.
    """
    xp = backend.xp
    gaps = peak[:, None] - backend.cast(logits[:, :classes], peak.dtype)
    grad = times(xp, scale[:, None], xp.exp(-gaps))
    if coefficients is not None:
        a = backend.cast(coefficients[..., :classes], peak.dtype)
        grad -= times(xp, coefficient_scale[:, None], xp.exp(a) if log_coefficients else a)
    if labels is not None and label_scale is not None:
        grad -= xp.where(labels[:, None] == xp.arange(classes), label_scale[:, None], 0)
    out[:, :classes] = backend.cast(grad, out.dtype)
    out[:, classes:] = 0


@kernel
def label_cross_entropy(
    backend: Backend, logits: Array, classes: int, labels: Array, upstream: Array | None, out: Array
) -> Array:
    """Each row's −log softmax(z)[label], where the real columns are the whole vocabulary.

    The logits are in a work dtype. Given an upstream [R], their gradient goes to `out`.
    """
    xp, dtype = backend.xp, logits.dtype
    peak, total, *_ = softmax_statistics(backend, logits, classes, None, dtype)
    values = reference_level(xp, peak) - logits[xp.arange(len(labels)), labels] + xp.log(total)
    if upstream is not None:
        level, scale = peak.astype(dtype), times(xp, upstream, 1 / total).astype(dtype)
        softmax_gradient(
            backend, logits, classes, level, scale, None, upstream, labels, upstream, out
        )
    return values.astype(dtype)


@kernel
def divergence_in_place(
    backend: Backend,
    student: Array,
    teacher: Array,
    classes: int,
    normalizers: Array,
    divergence: str,
    teacher_share: float,
) -> Array:
    """Float64 [2, R]: these columns' part of a divergence D between two softmaxes, and Σ a.

    The teacher's logits are overwritten with a = −P·∂D/∂P, up to a multiple of the student's
    probabilities P, so that the student's gradient is P·Σ a − a, as in a cross entropy.
    `normalizers` [4, R] are the peak and log Σ exp(z − peak) of the student, then of the teacher,
    over the whole vocabulary. All three arrays are float32 or all are float64. "jsd" is the
    generalised Jensen-Shannon divergence of Agarwal et al., arXiv 2306.13649.
    """
    xp, columns = backend.xp, normalizers[:, :, None]
    log_p = student[:, :classes] - columns[0] - columns[1]
    log_q = teacher[:, :classes] - columns[2] - columns[3]
    if divergence == "forward_kl":
        coefficients = xp.exp(log_q)
        terms = times(xp, coefficients, log_q - log_p)
    elif divergence == "reverse_kl":
        terms = times(xp, xp.exp(log_p), log_p - log_q)
        coefficients = -terms
    else:
        log_mix = xp.logaddexp(log_q + math.log(teacher_share), log_p + math.log1p(-teacher_share))
        coefficients = (teacher_share - 1) * times(xp, xp.exp(log_p), log_p - log_mix)
        terms = teacher_share * times(xp, xp.exp(log_q), log_q - log_mix) - coefficients
    teacher[:, :classes] = coefficients
    return backend.cast(xp.stack([terms.sum(axis=1), coefficients.sum(axis=1)]), FLOAT64)


@kernel
def head_operand(backend: Backend, array: Array) -> Array:
    """Hidden states or a head's weight, in the dtype in which a fused head multiplies them.

    The gradient of the logits is rounded to that dtype too. So half precision is widened, once,
    except by a backend that multiplies it faster than float32.
    """
    return backend.widen(array)


def _peaks_and_totals(
    backend: Backend, logits: Array, classes: int, dtype: DType
) -> tuple[Array, Array]:
    """The first two statistics, and the gaps peak − z."""
    xp, real = backend.xp, backend.cast(logits[:, :classes], dtype)
    statistics = backend.zeros((4, len(real)), FLOAT64)
    peak = real.max(axis=1) if classes else xp.full(len(real), -math.inf, dtype)
    gaps = reference_level(xp, peak)[:, None] - real
    statistics[0] = peak
    statistics[1] = xp.exp(-gaps).sum(axis=1)
    return statistics, gaps
