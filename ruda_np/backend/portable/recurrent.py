"""The time loops of the RNN (Elman, 1990), the GRU (Cho et al., arXiv 1406.1078) and the LSTM.

`gates` [B, S, W] are the projected inputs, and a = h·weightᵀ + bias the projected previous states.
Every array is in the work dtype.
"""

from typing import Any

from ruda_np.backend.kernel import kernel
from ruda_np.backend.portable.special import sigmoid
from ruda_np.backend.protocol import Array, Backend


@kernel
def rnn_states(backend: Backend, gates: Array, weight: Array, bias: Array, h: Array) -> Array:
    """Every state [B, S, H], from the first one, h."""
    states = backend.empty(gates.shape, gates.dtype)
    for t in range(gates.shape[1]):
        states[:, t] = h = backend.xp.tanh(gates[:, t] + backend.matmul(h, weight.T) + bias)
    return states


@kernel
def rnn_gradients(
    backend: Backend, states: Array, weight: Array, grad: Array
) -> tuple[Array, Array]:
    """The gradients of the gates, which is that of a too, and of the first state."""
    dgates = backend.empty(states.shape, states.dtype)
    dh = backend.zeros(states[:, 0].shape, states.dtype)
    for t in reversed(range(states.shape[1])):
        dgates[:, t] = (dh + grad[:, t]) * (1 - states[:, t] * states[:, t])
        dh = backend.matmul(dgates[:, t], weight)
    return dgates, dh


@kernel
def gru_states(backend: Backend, gates: Array, weight: Array, bias: Array, h: Array) -> Array:
    """Every state [B, S, H], from the first one, h."""
    states = backend.empty((*gates.shape[:2], h.shape[1]), gates.dtype)
    for t in range(gates.shape[1]):
        a = backend.matmul(h, weight.T) + bias
        _, update, candidate = _gru_gates(backend.xp, gates[:, t], a)
        states[:, t] = h = candidate + update * (h - candidate)
    return states


@kernel
def gru_gradients(
    backend: Backend, gates: Array, previous: Array, weight: Array, grad: Array, a: Array
) -> tuple[Array, Array]:
    """The gradients of the gates and of the first state. a is overwritten with its own."""
    xp, dgates = backend.xp, backend.empty(gates.shape, gates.dtype)
    dh = backend.zeros(previous[:, 0].shape, gates.dtype)
    for t in reversed(range(gates.shape[1])):
        reset, update, candidate = _gru_gates(xp, gates[:, t], a[:, t])
        dh = dh + grad[:, t]
        dcandidate = dh * (1 - update) * (1 - candidate * candidate)
        dupdate = dh * (previous[:, t] - candidate) * update * (1 - update)
        dreset = dcandidate * _thirds(a[:, t])[2] * reset * (1 - reset)
        dgates[:, t] = xp.concatenate([dreset, dupdate, dcandidate], axis=1)
        a[:, t] = xp.concatenate([dreset, dupdate, dcandidate * reset], axis=1)
        dh = dh * update + backend.matmul(a[:, t], weight)
    return dgates, dh


@kernel
def lstm_states(
    backend: Backend, gates: Array, weight: Array, bias: Array, states: Array, cells: Array
) -> Array:
    """Fills states and cells [B, S + 1, H] from their first step on. Gives the activated gates."""
    xp, opened = backend.xp, backend.empty(gates.shape, gates.dtype)
    for t in range(gates.shape[1]):
        i, f, g, o = xp.split(gates[:, t] + backend.matmul(states[:, t], weight.T) + bias, 4, 1)
        i, f, g, o = sigmoid(xp, i), sigmoid(xp, f), xp.tanh(g), sigmoid(xp, o)
        opened[:, t] = xp.concatenate([i, f, g, o], axis=1)
        cells[:, t + 1] = c = f * cells[:, t] + i * g
        states[:, t + 1] = o * xp.tanh(c)
    return opened


@kernel
def lstm_gradients(
    backend: Backend, opened: Array, cells: Array, weight: Array, grad: Array, dc: Array
) -> tuple[Array, Array, Array]:
    """From those of the states and the last cell, the gradients of the gates, h0 and c0."""
    xp, dgates = backend.xp, backend.empty(opened.shape, opened.dtype)
    dh = backend.zeros(dc.shape, dc.dtype)
    for t in reversed(range(opened.shape[1])):
        (i, f, g, o), squashed = xp.split(opened[:, t], 4, 1), xp.tanh(cells[:, t + 1])
        dh = dh + grad[:, t]
        dc = dc + dh * o * (1 - squashed * squashed)
        di, df = dc * g * i * (1 - i), dc * cells[:, t] * f * (1 - f)
        dg, do = dc * i * (1 - g * g), dh * squashed * o * (1 - o)
        dgates[:, t] = xp.concatenate([di, df, dg, do], axis=1)
        dh, dc = backend.matmul(dgates[:, t], weight), dc * f
    return dgates, dh, dc


def _gru_gates(xp: Any, gates: Array, a: Array) -> tuple[Array, Array, Array]:
    (i_reset, i_update, i_candidate), (a_reset, a_update, a_candidate) = _thirds(gates), _thirds(a)
    reset, update = sigmoid(xp, i_reset + a_reset), sigmoid(xp, i_update + a_update)
    return reset, update, xp.tanh(i_candidate + reset * a_candidate)


def _thirds(rows: Array) -> list[Array]:
    width = rows.shape[1] // 3
    return [rows[:, start : start + width] for start in (0, width, 2 * width)]
