"""What MPI holds for a group of ranks, and giving it back once no rank can use it.

MPICH has room for about 2,000 communicators. Freeing one is a collective, but each rank's garbage
collector drops a group at a time of its own. So a rank only notes what it has dropped. The notes
are compared whenever ranks meet to make a new group, and what all its ranks have dropped is freed.
"""

import gc
import itertools
import uuid
import weakref
from collections import Counter
from typing import Any

import numpy as np

from ruda_np.backend import get_backend
from ruda_np.backend.transport import MpiTransport, Transport
from ruda_np.comm.faults import CommunicationError
from ruda_np.comm.watchdog import CollectiveLog, prepare_roll_call

_GROUPS_BETWEEN_COLLECTIONS = 64

_dropped: dict[str, "Channels"] = {}
_in_use: set[str] = set()
_fewest_in_use = 0
"""Since the last garbage collection that this module asked for."""


class Channels:
    """Duplicates of an mpi4py communicator, which last as long as `owner` does on any rank."""

    def __init__(self, owner: object, mpi_comm: Any) -> None:
        self._duplicates: dict[str, Any] = {}
        self._original = mpi_comm
        self.name = free_dropped(MpiTransport(mpi_comm, get_backend("portable")))
        try:
            self.host = MpiTransport(self.duplicate("data"), get_backend("portable"))
            self._original = self.host.mpi_comm
            # Apart, so that MPI cannot pair a vote with the data of a rank that is out of step.
            self.votes = MpiTransport(self.duplicate("votes"), self.host.backend)
        except CommunicationError:
            self._free_duplicates()
            raise
        self.log = CollectiveLog(self.host.mpi_comm)
        prepare_roll_call(self.host.mpi_comm)
        self.transports: dict[str, Transport] = {}
        _in_use.add(self.name)
        weakref.finalize(owner, self._drop).atexit = False

    def duplicate(self, purpose: str) -> Any:
        """An mpi4py communicator for that purpose alone. The first call is a collective."""
        if purpose not in self._duplicates:
            self._duplicates[purpose] = new_mpi_comm(self._original.Dup)
        return self._duplicates[purpose]

    def _drop(self) -> None:
        _in_use.remove(self.name)
        _dropped[self.name] = self

    def _free(self) -> None:
        for transport in self.transports.values():
            if close := getattr(transport, "close", None):
                close()
        self.log.close()
        self._free_duplicates()

    def _free_duplicates(self) -> None:
        for mpi_comm in self._duplicates.values():
            mpi_comm.Free()


def new_mpi_comm(make: Any, *arguments: int) -> Any:
    from mpi4py import MPI

    try:
        return make(*arguments)
    except MPI.Exception as error:
        raise CommunicationError(
            f"MPI cannot make another communicator, with {len(_in_use) + len(_dropped)} groups "
            "open on this rank. A group is freed only when all its ranks have let go of it, so "
            f"keep fewer Communicators and Meshes, or reuse them. MPI says: {error}"
        ) from None


def free_dropped(host: MpiTransport) -> str:
    """Free the groups whose ranks are all here and have all dropped them. All ranks call this.

    The result is a new name, the same on all of them.
    """
    _collect_cycles()
    # Taken out, so that another thread cannot offer them to other ranks meanwhile.
    offered = {name: found for name in list(_dropped) if (found := _dropped.pop(name, None))}
    texts = gather_texts(host, " ".join([uuid.uuid4().hex, *offered]))
    counts = Counter(itertools.chain.from_iterable(text.split() for text in texts))
    for name, channels in sorted(offered.items()):  # in one order on all ranks
        if counts[name] == channels.host.size:
            channels._free()
        else:
            _dropped[name] = channels
    return texts[0].split()[0]


def _collect_cycles() -> None:
    """A mesh and its groups refer to each other, and Python may leave such garbage for long."""
    global _fewest_in_use
    _fewest_in_use = min(_fewest_in_use, len(_in_use))
    if len(_in_use) >= _fewest_in_use + _GROUPS_BETWEEN_COLLECTIONS:
        gc.collect()
        _fewest_in_use = len(_in_use)


def gather_texts(host: MpiTransport, text: str) -> list[str]:
    encoded = np.frombuffer(text.encode(), np.uint8)
    lengths = np.full(host.size, encoded.size, np.int64)
    host.start_all_gather(lengths)()
    rows = np.zeros((host.size, lengths.max()), np.uint8)
    rows[host.rank, : encoded.size] = encoded
    host.start_all_gather(rows.reshape(-1))()
    return [row[:length].tobytes().decode() for row, length in zip(rows, lengths, strict=True)]
