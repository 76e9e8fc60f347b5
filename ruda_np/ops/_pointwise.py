"""The node of every function of one element. Its value and slope are in a table of rules."""

from dataclasses import dataclass

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array
from ruda_np.backend.portable.activations import RULES, activation_backward, activation_forward
from ruda_np.ops import _checks as check


@dataclass
class _Pointwise(Node):
    """Saves the input or the output, whichever the rule's slope reads."""

    rule: str
    constant: float

    fresh_gradients = True

    def forward(self, x: Array) -> Array:
        y = activation_forward(self.backend, self.rule, x, self.constant)
        self.saved = y if RULES[self.rule].saves_output else x
        return y

    def backward(self, grad: Array) -> Array:
        return activation_backward(self.backend, self.rule, grad, self.saved, self.constant)


def pointwise(op: str, x: Operand, constant: float = 0.0, *, rule: str | None = None) -> Operand:
    """Apply the op's rule, which has the op's name unless another is given."""
    check.float_dtype(op, x=x)
    return _Pointwise(rule or op, constant).apply(x)
