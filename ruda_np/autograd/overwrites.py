"""Noticing that an array which a node saved was overwritten before the backward pass.

Parameters have versions. Any other array can change only if the user has it: an input, or a result
whose memory was handed out, as by `numpy()`. Only those are compared, and only on the host. Large
ones are compared at a few places, since a whole pass over a batch would slow a shallow model.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ruda_np.autograd.gradients import Slot
from ruda_np.autograd.record import Hook, Record
from ruda_np.autograd.tensor import _NDARRAY
from ruda_np.backend import HostArray

if TYPE_CHECKING:
    from ruda_np.autograd.node import Node

_MAX_COMPARED_WHOLE = 4096
_PLACES = 64
_MAX_SEARCHED = 1000
_CONTAINERS = (tuple, list, dict)


class Overwrites:
    """The arrays of one tape that the user can write to, as they were when nodes saved them."""

    __slots__ = ("_snapshots", "handed_out")

    def __init__(self) -> None:
        self._snapshots: list[tuple[weakref.ref[HostArray], bytes, int, int]] = []
        """An array, a sample of it, and the stretch of the tape whose nodes may have saved it."""
        self.handed_out: dict[int, weakref.ref[HostArray]] = {}
        """The memory of the results that were handed out, by its `id`."""

    def note_node(self, node: "Node", inputs: Sequence[HostArray], entry: int) -> None:
        """Watch what the node saved of these inputs, and of results that were handed out."""
        for array in _saved_by(node):
            memory = array if array.base is None else _memory(array)
            for given in inputs:
                if memory is given or (given.base is not None and memory is _memory(given)):
                    break
            else:
                if not self.handed_out or id(memory) not in self.handed_out:
                    continue
            self._snapshots.append((weakref.ref(array), _sample(array), entry, entry + 1))

    def note_handed_out(self, array: HostArray, entries: int) -> None:
        """Watch a result for the nodes so far. Which of them saved it is found if it changes."""
        memory = _memory(array)
        known = self.handed_out.get(id(memory))
        if known is None or known() is not memory:
            self.handed_out[id(memory)] = weakref.ref(memory)
            self._snapshots.append((weakref.ref(memory), _sample(memory), 0, entries))

    def first_spoiled(
        self, entries: Sequence[Record | Hook], roots: Sequence[Slot | None]
    ) -> tuple[type, HostArray] | None:
        """A node whose backward would read an overwritten array, and that array."""
        needed = None
        for reference, sample, start, stop in self._snapshots:
            if (array := reference()) is None or _sample(array) == sample:
                continue
            if needed is None:
                needed = _leading_to(roots, entries)
            for record in filter(None, map(needed.get, range(start, stop))):
                if record.node is None:  # `recompute` would run it again on the new values
                    return record.kind, array
                for saved in _saved_by(record.node):
                    if _memory(saved) is _memory(array):
                        return type(record.node), saved
        return None


def _leading_to(
    roots: Sequence[Slot | None], entries: Sequence[Record | Hook]
) -> dict[int, Record]:
    """The records through which the roots' gradients will pass, by their places."""
    reached, found = set(map(id, roots)), {}
    for place, record in reversed(list(enumerate(entries))):
        if isinstance(record, Record) and any(s and id(s) in reached for s in record.slots):
            reached.update(map(id, record.targets))
            found[place] = record
    return found


def _sample(array: HostArray) -> bytes:
    if array.size <= _MAX_COMPARED_WHOLE:
        return array.tobytes()
    flat = array.ravel("K") if array.flags.forc else array.flat
    return flat[:: array.size // _PLACES | 1].tobytes()  # An odd step visits many columns.


def _memory(array: HostArray) -> HostArray:
    """The array that all views of the same memory lead to."""
    while type(base := array.base) is _NDARRAY:
        array = base
    return array


def _saved_by(node: "Node") -> list[HostArray]:
    """The library's nodes use `save`. A user's may keep arrays in any attribute."""
    found: list[Any] = [*node.saved] if node.__module__.startswith("ruda_np.") else [vars(node)]
    arrays = []
    for value in found:
        if type(value) is _NDARRAY:
            arrays.append(value)
        elif isinstance(value, _CONTAINERS) and len(found) < _MAX_SEARCHED:
            found += value.values() if isinstance(value, dict) else value
    return arrays
