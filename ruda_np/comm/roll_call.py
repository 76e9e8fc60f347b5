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
_ANSWER_SECONDS = 2.5
_ANSWER_SECONDS_A_RANK = 0.01
_DEFERENCE_SECONDS = 1.5
_NAME_BYTES = 255
_MAX_LISTED = 8


class RollCall:
    """A rank that starts it, or hears of it, tells every other one what it is waiting in.

    So each learns which ranks cannot reach it, even if others can. A thread listens, since the main
    one may be computing. All ranks of the job construct it together.
    """

    def __init__(self, mpi_comm: Any, current_wait: Callable[[], str | None]) -> None:
        from mpi4py import MPI

        self._mpi: Any = MPI
        self._mpi_comm, self._current_wait = mpi_comm.Dup(), current_wait
        self._rank, size = mpi_comm.Get_rank(), mpi_comm.Get_size()
        names = np.full(size, os.fsencode(socket.gethostname()), f"S{_NAME_BYTES}")
        self._mpi_comm.Allgather(MPI.IN_PLACE, names.view(np.uint8))
        self._hosts = [os.fsdecode(name) for name in names]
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
        patience = _ANSWER_SECONDS + _ANSWER_SECONDS_A_RANK * len(self._hosts)
        if not silent:
            patience = patience if len(set(self._hosts)) > 1 else 0
            # Those speak first who miss an answer, and then those who have waited too long.
            patience += _DEFERENCE_SECONDS * (1 if self._own_cause else 2)
        if time.monotonic() - self._since < patience:
            return None
        return f"{cause}. {self._describe_silence(silent) if silent else self._describe(waits)}"

    def _describe_silence(self, silent: list[int]) -> str:
        hosts = {self._hosts[rank] for rank in silent}
        answering = {host for rank, host in enumerate(self._hosts) if rank not in silent}
        guess = "A host is down, or a link is cut"
        if hosts <= answering:
            guess = "Other ranks there do answer, so a process is frozen or gone"
        elif len(answering) == 1:
            guess += ", perhaps this host's own"
        own = f"Rank {self._rank} on {self._hosts[self._rank]}"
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

    def _listen(self) -> None:
        has_answered = False
        while not self._stopped.wait(_HURRIED_POLL_SECONDS if self._since else _POLL_SECONDS):
            # A new connection takes MPI several calls. A broken one may raise.
            for _ in range(4):
                with suppress(self._mpi.Exception):
                    self._receive()
            if not has_answered and (cause := self._own_cause or self._heard_cause):
                self._answer(cause)
                has_answered = True

    def _receive(self) -> None:
        status = self._mpi.Status()
        while self._mpi_comm.Iprobe(status=status):
            message = bytearray(status.Get_count())
            self._mpi_comm.Recv(message, status.Get_source())
            self._heard_cause, self._waits[status.Get_source()] = json.loads(message)

    def _answer(self, cause: str) -> None:
        wait = self._waits[self._rank] = self._current_wait()
        self._since = self._since or time.monotonic()
        # A send to a host that is gone may never return, and must not hold up the others.
        message = json.dumps([cause, wait]).encode()
        for rank in set(range(len(self._hosts))) - {self._rank}:
            threading.Thread(target=self._send, args=(message, rank), daemon=True).start()
        if len(set(self._hosts)) > 1:
            reaper.end_launcher_after_exit()

    def _send(self, message: bytes, rank: int) -> None:
        with suppress(self._mpi.Exception):
            request = self._mpi_comm.Isend(message, rank)
            while not self._stopped.wait(_POLL_SECONDS) and not request.Test():
                pass

    def _stop(self, *_: object) -> None:
        self._stopped.set()
        if self._listener.is_alive():
            self._listener.join()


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
