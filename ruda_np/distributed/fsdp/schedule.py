"""The FSDP schedule: keeps all-gathers and reduce-scatters in step, whatever the ranks do.

Ranks may take different paths through a model. So `Voting` says which bucket moves next, and all of
them join in: a rank that does not need a gather drops it, and one without gradients adds zeros. A
rank that has finished its pass, or has come to a collective of the model's own, goes on joining the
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
from ruda_np.comm import Communicator, Mesh
from ruda_np.distributed.fsdp.buckets import Bucket, release
from ruda_np.distributed.fsdp.paths import has_one_path
from ruda_np.distributed.fsdp.prefetching import Prefetcher
from ruda_np.distributed.fsdp.replicas import Replicas
from ruda_np.distributed.fsdp.voting import (
    IDLE,
    IN_CONTEXT_GROUP,
    IN_SHARD_GROUP,
    Move,
    Voting,
    request,
)
from ruda_np.nn import Module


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
        self._is_communicating = False
        self._has_met = self._one_path = self._has_failed = False
        self._voting, self._prefetcher = Voting(self._buckets), Prefetcher()
        self._reduction: Callable[[bool], None] | None = None
        self.replicas: Replicas | None = None
        self._meeting_places = weakref.WeakSet[Communicator]()
        self._meet_in(comm)

    def serve(self, mesh: Mesh) -> None:
        """Take in the other groups of a mesh whose `shards` this schedule is for."""
        self._meet_in(mesh.context)
        if mesh.replicate.size > 1 and not self.replicas:
            self.replicas = Replicas(mesh, self._buckets)
            self._meet_in(mesh.loss, mesh.world)
            for group in self.replicas.crossings:
                group._watchers[id(self)] = self

    def _meet_in(self, *groups: Communicator) -> None:
        for group in groups:
            self._meeting_places.add(group)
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
            self._join_until(request(bucket, backward=self._backward_passes > 0))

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
                self._join_until(request(bucket, backward=True, reduce=True))

    def ensure_post_backward(self, tape: Tape) -> None:
        """Make sure that gradients get reduced on a tape that uses a weight outside any call."""
        if is_replaying():
            return
        if tape not in self._hooked_tapes:
            self._hooked_tapes.add(tape)
            tape._register_backward_hook(self._end_stray_backward)
        self.last_hooked = tape._identity

    @contextmanager
    def forward_pass(self, called: Module | None) -> Iterator[None]:
        """A stretch in which ranks may differ. Its backward pass is such a stretch too.

        `called` is the module whose call it is, if it is one.
        """
        tape, one_path = current_tape(), False
        if not self._forward_tapes:
            self._forget_failed_pass()
            # It matters only before a model's own collectives, and takes a walk to find out.
            one_path = self._has_met and called is not None and has_one_path(called)
            self._one_path = one_path
        if tape in self._forward_tapes:
            tape = None
        if tape:
            is_first = tape not in self._hooked_tapes
            self._hooked_tapes.add(tape)
            tape._register_failure_hook(self._note_failure)
            tape._register_backward_hook(functools.partial(self._end_backward, is_first))
        self._forward_tapes.append(tape)
        try:
            yield
        except BaseException:
            if len(self._forward_tapes) == 1:
                self._voting.forget_pass()
            raise
        finally:
            self._forward_tapes.remove(tape)
            if tape:
                has_rows = get_random_state().rows != range(0)
                begin = functools.partial(self._begin_backward, has_rows, one_path)
                tape._register_backward_hook(begin)
        if not self._forward_tapes:
            self._end_pass()

    @property
    def _in_pass(self) -> bool:
        return bool(self._forward_tapes or self._backward_passes)

    def _begin_backward(self, has_rows: bool, one_path: bool) -> None:
        self._has_rows, self._one_path, self._has_failed = has_rows, one_path, False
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
        self._join_until(IDLE)
        self._is_draining = True
        try:
            self.post_backward(buckets)
            self._join_until(IDLE)
        finally:
            self._is_draining, self._has_rows = False, True

    def _end_pass(self) -> None:
        if self.voters.size > 1:
            self._join_until(IDLE)
            self._voting.forget_pass()
            self._prefetcher.learn_successor(None)
            self._prefetcher.stop()

    def _note_failure(self) -> None:
        """What is left of the pass may yet be reduced, and must reach no gradient then."""
        self._has_failed = self._backward_passes > 0

    def _forget_failed_pass(self) -> None:
        self._voting.forget_pass()
        self._prefetcher.stop()
        if self._backward_passes:
            self._backward_passes, self._has_failed = 0, False
            self._end_reduction(keep=False)
            for bucket in self._buckets.values():
                bucket.drop_gradients()
        if self.replicas:
            self.replicas.forget_failed_pass()

    def before_collective(self, group: Communicator) -> None:
        """Before a collective of the model's own, join those of the ranks that are behind."""
        if self._is_communicating:
            return
        if self._in_pass and self.voters.size > 1 and group in self._meeting_places:
            self._has_met = True
            if not self._voting.is_in_step or self._has_failed:
                fewer = IN_SHARD_GROUP if group is self.comm else IN_CONTEXT_GROUP
                self._join_until(IDLE if group.size >= self.voters.size else fewer)
        if self.replicas and not self._has_failed and group in self.replicas.crossings:
            with self._own_collectives():
                self.replicas.catch_up()

    def _send_to_replicas(self) -> None:
        if self.replicas:
            with self._own_collectives():
                self.replicas.send_finished()

    @contextmanager
    def _own_collectives(self) -> Iterator[None]:
        before, self._is_communicating = self._is_communicating, True
        try:
            yield
        finally:
            self._is_communicating = before

    def _join_until(self, wanted: int) -> None:
        """Run each collective that comes next, until it is the one that this rank wants."""
        # Between two passes that are open at once, a script's own code runs.
        is_alone = len(self._forward_tapes) + self._backward_passes == 1
        with self._own_collectives():
            for move in self._voting.moves_until(
                self.voters, wanted, in_pass=self._in_pass, has_one_path=self._one_path and is_alone
            ):
                if move.reduces:
                    self._run_reduce_scatter(move)
                else:
                    self._prefetcher.gather(move.bucket, keep=move.request == wanted)
                    if move.bucket.prefetches and move.all_in_pass:
                        self._prefetcher.start_after(move.bucket, move.request)

    def _run_reduce_scatter(self, move: Move) -> None:
        """One bucket's reduction may go on during the backward pass of the next."""
        bucket = move.bucket
        self._end_reduction()
        if self._has_failed:
            bucket.drop_gradients()
        if not bucket.trained:  # it was frozen after the routine was learned
            return
        if is_exact():
            if not self._has_rows:  # its path may be one that no rows take
                bucket.drop_gradients()
            is_awaited = any(bucket in awaited for awaited in self._awaited.values())
            bucket.reduce_in_rank_order(is_ready=self._is_draining or not is_awaited)
            return
        self._reduction = bucket.start_reduce_scatter(is_asked_for=not move.is_routine)
        if not self._backward_passes:
            self._end_reduction()
        self._send_to_replicas()

    def _end_reduction(self, *, keep: bool = True) -> None:
        finish, self._reduction = self._reduction, None
        if finish:
            finish(keep and not self._has_failed)


def schedule_of(comm: Communicator) -> FSDPSchedule:
    comm._schedule = comm._schedule or FSDPSchedule(comm)
    return comm._schedule
