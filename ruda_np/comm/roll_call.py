"""Finding out which ranks and hosts no longer answer, once a collective has waited too long."""

import atexit
import itertools
import json
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from ruda_np.comm import reaper

_POLL_SECONDS = 0.25
_HURRIED_POLL_SECONDS = 0.01
_ANSWER_SECONDS = 2.0
_DEFERENCE_SECONDS = 1.5
_NAME_BYTES = 255
_MAX_LISTED = 8
_MAX_RANKS_ALL_NEIGHBOURS = 32


class RollCall:
    """A rank that starts it, or hears of it, tells its neighbours what it is waiting in.

    They pass that on, so each rank learns which ranks are lost, and which neighbours cannot reach
    it though they reach others. A thread listens, since the main one may be computing. All ranks of
    the job construct it together.
    """

    def __init__(self, mpi_comm: Any, current_wait: Callable[[], str | None]) -> None:
        from mpi4py import MPI

        self._mpi: Any = MPI
        self._mpi_comm, self._current_wait = mpi_comm.Dup(), current_wait
        self._rank, size = mpi_comm.Get_rank(), mpi_comm.Get_size()
        names = np.full(size, os.fsencode(socket.gethostname()), f"S{_NAME_BYTES}")
        self._mpi_comm.Allgather(MPI.IN_PLACE, names.view(np.uint8))
        self._hosts = [os.fsdecode(name) for name in names]
        self._neighbours = _neighbours(self._rank, size)
        self._connect()
        self._unheard = set(self._neighbours)
        self._sends: list[Any] = []
        self._last_look = time.monotonic()
        self._waits: dict[int, str | None] = {self._rank: None}
        """Of the ranks that have answered."""
        self._own_cause: str | None = None
        self._heard_cause: str | None = None
        self._since: float | None = None
        self._stopped = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="ruda_np roll", daemon=True)
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._listener.start()
        # A script's own MPI_Finalize starts by deleting this attribute. mpi4py's comes after exit.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=self._stop), None)
        atexit.register(self._stop)

    def start(self, cause: str) -> None:
        self._own_cause = self._own_cause or cause
        self._since = self._since or time.monotonic()

    def verdict(self) -> str | None:
        """What to say as this rank ends the job, once it is time to. It makes no MPI call."""
        if self._since is None:
            return None
        cause, waits = self._own_cause or self._heard_cause, self._waits.copy()
        silent = [rank for rank in range(len(self._hosts)) if rank not in waits]
        silent = silent or sorted(self._unheard.copy())
        patience = _ANSWER_SECONDS + _POLL_SECONDS * len(self._hosts).bit_length()
        if not silent:
            patience = patience if len(set(self._hosts)) > 1 else 0
            # Those speak first who miss an answer, and then those who have waited too long.
            patience += _DEFERENCE_SECONDS * (1 if self._own_cause else 2)
        if time.monotonic() - self._since < patience:
            return None
        return f"{cause}. {self._describe_silence(silent) if silent else self._describe(waits)}"

    def _describe_silence(self, silent: list[int]) -> str:
        own = f"Rank {self._rank} on {self._hosts[self._rank]}"
        if time.monotonic() - self._last_look > _ANSWER_SECONDS:
            return f"{own} can hear no answers: MPI blocks, as it may in a send to a rank that left"
        hosts = {self._hosts[rank] for rank in silent}
        answering = {host for rank, host in enumerate(self._hosts) if rank not in silent}
        guess = "A host is down, or a link is cut"
        if hosts <= answering:
            guess = "Other ranks there do answer, so a process is frozen or gone"
        elif len(answering) == 1:
            guess += ", perhaps this host's own"
        return f"{own} gets no answer from {self._name(silent)}. {guess}"

    def _describe(self, waits: dict[int, str | None]) -> str:
        groups = defaultdict(list)
        for rank, wait in sorted(waits.items()):
            groups[wait].append(rank)
        heard = f"All ranks answer rank {self._rank}"
        if late := groups.get(None):
            return f"{heard}. Slow or stuck outside any collective: {self._name(late)}"
        places = [f"{self._name(ranks)} in {wait}" for wait, ranks in groups.items()]
        return (
            f"{heard}, and wait: {_listed(places, '; ')}. "
            "RUDA_NP_DEBUG_COLLECTIVES=1 finds mismatches"
        )

    def _name(self, ranks: list[int]) -> str:
        """As in "ranks 2-3 on node1, rank 7 on node3"."""
        groups = defaultdict(list)
        for rank in ranks:
            groups[self._hosts[rank]].append(rank)
        return _listed([f"{_numbered(ranks)} on {host}" for host, ranks in groups.items()])

    def _connect(self) -> None:
        """In MPICH, a first send to a host that is lost would block all of the rank's threads."""
        requests = [self._mpi_comm.Irecv(bytearray(), rank) for rank in self._neighbours]
        requests += [self._mpi_comm.Isend(b"", rank) for rank in self._neighbours]
        self._mpi.Request.Waitall(requests)

    def _listen(self) -> None:
        passed_on: set[int] = set()
        while not self._stopped.wait(_HURRIED_POLL_SECONDS if self._since else _POLL_SECONDS):
            with suppress(self._mpi.Exception):  # a broken connection
                self._receive()
            self._last_look = time.monotonic()
            if not (cause := self._own_cause or self._heard_cause):
                continue
            if not passed_on:
                self._join()
            if news := [item for item in self._waits.items() if item[0] not in passed_on]:
                passed_on = set(self._waits)
                self._send(json.dumps([cause, news]).encode())

    def _join(self) -> None:
        self._since = self._since or time.monotonic()
        self._waits[self._rank] = self._current_wait()
        if len(set(self._hosts)) > 1:
            reaper.end_launcher_after_exit()

    def _receive(self) -> None:
        status = self._mpi.Status()
        # A probe that fails may still have fetched a message from the network.
        while self._mpi_comm.Iprobe(status=status) or self._mpi_comm.Iprobe(status=status):
            message = bytearray(status.Get_count())
            self._mpi_comm.Recv(message, status.Get_source())
            self._heard_cause, news = json.loads(message)
            self._waits.update(news)
            self._unheard.discard(status.Get_source())

    def _send(self, message: bytes) -> None:
        for rank in self._neighbours:
            with suppress(self._mpi.Exception):
                self._sends.append(self._mpi_comm.Isend(message, rank))

    def _stop(self, *_: object) -> None:
        self._stopped.set()
        if self._listener.is_alive():
            self._listener.join()


def _neighbours(rank: int, size: int) -> list[int]:
    """In a large job, the ranks a power of two away, which spares connections."""
    distances = [2**power for power in range((size - 1).bit_length())]
    if size <= _MAX_RANKS_ALL_NEIGHBOURS:
        distances = list(range(1, size))
    return sorted({(rank + sign * distance) % size for distance in distances for sign in (1, -1)})


def _numbered(ranks: list[int]) -> str:
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    ]
    numbers = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {_listed(numbers, ',')}"


def _listed(items: Iterable[str], separator: str = ", ") -> str:
    items = list(items)
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return separator.join(items[:_MAX_LISTED]) + more
