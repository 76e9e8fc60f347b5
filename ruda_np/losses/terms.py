"""LossTerms: unreduced losses with their weights, and the ways to reduce them."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ruda_np.autograd import Node, Operand, Tensor, data_of, is_recorded
from ruda_np.backend import FLOAT64, Array, backend_of, is_exact, to_backend, to_host, work_dtype
from ruda_np.backend.portable.logit_rows import times
from ruda_np.comm.communicator import Communicator, require_communicator
from ruda_np.losses import arguments
from ruda_np.ops import checks as check


class GlobalTotals(NamedTuple):
    """A loss's sum and its count of valid entries, on this rank and over all ranks."""

    loss_sum: Operand
    local_count: int
    global_count: int
    global_loss_sum: float


class LossTerms:
    """A loss for each row, token or pixel, with each one's share of the mean's denominator.

    `values` and `normalizers` are float32 or float64, and 0 wherever `valid` is False. All three
    have one shape, and are Tensors if `values` is one. Only `values` has a gradient. By default
    every entry is valid, and a valid entry weighs 1.
    """

    def __init__(
        self, values: Operand, normalizers: Operand | None = None, valid: Any = None
    ) -> None:
        dtype = work_dtype(check.float_dtype("LossTerms", values=values))
        backend = backend_of(data_of(values))
        valid = arguments.mask("LossTerms", "valid", valid, values.shape, backend)
        weights = ones = backend.cast(valid, dtype)
        if normalizers is not None:
            check.shape("LossTerms", "normalizers", normalizers, values.shape)
            check.constants("LossTerms", normalizers=normalizers)
            weights = backend.xp.where(valid, to_backend(data_of(normalizers), backend, dtype), 0)
        self.values: Operand = _Weighted(ones).apply(values)
        self.normalizers: Operand = self._like_values(weights)
        self.valid: Operand = self._like_values(valid)
        self._sum: Operand | None = None

    @classmethod
    def _with_sum(cls, values: Operand, loss_sum: Operand, valid: Array) -> Self:
        """Terms whose sum has a cheaper backward than the values have."""
        terms = cls(values, valid=valid)
        terms._sum = loss_sum
        return terms

    def loss_sum(self) -> Operand:
        return _Sum().apply(self.values) if self._sum is None else self._sum

    def effective_weight(self) -> Operand:
        """Z = Σ normalizers."""
        return self._like_values(self._weight().astype(self.values.dtype))

    def valid_count(self) -> Operand:
        """The number of valid entries, as int64."""
        return self._like_values(data_of(self.valid).sum(dtype=np.int64))

    def mean(self) -> Operand:
        """loss_sum / Z. Where Z = 0 it is 0, and so is its gradient."""
        return _Mean(self._weight()).apply(self.loss_sum())

    def global_mean(self, comm: Communicator, *, total_weight: float | None = None) -> Operand:
        """The mean over all data ranks, whose gradient is that of the local sum over the global Z.

        Summing the gradients over the ranks, as `fully_shard` does, gives the gradient of the
        mean. Every rank calls this, with or without rows: it is one all-reduce of two numbers.
        Terms are replicated over a vocabulary group, so never pass that group's communicator.
        Of a `Mesh`, pass `mesh.loss`.

        To accumulate gradients, pass the Z of all micro-batches and ranks as `total_weight`. The
        result is then this micro-batch's share of the mean, and the shares add up to it.
        Every rank of a context group counts the same terms, so Z has them that many times.
        """
        require_communicator("global_mean", comm)
        mesh = comm._mesh
        is_partial = mesh is not None and mesh.loss is not mesh.data and comm is not mesh.loss
        if is_partial and is_recorded(self.values):
            raise ValueError(
                f"global_mean: comm is not the `.loss` of its {mesh}, over which gradients are "
                "summed; pass mesh.loss"
            )
        if total_weight is not None:
            total_weight = check.non_negative("global_mean", "total_weight", total_weight)
        elif is_exact():
            raise ValueError(
                "global_mean: total_weight is missing, and the weight of one pass depends on the "
                "number of ranks; in exact mode, pass that of the whole batch"
            )
        return _Mean(self._weight(), comm, total_weight).apply(self.loss_sum())

    def global_totals(self, comm: Communicator) -> GlobalTotals:
        """Sums and counts for reporting, by one all-reduce on the host."""
        require_communicator("global_totals", comm)
        loss_sum, count = self.loss_sum(), int(to_host(data_of(self.valid)).sum())
        totals = comm.all_reduce(np.array([to_host(data_of(loss_sum)), count], FLOAT64))
        return GlobalTotals(loss_sum, count, int(totals[1]), float(totals[0]))

    def reweighted(self, weights: Any) -> "LossTerms":
        """Values and normalizers times constant weights, finite and ≥ 0 where valid. 0·∞ is 0."""
        host = arguments.host_weights("reweighted", "weights", weights)
        check.shape("reweighted", "weights", host, self.values.shape)
        host = np.where(to_host(data_of(self.valid)), host, 0)
        arguments.require_weights("reweighted", "weights", host)
        backend = backend_of(data_of(self.values))
        scale = backend.asarray(host, arguments.promoted(self.values.dtype, weights))
        values = _Weighted(scale).apply(self.values)
        return LossTerms(values, scale * data_of(self.normalizers), self.valid)

    def reshape(self, *shape: Any) -> Self:
        terms = copy.copy(self)
        terms.values = self.values.reshape(*shape)
        terms.normalizers = self.normalizers.reshape(*shape)
        terms.valid = self.valid.reshape(*shape)
        return terms

    def __repr__(self) -> str:
        return f"LossTerms(shape={self.values.shape}, dtype={self.values.dtype})"

    def _weight(self) -> Array:
        return data_of(self.normalizers).sum(dtype=FLOAT64)

    def _like_values(self, array: Array) -> Operand:
        array = backend_of(array).asarray(array)
        return Tensor(array) if isinstance(self.values, Tensor) else array


@dataclass
class _Weighted(Node):
    """Saves the weights. A weight of 0 also keeps a NaN in its row out of the gradients."""

    weights: Array

    def forward(self, values: Array) -> Array:
        return times(self.xp, self.weights, self.backend.cast(values, self.weights.dtype))

    def backward(self, grad: Array) -> Array:
        return times(self.xp, self.weights, grad)


class _Sum(Node):
    """Adds in float64. Saves nothing."""

    def forward(self, values: Array) -> Array:
        self.shape = values.shape
        return values.sum(dtype=FLOAT64).astype(values.dtype)

    def backward(self, grad: Array) -> Array:
        return self.xp.broadcast_to(grad, self.shape)


@dataclass
class _Mean(Node):
    """A sum over a constant weight, both added over the ranks first. Saves the weight."""

    weight: Array
    comm: Communicator | None = None
    total_weight: float | None = None

    def forward(self, loss_sum: Array) -> Array:
        totals = self.xp.stack([loss_sum.astype(FLOAT64), self.weight])
        if self.comm is not None:
            totals = self.comm.all_reduce(totals)
        if self.total_weight is not None:
            totals[1] = self.total_weight
        self.weight = totals[1]
        return self._divided(totals[0]).astype(loss_sum.dtype)

    def backward(self, grad: Array) -> Array:
        return self._divided(grad).astype(grad.dtype)

    def _divided(self, value: Array) -> Array:
        return self.xp.where(self.weight == 0, 0, value / self.weight)
