"""Summing the slices' gradients between replicas, as hybrid sharding does (arXiv:2304.11277).

Replicas may be far apart, so they never vote. Each sends the buckets that had gradients in the
last two passes, in their order then, as its backward pass finishes them. At the end of the pass
they tell each other which weights had a gradient, and send whatever that guess left out.
"""

import itertools
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from ruda_np.autograd import Parameter, data_of
from ruda_np.autograd.gradients import Leaf
from ruda_np.backend import Array, HostArray, is_exact, to_host, work_dtype
from ruda_np.backend.portable.sums import add_into
from ruda_np.comm import Communicator, Mesh, placement_of
from ruda_np.comm.placement import ReplicaGroup, sharded_form
from ruda_np.common.checks import integer, kind_of
from ruda_np.distributed.fsdp.buckets import Bucket, UnshardedParameter, messages_of
from ruda_np.nn import Module

# How many buckets may be in each half of an all-reduce at once. More hide a longer delay.
_IN_FLIGHT = 3

_Slices: TypeAlias = dict[UnshardedParameter, Array]


class _AllReduce:
    """A reduce-scatter and then an all-gather, so every replica gets one rank's very bits."""

    def __init__(self, comm: Communicator, bucket: Bucket, terms: _Slices) -> None:
        self._comm, backend = comm, bucket.backend()
        self.bucket, self.sums = bucket, _Slices()
        self._parts = []
        for weights in messages_of(backend, bucket.trained):
            *offsets, size = itertools.accumulate((w.shard.size for w in weights), initial=0)
            dtype = work_dtype(*(weight.grad_dtype for weight in weights))
            if len(weights) == 1 and weights[0] in terms and not size % comm.size:
                self.sums[weights[0]] = flat = backend.cast(terms[weights[0]], dtype)
            else:
                flat = backend.zeros((size + -size % comm.size,), dtype)
                for weight, offset in zip(weights, offsets, strict=True):
                    self.sums[weight] = flat[offset : offset + weight.shard.size]
                    if weight in terms:
                        self.sums[weight][...] = terms[weight]
            self._parts.append(flat.reshape(comm.size, flat.size // comm.size))
        self.shares = comm._start_reduce_scatter(backend, self._parts)

    def start_all_gather(self) -> Callable[[], None]:
        for rows, share in zip(self._parts, self.shares(), strict=True):
            rows[self._comm.rank] = share[0]
        del self.shares
        return self._comm._start_all_gather(self._parts)


class Replicas(ReplicaGroup):
    """Keeps this replica's sums apart from `.grad` until the other replicas' have been added."""

    def __init__(self, mesh: Mesh, buckets: Mapping[int, Bucket]) -> None:
        super().__init__(mesh)
        self.comm, self._buckets = mesh.replicate, buckets
        self.crossings = {mesh.replicate, mesh.batch, mesh.loss, mesh.world}
        """The groups that have ranks of every replica."""
        self.passes_to_skip = 0
        self._is_in_backward = False
        self._terms: dict[Bucket, _Slices] = {}
        self._present: dict[int, set[int]] = {}
        """By bucket number, the places of the weights that have had a term."""
        self._reductions: dict[int, int] = {}
        """How often each bucket was reduced in this pass, in the order of their last times."""
        self._scattering: deque[_AllReduce] = deque()
        self._gathering: deque[Callable[[], None]] = deque()
        self._started: list[_AllReduce] = []
        self.meet_new_buckets()

    def meet_new_buckets(self) -> None:
        """Let go of earlier models, and compare the replicas' weights afresh."""
        self._expected: deque[tuple[Bucket, int]] = deque()
        """What is yet to be sent in this pass, each after that many reductions."""
        self._last_used: Mapping[int, int] | None = None
        self._passes = 0

    def begin_backward(self) -> None:
        self._is_in_backward = True

    def add(self, bucket: Bucket, sums: _Slices) -> None:
        """Take over the result of one reduction within this replica."""
        self._reductions[bucket.number] = self._reductions.pop(bucket.number, 0) + 1
        terms = self._terms.setdefault(bucket, {})
        present = self._present.setdefault(bucket.number, set())
        for place, weight in enumerate(bucket.weights):
            if weight in sums:
                present.add(place)
                if terms.setdefault(weight, sums[weight]) is not sums[weight]:
                    add_into(bucket.backend(), terms[weight], sums[weight])

    def send_finished(self) -> None:
        """It may wait for other replicas, so all ranks of this one call it at the same point."""
        while self._expected and not self.passes_to_skip:
            bucket, reductions = self._expected[0]
            if self._reductions.get(bucket.number, 0) < reductions:
                return
            self._send(self._expected.popleft()[0])

    def catch_up(self) -> None:
        """Before a collective of the model's own, which each replica reaches by its own path."""
        if self._is_in_backward and not (self.passes_to_skip or is_exact()):
            self._send_expected()

    def end_backward(self) -> None:
        self._is_in_backward = False
        if is_exact():
            used, self._reductions = self._reductions, {}
            self._compare_weights(used)
        elif self.passes_to_skip:
            self.passes_to_skip -= 1
            self._reductions, self.is_behind = {}, True
        else:
            self.settle()

    def settle(self) -> None:
        """Add all that the replicas hold to the slices' gradients."""
        self._send_expected()
        own = (
            list((dict.fromkeys(self._present, 0) | self._reductions).items()),
            [(number, place) for number, places in self._present.items() for place in places],
            [bucket.number for bucket in self._terms],
        )
        counts, present, late = (
            list(itertools.chain.from_iterable(column))
            for column in zip(*self.comm.all_gather_values(own), strict=True)
        )
        for number in dict.fromkeys(late):
            self._send(self._buckets[number])
        has_gradient = {self._buckets[number].weights[place] for number, place in present}
        for done in self.drop():
            for weight, total in done.sums.items():
                if weight in has_gradient:
                    Leaf(weight.shard).add(done.bucket.backend(), total, True)
        self._expect(counts)
        self._compare_weights(dict(counts))

    def drop(self) -> list[_AllReduce]:
        """Finish what has been sent and give it, and forget the rest."""
        self._wait(0)
        started, self._started = self._started, []
        self.forget_terms()
        self._expected.clear()
        self._is_in_backward = False
        return started

    def forget_terms(self) -> None:
        self._terms, self._present, self._reductions = {}, {}, {}
        self.is_behind = False

    def forget_failed_pass(self) -> None:
        if self._is_in_backward:
            self.drop()

    def add_in_turn(
        self,
        bucket: Bucket,
        shards: Sequence[Parameter],
        has_terms: HostArray,
        add: Callable[[], None],
    ) -> None:
        """Exact mode's sum: each replica calls `add` on the gradients that the one before left.

        `has_terms[i, r]` says whether replica r will add to the gradient of `shards[i]`.
        """
        comm, self._reductions[bucket.number] = self.comm, 1
        for turn in range(comm.size):
            if turn == comm.rank:
                add()
            changed = [p for p, has in zip(shards, has_terms, strict=True) if has[: turn + 1].any()]
            dtypes = [p.grad_dtype if p.grad is None else p.grad.dtype for p in changed]
            sizes = (p.size * dtype.itemsize for p, dtype in zip(changed, dtypes, strict=True))
            edges = list(itertools.accumulate(sizes, initial=0))
            if not changed:
                continue
            own = [np.ravel(data_of(p.grad)).view(np.uint8) for p in changed if turn == comm.rank]
            found = self._hand_on(turn, own, edges[-1])
            if found is not None:
                parts = np.split(found, edges[1:-1])
                for shard, dtype, part in zip(changed, dtypes, parts, strict=True):
                    shard.grad = part.copy().view(dtype)

    def _hand_on(self, turn: int, own: list[HostArray], size: int) -> HostArray | None:
        """One replica's bytes go to the next, and the last one's to all."""
        comm, ranks = self.comm, np.arange(self.comm.size)
        sent = np.concatenate(own) if own else np.empty(0, np.uint8)
        if turn == comm.size - 1:
            found = comm.broadcast(sent if own else np.empty(size, np.uint8), turn)
            return None if own else found
        is_next = comm.rank == turn + 1
        counts = (ranks == turn + 1) * sent.size, (ranks == turn) * size * is_next
        found = comm.all_to_all(sent, *(each.tolist() for each in counts))
        return found if is_next else None

    def _send_expected(self) -> None:
        while self._expected:
            self._send(self._expected.popleft()[0])

    def _send(self, bucket: Bucket) -> None:
        terms = self._terms.pop(bucket, {})
        if bucket.trained:
            self._started.append(_AllReduce(self.comm, bucket, terms))
            self._scattering.append(self._started[-1])
            self._wait(_IN_FLIGHT)

    def _wait(self, most: int) -> None:
        while len(self._scattering) > most:
            self._gathering.append(self._scattering.popleft().start_all_gather())
        while len(self._gathering) > most:
            self._gathering.popleft()()

    def _expect(self, counts: Sequence[tuple[int, int]]) -> None:
        """A bucket that comes and goes, as where two models take turns, would be sent in vain."""
        used: dict[int, int] = {}
        for number, count in counts:
            used[number] = max(count, used.get(number, 0))
        steady = (n for n in used if self._last_used is None or n in self._last_used)
        self._expected.extend((self._buckets[number], used[number]) for number in steady)
        self._last_used = used

    def _compare_weights(self, numbers: Iterable[int]) -> None:
        """In passes 1, 2, 4, 8, …. Only equal gradients keep the replicas equal."""
        self._passes += 1
        if self._passes.bit_count() > 1:
            return
        weights = {
            f"{number}.{place}": weight
            for number in numbers
            for place, weight in enumerate(self._buckets[number].weights)
            if not weight.shard.is_deferred
        }
        own = {key: _checksum(weight.shard) for key, weight in weights.items()}
        problem = next(
            (
                f"{weights[key]._describe()} differs between replicas"
                for theirs in self.comm.all_gather_values(own)
                for key in own
                if theirs.get(key, own[key]) != own[key]
            ),
            None,
        )
        if self._passes == 1:
            with self.mesh.loss.shared_errors():
                if problem:
                    raise ValueError(
                        f"{problem}, expected the same weights in all; give every rank the same "
                        "rn.manual_seed, and load weights on all of them"
                    )
        elif problem:
            warnings.warn(
                f"{problem}, and nothing will bring them together again but a resume; they need "
                "one kind of processor, and the same changes to weights and gradients",
                RuntimeWarning,
                stacklevel=1,
            )


def _checksum(shard: Parameter) -> int:
    return zlib.crc32(to_host(shard.data).view(np.uint8).data)


@contextmanager
def accumulating(module: Module, passes: int) -> Iterator[None]:
    """A block with that many backward passes, of which only the last sends between replicas.

    Until then the earlier ones' gradients are not in `.grad`, and optimizers refuse to step. After
    the block `.grad` has them all, however many passes there were. All ranks must enter.
    It changes nothing without replicas, or in exact mode.
    """
    if not isinstance(module, Module):
        raise ValueError(f"accumulating: module is a {kind_of(module)}, expected a Module")
    passes = integer(0)("accumulating", "passes", passes)
    found = (placement_of(sharded_form(p))._replicas for p in module.parameters())
    groups = [group for group in dict.fromkeys(found) if isinstance(group, Replicas)]
    for group in groups:
        group.passes_to_skip = max(passes - 1, 0)
    try:
        yield
        for group in groups:
            if group.is_behind:
                group.settle()
    finally:
        for group in groups:
            group.passes_to_skip = 0
            group.forget_terms()
