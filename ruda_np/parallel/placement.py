"""Placement: which part of a whole tensor a parameter holds, and which ranks hold the rest."""

import functools
from dataclasses import dataclass

from ruda_np.autograd import FlatSource, Parameter
from ruda_np.backend import Array, HostArray, Shape, backend_of
from ruda_np.parallel.communicator import Communicator
from ruda_np.parallel.partition import Partition

# Not made at import, since a Communicator can refuse the environment's settings.
_alone = functools.cache(Communicator)


@dataclass(frozen=True)
class Placement:
    """Rank i of `group` stores part i of `partition`, so each element is on exactly one of them.

    Ranks outside the group, if there are any, form groups that hold equal copies.
    """

    partition: Partition
    group: Communicator

    def __post_init__(self) -> None:
        if self.partition.parts != self.group.size:
            raise ValueError(
                f"the tensor is divided into {self.partition.parts} parts, expected one for each "
                f"of the {self.group.size} ranks"
            )

    @property
    def shape(self) -> Shape:
        """The shape of the whole tensor."""
        return self.partition.shape

    @property
    def is_flat(self) -> bool:
        """Whether the parameter is a flat slice, as `fully_shard` leaves it."""
        return self.partition.shards is not None

    def cut(self, whole: Array) -> Array:
        """This rank's part of the whole tensor, in new memory."""
        return self.partition.cut(whole, self.group.rank)

    def read(self, source: FlatSource) -> HostArray:
        """This rank's part, from a source of the whole tensor."""
        return self.partition.read(source, self.group.rank)

    def gather(self, stored: Array) -> Array:
        """The whole tensor, from each rank's part of the weight or its gradient. One all-gather."""
        rows = backend_of(stored).zeros((self.group.size, self.partition.widest), stored.dtype)
        rows[self.group.rank, : stored.size] = stored.reshape(-1)
        self.group.start_all_gather(rows)()
        return self.partition.join([rows[rank] for rank in range(self.group.size)])

    def zero_padding(self, stored: Array) -> None:
        """Zero, in place, the slots of a C-ordered part that hold no element."""
        for start, stop in self.partition.padding(self.group.rank):
            stored.reshape(-1)[start:stop] = 0

    def leads(self, comm: Communicator) -> bool:
        """Whether this rank's group holds the copy that includes rank 0 of `comm`."""
        return self.group._includes_root_of(comm)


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
