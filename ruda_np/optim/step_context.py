"""What an update rule is told of a step, and its reductions over a tensor that may be divided."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from ruda_np.autograd import Role
from ruda_np.backend import FLOAT64, Array, Backend, Shape, is_float
from ruda_np.backend.portable.updates import euclidean_norms, joint_norms
from ruda_np.comm import Communicator
from ruda_np.common.checks import kind_of
from ruda_np.optim.errors import RuleError
from ruda_np.optim.invariants import whole_sums

Reduction: TypeAlias = Literal["norm", "sum", "max"]
Reducer: TypeAlias = Callable[[Reduction, Array], Array]


@dataclass(frozen=True, slots=True)
class StepContext:
    """The `step` of `UpdateRule.update`.

    Its reductions take an array shaped like the `weight` that the rule was given, and cover the
    whole tensor, however it is divided. Each gives an array of shape () that is equal on all ranks
    and stays on the device. All ranks must make the same calls.
    """

    xp: Any
    """NumPy or CuPy."""

    lr: float
    count: int
    """The number of this parameter's update, from 1."""

    shape: Shape
    """The parameter's whole shape."""

    role: Role
    index: int
    """The parameter's place in `optimizer.parameters`."""

    _reduce: Reducer = field(repr=False)

    def norm(self, x: Array) -> Array:
        """The Euclidean norm."""
        return self._reduce("norm", x)

    def sum(self, x: Array) -> Array:
        return self._reduce("sum", x)

    def max(self, x: Array) -> Array:
        return self._reduce("max", x)


class PeerFailed(BaseException):
    """Stops a rule that failed on another rank. The rule's own `except Exception` lets it by."""


class Lockstep:
    """Ranks say on the host what each is about to do for one parameter.

    So if a rule raises on one rank, or branches on its own elements, no other is left waiting.
    """

    _ACTIONS = ("fail", "finish", "gather", "norm", "sum", "max")

    def __init__(self, group: Communicator) -> None:
        self.group, self._is_over = group, group.size == 1

    def announce(self, action: str) -> None:
        """Raise unless all ranks announce the same. It is one all-reduce."""
        if self._is_over:
            return
        code = self._ACTIONS.index(action)
        highest, minus_lowest = self.group.all_reduce(np.array([code, -code]), "max")
        first, last = self._ACTIONS[-minus_lowest], self._ACTIONS[highest]
        self._is_over = first != last or action in ("fail", "finish")
        if first == "fail" and action != "fail":
            raise PeerFailed
        if first != last and action != "fail":
            raise RuleError(
                f"one rank came to {first!r} and another to {last!r}, expected the same reductions "
                "on all; do not branch around them on the elements that a rank holds"
            )


def reducer(backend: Backend, weight: Array, lockstep: Lockstep | None = None) -> Reducer:
    """Reductions of arrays like `weight`, summed in float64. Each takes one all-gather."""
    shape, dtype = weight.shape, weight.dtype

    def reduce(kind: Reduction, x: Array) -> Array:
        if not backend.owns(x) or x.shape != shape:
            raise RuleError(
                f"step.{kind} was given {describe(x)}, expected an array of the weight's shape, "
                f"{list(shape)}; use step.xp for any other"
            )
        x = backend.asarray(x)
        x = backend.contiguous(x if is_float(x.dtype) else backend.cast(x, FLOAT64)).reshape(-1)
        if backend.is_exact and kind != "max":
            if lockstep:
                lockstep.announce(kind)
            group = lockstep.group if lockstep else None
            return whole_sums(backend, [x], group, norms=kind == "norm").astype(dtype).reshape(())
        if not x.size:
            total = backend.xp.full((1,), -np.inf if kind == "max" else 0, FLOAT64)
        elif kind == "norm":
            total = euclidean_norms(backend, [x])
        else:
            x = backend.widen(x)
            total = x.max(keepdims=True) if kind == "max" else x.sum(dtype=FLOAT64, keepdims=True)
        if lockstep and lockstep.group.size > 1:
            lockstep.announce(kind)
            parts = lockstep.group.all_gather(backend.cast(total, FLOAT64))
            total = joint_norms(backend, parts) if kind == "norm" else getattr(parts, kind)()
        return backend.cast(backend.asarray(total), dtype).reshape(())

    return reduce


def refuse_reduction(kind: Reduction, _: Array) -> Array:
    raise RuleError(f"step.{kind} needs all the elements; remove elementwise = True from the rule")


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"a {kind_of(value)} of {value.dtype}{list(value.shape)}"
    return "None" if value is None else f"a {kind_of(value)}"
