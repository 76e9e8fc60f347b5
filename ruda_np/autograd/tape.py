"""Tape: records nodes in order, and runs their backwards in reverse.

This is reverse-mode differentiation (Baydin et al., arXiv:1502.05767).
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from typing import Any, Self

import numpy as np

from ruda_np.autograd.gradients import Leaf, Target
from ruda_np.autograd.overwrites import Overwrites
from ruda_np.autograd.parameter import Parameter
from ruda_np.autograd.record import Hook, Record
from ruda_np.autograd.recording import open_tapes
from ruda_np.autograd.tensor import Tensor, data_of
from ruda_np.autograd.unsharded import UnshardedWeights
from ruda_np.backend import Array, backend_of, to_backend
from ruda_np.common.checks import kind_of


class TapeError(RuntimeError):
    """A tape cannot do what was asked. No gradient has changed."""


_live_tapes: "set[weakref.ref[Tape]]" = set()


def note_write(array: Array) -> None:
    """Count a write to a view as an update of its parameter, if a tape is waiting on that one."""
    backend = backend_of(array)
    for tape in filter(None, [reference() for reference in list(_live_tapes)]):
        for leaf in list(tape._leaves.values()):
            parameter = leaf.tensor
            is_beside = type(parameter) is Parameter and backend.owns(parameter._data)
            if is_beside and backend.xp.may_share_memory(array, parameter._data):
                parameter.mark_updated()  # type: ignore[attr-defined]


class _NoGrad(ContextDecorator):
    """No generator, which an interrupt could leave to close a later tape when it is collected."""

    def __enter__(self) -> None:
        open_tapes.stack.append(None)

    def __exit__(self, *_: object) -> None:
        stack = open_tapes.stack
        del stack[~stack[::-1].index(None)]


def no_grad() -> _NoGrad:
    """Record nothing inside the block, even if a tape is open."""
    return _NoGrad()


class Tape:
    """Records the ops that run while it is open, for one backward pass.

        with rn.Tape() as tape:
            loss = model(x).mean()
        tape.backward(loss)

    Tapes belong to a thread and may nest. Only the innermost one records, and to it a value made
    on another tape is a constant. With `leaves`, only those leaves get gradients.
    """

    def __init__(self, *, leaves: Sequence[Tensor] | None = None) -> None:
        self._entries: list[Record | Hook] = []
        self._identity = weakref.ref(self, _live_tapes.discard)
        _live_tapes.add(self._identity)
        self._overwrites = Overwrites()
        self._wanted = None if leaves is None else {id(leaf): leaf for leaf in leaves}
        self._leaves: dict[int, Leaf] = {}
        self._unsharded: UnshardedWeights | None = None
        self._counts_for: object = self._identity
        """The owner of the slots whose uses are counted. A replay repeats uses, and counts none."""
        self._consumed = False
        self._failure_hooks: tuple[Callable[[], None], ...] = ()

    def __enter__(self) -> Self:
        self._require_unconsumed()
        if self in open_tapes.stack:
            raise TapeError("this tape is open already; to nest tapes, make a new one")
        open_tapes.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self in open_tapes.stack:
            open_tapes.stack.remove(self)

    def backward(self, root: Tensor, seed: Any = None) -> None:
        """Add the gradient of `root` to the `.grad` of every leaf that it depends on.

        `seed` is the gradient of `root` itself. It is 1 by default, if `root` has one element.
        The tape is closed first, and consumed once the checks have passed.
        """
        if any(tape not in (self, None) for tape in open_tapes.stack):
            raise TapeError("another tape is open on this thread; close it before backward")
        self.__exit__()
        self._require_unconsumed()
        if not isinstance(root, Tensor):
            raise TapeError(
                f"root is a {kind_of(root)}, expected a Tensor; ops record nothing when "
                "given only plain arrays, so wrap the inputs with rn.tensor or rn.Parameter"
            )
        if seed is None and root.size != 1:
            raise TapeError(
                f"root has shape {root.shape}, expected one element; reduce it with .sum() or "
                ".mean(), or pass its gradient as seed"
            )
        if not self._made(root):
            raise TapeError(
                "root was not produced on this tape; compute it inside the `with` block, from "
                "something that requires a gradient"
            )
        self._backward_from([(root, np.ones(root.shape) if seed is None else seed)])

    def _backward_from(self, seeded_roots: Sequence[tuple[Tensor, Any]]) -> None:
        """The backward pass from several values of this tape, each with its gradient."""
        self._require_unconsumed()
        seeds = [_checked_seed(root, seed) for root, seed in seeded_roots]
        for leaf in self._leaves.values():
            parameter, version = leaf.tensor, leaf.version
            if isinstance(parameter, Parameter) and parameter.version != version:
                raise TapeError(
                    f"{parameter._describe()} changed between forward and backward (version "
                    f"{version}, now {parameter.version}); call backward before updating it"
                )
        roots = [root._slot for root, _ in seeded_roots]
        if spoiled := self._overwrites.first_spoiled(self._entries, roots):
            raise TapeError(
                f"an array of shape {list(spoiled[1].shape)} that {spoiled[0].__name__.strip('_')} "
                "saved for backward was overwritten after the forward pass, expected it to stay as "
                "it was; give the op a copy, or change a copy"
            )
        self._consumed = True
        self._overwrites = Overwrites()
        self._leaves.clear()
        self._unsharded = None
        with np.errstate(all="ignore"), no_grad():
            for (root, _), seed in zip(seeded_roots, seeds, strict=True):
                assert root._slot is not None
                root._slot.uses += 1
                root._slot.add(backend_of(seed), seed, False)
            # Popping an entry frees what its node saved.
            entries = self._entries
            try:
                while entries:
                    entries.pop().backward()
            except BaseException:
                for hook in self._failure_hooks:
                    hook()
                raise

    def _made(self, value: Tensor) -> bool:
        """Whether a node on this tape produced the value."""
        return value._slot is not None and value._slot.owner is self._identity

    def _records(self, value: object) -> bool:
        if not isinstance(value, Tensor) or not value._requires_grad:
            return False
        if value._slot is not None:
            return value._slot.owner is self._identity
        return self._wanted is None or id(value) in self._wanted

    def _is_view(self, value: Tensor) -> bool:
        """Whether this result of the tape may share the memory of another."""
        for record in reversed(self._entries):
            if isinstance(record, Record) and value._slot in record.slots:
                node = record.node or record.kind
                return node._only_moves_data and not getattr(node, "has_arrays", False)
        return False

    def _note_handed_out(self, array: Array) -> None:
        """The user now has the memory of a result, and may write to it."""
        if not self._consumed and type(array) is np.ndarray:
            self._overwrites.note_handed_out(array, len(self._entries))

    # The hooks that FSDP uses.

    def _register_backward_hook(self, hook: Callable[[], None]) -> None:
        """Call this when the backward pass comes back to the present point, whatever its root."""
        self._entries.append(Hook(hook))

    def _register_failure_hook(self, hook: Callable[[], None]) -> None:
        """Call this if the backward pass raises."""
        self._failure_hooks += (hook,)

    def _register_unsharded(self, array: Array, all_gather: Callable[[], Array]) -> None:
        """Release this array and its views from nodes, and all-gather it before their backward."""
        if self._unsharded is None:
            self._unsharded = UnshardedWeights()
        self._unsharded.add(array, all_gather)

    def _register_alias(self, unsharded: Tensor, leaf: Tensor) -> None:
        """Want a gradient for `unsharded` if this tape wants one for `leaf`."""
        if self._wanted is not None and id(leaf) in self._wanted:
            self._wanted[id(unsharded)] = unsharded

    def _records_since(self, start: int) -> list[Record]:
        return [entry for entry in self._entries[start:] if isinstance(entry, Record)]

    def _for_replay(self) -> "Tape":
        """An empty tape that wants the same gradients as this one, for replaying part of it."""
        tape = Tape()
        tape._identity, tape._wanted, tape._counts_for = self._identity, self._wanted, None
        return tape

    def _target_of(self, value: Tensor) -> Target:
        """Where an input's gradient will go. Notes the version of a parameter."""
        if (slot := value._slot) is not None:
            return slot if slot.owner is self._identity and value._requires_grad else None
        is_wanted = value._requires_grad and (self._wanted is None or id(value) in self._wanted)
        leaf = self._leaves.get(id(value))
        if leaf is None and (is_wanted or isinstance(value, Parameter)):
            leaf = self._leaves[id(value)] = Leaf(value)
        return leaf if is_wanted else None

    def _require_unconsumed(self) -> None:
        if self._consumed:
            raise TapeError(
                "this tape is consumed: it serves one backward pass; run the forward pass again "
                "on a new tape"
            )


def _checked_seed(root: Tensor, seed: Any) -> Array:
    array = to_backend(data_of(seed), backend_of(root.data), root.dtype)
    if array.shape != root.shape and (array.size, root.size) != (1, 1):
        raise ValueError(f"seed has shape {array.shape}, expected the root's shape, {root.shape}")
    return array.reshape(root.shape)
