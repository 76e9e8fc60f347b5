"""Launches logit_rows.cu."""

from typing import Any

import cupy
import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, Array, Backend, DType, replaces
from ruda_np.backend.portable import logit_rows as portable
from ruda_np_cuda.launch import WARP_SIZE, ceil_div, has_dense_rows, launcher, vector_length
from ruda_np_cuda.operands import dense, with_dense_rows
from ruda_np_cuda.self_check import Draw, Family

# As in the source.
_MAX_THREADS = 512
_COEFFICIENTS, _MASSES, _LOG_MASSES = range(3)
_DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")


def _example(backend: Backend, draw: Draw) -> list[Array]:
    logits, targets, out = draw(3, 2048), draw(3, 2048), draw(3, 2048)
    student, teacher = draw(3, 2048, dtype=FLOAT32), draw(3, 2048, dtype=FLOAT32)
    scale, levels = draw(3, dtype=FLOAT32), draw(4, 3, dtype=FLOAT32)
    labels = backend.asarray(np.array([5, 2000, -1]))
    portable.softmax_gradient(
        backend, logits, 2045, scale, scale, student, scale, labels, scale, out
    )
    grad, known = draw(3, 2048), backend.asarray(np.array([5, 2044, 0]))
    return [
        out,
        portable.label_cross_entropy(backend, student, 2045, known, scale, grad),
        grad,
        *portable.kl_statistics(backend, logits, targets, 2045, True, FLOAT32),
        *portable.divergence_in_place(backend, student, teacher, 2045, levels, "jsd", 0.3),
    ]


def _computes_in_float32(*arguments: Any) -> bool:
    return not any(isinstance(value, np.dtype) and value == FLOAT64 for value in arguments)


family = Family(_example, covers=_computes_in_float32)


@family.replaces(portable.softmax_statistics)
def softmax_statistics(
    backend: Backend, logits: Array, classes: int, coefficients: Array | None, dtype: DType
) -> Array:
    return _statistics(logits, coefficients, _COEFFICIENTS, classes)


@family.replaces(portable.kl_statistics)
def kl_statistics(
    backend: Backend, logits: Array, targets: Array, classes: int, log_target: bool, dtype: DType
) -> Array:
    return _statistics(logits, targets, _LOG_MASSES if log_target else _MASSES, classes)


@family.replaces(portable.softmax_gradient)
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
    _launch(
        "row_gradient",
        {**_matrices(logits, coefficients), "out": out},
        kind=_LOG_MASSES if log_coefficients else _COEFFICIENTS,
        classes=classes,
        width=logits.shape[1],
        peaks=dense(peak),
        scales=dense(scale),
        target_scales=None if coefficients is None else dense(coefficient_scale),
        labels=None if label_scale is None else dense(labels),
        label_scales=dense(label_scale),
    )


@family.replaces(portable.label_cross_entropy)
def label_cross_entropy(
    backend: Backend, logits: Array, classes: int, labels: Array, upstream: Array | None, out: Array
) -> Array:
    values = cupy.empty(len(logits), FLOAT32)
    _launch(
        "row_cross_entropy",
        {"logits": with_dense_rows(logits), "out": out},
        classes=classes,
        width=logits.shape[1],
        labels=dense(labels),
        upstream=dense(upstream),
        values=values,
    )
    return values


@family.replaces(
    portable.divergence_in_place, when=lambda _, student, teacher, *rest: has_dense_rows(teacher)
)
def divergence_in_place(
    backend: Backend,
    student: Array,
    teacher: Array,
    classes: int,
    normalizers: Array,
    divergence: str,
    teacher_share: float,
) -> Array:
    student, statistics = with_dense_rows(student), cupy.empty((2, len(student)), FLOAT64)
    _launch(
        "row_divergence",
        {"student": student, "teacher": teacher},
        classes=classes,
        normalizers=dense(normalizers),
        divergence=_DIVERGENCES.index(divergence),
        teacher_share=teacher_share,
        statistics=statistics,
    )
    return statistics


@replaces(portable.head_operand)
def head_operand(backend: Backend, array: Array) -> Array:
    """Half precision stays, for the tensor cores."""
    return array


def _statistics(logits: Array, targets: Array | None, kind: int, classes: int) -> Array:
    statistics = cupy.empty((4, len(logits)), FLOAT64)
    matrices = _matrices(logits, targets)
    _launch("row_statistics", matrices, kind=kind, classes=classes, statistics=statistics)
    return statistics


def _matrices(logits: Array, targets: Array | None) -> dict[str, Array]:
    if targets is not None:
        targets = cupy.broadcast_to(with_dense_rows(targets), (len(logits), targets.shape[-1]))
    return {"logits": with_dense_rows(logits), "targets": targets}


def _launch(name: str, matrices: dict[str, Array], **arguments: Any) -> None:
    """The first of the matrices is the logits."""
    logits, vector = next(iter(matrices.values())), vector_length(*matrices.values())
    targets, out = matrices.get("targets"), matrices.get("out", logits)
    launch = launcher(
        "logit_rows.cu",
        name,
        Stored=logits.dtype,
        Target=FLOAT32 if targets is None else targets.dtype,
        Result=out.dtype,
        VECTOR=vector,
    )
    # Four vectors for each thread, until the block is full.
    warps = max(1, ceil_div(logits.shape[1], 4 * vector * WARP_SIZE))
    launch(len(logits), min(_MAX_THREADS, warps * WARP_SIZE), **matrices, **arguments)
