"""ProcessGroup: how a collective is counted, compared, watched and handed to a transport."""

import functools
import math
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ruda_np.backend import Array, Backend, DType, Shape, backend_of
from ruda_np.backend.transport import Transport, Wait, transport_for
from ruda_np.comm import faults
from ruda_np.comm.channels import Channels, gather_texts
from ruda_np.comm.watchdog import Watchdog
from ruda_np.common.checks import kind_of

if TYPE_CHECKING:
    from ruda_np.comm.mesh import Mesh


@dataclass
class Traffic:
    """What a communicator has carried, by collective. A group of one counts nothing."""

    calls: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    """The size of each call's whole buffer: gathered, before it is scattered, or sent."""

    def clear(self) -> None:
        self.calls.clear()
        self.bytes.clear()


class Collective(NamedTuple):
    """What all ranks must agree on about one collective."""

    name: str
    dtype: DType | None = None
    shape: Shape | None = None
    option: object = None

    def __str__(self) -> str:
        option = "" if self.option is None else f"({self.option})"
        dtype = "" if self.dtype is None else f" of {self.dtype}"
        return f"{self.name}{option}{dtype}{'' if self.shape is None else list(self.shape)}"


class ProcessGroup:
    """What `Communicator` builds its collectives on."""

    rank: int
    size: int
    traffic: Traffic
    time_limit: float | None
    """The seconds that a collective may wait before it aborts the job; None for no limit."""

    debug: bool
    """Whether to check that the ranks agree on each collective. Set it on all or on none."""

    def __init__(self, mpi_comm: Any = None) -> None:
        if mpi_comm is not None:
            _require_mpi_communicator(mpi_comm)
            faults.abort_on_uncaught_errors()
        self.rank = 0 if mpi_comm is None else mpi_comm.Get_rank()
        self.size = 1 if mpi_comm is None else mpi_comm.Get_size()
        self.traffic = Traffic()
        self.time_limit = _time_limit_from_environment()
        self.debug = os.environ.get("RUDA_NP_DEBUG_COLLECTIVES", "0") not in ("", "0")
        self._mesh: Mesh | None = None
        self._schedule: Any = None
        """FSDP's. In a table of its own it would keep the group from ever being freed."""
        if self.size > 1:
            with Watchdog("the construction of a Communicator", self.time_limit):
                self._channels = channels = Channels(self, mpi_comm)
            self._host, self._votes, self._log = channels.host, channels.votes, channels.log

    @functools.cached_property  # made late, so that a group of one can still be pickled
    def _watchers(self) -> "weakref.WeakValueDictionary[int, Any]":
        """Schedules, whose `before_collective` is given this group before each of its own."""
        return weakref.WeakValueDictionary()

    def _vote(self, *choices: int) -> list[int]:
        """The ranks' lowest of each choice. It is counted apart from the all-reduces of data."""
        buffer = np.array(choices, np.int64)
        with self._issue(Collective("vote", option="on fully_shard's next block"), buffer.nbytes):
            self._votes.all_reduce(buffer, "min")
        return buffer.tolist()

    def _gather(self, call: Collective, backend: Backend, array: Array) -> Array:
        rows = backend.empty((self.size, *array.shape), array.dtype)
        rows[self.rank] = array
        self._start_gather(call, [rows])()
        return rows

    def _start_all_gather(self, parts: Sequence[Array]) -> Wait:
        """One all-gather, whose buffer is in several parts."""
        first, *others = parts
        call = Collective("all_gather", first.dtype, first.shape[1:], _other_parts(others))
        return self._start_gather(call, parts)

    def _start_gather(self, call: Collective, parts: Sequence[Array]) -> Wait:
        if self.size == 1:
            return lambda: None
        watchdog = self._issue(call, sum(rows.nbytes for rows in parts))
        with watchdog:
            transport = self._transport(backend_of(parts[0]))
            finishes = [transport.start_all_gather(rows.reshape(-1)) for rows in parts]
        watchdog.watch_queued(transport.end_test())

        def wait() -> None:
            with watchdog:
                for finish in finishes:
                    finish()

        return wait

    def _start_reduce_scatter(
        self, backend: Backend, parts: Sequence[Array]
    ) -> Callable[[], list[Array]]:
        """One reduce-scatter, whose buffer is in several parts. The result gives the shares."""
        first, *others = parts
        call = Collective("reduce_scatter", first.dtype, first.shape, _other_parts(others))
        wides = [backend.contiguous(backend.widen(part)) for part in parts]
        shares = [backend.empty((len(x) // self.size, *x.shape[1:]), x.dtype) for x in wides]
        dtypes = [part.dtype for part in parts]
        with self._issue_on_transport(
            call, sum(wide.nbytes for wide in wides), backend
        ) as transport:
            # A transport that inherits nothing gets the protocol's default.
            start = getattr(type(transport), "start_reduce_scatter", Transport.start_reduce_scatter)
            waits = [
                start(transport, wide.reshape(-1), share.reshape(-1))
                for wide, share in zip(wides, shares, strict=True)
            ]

        watchdog = Watchdog(call, self.time_limit, self._log)

        def finish() -> list[Array]:
            with watchdog:
                for wait in waits:
                    wait()
            return [backend.cast(*pair) for pair in zip(shares, dtypes, strict=True)]

        return finish

    def _swap_rows(self, backend: Backend, rows: Array) -> list[Array]:
        """An all-to-all of a C-ordered [size, n] on the host. This rank's own row is not copied."""
        others = [rank for rank in range(self.size) if rank != self.rank]
        found = {rank: backend.empty(rows.shape[1:], rows.dtype) for rank in others}
        with self._issue(Collective("all_to_all", rows.dtype, rows.shape), rows.nbytes):
            self._host._exchange({rank: rows[rank] for rank in others}, found)
        return [found.get(rank, rows[rank]) for rank in range(self.size)]

    @contextmanager
    def _issue_on_transport(
        self, call: Collective, size_in_bytes: int, backend: Backend
    ) -> Iterator[Transport]:
        """Issue a collective, which the block hands to that backend's transport."""
        watchdog = self._issue(call, size_in_bytes)
        with watchdog:
            transport = self._transport(backend)
            yield transport
        watchdog.watch_queued(transport.end_test())

    def _issue(self, call: Collective, size_in_bytes: int) -> Watchdog:
        """Count and check a collective, which then runs under the returned watchdog."""
        for watcher in list(self._watchers.values()):
            watcher.before_collective(self)
        self.traffic.calls[call.name] += 1
        self.traffic.bytes[call.name] += size_in_bytes
        # The debug check reports a mismatch itself, by an error that can be caught.
        self._log.record(None if self.debug else call)
        watchdog = Watchdog(call, self.time_limit, self._log)
        if self.debug:
            with watchdog:
                calls = self._gather_texts(str(call))
            if len(set(calls)) > 1:
                found = "; ".join(f"rank {calls.index(c)} issued {c}" for c in dict.fromkeys(calls))
                raise faults.CommunicationError(f"the ranks issued different collectives: {found}")
        return watchdog

    def _transport(self, backend: Backend) -> Transport:
        transports = self._channels.transports
        if backend.name not in transports:
            transports[backend.name] = transport_for(backend, self._host)
        return transports[backend.name]

    def _gather_texts(self, text: str) -> list[str]:
        return gather_texts(self._host, text)


def _other_parts(parts: Sequence[Array]) -> str | None:
    return f"with parts of {[part.nbytes for part in parts]} bytes" if parts else None


def _require_mpi_communicator(mpi_comm: Any) -> None:
    if not hasattr(mpi_comm, "Dup"):
        found = f"a {kind_of(mpi_comm)}"
    elif not mpi_comm:
        found = "COMM_NULL, so this rank is in no such group"
    elif mpi_comm.Is_inter():
        found = "an intercommunicator"
    else:
        return
    raise ValueError(
        f"Communicator: mpi_comm is {found}, expected an mpi4py communicator of one group; "
        "dist.world() gives all the ranks of the job"
    )


def _time_limit_from_environment() -> float | None:
    text = os.environ.get("RUDA_NP_COLLECTIVE_TIMEOUT") or "1800"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(
            f"RUDA_NP_COLLECTIVE_TIMEOUT is {text!r}, expected seconds, or 0 for no limit"
        )
    return seconds or None
