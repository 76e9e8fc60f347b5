"""The four regions of tensor parallelism, in which all ranks hold the same single loss.

A replicated tensor is equal on all ranks, and so is its gradient. Each function does nothing in a
group of one. Its backward runs on every rank, whether or not a gradient reaches it there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array, backend_of
from ruda_np.ops import _checks as check
from ruda_np.parallel.communicator import Communicator
from ruda_np.parallel.partition import Partition, TensorSplit
from ruda_np.parallel.placement import Placement


@dataclass
class _Copy(Node):
    """Saves nothing."""

    comm: Communicator

    always_runs = fresh_gradients = takes_wide_gradients = True

    def forward(self, x: Array) -> Array:
        return x

    def backward(self, grad: Array) -> Array:
        # Widened, because only some ranks' gradients may have come in float32.
        return self.comm.all_reduce(backend_of(grad).widen(grad))


@dataclass
class _Reduce(Node):
    """Saves nothing."""

    comm: Communicator

    def forward(self, x: Array) -> Array:
        return self.comm.all_reduce(x)

    def backward(self, grad: Array) -> Array:
        return grad


@dataclass
class _Scatter(Node):
    """Saves nothing."""

    placement: Placement

    always_runs = fresh_gradients = True

    def forward(self, x: Array) -> Array:
        return self.placement.cut(x)

    def backward(self, grad: Array) -> Array:
        return self.placement.gather(grad)


@dataclass
class _Gather(Node):
    """Saves nothing."""

    placement: Placement

    fresh_gradients = True

    def forward(self, x: Array) -> Array:
        return self.placement.gather(x)

    def backward(self, grad: Array) -> Array:
        return self.placement.cut(grad)


def copy_to_region(x: Operand, comm: Communicator) -> Operand:
    """A replicated x, for ranks that each use it differently. Backward: one all-reduce."""
    check.float_dtype("copy_to_region", x=x)
    return x if comm.size == 1 else _Copy(comm).apply(x)


def reduce_from_region(x: Operand, comm: Communicator) -> Operand:
    """The replicated sum of the ranks' x, by one all-reduce. Backward: the identity."""
    check.float_dtype("reduce_from_region", x=x)
    return x if comm.size == 1 else _Reduce(comm).apply(x)


def scatter_to_region(x: Operand, comm: Communicator, axis: int = -1) -> Operand:
    """This rank's equal slice of a replicated x. Backward: one all-gather."""
    check.float_dtype("scatter_to_region", x=x)
    axis = check.axis("scatter_to_region", "axis", axis, x.ndim)
    length = x.shape[axis]
    if not length or length % comm.size:
        raise ValueError(
            f"scatter_to_region: x has length {length} on axis {axis}, expected a positive "
            f"multiple of the {comm.size} ranks"
        )
    return scatter_split(x, comm, _equal_split(axis, [length // comm.size] * comm.size))


def gather_from_region(x: Operand, comm: Communicator, axis: int = -1) -> Operand:
    """The ranks' equal slices joined in rank order, by one all-gather. Backward: the own slice."""
    check.float_dtype("gather_from_region", x=x)
    axis = check.axis("gather_from_region", "axis", axis, x.ndim)
    return gather_split(x, comm, _equal_split(axis, [x.shape[axis]] * comm.size))


def scatter_split(x: Operand, comm: Communicator, split: TensorSplit) -> Operand:
    """`scatter_to_region` for any split."""
    if split.widths == (x.shape[split.axis],):
        return x
    return _Scatter(Placement(Partition(x.shape, split), comm)).apply(x)


def gather_split(x: Operand, comm: Communicator, split: TensorSplit) -> Operand:
    """`gather_from_region` for any split. Padding is dropped."""
    length = sum(map(split.real_width, range(comm.size)))
    if split.widths == (length,):
        return x
    shape = (*x.shape[: split.axis], length, *x.shape[split.axis + 1 :])
    return _Gather(Placement(Partition(shape, split), comm)).apply(x)


def _equal_split(axis: int, widths: Sequence[int]) -> TensorSplit:
    return TensorSplit.of_widths(axis, widths, sum(widths))
