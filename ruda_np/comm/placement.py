"""Placement: which part of a whole tensor a parameter holds, and which ranks hold the rest."""

import functools
from dataclasses import dataclass
from typing import TypeVar

from ruda_np.autograd import Operand, Parameter, Tensor, data_of
from ruda_np.backend import Array, Shape, backend_of
from ruda_np.comm.communicator import Communicator
from ruda_np.comm.mesh import Mesh
from ruda_np.comm.partition import Partition
from ruda_np.common.checks import kind_of

TensorT = TypeVar("TensorT", bound=Tensor)

# Not made at import, since a Communicator can refuse the environment's settings.
_alone = functools.cache(Communicator)


class ReplicaGroup:
    """FSDP's replicas, as lower layers see them."""

    is_behind = False
    """Whether some gradients have been held back from `.grad`, to be summed later."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh


@dataclass(frozen=True)
class Placement:
    """Which part of a whole tensor this rank stores. `placement_of` gives a parameter's."""

    # Rank i of the group stores part i, so each element is on exactly one of them. Ranks outside
    # the group, if there are any, form groups that hold equal copies.
    _partition: Partition
    _group: Communicator
    _replicas: ReplicaGroup | None = None

    def __post_init__(self) -> None:
        if self._partition.parts != self._group.size:
            raise ValueError(
                f"the tensor is divided into {self._partition.parts} parts, expected one for each "
                f"of the {self._group.size} ranks"
            )

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor."""
        return self._partition.shape

    def cut(self, whole: Operand) -> Array:
        """This rank's part of the whole tensor, in new memory."""
        return self._partition.cut(_array("cut", "whole", whole), self._group.rank)

    def gather(self, stored: Operand) -> Array:
        """The whole tensor, from each rank's part of the weight or its gradient. One all-gather."""
        stored, group = _array("gather", "stored", stored), self._group
        if stored.size != (size := self._partition.stored_size(group.rank)):
            raise ValueError(
                f"gather: stored has {stored.size} elements, expected the {size} of this rank's "
                f"part of a tensor of shape {list(self.shape)}"
            )
        rows = backend_of(stored).zeros((group.size, self._partition.widest), stored.dtype)
        rows[group.rank, :size] = stored.reshape(-1)
        group.start_all_gather(rows)()
        return self._partition.join([rows[rank] for rank in range(group.size)])

    @property
    def _holders(self) -> Communicator:
        """The group, with its like in the other replicas."""
        if self._replicas is None:
            return self._group
        mesh = self._replicas.mesh
        return mesh.world if self._partition.pieces > 1 else mesh.loss

    @property
    def _is_flat(self) -> bool:
        """Whether the parameter is a flat slice, as `fully_shard` leaves it."""
        return self._partition.shards is not None

    def _zero_padding(self, stored: Array) -> None:
        """Zero, in place, the slots of a C-ordered part that hold no element."""
        for start, stop in self._partition.padding(self._group.rank):
            stored.reshape(-1)[start:stop] = 0


class UnshardedBase(Parameter):
    """FSDP's unsharded parameter, as lower layers see it: the whole form of `shard`."""

    __slots__ = ("shard",)

    shard: Parameter


def sharded_form(tensor: TensorT) -> TensorT | Parameter:
    """The sharded parameter behind an unsharded one, and any other tensor as it is."""
    return tensor.shard if isinstance(tensor, UnshardedBase) else tensor


def placement_of(parameter: Parameter) -> Placement:
    """A parameter's placement. One that is not divided is whole in a group of one."""
    return parameter.placement or Placement(Partition(parameter.shape), _alone())


def divide(parameter: Parameter, partition: Partition, part: int) -> None:
    """Keep one part of a parameter and its gradient, in place. A deferred one stays deferred."""
    if parameter.grad is not None:
        parameter.grad = partition.cut(parameter.grad, part)
    if parameter.is_deferred:
        source = partition.part_source(parameter._flat_source(), part)
        parameter._defer(source, partition.stored_shape(part))
    else:
        parameter.data = partition.cut(parameter.data, part)


def _array(caller: str, name: str, value: Operand) -> Array:
    array = data_of(value)
    if not hasattr(array, "shape"):
        raise ValueError(f"{caller}: {name} is a {kind_of(value)}, expected an array")
    return array
