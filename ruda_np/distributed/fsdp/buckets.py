"""Bucket: the sharded parameters that travel in one collective, and their whole forms."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from ruda_np.autograd import Parameter, current_tape
from ruda_np.autograd.gradients import Leaf
from ruda_np.backend import (
    Array,
    Backend,
    DType,
    Shape,
    backend_for,
    host_backend,
    is_exact,
    work_dtype,
)
from ruda_np.backend.lookup import require_exact_form
from ruda_np.backend.portable.invariants import unsign_zeros
from ruda_np.comm.placement import Placement, UnshardedBase

if TYPE_CHECKING:
    from ruda_np.distributed.fsdp.schedule import FSDPSchedule
    from ruda_np.distributed.fsdp.voting import Routine

_ALIGNMENT = 8

# A slice of this many elements takes longer to copy on the host than a message takes to start.
_MIN_UNPACKED = 2**17


class UnshardedParameter(UnshardedBase):
    """What a module's attribute holds during a call, in place of a parameter's flat slice.

    Reading `.data` gathers the bucket if it is not here. To the tape this is a leaf, whose gradient
    is `unreduced` until the bucket is reduced into the slices' gradients.
    """

    __slots__ = ("bucket", "gathered_version", "piece_shape", "unreduced")

    def __init__(
        self, shard: Parameter, shape: Shape, placement: Placement | None, bucket: "Bucket"
    ) -> None:
        self.shard, self.piece_shape, self.bucket = shard, shape, bucket
        self.placement, self.gathered_version = placement, -1
        self.unreduced: Array | None = None
        self._slot = self._data = self._deferred = None
        self.sync_with_shard()

    def sync_with_shard(self) -> None:
        """Catch up with whatever happened to the parameter between calls."""
        shard, own = self.shard, self.shard.dtype
        self.name, self._requires_grad = shard.name, shard._requires_grad
        self._role = shard._role
        self._grad_dtype = work_dtype(own if self.bucket.dtype is None else self.bucket.dtype, own)

    def unshard(self) -> Array:
        # A prefetch may bring values from before an update, and then it takes a second gather.
        while self._data is None or self.gathered_version != self.shard.version:
            self.bucket.schedule.unshard(self.bucket)
        return self._data

    @property
    def data(self) -> Array:
        schedule, array = self.bucket.schedule, self._data
        if (tape := current_tape()) and tape._identity is not schedule.last_hooked:
            schedule.ensure_post_backward(tape)
        if tape and is_exact():
            schedule.await_use(tape, self.bucket)
        if array is None or self.gathered_version != self.shard.version:
            array = self.unshard()
        # On one rank and without a cast, the array is a view of the shard, and cannot be freed.
        if tape and (schedule.comm.size > 1 or array.dtype != self.shard.dtype):
            tape._register_unsharded(array, self.unshard)
        # A write would reach the slice on one rank, and be lost on several. CuPy has no such flag.
        if self.bucket.read_only_blocks and isinstance(array, np.ndarray):
            array.flags.writeable = False
        return array

    @data.setter
    def data(self, _: Array) -> NoReturn:
        raise ValueError(
            f"{self._describe()} is gathered, so a change to it would be lost; change it outside "
            "the module's call and any `gathered` block, for instance by dist.load_full_state_dict"
        )

    @property
    def grad(self) -> Array | None:
        return self.unreduced

    @grad.setter
    def grad(self, grad: Array | None) -> None:
        """None, as `zero_grad` sets it, drops the slice's gradient too."""
        self.unreduced = grad
        if grad is None:
            self.shard.grad = None

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.shard.requires_grad = wanted
        self.sync_with_shard()

    @property
    def version(self) -> int:
        return self.shard.version

    @version.setter
    def version(self, _: int) -> None:
        self.data = None

    @property
    def shape(self) -> Shape:
        return self.piece_shape

    @property
    def dtype(self) -> DType:
        return self.shard.dtype if self.bucket.dtype is None else self.bucket.dtype

    @property
    def device(self) -> str:
        return self.shard.device


