"""Ending the job when a collective waits too long, or for a rank that will never join it."""

import atexit
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ruda_np.comm.faults import abort_job
from ruda_np.comm.roll_call import RollCall

_POLL_SECONDS = 0.25
_EXIT_SECONDS = 1.0
_STATUS_TAG, _LEAVING_TAG = 1, 2
_STATUS_BYTES = 1024
_MAX_LOGGED_CALLS = 64


class CollectiveLog:
    """Numbers a communicator's collectives, and compares them with the previous rank's.

    A rank tells the next one which collective it is in if it waits long, and its count if it
    exits: `sys.exit` and the end of a script pass no exception hook.
    """

    def __init__(self, mpi_comm: Any) -> None:
        self.issued, self.is_open = 0, True
        self.sends: list[Any] = []
        self.neighbours_final_count: int | None = None
        """The previous rank's count, once it has exited."""
        self._mpi_comm = mpi_comm
        rank, size = mpi_comm.Get_rank(), mpi_comm.Get_size()
        self._previous_rank, self._next_rank = (rank - 1) % size, (rank + 1) % size
        self._recent: deque[tuple[int, object]] = deque(maxlen=_MAX_LOGGED_CALLS)
        self._neighbours_wait = (0, "")
        self._last_reported = 0
        self._next_has_left = False
        _logs.append(self)

    def record(self, call: object) -> None:
        """Count a collective. One given as None is not compared."""
        self.issued += 1
        self._recent.append((self.issued, call))

    def find_deadlock(self, number: int, call: object) -> str | None:
        """Why that collective, in which this rank waits, can never end."""
        if number != self._last_reported:
            self._last_reported = number
            self.send_status(number, str(call))
        self.receive_statuses()
        neighbour = f"rank {self._previous_rank} of its group"
        if self.neighbours_final_count is not None and self.neighbours_final_count < number:
            return f"waits in {call}, but {neighbour} has exited without joining it"
        their_number, theirs = self._neighbours_wait
        ours = dict(self._recent.copy()).get(their_number)
        if ours is not None and str(ours) != theirs:
            return (
                f"issued {ours} where {neighbour} issued {theirs}. All ranks must make the same "
                "collectives, and the same calls of a sharded module and of backward. They are out "
                "of step"
            )
        return None

    def send_status(self, number: int, call: str = "") -> None:
        """Without a call, the status says that this rank exits."""
        self.sends = [request for request in self.sends if not request.Test()]
        self.receive_statuses()
        if not self._next_has_left:
            status = f"{number} {call}".encode()
            self.sends.append(self._mpi_comm.Isend(status, self._next_rank, _STATUS_TAG))

    def refuse_statuses(self) -> None:
        """Over TCP, MPICH lets this rank leave alone, and a send to it would then never return."""
        if self.neighbours_final_count is None:
            self.sends.append(self._mpi_comm.Isend(b"", self._previous_rank, _LEAVING_TAG))

    def receive_statuses(self) -> None:
        if self._mpi_comm.Iprobe(self._next_rank, _LEAVING_TAG):
            self._mpi_comm.Recv(bytearray(), self._next_rank, _LEAVING_TAG)
            self._next_has_left = True
        while self._mpi_comm.Iprobe(self._previous_rank, _STATUS_TAG):
            status = bytearray(_STATUS_BYTES)
            self._mpi_comm.Recv(status, self._previous_rank, _STATUS_TAG)
            number, _, call = status.rstrip(b"\0").decode().partition(" ")
            if call:
                self._neighbours_wait = (int(number), call)
            else:
                self.neighbours_final_count = int(number)

    def close(self) -> None:
        """On all ranks together. A status left behind could reach a later communicator."""
        with _polling:
            _logs.remove(self)
            self.is_open = False
        self.send_status(self.issued)
        while self.neighbours_final_count is None:
            self.receive_statuses()
        for request in self.sends:
            request.Wait()


