"""Activations and gates, in one pass."""

import math
from typing import Any

from ruda_np.backend import Array, Backend, replaces
from ruda_np.backend.portable import activations as portable
from ruda_np.backend.portable.activations import GELU_CUBIC, GELU_FLAT, GELU_LINEAR
from ruda_np_cpu.kernels._spans import TUNED_DTYPES, put, run_spans, span_of, take
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    exp,
    expm1,
    fma,
    inline,
    lanes,
    maximum,
    mills_ratio,
    minimum,
    parallel,
    read,
    row_of,
    scratch,
    select,
    sigmoid,
    softplus,
    tanh,
    target,
    write,
)

_MIN_SIZE = 128  # below it NumPy is as quick
_COST = 2

_NAMES = [
    "relu",
    "leaky_relu",
    "silu",
    "sigmoid",
    "tanh",
    "gelu_tanh",
    "gelu_erf",
    "elu",
    "mish",
    "softplus",
    "exp",
]
_CODES = {name: code for code, name in enumerate(_NAMES)}
_RELU, _LEAKY_RELU, _SILU, _SIGMOID, _TANH, _GELU_TANH, _GELU_ERF, _ELU, _MISH, _SOFTPLUS, _EXP = (
    _CODES.values()
)


@inline
def _normal_parts(x: Any) -> tuple[Any, Any]:
    """Φ(x) and φ(x), from one exponential."""
    density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    tail = density * mills_ratio(x)
    return select(x < 0, tail, 1 - tail), density


@inline
def _mish_parts(x: Any) -> tuple[Any, Any]:
    """t = tanh(softplus x) and σ(x)·(1 − t²), both rational in eˣ."""
    e = exp(minimum(x, 20.0))
    grown = e * (e + 2)
    inverse = 1 / (grown + 2)
    return grown * inverse, select(x > 20, 0.0, 4 * e * inverse * (e + 1) * inverse)


@inline
def _value(code: int, x: Any, alpha: float) -> Any:
    if code == _RELU:
        return maximum(x, 0.0)
    if code == _LEAKY_RELU:
        return select(x > 0, x, x * alpha)
    if code == _SILU:
        return x * sigmoid(x)
    if code == _SIGMOID:
        return sigmoid(x)
    if code == _TANH:
        return tanh(x)
    if code == _GELU_TANH:
        return x * sigmoid(x * fma(GELU_CUBIC * x, x, GELU_LINEAR))
    if code == _GELU_ERF:
        return x * _normal_parts(x)[0]
    if code == _ELU:
        return select(x > 0, x, expm1(x) * alpha)
    if code == _MISH:
        return x * _mish_parts(x)[0]
    if code == _SOFTPLUS:
        return softplus(x)
    return exp(x)


@inline
def _gradient(code: int, g: Any, saved: Any, alpha: float) -> Any:
    x = y = saved
    if code == _RELU:
        return select(y > 0, g, 0.0)
    if code == _LEAKY_RELU:
        return select(x > 0, g, g * alpha)
    if code == _SILU:
        s = sigmoid(x)
        return g * (s * fma(x, 1 - s, 1))
    if code == _SIGMOID:
        return g * (y * (1 - y))
    if code == _TANH:
        return g * fma(-y, y, 1)
    if code == _ELU:
        return select(y > 0, g, g * (y + alpha))
    if code == _MISH:
        t, bend = _mish_parts(x)
        return g * fma(x, bend, t)
    if code == _SOFTPLUS:
        return -g * expm1(-y)
    if code == _EXP:
        return g * y
    x = maximum(minimum(x, GELU_FLAT), -GELU_FLAT)
    if code == _GELU_ERF:
        below, density = _normal_parts(x)
        return g * fma(x, density, below)
    s = sigmoid(x * fma(GELU_CUBIC * x, x, GELU_LINEAR))
    return g * fma(x * s * (1 - s), fma(3 * GELU_CUBIC * x, x, GELU_LINEAR), s)


@parallel
def _forward(start: int, stop: int, x: Rows, out: Rows, code: int, alpha: float) -> None:
    buffers = scratch((2, SPAN), x.dtype)
    for item in range(start, stop):
        i, first, size = span_of(item, x)
        row = read(x, i, row_of(buffers, 0)[:size], first)
        y = target(out, i, row_of(buffers, 1)[:size], first)
        for j in range(0, size, lanes(row)):
            put(y, j, _value(code, take(row, j), alpha))
        write(out, i, y, first)


