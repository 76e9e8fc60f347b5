"""The derivative rules of NumPy's ufuncs, for those that no tuned op serves, and their one node."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ruda_np.autograd import Node
from ruda_np.backend import Array
from ruda_np.backend.portable.special import sigmoid
from ruda_np.ops.broadcasting import unbroadcast

_LN2, _LN10, _DEGREE = math.log(2), math.log(10), math.pi / 180

_Rule: TypeAlias = Callable[..., Array]
"""From `(xp, g, *inputs)`, with g the result's gradient, the gradient of one input."""


def _symmetric(rule: _Rule) -> tuple[_Rule, _Rule]:
    return rule, lambda xp, g, a, b: rule(xp, g, b, a)


def _unless(xp: Any, loses: Array, ties: Array, g: Array) -> Array:
    """A tie shares the gradient evenly. The loser gets 0, even of an infinite one."""
    return xp.where(loses, 0.0, xp.where(ties, g / 2, g))


def _over(xp: Any, x: Array, length: Array) -> Array:
    """x/length, and 0 at the tip of the cone, where the length is 0."""
    return xp.where(length == 0, 0.0, x / length)


def _share(xp: Any, a: Array, b: Array, scale: float) -> Array:
    """eᵃ/(eᵃ + eᵇ), which is ½ where both are −∞."""
    return sigmoid(xp, xp.where(a == b, 0.0, (a - b) * scale))


def _sinc_slope(xp: Any, x: Array) -> Array:
    """Near 0 the difference cancels, and the series takes over."""
    z = (math.pi * x) ** 2
    series = math.pi**2 * x * (-1 / 3 + z * (1 / 30 - z * (1 / 840 - z / 45360)))
    return xp.where(z < 0.01, series, (xp.cos(math.pi * x) - xp.sinc(x)) / x)


RULES: dict[str, tuple[_Rule, ...]] = {
    "square": (lambda xp, g, x: 2 * g * x,),
    "cbrt": (lambda xp, g, x: g / (3 * xp.cbrt(x) ** 2),),
    "exp2": (lambda xp, g, x: g * xp.exp2(x) * _LN2,),
    "expm1": (lambda xp, g, x: g * xp.exp(x),),
    "log2": (lambda xp, g, x: g / (x * _LN2),),
    "log10": (lambda xp, g, x: g / (x * _LN10),),
    "log1p": (lambda xp, g, x: g / (1 + x),),
    "tan": (lambda xp, g, x: g / xp.cos(x) ** 2,),
    "arcsin": (lambda xp, g, x: g / xp.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda xp, g, x: -g / xp.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda xp, g, x: g / (1 + x * x),),
    "sinh": (lambda xp, g, x: g * xp.cosh(x),),
    "cosh": (lambda xp, g, x: g * xp.sinh(x),),
    "arcsinh": (lambda xp, g, x: g / xp.hypot(x, 1.0),),
    "arccosh": (lambda xp, g, x: g / (xp.sqrt(x - 1) * xp.sqrt(x + 1)),),
    "arctanh": (lambda xp, g, x: g / ((1 - x) * (1 + x)),),
    "sinc": (lambda xp, g, x: g * _sinc_slope(xp, x),),
    **dict.fromkeys(("deg2rad", "radians"), (lambda xp, g, x: g * _DEGREE,)),
    **dict.fromkeys(("rad2deg", "degrees"), (lambda xp, g, x: g / _DEGREE,)),
    "maximum": _symmetric(lambda xp, g, a, b: _unless(xp, a < b, a == b, g)),
    "minimum": _symmetric(lambda xp, g, a, b: _unless(xp, a > b, a == b, g)),
    "fmax": _symmetric(lambda xp, g, a, b: _unless(xp, (a < b) | xp.isnan(a), a == b, g)),
    "fmin": _symmetric(lambda xp, g, a, b: _unless(xp, (a > b) | xp.isnan(a), a == b, g)),
    "hypot": _symmetric(lambda xp, g, a, b: g * _over(xp, a, xp.hypot(a, b))),
    "logaddexp": _symmetric(lambda xp, g, a, b: g * _share(xp, a, b, 1)),
    "logaddexp2": _symmetric(lambda xp, g, a, b: g * _share(xp, a, b, _LN2)),
    "arctan2": (
        lambda xp, g, y, x: g * _over(xp, x, x * x + y * y),
        lambda xp, g, y, x: g * _over(xp, -y, x * x + y * y),
    ),
    "remainder": (lambda xp, g, a, b: g, lambda xp, g, a, b: -g * xp.floor_divide(a, b)),
    "fmod": (lambda xp, g, a, b: g, lambda xp, g, a, b: g * xp.rint((xp.fmod(a, b) - a) / b)),
    "copysign": (
        lambda xp, g, a, b: g * xp.sign(a) * xp.copysign(xp.ones_like(b), b),
        lambda xp, g, a, b: xp.zeros_like(g),
    ),
}

# NumPy's functions, with another choice of gradient where there is no derivative.
_VARIANTS: dict[str, tuple[str, tuple[_Rule, ...]]] = {
    "root": ("sqrt", (lambda xp, g, x: _over(xp, g, 2 * xp.sqrt(x)),)),
    "at_least": (
        "maximum",
        (lambda xp, g, a, b: xp.where(a < b, 0.0, g), lambda xp, g, a, b: xp.where(a < b, g, 0.0)),
    ),
    "at_most": (
        "minimum",
        (lambda xp, g, a, b: xp.where(a > b, 0.0, g), lambda xp, g, a, b: xp.where(a > b, g, 0.0)),
    ),
}


@dataclass
class Ufunc(Node):
    """One of the functions above, on arrays of one dtype that broadcast. Saves them."""

    name: str

    takes_wide_gradients = True

    def forward(self, *inputs: Array) -> Array:
        self.save(*inputs)
        function, self.rules = _VARIANTS.get(self.name) or (self.name, RULES[self.name])
        result = getattr(self.xp, function)(*map(self.backend.widen, inputs))
        return self.backend.cast(result, inputs[0].dtype)

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        backend = self.backend
        grad, *inputs = map(backend.widen, (grad, *self.saved))
        return tuple(
            unbroadcast(backend, rule(self.xp, grad, *inputs), x.shape) if needed else None
            for rule, x, needed in zip(self.rules, inputs, self.needs_grad, strict=True)
        )
