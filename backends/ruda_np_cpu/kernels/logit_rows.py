"""Row kernels of the losses on logits, for float32 arithmetic. float64 is portable.

A row is read from memory once each way. Sums run in float32 over a span and in float64 over spans.
"""

import math
from typing import Any

import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, Array, Backend, DType, replaces
from ruda_np.backend.portable import logit_rows as portable
from ruda_np_cpu.kernels._spans import put, take_or
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    exp,
    fma,
    inline,
    lanes,
    like,
    log,
    maximum,
    new_total,
    parallel,
    read,
    row_max,
    scratch,
    select,
    splat,
    target,
    vload,
    vstore,
    vsum,
    write,
)
from ruda_np_cpu.units import unit_for

# What stands beside the logits.
_NOTHING, _COEFFICIENTS, _MASSES, _LOG_MASSES = range(4)

_FORWARD_KL, _REVERSE_KL, _JSD = range(3)
_DIVERGENCES = {"forward_kl": _FORWARD_KL, "reverse_kl": _REVERSE_KL, "jsd": _JSD}
_SMALLEST_NORMAL = 2.0**-126


@inline
def _times(factor: float, value: float) -> float:
    return select(factor == 0, like(0, factor), factor * value)


@inline
def _added(sums: tuple[Any, Any, Any], shifted: Any, t: Any, kind: int) -> tuple[Any, Any, Any]:
    """The total, the mass and the gap, with one more vector of each."""
    total, mass, gap = sums
    total += exp(shifted)
    if kind != _NOTHING:
        masses = exp(t) if kind == _LOG_MASSES else t
        mass += masses
        if kind == _COEFFICIENTS:
            gap += _times(masses, -shifted)
        else:
            gap += _times(masses, (log(t) if kind == _MASSES else t) - shifted)
    return total, mass, gap


@inline
def _sums_of_kind(z: Array, t: Array, kind: int, level: float) -> tuple[float, float, float]:
    sums, step = (new_total(z), new_total(z), new_total(z)), lanes(z)
    paired, no_mass = len(z) - len(z) % (2 * step), -math.inf if kind == _LOG_MASSES else 0.0
    for j in range(0, paired, 2 * step):
        sums = _added(sums, vload(z, j) - level, vload(t, j), kind)
        sums = _added(sums, vload(z, j + step) - level, vload(t, j + step), kind)
    for j in range(paired, len(z), step):
        sums = _added(sums, take_or(z, j, -math.inf) - level, take_or(t, j, no_mass), kind)
    return vsum(sums[0]), vsum(sums[1]), vsum(sums[2])


@inline
def _span_statistics(z: Array, t: Array, kind: int, level: float) -> tuple[float, float, float]:
    """With constant kinds, so that each gets a loop of its own."""
    if kind == _NOTHING:
        return _sums_of_kind(z, t, _NOTHING, level)
    if kind == _COEFFICIENTS:
        return _sums_of_kind(z, t, _COEFFICIENTS, level)
    if kind == _MASSES:
        return _sums_of_kind(z, t, _MASSES, level)
    return _sums_of_kind(z, t, _LOG_MASSES, level)


@parallel
def _statistics(
    start: int, stop: int, logits: Rows, targets: Rows, kind: int, classes: int, out: Array
) -> None:
    row_buffer, buffer = scratch(classes, logits.dtype), scratch(SPAN, logits.dtype)
    for i in range(start, stop):
        row = read(logits, i, row_buffer)
        peak = row_max(row)
        level = like(0, row) if peak == -math.inf else peak
        total = mass = gap = 0.0
        for first in range(0, classes, SPAN):
            z = t = row[first : first + SPAN]
            if kind != _NOTHING:
                t = read(targets, i % targets.count, buffer[: len(z)], first)
            sums = _span_statistics(z, t, kind, level)
            total, mass, gap = total + sums[0], mass + sums[1], gap + sums[2]
        out[0, i], out[1, i], out[2, i], out[3, i] = peak, total, mass, gap


def _measure(logits: Array, targets: Array | None, kind: int, classes: int) -> Array:
    out, rows = np.empty((4, len(logits))), Rows(logits)
    beside = (rows, _NOTHING) if targets is None else (Rows(targets), kind)
    _statistics.run(len(logits), 4 * classes, rows, *beside, classes, out)
    return out


def _works_in_float32(*call: Any) -> bool:
    return call[-1] != FLOAT64


@replaces(portable.softmax_statistics, when=_works_in_float32)
def softmax_statistics(
    backend: Backend, logits: Array, classes: int, coefficients: Array | None, dtype: DType
) -> Array:
    return _measure(logits, coefficients, _COEFFICIENTS, classes)


@replaces(portable.kl_statistics, when=_works_in_float32)
def kl_statistics(
    backend: Backend, logits: Array, targets: Array, classes: int, log_target: bool, dtype: DType
) -> Array:
    return _measure(logits, targets, _LOG_MASSES if log_target else _MASSES, classes)


