"""Mesh: the ranks as a grid with named axes."""

import math

import numpy as np

from ruda_np.comm.communicator import Communicator, require_communicator
from ruda_np.comm.sameness import require_same
from ruda_np.ops import checks as check

_AXES = ("replicate", "data", "context", "tensor")


class Mesh:
    """`comm` as `replicate` × `data` × `context` × `tensor` ranks, where the last counts fastest.

    So a tensor group's ranks are neighbours, which launchers put on one node, and each replica has
    a run of ranks. `data` takes the ranks that the other sizes leave. If it is given, `tensor`
    does. All ranks must construct it together.
    """

    world: Communicator
    replicate: Communicator
    """The ranks that hold the same slices of the weights, one in each replica."""

    data: Communicator
    """The ranks of a replica that hold the same part of the model and different rows."""

    context: Communicator
    """The ranks that hold the same rows, each a different stretch of their tokens."""

    tensor: Communicator
    """The ranks that hold the same tokens and different parts of the model."""

    batch: Communicator
    """replicate × data: the ranks that divide a batch's rows."""

    shards: Communicator
    """data × context: the ranks that divide each weight between them."""

    loss: Communicator
    """replicate × data × context: the ranks whose losses, and so gradients, are summed."""

    def __init__(
        self,
        comm: Communicator,
        data: int | None = None,
        tensor: int | None = None,
        *,
        context: int | None = None,
        replicate: int | None = None,
    ) -> None:
        require_communicator("Mesh", comm)
        self.world = comm
        with comm.shared_errors():
            self._sizes = _sizes(comm.size, replicate, data, context, tensor)
        require_same(dict(reversed(self._sizes.items())), comm, "pass the same sizes", "Mesh")
        self._groups: dict[tuple[str, ...], Communicator] = {}
        self.replicate, self.data, self.context, self.tensor = map(self._group, _AXES)
        self.batch = self._group("replicate", "data")
        self.shards = self._group("data", "context")
        self.loss = self._group("replicate", "data", "context")
        self._replica = self._group("data", "context", "tensor")
        """The ranks that hold one copy of the model between them."""

    def __repr__(self) -> str:
        shown = (
            f"{axis}={size}"
            for axis, size in self._sizes.items()
            if size > 1 or axis in ("data", "tensor")
        )
        return f"Mesh({', '.join(shown)})"

    def _group(self, *axes: str) -> Communicator:
        """The ranks that differ from this one along those axes only. Equal groups are shared."""
        spanned = tuple(axis for axis in axes if self._sizes[axis] > 1)
        size = math.prod(self._sizes[axis] for axis in spanned)
        if size == self.world.size and (size > 1 or "data" in axes):
            return self.world
        key = spanned or ("data",) * ("data" in axes)  # or `_require` would refuse `tensor`
        if key not in self._groups:
            shape = tuple(self._sizes.values())
            place = zip(_AXES, np.unravel_index(self.world.rank, shape), strict=True)
            first = np.ravel_multi_index([0 if axis in spanned else i for axis, i in place], shape)
            self._groups[key] = self.world.split(int(first)) if spanned else Communicator()
            self._groups[key]._mesh = self
        return self._groups[key]

    def _require(self, caller: str, comm: Communicator, right: str, advice: str = "") -> None:
        """Refuse a group that does the work of `right` only on a mesh of data and tensor ranks."""
        name = next((x for x in ("data", "shards", "batch") if getattr(self, x) is comm), None)
        if name and comm is not getattr(self, right):
            work = "divide the rows" if right == "batch" else "have their gradients summed"
            raise ValueError(
                f"{caller}: the communicator is the `.{name}` of {self}, with {comm.size} rank(s), "
                f"expected the {getattr(self, right).size} that {work}; "
                f"{advice or f'use mesh.{right}'}"
            )


def _sizes(ranks: int, *chosen: int | None) -> dict[str, int]:
    given = {
        axis: check.integer("Mesh", axis, size)
        for axis, size in zip(_AXES, chosen, strict=True)
        if size is not None
    }
    rest = max(ranks // math.prod(given.values()), 1)
    sizes = dict.fromkeys(_AXES, 1) | {"tensor" if "data" in given else "data": rest} | given
    if math.prod(sizes.values()) != ranks:
        found = " and ".join(f"{axis} is {size}" for axis, size in given.items())
        axes = " × ".join(axis for axis in _AXES if axis in {"data", "tensor", *given})
        raise ValueError(f"Mesh: {found}, expected {axes} to be the number of ranks, {ranks}")
    return sizes
