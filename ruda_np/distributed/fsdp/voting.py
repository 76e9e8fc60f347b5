"""Which bucket moves next: by a vote, or by a routine that the ranks have come to share.

A rank names the bucket that it needs gathered or reduced, the lowest request wins, and all ranks
join in. One that needs nothing more says where it waits to meet the others, which ends a run of
requests.

If all ranks asked for the same throughout a run, it becomes a routine. The next run that opens with
the same request follows it without votes. Every rank goes through all of a routine, whatever it
needs this time, and votes for anything else afterwards. So a routine that is wrong costs traffic,
and never a wrong sum or a deadlock.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ruda_np.backend import is_exact
from ruda_np.comm import CommunicationError, Communicator
from ruda_np.distributed.fsdp.buckets import Bucket

# Meetings lose to every request. Those of fewer ranks come first, as they are on the others' way.
IN_CONTEXT_GROUP, IN_SHARD_GROUP, IDLE = range(2**62, 2**62 + 3)

_MOST_PATIENCE = 16


def request(bucket: Bucket, *, backward: bool, reduce: bool = False) -> int:
    """Forward in the buckets' order and backward against it, so parted paths meet again."""
    return -2 * bucket.number - (1 if reduce else 2) if backward or reduce else bucket.number


class Move(NamedTuple):
    request: int
    bucket: Bucket
    all_in_pass: bool
    is_routine: bool = False
    """Whether it comes of a routine, so that perhaps no rank needs it."""

    @property
    def reduces(self) -> bool:
        return self.request < 0 and self.request % 2 == 1


@dataclass
class Routine:
    moves: list[Move] = field(default_factory=list)
    repeats: int = 0
    patience: int = 1
    """The repeats that it takes to be followed, which double each time that it misleads."""

    @property
    def is_due(self) -> bool:
        return self.repeats >= self.patience

    def learn(self, moves: list[Move], *, were_shared: bool, was_followed: bool) -> None:
        if were_shared and moves == self.moves:
            self.repeats += 1
            return
        self.moves, self.repeats = moves, int(were_shared)
        if was_followed:
            self.patience = min(2 * self.patience, _MOST_PATIENCE)


class Voting:
    """All that it learns comes of what all ranks have seen, so they all keep the same routines."""

    is_in_step: bool
    """Whether all ranks run a module of one path, and have been seen to set out together."""

    _has_parted: bool
    """Whether a vote of this pass was not unanimous."""

    _routine: Routine | None
    """That of the present run, which is being followed or learned."""

    _has_strayed: bool
    """Whether this rank has joined a move of the run that it did not want."""

    def __init__(self, buckets: Mapping[int, Bucket]) -> None:
        self._buckets = buckets
        self.forget_pass()

    def forget_pass(self) -> None:
        self._has_parted = False
        self._forget_run()

    def moves_until(
        self, voters: Communicator, wanted: int, *, in_pass: bool, has_one_path: bool
    ) -> Iterator[Move]:
        """The collectives to join, up to the one that this rank wants, or up to its meeting."""
        while True:
            if self._ahead:
                move = self._ahead.popleft()
            else:
                is_sure = has_one_path and not self._has_parted
                winner, minus_highest, all_in_pass, all_are_sure, were_shared = voters._vote(
                    wanted, -wanted, in_pass, is_sure, not self._has_strayed
                )
                is_unanimous = winner == -minus_highest
                self._has_parted |= not is_unanimous
                if winner >= IN_CONTEXT_GROUP:
                    self._end_run(bool(were_shared))
                    if winner == wanted:
                        return
                    continue
                move = Move(winner, self._bucket_of(winner), bool(all_in_pass))
                self.is_in_step = bool(all_are_sure) and is_unanimous
                if all_in_pass and not self._routine:
                    self._begin_run(move, is_unanimous=is_unanimous)
            if self._routine:
                self._made.append(Move(move.request, move.bucket, True, is_routine=True))
                self._has_strayed |= move.request != wanted or not in_pass
            yield move
            if move.request == wanted:
                return

    def _bucket_of(self, winner: int) -> Bucket:
        if (bucket := self._buckets.get(winner if winner >= 0 else (-winner - 1) // 2)) is None:
            raise CommunicationError(
                "the ranks are out of step: all of them must call a sharded module, and "
                "backward, equally often. RUDA_NP_DEBUG_COLLECTIVES=1 shows where they part"
            )
        return bucket

    def _begin_run(self, first: Move, *, is_unanimous: bool) -> None:
        key = first.request, self.is_in_step, is_exact()
        self._routine = routine = first.bucket.routines.setdefault(key, Routine())
        self._follows = is_unanimous and routine.is_due
        if self._follows:
            self._ahead.extend(routine.moves[1:])

    def _end_run(self, were_shared: bool) -> None:
        if self._routine:
            self._routine.learn(self._made, were_shared=were_shared, was_followed=self._follows)
        self._forget_run()

    def _forget_run(self) -> None:
        self._routine = None
        self._made: list[Move] = []
        self._ahead: deque[Move] = deque()
        self.is_in_step = self._follows = self._has_strayed = False