@parallel
def _backward(
    start: int, stop: int, grad: Rows, saved: Rows, out: Rows, code: int, alpha: float
) -> None:
    buffers = scratch((3, SPAN), grad.dtype)
    for item in range(start, stop):
        i, first, size = span_of(item, grad)
        g = read(grad, i, row_of(buffers, 0)[:size], first)
        row = read(saved, i, row_of(buffers, 1)[:size], first)
        dx = target(out, i, row_of(buffers, 2)[:size], first)
        for j in range(0, size, lanes(row)):
            put(dx, j, _gradient(code, take(g, j), take(row, j), alpha))
        write(out, i, dx, first)


def _is_tuned(name: str, x: Array) -> bool:
    return x.size >= _MIN_SIZE and name in _CODES and x.dtype in TUNED_DTYPES


@replaces(portable.activation_forward, when=lambda _, name, x, constant: _is_tuned(name, x))
def activation_forward(backend: Backend, name: str, x: Array, constant: float) -> Array:
    y = backend.empty(x.shape, x.dtype)
    run_spans(_forward, _COST, (x, y), _CODES[name], constant)
    return y


@replaces(
    portable.activation_backward, when=lambda _, name, grad, saved, *rest: _is_tuned(name, saved)
)
def activation_backward(
    backend: Backend, name: str, grad: Array, saved: Array, constant: float
) -> Array:
    dx = backend.empty(saved.shape, saved.dtype)
    run_spans(_backward, _COST, (grad, saved, dx), _CODES[name], constant)
    return dx


@parallel
def _gated_forward(start: int, stop: int, gate: Rows, x: Rows, out: Rows, is_silu: bool) -> None:
    buffers = scratch((3, SPAN), x.dtype)
    for item in range(start, stop):
        i, first, size = span_of(item, x)
        gates = read(gate, i, row_of(buffers, 0)[:size], first)
        row = read(x, i, row_of(buffers, 1)[:size], first)
        y = target(out, i, row_of(buffers, 2)[:size], first)
        for j in range(0, size, lanes(row)):
            z = take(gates, j)
            s = sigmoid(z)
            put(y, j, (z * s if is_silu else s) * take(row, j))
        write(out, i, y, first)


@parallel
def _gated_backward(
    start: int, stop: int, grad: Rows, gate: Rows, x: Rows, dgate: Rows, dx: Rows, is_silu: bool
) -> None:
    buffers = scratch((5, SPAN), x.dtype)
    for item in range(start, stop):
        i, first, size = span_of(item, x)
        grads = read(grad, i, row_of(buffers, 0)[:size], first)
        gates = read(gate, i, row_of(buffers, 1)[:size], first)
        row = read(x, i, row_of(buffers, 2)[:size], first)
        dgates = target(dgate, i, row_of(buffers, 3)[:size], first)
        drow = target(dx, i, row_of(buffers, 4)[:size], first)
        for j in range(0, size, lanes(row)):
            g, z = take(grads, j), take(gates, j)
            s = sigmoid(z)
            put(dgates, j, g * take(row, j) * (s * (fma(z, 1 - s, 1) if is_silu else 1 - s)))
            put(drow, j, g * (z * s if is_silu else s))
        write(dgate, i, dgates, first)
        write(dx, i, drow, first)


@replaces(portable.gated_forward, when=lambda _, name, gate, x: _is_tuned(name, x))
def gated_forward(backend: Backend, name: str, gate: Array, x: Array) -> Array:
    y = backend.empty(x.shape, x.dtype)
    run_spans(_gated_forward, _COST, (gate, x, y), name == "silu")
    return y


@replaces(
    portable.gated_backward_into, when=lambda _, name, grad, gate, x, *rest: _is_tuned(name, x)
)
def gated_backward_into(
    backend: Backend, name: str, grad: Array, gate: Array, x: Array, dgate: Array, dx: Array
) -> None:
    run_spans(_gated_backward, _COST, (grad, gate, x, dgate, dx), name == "silu")
