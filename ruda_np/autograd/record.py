"""One entry of a tape: a node, where its gradients come from, and where they go."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ruda_np.autograd.gradients import Slot, Target
from ruda_np.autograd.tensor import Operand, Tensor
from ruda_np.backend import Array, backend_of

if TYPE_CHECKING:
    from ruda_np.autograd.node import Node

_SEQUENCES = (tuple, list)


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
            (name, value._refetch)
            for value in inputs
            if isinstance(value, Tensor) and value._refetch
            for name, array in saved.items()
            if array is value.data
        ]
        for name, _ in self.borrowed:
            saved[name] = None

    def __call__(self) -> None:
        """Pass the outputs' gradients through the node, unless there are none."""
        kind, grads, reached, absent = self.kind, [], False, False
        for slot in self.outputs:
            grad = None
            if slot is not None:
                grad, slot.grad = slot.grad, None
                if grad is None:
                    absent = True
                else:
                    reached = True
                    if grad.dtype is not slot.dtype and not kind.takes_wide_gradients:
                        grad = backend_of(grad).cast(grad, slot.dtype)
            grads.append(grad)
        if not reached and not kind.always_runs:
            return
        if self.replay:
            self.replay()
        node = self.node
        assert node is not None
        if self.borrowed and node._reads_inputs(*grads):
            for name, refetch in self.borrowed:
                setattr(node, name, refetch())
        if absent and not kind.takes_absent_gradients:
            self._fill_with_zeros(node, grads)

        results = node.backward(*grads)
        if not isinstance(results, _SEQUENCES):
            results = (results,)
        if len(results) != len(self.targets):
            raise ValueError(
                f"{kind.__name__}.backward returned {len(results)} gradients, expected "
                f"{len(self.targets)}: one for each input, None where there is none"
            )
        for position, target in enumerate(self.targets):
            grad = results[position]
            if target is None or grad is None:
                continue
            shape = grad.shape
            if shape != target.shape:
                raise ValueError(
                    f"{kind.__name__}.backward returned shape {shape} for input {position}, "
                    f"expected that input's shape, {target.shape}"
                )
            if not shape and isinstance(grad, np.generic):
                grad = np.asarray(grad)
            target.add(node.backend, grad, kind.fresh_gradients)

    def _fill_with_zeros(self, node: "Node", grads: list[Array | None]) -> None:
        for position, slot in enumerate(self.outputs):
            if slot is not None and grads[position] is None:
                grads[position] = node.backend.zeros(slot.shape, slot.dtype)
