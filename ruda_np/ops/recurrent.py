"""The RNN and the GRU, as single steps and as scans over time.

`gates_i` is the input's projection x·W_ihᵀ + b_ih, made beforehand by `linear`. With the previous
state h, a = h·weight_hhᵀ + bias_hh.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array, work_dtype
from ruda_np.backend.portable.recurrent import gru_gradients, gru_states, rnn_gradients, rnn_states
from ruda_np.backend.portable.sums import column_sums
from ruda_np.ops import checks as check
from ruda_np.ops.broadcasting import as_rows


class _Recurrence(Node, ABC):
    """Saves its inputs and the states. A cell is a scan of one step."""

    blocks: ClassVar[int]
    fresh_gradients = True

    @abstractmethod
    def scan(self, gates: Array, weight: Array, bias: Array, first: Array) -> Array:
        """Every state, [B, S, H]."""

    @abstractmethod
    def scan_back(self, previous: Array, grad: Array) -> tuple[Array, Array, Array]:
        """The gradients of the gates, of a and of the first state."""

    def forward(
        self, gates: Array, weight: Array, bias: Array | None, first: Array | None
    ) -> Array:
        backend = self.backend
        wide_bias = self.wide_or_zeros(bias, weight, len(weight))
        h0 = self.wide_or_zeros(first, weight, len(gates), weight.shape[1])
        states = self.scan(self.steps(gates), backend.widen(weight), wide_bias, h0)
        states = backend.cast(states if gates.ndim == 3 else states[:, 0], gates.dtype)
        self.save(gates, weight, bias, first, states)
        return states

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        backend, grad, (gates, weight, _, first, states) = (
            self.backend,
            self.steps(grad),
            self.saved,
        )
        previous = backend.empty(grad.shape, grad.dtype)
        previous[:, 0] = self.wide_or_zeros(first, weight, len(gates), weight.shape[1])
        previous[:, 1:] = self.steps(states)[:, :-1]
        dgates, da, dfirst = self.scan_back(previous, grad)
        dweight = backend.matmul(as_rows(da).T, as_rows(previous)) if self.needs_grad[1] else None
        dbias = column_sums(backend, as_rows(da)) if self.needs_grad[2] else None
        return dgates.reshape(gates.shape), dweight, dbias, dfirst

    def steps(self, array: Array) -> Array:
        return self.backend.widen(array if array.ndim == 3 else array[:, None])

    def wide_or_zeros(self, array: Array | None, like: Array, *shape: int) -> Array:
        if array is None:
            return self.backend.zeros(shape, work_dtype(like.dtype))
        return self.backend.widen(array)


class _Rnn(_Recurrence):
    blocks = 1

    def scan(self, gates: Array, weight: Array, bias: Array, first: Array) -> Array:
        return rnn_states(self.backend, gates, weight, bias, first)

    def scan_back(self, previous: Array, grad: Array) -> tuple[Array, Array, Array]:
        backend, (_, weight, _, _, states) = self.backend, self.saved
        dgates, dfirst = rnn_gradients(backend, self.steps(states), backend.widen(weight), grad)
        return dgates, dgates, dfirst


class _Gru(_Recurrence):
    blocks = 3

    def scan(self, gates: Array, weight: Array, bias: Array, first: Array) -> Array:
        return gru_states(self.backend, gates, weight, bias, first)

    def scan_back(self, previous: Array, grad: Array) -> tuple[Array, Array, Array]:
        backend, (gates, weight, bias, *_) = self.backend, self.saved
        gates, weight = self.steps(gates), backend.widen(weight)
        bias = self.wide_or_zeros(bias, weight, len(weight))
        # With every state known, one product gives a for all steps.
        a = backend.copy(self.xp.broadcast_to(bias, gates.shape))
        backend.matmul(as_rows(previous), weight.T, out=as_rows(a), accumulate=True)
        dgates, dfirst = gru_gradients(backend, gates, previous, weight, grad, a)
        return dgates, a, dfirst


def rnn_cell(
    gates_i: Operand, hidden: Operand, weight_hh: Operand, bias_hh: Operand | None = None
) -> Operand:
    """h′ = tanh(gates_i + hidden·weight_hhᵀ + bias_hh).

    gates_i [B, H], hidden [B, H], weight_hh [H, H], bias_hh [H] → [B, H].
    """
    return _cell("rnn_cell", _Rnn(), gates_i, hidden, weight_hh, bias_hh)


def gru_cell(
    gates_i: Operand, hidden: Operand, weight_hh: Operand, bias_hh: Operand | None = None
) -> Operand:
    """h′ = (1 − z)·n + z·hidden, with r = σ(i_r + a_r), z = σ(i_z + a_z), n = tanh(i_n + r·a_n).

    i is gates_i and a = hidden·weight_hhᵀ + bias_hh, each in three blocks: r, z, n.
    gates_i [B, 3H], hidden [B, H], weight_hh [3H, H], bias_hh [3H] → [B, H].
    Cho et al., arXiv:1406.1078, with r applied after the product, as in PyTorch.
    """
    return _cell("gru_cell", _Gru(), gates_i, hidden, weight_hh, bias_hh)


def rnn_scan(
    gates_i: Operand, weight_hh: Operand, bias_hh: Operand | None = None, h0: Operand | None = None
) -> Operand:
    """`rnn_cell` at each step, from h0 [B, H] or zeros: gates_i [B, S, H] → states [B, S, H]."""
    return _scan("rnn_scan", _Rnn(), gates_i, weight_hh, bias_hh, h0)


def gru_scan(
    gates_i: Operand, weight_hh: Operand, bias_hh: Operand | None = None, h0: Operand | None = None
) -> Operand:
    """`gru_cell` at each step, from h0 [B, H] or zeros: gates_i [B, S, 3H] → states [B, S, H]."""
    return _scan("gru_scan", _Gru(), gates_i, weight_hh, bias_hh, h0)


def _cell(
    op: str,
    node: _Recurrence,
    gates: Operand,
    hidden: Operand,
    weight: Operand,
    bias: Operand | None,
) -> Operand:
    check.float_dtype(
        op, gates_i=gates, hidden=hidden, weight_hh=weight, **check.given(bias_hh=bias)
    )
    _check_weights(op, node.blocks, weight, bias)
    check.shape(op, "gates_i", gates, ("B", len(weight)))
    check.shape(op, "hidden", hidden, (len(gates), weight.shape[1]))
    return node.apply(gates, weight, bias, hidden)


def _scan(
    op: str,
    node: _Recurrence,
    gates: Operand,
    weight: Operand,
    bias: Operand | None,
    h0: Operand | None,
) -> Operand:
    check_scan(op, node.blocks, gates, weight, bias, h0)
    return node.apply(gates, weight, bias, h0)


def check_scan(
    op: str, blocks: int, gates: Operand, weight: Operand, bias: Operand | None, h0: Operand | None
) -> None:
    check.float_dtype(op, gates_i=gates, weight_hh=weight, **check.given(bias_hh=bias, h0=h0))
    _check_weights(op, blocks, weight, bias)
    check.shape(op, "gates_i", gates, ("B", "S", len(weight)))
    check.not_empty(op, "gates_i", gates, first_axis=1)
    check.shape(op, "h0", h0, (len(gates), weight.shape[1]))


def _check_weights(op: str, blocks: int, weight: Operand, bias: Operand | None) -> None:
    check.shape(op, "weight_hh", weight, ("H" if blocks == 1 else f"{blocks}H", "H"))
    check.not_empty(op, "weight_hh", weight)
    check.shape(op, "weight_hh", weight, (blocks * weight.shape[1], weight.shape[1]))
    check.shape(op, "bias_hh", bias, (len(weight),))
