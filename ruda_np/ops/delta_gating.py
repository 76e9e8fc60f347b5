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
    """Saves its inputs."""

    fresh_gradients = True

    def forward(self, b: Array, a: Array, a_log: Array, dt_bias: Array) -> tuple[Array, Array]:
        self.b, self.a, self.a_log, self.dt_bias = b, a, a_log, dt_bias
        b, step, rate = self._widened()
        beta, log_decay = sigmoid(self.xp, b), -rate * softplus(self.xp, step)
        return beta.swapaxes(1, 2), log_decay.swapaxes(1, 2)

    def backward(self, dbeta: Array, dlog_decay: Array) -> tuple[Array, ...]:
        xp, (b, step, rate) = self.xp, self._widened()
        # σ(b)·σ(−b) keeps its digits where 1 − σ(b) rounds to 0.
        small = xp.exp(-xp.abs(b))
        db = dbeta.swapaxes(1, 2) * small / (1 + small) ** 2
        dsoftplus = -rate * dlog_decay.swapaxes(1, 2)
        da = dsoftplus * sigmoid(xp, step)
        return db, da, (dsoftplus * softplus(xp, step)).sum(axis=(0, 1)), da.sum(axis=(0, 1))

    def _widened(self) -> tuple[Array, Array, Array]:
        b, a, a_log, dt_bias = map(self.backend.widen, (self.b, self.a, self.a_log, self.dt_bias))
        return b, a + dt_bias, self.xp.exp(a_log)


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
