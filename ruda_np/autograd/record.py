"""One entry of a tape: a node, where its gradients come from, and where they go."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ruda_np.autograd import unsharded
from ruda_np.autograd.gradients import Slot, Target
from ruda_np.autograd.tensor import _NDARRAY
from ruda_np.backend import Array

if TYPE_CHECKING:
    from ruda_np.autograd.node import Node

_SEQUENCES = (tuple, list)


class Record:
    __slots__ = ("kind", "node", "outputs", "released", "replay", "targets")

    node: "Node | None"
    targets: list[Target]
    outputs: Slot | list[Slot | None]
    released: list[str] | None
    """The node's attributes that wait for an unsharded weight."""

    # Only while recomputation has dropped the node: its class, and what brings it back.
    kind: "type[Node]"
    replay: Callable[[], None]

    @property
    def slots(self) -> list[Slot | None]:
        return self.outputs if isinstance(self.outputs, list) else [self.outputs]

    def backward(self) -> None:
        """Pass the outputs' gradients through the node, unless there are none."""
        node, slot, targets = self.node, self.outputs, self.targets
        if (
            type(slot) is Slot
            and (grad := slot.grad) is not None
            and grad.dtype is slot.dtype
            and node is not None
            and not self.released
        ):
            slot.grad = None
            results = node.backward(grad)
            is_fresh = node.fresh_gradients or (node._only_moves_data and slot.owns_grad)
        else:
            if (grads := self._prepare()) is None:
                return
            node = self.node
            assert node is not None
            results, is_fresh = node.backward(*grads), node.fresh_gradients

        if type(results) is not tuple:
            results = results if isinstance(results, _SEQUENCES) else (results,)
        if len(results) != len(targets):
            raise ValueError(
                f"{type(node).__name__}.backward returned {len(results)} gradients, expected "
                f"{len(targets)}: one for each input, None where there is none"
            )
        position = -1  # quicker than `enumerate`
        for target in targets:
            position += 1
            grad = results[position]
            if target is not None and grad is not None:
                if node._checks_gradient_shapes and grad.shape != target.shape:
                    raise ValueError(
                        f"{type(node).__name__}.backward returned shape {grad.shape} for input "
                        f"{position}, expected that input's shape, {target.shape}"
                    )
                if type(target) is Slot and target.grad is None and type(grad) is _NDARRAY:
                    target.grad, target.owns_grad = grad, is_fresh
                else:
                    target.add(node.backend, grad, is_fresh)

    def _prepare(self) -> list[Array | None] | None:
        """Make the node ready, and give the gradients in the form that it takes, if it must run."""
        kind = self.kind if self.node is None else type(self.node)
        slots = self.slots
        grads = [slot and slot.take(kind.takes_wide_gradients) for slot in slots]
        if not kind.always_runs and all(grad is None for grad in grads):
            return None
        if self.node is None:
            self.replay()
        node = self.node
        assert node is not None
        if self.released and node._reads_saved(*grads):
            unsharded.restore(node, self.released)
        if not kind.takes_absent_gradients:
            for position, slot in enumerate(slots):
                if slot is not None and grads[position] is None:
                    grads[position] = node.backend.zeros(slot.shape, slot.dtype)
        return grads


class Hook:
    """An entry of a tape that is no node."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.backward = function
