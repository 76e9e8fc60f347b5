"""The two gates that a Gated DeltaNet layer gives to the gated delta rule."""

from typing import NamedTuple

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array
from ruda_np.backend.portable.special import sigmoid, softplus
from ruda_np.ops import _checks as check


class DeltaGates(NamedTuple):
    beta: Operand
    log_decay: Operand


class _DeltaGates(Node):
    """Saves b, the step a + dt_bias, the rate and log_decay, all by head and widened."""

    fresh_gradients = True

    def forward(self, b: Array, a: Array, a_log: Array, dt_bias: Array) -> tuple[Array, Array]:
        backend, xp = self.backend, self.xp
        # Heads are few, and array operations along so short a last axis are slow.
        self.b, a = (backend.contiguous(backend.widen(x).swapaxes(1, 2)) for x in (b, a))
        self.step = a + backend.widen(dt_bias)[:, None]
        self.rate = xp.exp(backend.widen(a_log))[:, None]
        self.log_decay = -self.rate * softplus(xp, self.step)
        return sigmoid(xp, self.b), self.log_decay

    def backward(self, dbeta: Array, dlog_decay: Array) -> tuple[Array, ...]:
        xp = self.xp
        # σ(b)·σ(−b) keeps its digits where 1 − σ(b) rounds to 0.
        small = xp.exp(-xp.abs(self.b))
        db = dbeta * small / (1 + small) ** 2
        da = -self.rate * dlog_decay * sigmoid(xp, self.step)
        da_log = (dlog_decay * self.log_decay).sum(axis=(0, 2))
        return db.swapaxes(1, 2), da.swapaxes(1, 2), da_log, da.sum(axis=(0, 2))


def delta_gates(*, b: Operand, a: Operand, a_log: Operand, dt_bias: Operand) -> DeltaGates:
    """beta = σ(b) and log_decay = −exp(a_log)·softplus(a + dt_bias).

    b and a [B, T, H], a_log and dt_bias [H] → two arrays [B, H, T], as `gated_delta_rule` takes
    them. They are float32 for half-precision inputs: rounding a decay compounds over the sequence.
    """
    op = "delta_gates"
    check.float_dtype(op, b=b, a=a, a_log=a_log, dt_bias=dt_bias)
    check.shape(op, "b", b, ("B", "T", "H"))
    check.shape(op, "a", a, b.shape)
    check.shape(op, "a_log", a_log, b.shape[2:])
    check.shape(op, "dt_bias", dt_bias, b.shape[2:])
    return DeltaGates(*_DeltaGates().apply(b, a, a_log, dt_bias))
