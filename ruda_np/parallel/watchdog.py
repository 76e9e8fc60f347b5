"""Ending the job when a collective waits too long, or waits for a rank that has exited."""

import atexit
import os
import threading
import time
from typing import Any

import numpy as np

from ruda_np.parallel.faults import abort_job

_PATROL_SECONDS = 0.25
_FAREWELL_SECONDS = 2.0
_FAREWELL_TAG = 1


class Ledger:
    """Counts a communicator's collectives. A rank that exits tells the next rank its count.

    `sys.exit` and the end of a script pass no exception hook, so the others would wait on.
    """

    def __init__(self, mpi_comm: Any) -> None:
        self.issued = 0
        self._mpi_comm = mpi_comm
        rank, size = mpi_comm.Get_rank(), mpi_comm.Get_size()
        self.previous_rank, self._next_rank = (rank - 1) % size, (rank + 1) % size
        self._received: int | None = None
        _ledgers.append(self)

    def count_of_exited_neighbour(self) -> int | None:
        if self._received is None and self._mpi_comm.Iprobe(self.previous_rank, _FAREWELL_TAG):
            count = np.empty(1, np.int64)
            self._mpi_comm.Recv(count, self.previous_rank, _FAREWELL_TAG)
            self._received = int(count[0])
        return self._received

    def send_count(self) -> Any:
        count = np.array([self.issued], np.int64)
        return self._mpi_comm.Isend(count, self._next_rank, _FAREWELL_TAG)


class Watchdog:
    """A context around a wait in the collective `what`, the ledger's latest. It can be reused."""

    __slots__ = ("ledger", "number", "seconds", "since", "what")

    def __init__(self, what: object, seconds: float | None, ledger: Ledger | None = None) -> None:
        self.what, self.seconds, self.ledger = what, seconds, ledger
        self.number = ledger.issued if ledger else 0

    def __enter__(self) -> None:
        self.since = time.monotonic()
        _waits.add(self)
        if _patrol.ident is None:
            _patrol.start()
            atexit.register(_say_farewell, os.getpid())

    def __exit__(self, *_: object) -> None:
        _waits.discard(self)

    def complaint(self, *, may_call_mpi: bool) -> str | None:
        waited = time.monotonic() - self.since
        if self.seconds is not None and waited > self.seconds:
            return (
                f"waited more than {self.seconds:g} s in {self.what}, which ends the job. Another "
                "rank is slow, has stopped or is in another collective. RUDA_NP_COLLECTIVE_TIMEOUT "
                "sets the limit in seconds, and RUDA_NP_DEBUG_COLLECTIVES=1 finds mismatches"
            )
        if self.ledger and may_call_mpi and waited > _PATROL_SECONDS:
            count = self.ledger.count_of_exited_neighbour()
            if count is not None and count < self.number:
                return (
                    f"waits in {self.what}, but rank {self.ledger.previous_rank} of its group has "
                    "exited without joining it, which ends the job"
                )
        return None


def _patrol_waits() -> None:
    from mpi4py import MPI

    while True:
        time.sleep(_PATROL_SECONDS)
        for wait in tuple(_waits):
            if complaint := wait.complaint(may_call_mpi=MPI.Query_thread() == MPI.THREAD_MULTIPLE):
                abort_job(f"ruda_np: rank {MPI.COMM_WORLD.Get_rank()} {complaint}\n")


def _say_farewell(process: int) -> None:
    from mpi4py import MPI

    if os.getpid() != process or MPI.Is_finalized():
        return
    requests = [ledger.send_count() for ledger in _ledgers]
    # Taking the neighbours' counts too leaves MPI no stray message to warn of.
    deadline = time.monotonic() + _FAREWELL_SECONDS
    while time.monotonic() < deadline:
        counts = [ledger.count_of_exited_neighbour() for ledger in _ledgers]
        if MPI.Request.Testall(requests) and None not in counts:
            return
        time.sleep(0.002)


_ledgers: list[Ledger] = []
_waits: set[Watchdog] = set()
_patrol = threading.Thread(target=_patrol_waits, name="ruda_np watchdog", daemon=True)