@inline
def _slope(z: Array, t: Array, kind: int, row: tuple[float, float, float]) -> Array:
    peak, scale, target_scale = row
    slope = _times(splat(scale), exp(z - peak))
    if kind == _COEFFICIENTS:
        return fma(-target_scale, t, slope)
    if kind == _LOG_MASSES:
        return fma(-target_scale, exp(t), slope)
    return slope


@parallel
def _gradient(
    start: int,
    stop: int,
    logits: Rows,
    targets: Rows,
    kind: int,
    classes: int,
    factors: Array,
    labels: Array,
    out: Rows,
) -> None:
    """Explicit vectors, because the auto-vectoriser gives up when `out` is `logits`."""
    buffers = scratch((3, SPAN), logits.dtype)
    step = lanes(buffers)
    for i in range(start, stop):
        row = factors[0, i], factors[1, i], factors[2, i]
        row_kind = _NOTHING if factors[2, i] == 0 else kind
        for first in range(0, classes, SPAN):
            size = min(SPAN, classes - first)
            z = t = read(logits, i, buffers[0, :size], first)
            if row_kind != _NOTHING:
                t = read(targets, i % targets.count, buffers[1, :size], first)
            grad, whole = target(out, i, buffers[2, :size], first), size - size % step
            for j in range(0, whole, step):
                vstore(grad, j, _slope(vload(z, j), vload(t, j), row_kind, row))
            if whole < size:
                rest = size - whole
                tail = _slope(vload(z, whole, rest), vload(t, whole, rest), row_kind, row)
                vstore(grad, whole, tail, rest)
            if first <= labels[i] < first + size:
                grad[labels[i] - first] -= factors[3, i]
            write(out, i, grad, first)


@replaces(
    portable.softmax_gradient, when=lambda _, logits, classes, peak, *rest: peak.dtype != FLOAT64
)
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
    rows, kind = Rows(logits), _LOG_MASSES if log_coefficients else _COEFFICIENTS
    beside = (rows, _NOTHING) if coefficients is None else (Rows(coefficients), kind)
    labels = np.full(len(logits), -1, np.int64) if labels is None else np.array(labels, np.int64)
    factors = [peak, scale, coefficient_scale, *([] if label_scale is None else [label_scale])]
    numbers = np.array(factors, FLOAT32)
    _gradient.run(len(logits), 4 * classes, rows, *beside, classes, numbers, labels, Rows(out))
    out[:, classes:] = 0


@inline
def _divergence_terms(log_p: Any, log_q: Any, kind: int, share: float) -> tuple[Any, Any]:
    """The coefficients, and the terms of the divergence."""
    if kind == _FORWARD_KL:
        q = exp(log_q)
        return q, _times(q, log_q - log_p)
    if kind == _REVERSE_KL:
        a = _times(exp(log_p), log_q - log_p)
        return a, -a
    p, q = (1 - share) * exp(log_p), share * exp(log_q)
    log_mix = log(maximum(p + q, _SMALLEST_NORMAL))
    a = _times(p, log_mix - log_p)
    return a, _times(q, log_q - log_mix) - a


@parallel
def _divergence(
    start: int,
    stop: int,
    student: Rows,
    teacher: Rows,
    classes: int,
    normalizers: Array,
    kind: int,
    share: float,
    out: Array,
) -> None:
    buffers = scratch((2, SPAN), student.dtype)
    for i in range(start, stop):
        value = mass = 0.0
        peak, log_total = normalizers[0, i], normalizers[1, i]
        teachers_peak, teachers_log_total = normalizers[2, i], normalizers[3, i]
        for first in range(0, classes, SPAN):
            size = min(SPAN, classes - first)
            z, t = (
                read(student, i, buffers[0, :size], first),
                read(teacher, i, buffers[1, :size], first),
            )
            out_span = target(teacher, i, buffers[1, :size], first)
            values = masses = new_total(z)
            for j in range(0, size, lanes(z)):
                log_p = take_or(z, j, -math.inf) - peak - log_total
                log_q = take_or(t, j, -math.inf) - teachers_peak - teachers_log_total
                coefficients, terms = _divergence_terms(log_p, log_q, kind, share)
                put(out_span, j, coefficients)
                values += terms
                masses += coefficients
            value, mass = value + vsum(values), mass + vsum(masses)
        out[0, i], out[1, i] = value, mass


@replaces(portable.divergence_in_place, when=lambda _, student, *rest: student.dtype != FLOAT64)
def divergence_in_place(
    backend: Backend,
    student: Array,
    teacher: Array,
    classes: int,
    normalizers: Array,
    divergence: str,
    teacher_share: float,
) -> Array:
    out, kind = np.empty((2, len(student))), _DIVERGENCES[divergence]
    arguments = Rows(student), Rows(teacher), classes, normalizers, kind, teacher_share
    _divergence.run(len(student), 4 * classes, *arguments, out)
    return out


@replaces(portable.head_operand, when=lambda _, array: unit_for(array.dtype))
def head_operand(backend: Backend, array: Array) -> Array:
    return array
