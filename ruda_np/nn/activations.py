"""Activations as modules, for use in `Sequential`.

Those that take `inplace` in PyTorch take it here, and give a new array all the same.
"""

from typing import Literal

from ruda_np import ops
from ruda_np.autograd import Operand
from ruda_np.nn.module import Module
from ruda_np.ops import checks as check


class _TakesInplace(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class GELU(Module):
    """`ops.gelu`: the tanh form, unless `approximate="none"`."""

    def __init__(self, approximate: Literal["tanh", "none"] = "tanh") -> None:
        check.option("GELU", "approximate", approximate, ("tanh", "none"))
        self.approximate = approximate

    def forward(self, x: Operand) -> Operand:
        return ops.gelu(x, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class LeakyReLU(_TakesInplace):
    """x if x > 0, else negative_slope·x."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = check.finite("LeakyReLU", "negative_slope", negative_slope)

    def forward(self, x: Operand) -> Operand:
        return ops.leaky_relu(x, self.negative_slope)

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}"


class ELU(_TakesInplace):
    """x if x > 0, else α·(eˣ − 1)."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = check.finite("ELU", "alpha", alpha)

    def forward(self, x: Operand) -> Operand:
        return ops.elu(x, self.alpha)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}"


class SiLU(_TakesInplace):
    """x·σ(x)."""

    def forward(self, x: Operand) -> Operand:
        return ops.silu(x)


class ReLU(_TakesInplace):
    """max(x, 0)."""

    def forward(self, x: Operand) -> Operand:
        return ops.relu(x)


class Tanh(Module):
    """tanh x."""

    def forward(self, x: Operand) -> Operand:
        return ops.tanh(x)


class Sigmoid(Module):
    """σ(x)."""

    def forward(self, x: Operand) -> Operand:
        return ops.sigmoid(x)


class Mish(_TakesInplace):
    """x·tanh(softplus x)."""

    def forward(self, x: Operand) -> Operand:
        return ops.mish(x)


class Softplus(Module):
    """ln(1 + eˣ)."""

    def forward(self, x: Operand) -> Operand:
        return ops.softplus(x)


class Softmax(Module):
    """`ops.softmax` along one axis."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, x: Operand) -> Operand:
        return ops.softmax(x, self.dim)


class LogSoftmax(Module):
    """`ops.log_softmax` along one axis."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, x: Operand) -> Operand:
        return ops.log_softmax(x, self.dim)