class Bucket:
    """Weights that are gathered together, and whose gradients are reduced together.

    A collective's buffer has one row for each rank, in which that rank's slices lie side by side.
    On the host, a large weight is a part of the buffer by itself, and needs no packing.
    """

    def __init__(
        self, schedule: "FSDPSchedule", dtype: DType | None, *, reshards: bool, prefetches: bool
    ) -> None:
        self.schedule = schedule
        self.dtype = dtype
        self.reshards = reshards
        self.prefetches = prefetches
        self.number = schedule.register(self)
        self.weights: list[UnshardedParameter] = []
        self.pins = 0
        """How many open `gathered` blocks keep the weights here."""
        self.read_only_blocks = 0
        """All the open `gathered` blocks. In a call, read-only arrays would recompile kernels."""
        self.successors: dict[object, Bucket | None] = {}
        """The bucket that was gathered after this one last time, by how this one was reached."""
        self.routines: dict[object, Routine] = {}
        """Those that begin with this bucket. They keep theirs alive, on all ranks alike."""

    @property
    def has_gradients(self) -> bool:
        return any(w.unreduced is not None and w.shard.requires_grad for w in self.weights)

    @property
    def trained(self) -> list[UnshardedParameter]:
        return [weight for weight in self.weights if weight.shard.requires_grad]

    def release(self) -> None:
        if not self.pins:
            for weight in self.weights:
                weight._data = None

    def unshard_locally(self) -> None:
        """One rank's slice is the whole weight, so it is viewed, and copied only to be cast."""
        backend = self.backend()
        for weight in self.weights:
            flat = weight.shard.data
            if self.dtype is not None:
                flat = backend.cast(flat, self.dtype)
            weight._data = flat.reshape(weight.piece_shape)
            weight.gathered_version = weight.shard.version

    def reduce_locally(self) -> None:
        """One rank's gradients are the sums already."""
        sums = {w: w.unreduced.ravel() for w in self.weights if w.unreduced is not None}
        self.drop_gradients()
        self._keep(sums)

    def start_all_gather(self) -> Callable[[bool], None]:
        """Start one all-gather. Call the result to finish it, with whether to keep the weights."""
        comm, backend = self.schedule.comm, self.backend()
        groups, parts, columns = messages_of(backend, self.weights), [], []
        weights = list(itertools.chain.from_iterable(groups))
        versions = [weight.version for weight in weights]
        for group in groups:
            slices = [backend.cast(weight.shard.data, weight.dtype) for weight in group]
            buffer, places = _gather_buffer(backend, comm.size, slices)
            for column, own in zip(places, slices, strict=True):
                column[comm.rank] = own
            parts.append(buffer)
            columns += places
        wait = comm._start_all_gather(parts)

        def finish(keep: bool) -> None:
            wait()
            if keep:
                for weight, column, version in zip(weights, columns, versions, strict=True):
                    flat = backend.contiguous(column).reshape(-1)
                    weight._data = flat[: weight.size].reshape(weight.shape)
                    weight.gathered_version = version

        return finish

    def start_reduce_scatter(self, *, is_asked_for: bool) -> Callable[[bool], None]:
        """Start to sum the whole gradients over ranks, by one reduce-scatter.

        Call the result to finish it, with whether to add the sums to the slices' gradients.
        A rank that lacks a gradient adds zeros. One that all ranks lack stays absent.
        """
        comm, backend = self.schedule.comm, self.backend()
        large, small = _by_size(backend, self.trained)
        weights = large + small
        if len(weights) == 1:
            large, small = weights, []
        present = [weight.unreduced is not None for weight in weights]
        # A lone weight needs no flag if a rank has asked for this, and so has its gradient.
        flags = [] if len(weights) == 1 and is_asked_for else present
        parts = [_pack(backend, comm.size, [weight], []) for weight in large]
        if small or flags:
            parts.append(_pack(backend, comm.size, small, flags))
        wait = comm._start_reduce_scatter(backend, parts)
        self.drop_gradients()

        def finish(keep: bool) -> None:
            rows = [share[0] for share in wait()]
            if not keep:
                return
            edges = list(itertools.accumulate((weight.shard.size for weight in small), initial=0))
            sums = rows[: len(large)] + [rows[-1][a:b] for a, b in itertools.pairwise(edges)]
            counts = backend.to_host(rows[-1][edges[-1] :]) if not all(flags) else [1] * len(sums)
            found = zip(weights, sums, counts, strict=True)
            self._keep({weight: total for weight, total, count in found if count > 0})

        return finish

    def reduce_in_rank_order(self, *, is_ready: bool) -> None:
        """Exact mode's reduction: each owner adds the ranks' slices to its gradient one by one.

        That is the order in which one rank would add the same micro-batches. Unless all ranks are
        ready, nothing happens.
        """
        schedule, backend = self.schedule, self.backend()
        comm, replicas = schedule.comm, schedule.replicas
        groups = messages_of(backend, self.trained)
        weights = list(itertools.chain.from_iterable(groups))
        present = [weight.unreduced is not None for weight in weights]
        table = schedule.voters.all_gather(np.array([[is_ready, *present]])).T
        if not table[0].all():
            return
        by_replica = table[1:].reshape(len(weights), schedule.voters.size // comm.size, comm.size)
        senders = iter(by_replica[:, replicas.comm.rank if replicas else 0])

        def swapped() -> Iterator[tuple[Parameter, Array, bool]]:
            for group in groups:
                rows, stop = _pack(backend, comm.size, group, []), 0
                rows = comm._swap_rows(backend, rows) if comm.size > 1 else rows
                for weight in group:
                    own, weight.unreduced = slice(stop, stop := stop + weight.shard.size), None
                    for rank in np.flatnonzero(next(senders)):
                        yield weight.shard, rows[rank][own], rank != comm.rank and len(group) == 1

        terms = list(swapped()) if replicas else swapped()

        def add() -> None:
            for shard, term, is_fresh in terms:
                _add_term(backend, shard, term, is_fresh=is_fresh)

        if replicas:
            shards = [weight.shard for weight in weights]
            replicas.add_in_turn(self, shards, by_replica.any(axis=2), add)
        else:
            add()
        self.drop_gradients()

    def _keep(self, sums: dict[UnshardedParameter, Array]) -> None:
        """The sums over this replica's ranks go to the slices, or first to the other replicas."""
        if sums and self.schedule.replicas:
            self.schedule.replicas.add(self, sums)
        elif sums:
            backend = self.backend()
            for weight, total in sums.items():
                _add_term(backend, weight.shard, total, is_fresh=True)

    def drop_gradients(self) -> None:
        for weight in self.weights:
            weight.unreduced = None

    def backend(self) -> Backend:
        if {type(weight.shard._data) for weight in self.weights} == {np.ndarray}:
            return host_backend()
        devices = {weight.device: weight for weight in self.weights}
        if len(devices) > 1:
            found = " and ".join(f"{w._describe()} on {device}" for device, w in devices.items())
            raise ValueError(f"one sharded block has {found}, expected one device")
        backend = backend_for(self.weights[0].device)
        require_exact_form(backend)
        return backend


def release(buckets: Iterable[Bucket]) -> None:
    for bucket in buckets:
        bucket.release()


class _Slice(Leaf):
    __slots__ = ()
    takes_slices = True


def _add_term(backend: Backend, shard: Parameter, term: Array, *, is_fresh: bool) -> None:
    is_first = shard.grad is None
    _Slice(shard).add(backend, term, is_fresh)
    # The zeros of a rank with no rows would turn a −0 into +0, so no rank count may keep one.
    if backend.is_exact and is_first and shard.grad is not None:
        unsign_zeros(backend, shard.grad)


def messages_of(
    backend: Backend, weights: Sequence[UnshardedParameter]
) -> list[list[UnshardedParameter]]:
    """Each large weight by itself, and then the small ones together."""
    large, small = _by_size(backend, weights)
    return [group for group in (*([weight] for weight in large), small) if group]


def _by_size(
    backend: Backend, weights: Sequence[UnshardedParameter]
) -> tuple[list[UnshardedParameter], list[UnshardedParameter]]:
    """The weights that are sent in place, and those that are packed."""
    least = _MIN_UNPACKED if backend.device == "cpu" else math.inf
    return (
        [weight for weight in weights if weight.shard.size >= least],
        [weight for weight in weights if weight.shard.size < least],
    )


def _gather_buffer(
    backend: Backend, ranks: int, slices: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """Rows of bytes, so that several dtypes can share them, and each slice's columns."""
    alignment = _ALIGNMENT if len(slices) > 1 else 1
    sizes = (-(-part.nbytes // alignment) * alignment for part in slices)
    *offsets, width = itertools.accumulate(sizes, initial=0)
    buffer = backend.empty((ranks, width), np.dtype(np.uint8))
    return buffer, [
        buffer.view(part.dtype)[:, offset // part.dtype.itemsize :][:, : part.size]
        for part, offset in zip(slices, offsets, strict=True)
    ]


def _pack(
    backend: Backend, ranks: int, weights: Sequence[UnshardedParameter], flags: Sequence[bool]
) -> Array:
    """The weights' gradients by rank. Each row ends with the flags, as ones and zeros."""
    *offsets, width = itertools.accumulate((weight.shard.size for weight in weights), initial=0)
    if not flags and (lone := weights[0].unreduced) is not None and lone.size == ranks * width:
        return lone.reshape(ranks, width)
    dtype = work_dtype(*(weight.grad_dtype for weight in weights))
    rows = backend.empty((ranks, width + len(flags)), dtype)
    rows[:, width:] = 1
    for index in (index for index, flag in enumerate(flags) if not flag):
        rows[:, width + index] = 0
    for weight, offset in zip(weights, offsets, strict=True):
        column = rows[:, offset : offset + weight.shard.size]
        if weight.unreduced is None:
            column[...] = 0
        elif weight.size:
            _fill_rows(weight.unreduced.reshape(-1), column)
        weight.unreduced = None
    return rows


def _fill_rows(flat: Array, rows: Array) -> None:
    """Fill [ranks, slice] from a flat array, and pad with zeros."""
    full, rest = divmod(flat.size, rows.shape[1])
    rows[:full] = flat[: flat.size - rest].reshape(full, rows.shape[1])
    if full < len(rows):
        rows[full:] = 0
        rows[full, :rest] = flat[flat.size - rest :]