class Watchdog:
    """A context around a wait in the collective `what`, the log's latest. It can be reused."""

    __slots__ = ("log", "number", "seconds", "since", "what")

    def __init__(
        self, what: object, seconds: float | None, log: CollectiveLog | None = None
    ) -> None:
        self.what, self.seconds, self.log = what, seconds, log
        self.number = log.issued if log else 0

    def __enter__(self) -> None:
        self.since = time.monotonic()
        _waits.add(self)
        _start_watching()

    def __exit__(self, *_: object) -> None:
        _waits.discard(self)

    def watch_queued(self, has_ended: Callable[[], bool] | None) -> None:
        """Keep a collective that a device has only queued under the time limit, until it ends."""
        if has_ended:
            _queued.append((self, has_ended))

    def is_overdue(self) -> bool:
        return self.seconds is not None and time.monotonic() - self.since > self.seconds

    def find_deadlock(self) -> str | None:
        if not self.log or time.monotonic() - self.since < _POLL_SECONDS:
            return None
        with _polling:
            return self.log.find_deadlock(self.number, self.what) if self.log.is_open else None


def prepare_roll_call(mpi_comm: Any) -> None:
    """All ranks of a new group call this. The first group that is the whole job gets one."""
    from mpi4py import MPI

    global _roll_call
    if not _roll_call and mpi_comm.Compare(MPI.COMM_WORLD) == MPI.CONGRUENT:
        _roll_call = RollCall(mpi_comm, lambda: next((str(w.what) for w in _pending()), None))


def _pending() -> list[Watchdog]:
    """The collectives that this rank waits in or has queued, oldest first."""
    queued = [wait for wait, _ in _queued.copy()]
    return sorted([*_waits.copy(), *queued], key=lambda wait: wait.since)


def _enforce_time_limits(rank: int, may_call_mpi: bool) -> None:
    """It calls MPI only to abort, since any other call may block once a host is lost."""
    while True:
        time.sleep(_POLL_SECONDS)
        while _queued and _queued[0][1]():
            _queued.popleft()
        roll_call = _roll_call if may_call_mpi else None
        if late := next(filter(Watchdog.is_overdue, _pending()), None):
            cause = (
                f"rank {rank} waited more than {late.seconds:g} s in {late.what}, which ends the "
                "job (RUDA_NP_COLLECTIVE_TIMEOUT sets the limit)"
            )
            if not roll_call:
                abort_job(f"ruda_np: {cause}. Another rank is slow, lost or out of step\n")
            roll_call.start(cause)
        if roll_call and (verdict := roll_call.verdict()):
            abort_job(f"ruda_np: {verdict}\n")


def _look_for_deadlocks(rank: int) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        for wait in tuple(_waits):
            if deadlock := wait.find_deadlock():
                abort_job(f"ruda_np: rank {rank} {deadlock}, which ends the job\n")


@functools.cache
def _start_watching() -> None:
    from mpi4py import MPI

    rank, may_call_mpi = MPI.COMM_WORLD.Get_rank(), MPI.Query_thread() == MPI.THREAD_MULTIPLE
    thread = functools.partial(threading.Thread, name="ruda_np watchdog", daemon=True)
    thread(target=_enforce_time_limits, args=(rank, may_call_mpi)).start()
    if may_call_mpi:
        thread(target=_look_for_deadlocks, args=(rank,)).start()
    atexit.register(_announce_exit, os.getpid())


def _announce_exit(process: int) -> None:
    from mpi4py import MPI

    if os.getpid() != process or MPI.Is_finalized():
        return
    for log in _logs:
        log.send_status(log.issued)
    if not _meet_neighbours():
        for log in _logs:
            log.refuse_statuses()
        _meet_neighbours()  # for one that set out before the refusal reached it


def _meet_neighbours() -> bool:
    """Taking their statuses leaves MPI no stray message to warn of."""
    from mpi4py import MPI

    requests = [request for log in _logs for request in log.sends]
    deadline = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline:
        for log in _logs:
            log.receive_statuses()
        counts = [log.neighbours_final_count for log in _logs]
        if MPI.Request.Testall(requests) and None not in counts:
            return True
        time.sleep(0.002)
    return False


_logs: list[CollectiveLog] = []
_polling = threading.Lock()
_waits: set[Watchdog] = set()
_queued: deque[tuple[Watchdog, Callable[[], bool]]] = deque()
"""Oldest first, as a device runs them."""
_roll_call: RollCall | None = None
