"""Activations and gates. `backend.portable.activations` has their slopes."""

from dataclasses import dataclass
from typing import Literal

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array
from ruda_np.backend.portable.activations import gated_backward_into, gated_forward
from ruda_np.ops import checks as check
from ruda_np.ops.broadcasting import as_rows
from ruda_np.ops.elementwise.arithmetic import scale
from ruda_np.ops.elementwise.node import pointwise


def gelu(x: Operand, approximate: Literal["tanh", "none"] = "tanh") -> Operand:
    """½x·(1 + tanh(√(2/π)·(x + 0.044715x³))), or x·Φ(x) with `approximate="none"`.

    Hendrycks and Gimpel, arXiv:1606.08415.
    """
    check.option("gelu", "approximate", approximate, ("tanh", "none"))
    return pointwise("gelu", x, function="gelu_tanh" if approximate == "tanh" else "gelu_erf")


def silu(x: Operand) -> Operand:
    """x·σ(x). Elfwing et al., arXiv:1702.03118."""
    return pointwise("silu", x)


def relu(x: Operand) -> Operand:
    """max(x, 0)."""
    return pointwise("relu", x)


def tanh(x: Operand) -> Operand:
    """tanh x."""
    return pointwise("tanh", x)


def sigmoid(x: Operand) -> Operand:
    """σ(x) = 1/(1 + e⁻ˣ)."""
    return pointwise("sigmoid", x)


def leaky_relu(x: Operand, alpha: float = 0.01) -> Operand:
    """x if x > 0, else α·x."""
    return pointwise("leaky_relu", x, check.finite("leaky_relu", "alpha", alpha))


def elu(x: Operand, alpha: float = 1.0) -> Operand:
    """x if x > 0, else α·(eˣ − 1), for α ≥ 0. Clevert et al., arXiv:1511.07289."""
    return pointwise("elu", x, check.non_negative("elu", "alpha", alpha))


def mish(x: Operand) -> Operand:
    """x·tanh(softplus x). Misra, arXiv:1908.08681."""
    return pointwise("mish", x)


def softplus(x: Operand) -> Operand:
    """ln(1 + eˣ)."""
    return pointwise("softplus", x)


def _rows(array: Array) -> Array:
    return as_rows(array) if array.ndim else array.reshape(1, 1)


@dataclass
class _Gated(Node):
    """f(gate)·x. Saves both."""

    function: str

    fresh_gradients = True

    def forward(self, gate: Array, x: Array) -> Array:
        self.save(gate, x)
        return gated_forward(self.backend, self.function, _rows(gate), _rows(x)).reshape(x.shape)

    def backward(self, grad: Array) -> tuple[Array, Array]:
        dgate, dx = (self.backend.empty(grad.shape, grad.dtype) for _ in range(2))
        rows = map(_rows, (grad, *self.saved, dgate, dx))
        gated_backward_into(self.backend, self.function, *rows)
        return dgate, dx


def swiglu(gate: Operand, up: Operand) -> Operand:
    """silu(gate)·up, for equal shapes. Shazeer, arXiv:2002.05202."""
    check.alike("swiglu", gate=gate, up=up)
    return _Gated("silu").apply(gate, up)


def sigmoid_gate(x: Operand, gate: Operand) -> Operand:
    """x·σ(gate), for equal shapes. The GLU of Dauphin et al., arXiv:1612.08083."""
    check.alike("sigmoid_gate", x=x, gate=gate)
    return _Gated("sigmoid").apply(gate, x)


def _halves(array: Array) -> tuple[Array, Array]:
    rows, width = as_rows(array), array.shape[-1] // 2
    return rows[:, :width], rows[:, width:]


class _SiluMul(Node):
    """Saves x."""

    fresh_gradients = True

    def forward(self, x: Array) -> Array:
        self.save(x)
        y = gated_forward(self.backend, "silu", *_halves(x))
        return y.reshape(*x.shape[:-1], y.shape[1])

    def backward(self, grad: Array) -> Array:
        (x,) = self.saved
        dx = self.backend.empty(x.shape, grad.dtype)
        gated_backward_into(self.backend, "silu", as_rows(grad), *_halves(x), *_halves(dx))
        return dx


def silu_mul(x: Operand) -> Operand:
    """[..., 2I] → silu(x[..., :I])·x[..., I:]. The gate is the first half."""
    check.float_dtype("silu_mul", x=x)
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"silu_mul: x has shape {list(x.shape)}, expected an even last axis")
    return _SiluMul().apply(x)


def logsigmoid(x: Operand) -> Operand:
    """ln σ(x) = −softplus(−x)."""
    check.float_dtype("logsigmoid", x=x)
    return scale(softplus(scale(x, -1)), -1)
