"""The FSDP schedule: keeps all-gathers and reduce-scatters in step, whatever the ranks do.

Ranks may take different paths through a model. So before each collective they vote, on the host,
on which bucket to move next, and all of them join in: a rank that does not need a gather drops
it, and one without gradients adds zeros. A rank that has finished its pass goes on joining the
others' collectives until all have.

In exact mode a bucket is reduced once in a backward pass, so that each micro-batch's gradient joins
the sum whole and in its turn. That is put off while any rank has a use of it still to go back
through, and the end of the pass takes what is left.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from ruda_np.autograd import Tape, current_tape, is_replaying
from ruda_np.autograd.seeds import get_random_state
from ruda_np.backend import is_exact
from ruda_np.comm import CommunicationError, Communicator
from ruda_np.distributed.fsdp.buckets import Bucket, release
from ruda_np.distributed.fsdp.replicas import Replicas

# The lowest request wins a vote. The numbering serves a forward pass in the order of the buckets
# and a backward pass in the opposite order, so that ranks whose paths have parted meet again.
_IDLE = 2**62


def _request(bucket: Bucket, *, backward: bool, reduce: bool = False) -> int:
    return -2 * bucket.number - (1 if reduce else 2) if backward or reduce else bucket.number


def _decode(request: int) -> tuple[int, bool]:
    """The bucket's number, and whether it is to be reduced."""
    return (request, False) if request >= 0 else ((-request - 1) // 2, request % 2 == 1)


class FSDPSchedule:
    """Decides which bucket moves next, among all those of one communicator."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.last_replayed: Iterable[Bucket] = ()
        self.last_hooked: object = None
        """The identity of a tape that has its hook. `ensure_post_backward` is slow."""
        self._buckets: weakref.WeakValueDictionary[int, Bucket] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._forward_tapes: list[Tape | None] = []
        self._backward_passes = 0
        self._hooked_tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
        self._awaited: weakref.WeakKeyDictionary[Tape, set[Bucket]] = weakref.WeakKeyDictionary()
        """In exact mode, the buckets whose first use the tape's backward pass has yet to reach."""
        self._is_draining = False
        self._has_rows = True
        self._is_voting = False
        self._last_gather: tuple[Bucket, object] | None = None
        self._prefetch: tuple[Bucket, Callable[[bool], None]] | None = None
        self._reduction: Callable[[bool], None] | None = None
        self.replicas: Replicas | None = None
        self._meeting_places = {comm}
        watched = {comm}
        if (mesh := comm._mesh) and mesh.shards is comm and mesh.replicate.size > 1:
            self.replicas = Replicas(mesh, self._buckets)
            self._meeting_places |= {mesh.loss, mesh.world}
            watched = {*self._meeting_places, mesh.replicate, mesh.batch}
        for group in watched:
            group._watchers[id(self)] = self

    @property
    def voters(self) -> Communicator:
        """Exact mode's sums are in one order over all replicas, so there they move together."""
        return self.replicas.mesh.loss if self.replicas and is_exact() else self.comm

    @property
    def is_shared(self) -> bool:
        return self.comm.size > 1 or self.replicas is not None

    def __reduce__(self) -> NoReturn:
        raise ValueError("a sharded module cannot be pickled; save it with checkpoint.save")

    def register(self, bucket: Bucket) -> int:
        number = next(self._numbers)
        self._buckets[number] = bucket
        if self.replicas:
            self.replicas.meet_new_buckets()
        return number

    def unshard(self, bucket: Bucket) -> None:
        """All-gather a bucket, for the forward pass or again before its backward."""
        if self.comm.size == 1:
            bucket.unshard_locally()
        else:
            self._vote_until(_request(bucket, backward=self._backward_passes > 0))

    def hook_block(self, tape: Tape, buckets: list[Bucket]) -> None:
        """Before a block's call."""
        if is_exact():
            tape._register_backward_hook(functools.partial(release, buckets))
            for bucket in buckets:
                self.await_use(tape, bucket)
        else:
            tape._register_backward_hook(functools.partial(self.post_backward, buckets))

    def await_use(self, tape: Tape, bucket: Bucket) -> None:
        """In exact mode, before any use of a bucket. Only the first ends in its reduction."""
        awaited = self._awaited.setdefault(tape, set())
        if bucket not in awaited and not is_replaying():
            awaited.add(bucket)
            tape._register_backward_hook(functools.partial(self._reach, awaited, bucket))

    def _reach(self, awaited: set[Bucket], bucket: Bucket) -> None:
        awaited.remove(bucket)
        self.post_backward([bucket])

    def post_backward(self, buckets: Iterable[Bucket]) -> None:
        """The backward pass is done with these: free their weights and reduce their gradients."""
        for bucket in buckets:
            bucket.release()
            if self.voters.size == 1:
                bucket.reduce_locally()
                self._send_to_replicas()
            elif not bucket.has_gradients:
                bucket.drop_gradients()
            else:
                self._vote_until(_request(bucket, backward=True, reduce=True))

    def ensure_post_backward(self, tape: Tape) -> None:
        """Make sure that gradients get reduced on a tape that uses a weight outside any call."""
        if is_replaying():
            return
        if tape not in self._hooked_tapes:
            self._hooked_tapes.add(tape)
            tape._register_backward_hook(self._end_stray_backward)
        self.last_hooked = tape._identity

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """A stretch in which ranks may differ. Its backward pass is such a stretch too."""
        tape = current_tape()
        if not self._forward_tapes:
            self._forget_failed_pass()
        if tape in self._forward_tapes:
            tape = None
        if tape:
            is_first = tape not in self._hooked_tapes
            self._hooked_tapes.add(tape)
            tape._register_backward_hook(functools.partial(self._end_backward, is_first))
        self._forward_tapes.append(tape)
        try:
            yield
        finally:
            self._forward_tapes.remove(tape)
            if tape:
                has_rows = get_random_state().rows != range(0)
                tape._register_backward_hook(functools.partial(self._begin_backward, has_rows))
        if not self._forward_tapes:
            self._end_pass()

    @property
    def _in_pass(self) -> bool:
        return bool(self._forward_tapes or self._backward_passes)

    def _begin_backward(self, has_rows: bool) -> None:
        self._has_rows = has_rows
        self._backward_passes += 1
        if self.replicas:
            self.replicas.begin_backward()

    def _end_backward(self, ends_tape: bool) -> None:
        if ends_tape or not is_exact():
            self._post_backward_all()
        self._end_pass()
        self._end_reduction()
        self._backward_passes -= 1
        if self.replicas and ends_tape:
            with self._own_collectives():
                self.replicas.end_backward()

    def _end_stray_backward(self) -> None:
        if self.replicas:
            self._backward_passes += 1
            self._end_backward(ends_tape=True)
        else:
            self._post_backward_all()

    def _post_backward_all(self) -> None:
        self.last_replayed = ()
        buckets = reversed(list(self._buckets.values()))
        if is_exact() and self.voters.size > 1:
            self._drain(buckets)
        else:
            self.post_backward(buckets)
        self._end_reduction()

    def _drain(self, buckets: Iterable[Bucket]) -> None:
        """Once all ranks are here, what is still awaited is on other tapes."""
        self._vote_until(_IDLE)
        self._is_draining = True
        try:
            self.post_backward(buckets)
            self._vote_until(_IDLE)
        finally:
            self._is_draining, self._has_rows = False, True

    def _end_pass(self) -> None:
        if self.voters.size > 1:
            self._vote_until(_IDLE)
            self._learn_successor(None)
            self._stop_prefetching()

    def _forget_failed_pass(self) -> None:
        self._stop_prefetching()
        if self._backward_passes:
            self._backward_passes = 0
            self._end_reduction(keep=False)
            for bucket in self._buckets.values():
                bucket.drop_gradients()
        if self.replicas:
            self.replicas.forget_failed_pass()

    def before_collective(self, group: Communicator) -> None:
        """Before a collective of the model's own, join those of the ranks that are behind."""
        if self._is_voting:
            return
        if self._in_pass and self.voters.size > 1 and group in self._meeting_places:
            self._vote_until(_IDLE)
        if self.replicas and group is not self.comm:
            with self._own_collectives():
                self.replicas.catch_up()

    def _send_to_replicas(self) -> None:
        if self.replicas:
            with self._own_collectives():
                self.replicas.send_finished()

    @contextmanager
    def _own_collectives(self) -> Iterator[None]:
        before, self._is_voting = self._is_voting, True
        try:
            yield
        finally:
            self._is_voting = before

    def _vote_until(self, wanted: int) -> None:
        """Run the collective that wins each vote, until it is the one that this rank wants."""
        self._is_voting = True
        try:
            while True:
                winner, all_in_pass = self.voters._vote(wanted, self._in_pass)
                if winner == _IDLE:
                    return
                number, reduce = _decode(winner)
                if number not in self._buckets:
                    raise CommunicationError(
                        "the ranks are out of step: all of them must call a sharded module, and "
                        "backward, equally often. RUDA_NP_DEBUG_COLLECTIVES=1 shows where they part"
                    )
                bucket = self._buckets[number]
                if reduce:
                    self._run_reduce_scatter(bucket)
                else:
                    self._run_all_gather(bucket, keep=winner == wanted)
                    if bucket.prefetches and all_in_pass:
                        self._prefetch_after(bucket, winner)
                if winner == wanted:
                    return
        finally:
            self._is_voting = False

    def _run_reduce_scatter(self, bucket: Bucket) -> None:
        """A device may go on reducing one bucket during the backward pass of the next."""
        self._end_reduction()
        if is_exact():
            if not self._has_rows:  # its path may be one that no rows take
                bucket.drop_gradients()
            is_awaited = any(bucket in awaited for awaited in self._awaited.values())
            bucket.reduce_in_rank_order(is_ready=self._is_draining or not is_awaited)
            return
        self._reduction = bucket.start_reduce_scatter()
        if not self._backward_passes:
            self._end_reduction()
        self._send_to_replicas()

    def _end_reduction(self, *, keep: bool = True) -> None:
        finish, self._reduction = self._reduction, None
        if finish:
            finish(keep)

    def _run_all_gather(self, bucket: Bucket, *, keep: bool) -> None:
        if self._prefetch and self._prefetch[0] is bucket:
            finish = self._prefetch[1]
        else:
            self._drop_prefetch()
            finish = bucket.start_all_gather()
        self._prefetch = None
        finish(keep)

    def _prefetch_after(self, bucket: Bucket, request: int) -> None:
        """All ranks have joined the same gathers, so all of them make the same guess."""
        route = (request, self._last_gather and self._last_gather[0].number)
        self._learn_successor(bucket)
        self._last_gather = (bucket, route)
        if successor := bucket.successors.get(route):
            self._prefetch = (successor, successor.start_all_gather())

    def _learn_successor(self, successor: Bucket | None) -> None:
        if self._last_gather:
            bucket, route = self._last_gather
            bucket.successors[route] = successor

    def _drop_prefetch(self) -> None:
        if self._prefetch:
            self._prefetch[1](False)
            self._prefetch = None

    def _stop_prefetching(self) -> None:
        """Weights may change between passes, so nothing fetched in one serves the next."""
        self._drop_prefetch()
        self._last_gather = None


def schedule_of(comm: Communicator) -> FSDPSchedule:
    comm._schedule = comm._schedule or FSDPSchedule(comm)
    return comm._schedule
