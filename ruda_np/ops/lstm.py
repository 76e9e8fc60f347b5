"""The LSTM (Hochreiter and Schmidhuber, 1997), as a scan over time."""

from typing import NamedTuple

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array, work_dtype
from ruda_np.backend.portable.recurrent import lstm_gradients, lstm_states
from ruda_np.backend.portable.sums import column_sums
from ruda_np.ops import checks as check
from ruda_np.ops.broadcasting import as_rows
from ruda_np.ops.recurrent import check_scan


class LSTMResult(NamedTuple):
    states: Operand
    cell: Operand


class _Lstm(Node):
    """Saves the weight and, in the work dtype, every step's gates, cell and state."""

    takes_wide_gradients = True

    def forward(
        self, gates: Array, weight: Array, bias: Array | None, h0: Array | None, c0: Array | None
    ) -> tuple[Array, Array]:
        backend, dtype = self.backend, work_dtype(gates.dtype)
        (batch, steps, _), size = gates.shape, weight.shape[1]
        states, cells = (backend.empty((batch, steps + 1, size), dtype) for _ in range(2))
        states[:, 0], cells[:, 0] = (0 if a is None else backend.widen(a) for a in (h0, c0))
        bias = backend.zeros((len(weight),), dtype) if bias is None else backend.widen(bias)
        opened = lstm_states(
            backend, backend.widen(gates), backend.widen(weight), bias, states, cells
        )
        self.save(weight, opened, states, cells)
        return backend.copy(states[:, 1:], gates.dtype), backend.copy(cells[:, -1], gates.dtype)

    def backward(self, grad: Array, dcell: Array) -> tuple[Array | None, ...]:
        backend, (weight, opened, states, cells) = self.backend, self.saved
        weight, grad, dcell = map(backend.widen, (weight, grad, dcell))
        dgates, dh0, dc0 = lstm_gradients(backend, opened, cells, weight, grad, dcell)
        rows, dweight, dbias = as_rows(dgates), None, None
        if self.needs_grad[1]:
            dweight = backend.matmul(rows.T, as_rows(backend.contiguous(states[:, :-1])))
        if self.needs_grad[2]:
            dbias = column_sums(backend, rows)
        return dgates, dweight, dbias, dh0, dc0


def lstm_scan(
    gates_i: Operand,
    weight_hh: Operand,
    bias_hh: Operand | None = None,
    h0: Operand | None = None,
    c0: Operand | None = None,
) -> LSTMResult:
    """c′ = σ(f)·c + σ(i)·tanh g and h′ = σ(o)·tanh c′ at each step, from h0 and c0 or zeros.

    i, f, g and o are the four blocks of gates_i + h·weight_hhᵀ + bias_hh, where gates_i is the
    input's projection. gates_i [B, S, 4H], weight_hh [4H, H], bias_hh [4H], h0 and c0 [B, H] →
    every h as `states` [B, S, H], and the last c as `cell` [B, H].
    """
    check_scan("lstm_scan", 4, gates_i, weight_hh, bias_hh, h0)
    check.float_dtype("lstm_scan", gates_i=gates_i, **check.given(c0=c0))
    check.shape("lstm_scan", "c0", c0, (len(gates_i), weight_hh.shape[1]))
    return LSTMResult(*_Lstm().apply(gates_i, weight_hh, bias_hh, h0, c0))
