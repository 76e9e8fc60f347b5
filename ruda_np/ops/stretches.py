"""Stretch: the tokens that one rank of a context group holds, for ops along a sequence.

Every collective here is differentiated as a part of one sum over the ranks: what several ranks read
gets the sum of their gradients, as a weight does.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np

from ruda_np.autograd import Node, Operand
from ruda_np.autograd.seeds import holding_tokens
from ruda_np.backend import Array
from ruda_np.common.checks import kind_of
from ruda_np.ops import checks as check


@runtime_checkable
class Group(Protocol):
    """What ops need of a `dist.Communicator`, which lies above them."""

    rank: int
    size: int

    def all_gather(self, array: Operand) -> Array: ...

    def all_to_all(
        self, flat: Operand, send_counts: Sequence[int], receive_counts: Sequence[int]
    ) -> Array: ...


class Stretch:
    """This rank's share of `length` tokens, which the ranks of `context` hold in their order.

    The first ranks get any extra, and with fewer tokens than ranks the last ones get none.
    """

    context: Group
    edges: tuple[int, ...]
    """Rank r holds the tokens from `edges[r]` up to `edges[r + 1]`."""

    def __init__(self, context: Group, length: int) -> None:
        _require_group("Stretch", context)
        length = check.integer("Stretch", "length", length, minimum=0)
        each, extra = divmod(length, context.size)
        self.context = context
        self.edges = tuple(rank * each + min(rank, extra) for rank in range(context.size + 1))

    @classmethod
    def _of(cls, op: str, context: "Group | Stretch", held: int) -> Self:
        """From an op's `context` and its number of tokens. A bare group has to gather those."""
        if isinstance(context, cls):
            if held != len(context):
                raise ValueError(
                    f"{op}: the input has {held} tokens, expected the {len(context)} of {context}"
                )
            return context
        stretch = cls(group := _require_group(op, context), 0)
        counts = group.all_gather(np.array([held], np.int64)).tolist()
        stretch.edges = (0, *itertools.accumulate(counts))
        return stretch

    @property
    def start(self) -> int:
        return self.edges[self.context.rank]

    @property
    def stop(self) -> int:
        return self.edges[self.context.rank + 1]

    @property
    def length(self) -> int:
        """Of all the ranks' stretches together."""
        return self.edges[-1]

    def cut(self, whole: Operand, axis: int = 1) -> Operand:
        """This rank's tokens of an array or a tensor that has them all."""
        axis = self._axis("cut", whole, axis, self.length)
        return whole[(slice(None),) * axis + (slice(self.start, self.stop),)]

    def join(self, part: Operand, axis: int = 1) -> Operand:
        """All ranks' tokens, on every rank. Backward: this rank's cut of the summed gradient."""
        axis = self._axis("join", part, axis, len(self))
        return part if self.context.size == 1 else _Join(self, axis).apply(part)

    def dropout_masks(self) -> AbstractContextManager[None]:
        """In the block, dropout on [1, tokens, ...] draws this rank's part of the whole mask."""
        return holding_tokens((range(self.start, self.stop), self.length))

    def __len__(self) -> int:
        return self.stop - self.start

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Stretch({self.start} to {self.stop} of {self.length})"

    def _axis(self, caller: str, x: Operand, axis: int, tokens: int) -> int:
        if not hasattr(x, "shape"):
            raise ValueError(f"{caller}: a {kind_of(x)} is given, expected an array or a tensor")
        axis = check.axis(caller, "axis", axis, x.ndim)
        if x.shape[axis] != tokens:
            raise ValueError(
                f"{caller}: axis {axis} has {x.shape[axis]} tokens, expected {tokens} for {self}"
            )
        return axis


@dataclass
class _Join(Node):
    """Saves nothing."""

    stretch: Stretch
    axis: int

    always_runs = takes_absent_gradients = True

    def forward(self, part: Array) -> Array:
        part, counts = self.xp.moveaxis(part, self.axis, 0), np.diff(self.stretch.edges)
        self.rest, self.dtype = part.shape[1:], part.dtype
        padded = self.backend.zeros((1, counts.max(), *self.rest), part.dtype)
        padded[0, : len(part)] = part
        rows = self.stretch.context.all_gather(padded)
        whole = self.xp.concatenate([rows[rank, :count] for rank, count in enumerate(counts)])
        return self.xp.moveaxis(whole, 0, self.axis)

    def backward(self, grad: Array | None) -> Array | None:
        backend, stretch = self.backend, self.stretch
        # Without this, a tensor that no rank used would get zeros where it should get nothing.
        is_used = stretch.context.all_gather(np.array([grad is not None]))
        if not is_used.any():
            return None
        width = math.prod(self.rest)
        sent = np.diff(stretch.edges) * width * (grad is not None)
        flat = backend.empty((0,), self.dtype)
        if grad is not None:
            flat = self.xp.moveaxis(backend.cast(grad, self.dtype), self.axis, 0).reshape(-1)
        received = is_used * len(stretch) * width
        parts = stretch.context.all_to_all(flat, sent.tolist(), received.tolist())
        parts = backend.widen(parts.reshape(is_used.sum(), len(stretch), *self.rest))
        return self.xp.moveaxis(backend.cast(sum(parts[1:], parts[0]), self.dtype), 0, self.axis)


def _require_group(caller: str, context: object) -> Group:
    if not isinstance(context, Group):
        raise ValueError(
            f"{caller}: context is a {kind_of(context)}, expected a Communicator, such as "
            "mesh.context"
        )
    return context
