"""One entry of a tape: a node, where its gradients come from, and where they go."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ruda_np.autograd.gradients import Slot, add_to_leaf
from ruda_np.autograd.tensor import Operand, Tensor
from ruda_np.backend import Array, backend_of

if TYPE_CHECKING:
    from ruda_np.autograd.node import Node

Target: TypeAlias = Slot | Tensor | None
"""Where an input's gradient goes: to the node that made the input, to a leaf, or nowhere."""


class Record:
    __slots__ = ("borrowed", "kind", "node", "outputs", "replay", "targets")

    def __init__(self, node: "Node", targets: list[Target], outputs: list[Slot | None]) -> None:
        self.node: Node | None = node
        self.kind = type(node)
        self.targets = targets
        self.outputs = outputs
        self.borrowed: Sequence[tuple[str, Callable[[], Array]]] = ()
        self.replay: Callable[[], None] | None = None
        """Set where recomputation has dropped the node: calling it brings the node back."""

    def give_up(self, inputs: Sequence[Operand | None]) -> None:
        """Take from the node those saved inputs that can be fetched again, so they can be freed."""
        saved = vars(self.node)
        self.borrowed = [
            (name, value.refetch)
            for value in inputs
            if isinstance(value, Tensor) and value.refetch
            for name, array in saved.items()
            if array is value.data
        ]
        for name, _ in self.borrowed:
            saved[name] = None

    def __call__(self) -> None:
        """Pass the outputs' gradients through the node, unless there are none."""
        grads = [slot and slot.take() for slot in self.outputs]
        if not self.kind.always_runs and all(grad is None for grad in grads):
            return
        if self.replay:
            self.replay()
        node = self.node
        assert node is not None
        for name, refetch in self.borrowed:
            setattr(node, name, refetch())

        for position, slot in enumerate(self.outputs):
            grad = grads[position]
            if slot is None:
                continue
            if grad is None:
                if not node.takes_absent_gradients:
                    grads[position] = node.backend.zeros(slot.shape, slot.dtype)
            elif grad.dtype != slot.dtype and not node.takes_wide_gradients:
                grads[position] = backend_of(grad).cast(grad, slot.dtype)

        results = node.backward(*grads)
        self._pass_on(node, results if isinstance(results, tuple | list) else (results,))

    def _pass_on(self, node: "Node", grads: Sequence[Array | None]) -> None:
        if len(grads) != len(self.targets):
            raise ValueError(
                f"{self.kind.__name__}.backward returned {len(grads)} gradients, expected "
                f"{len(self.targets)}: one for each input, None where there is none"
            )
        for position, (target, grad) in enumerate(zip(self.targets, grads, strict=True)):
            if target is None or grad is None:
                continue
            if isinstance(grad, np.generic):
                grad = np.asarray(grad)
            if grad.shape != target.shape:
                raise ValueError(
                    f"{self.kind.__name__}.backward returned shape {grad.shape} for input "
                    f"{position}, expected that input's shape, {target.shape}"
                )
            if isinstance(target, Slot):
                target.add(node.backend, grad, node.fresh_gradients)
            else:
                add_to_leaf(node.backend, target, grad, node.fresh_gradients)
