"""How a backend's arrays travel between ranks: by MPI, through the host, or its own way.

A backend may define `make_transport(host: MpiTransport) -> Transport`. All ranks of a communicator
call it together, once. Without it, device arrays are staged through host memory. If the
transport has a `close()`, all ranks call that together when the communicator is freed.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from ruda_np.backend.dtypes import DType
from ruda_np.backend.progress import kept_moving
from ruda_np.backend.protocol import Array, Backend, HostArray
from ruda_np.common.launcher import local_rank as local_rank

Reduction: TypeAlias = Literal["sum", "max", "min"]
Wait: TypeAlias = Callable[[], None]


class Transport(Protocol):
    """Collectives on flat, contiguous arrays. Reductions get no half precision and no booleans."""

    def start_all_gather(self, buffer: Array) -> Wait:
        """Start to fill the other ranks' equal blocks of `buffer`. Calling the result finishes."""

    def all_reduce(self, buffer: Array, op: Reduction) -> None:
        """Reduce in place, with the same result on every rank."""

    def reduce_scatter(self, blocks: Array, out: Array) -> None:
        """Write to `out` the sum over ranks of this rank's equal block of `blocks`."""

    def start_reduce_scatter(self, blocks: Array, out: Array) -> Wait:
        """Leave both arrays alone until the result has been called. By default, it ends at once."""
        self.reduce_scatter(blocks, out)
        return lambda: None

    def all_to_all(
        self, send: Array, send_counts: Sequence[int], out: Array, receive_counts: Sequence[int]
    ) -> None:
        """Send consecutive segments of `send` to the ranks in order, and fill `out` likewise."""

    def broadcast(self, buffer: Array, root: int) -> None:
        """Overwrite `buffer` with the root's."""

    def end_test(self) -> Callable[[], bool] | None:
        """If collectives are only queued: a test, for any thread, that the latest has ended."""
        return None


class MpiTransport(Transport):
    """Hands arrays straight to MPI, which must be able to read that backend's memory."""

    piece_bytes = 2**30
    """Longer messages go in pieces, because many MPI libraries count in 32 bits."""

    _overlaps = False
    """Whether what has been started goes on while the caller computes."""

    def __init__(self, mpi_comm: Any, backend: Backend) -> None:
        from mpi4py import MPI

        self._mpi: Any = MPI
        self.mpi_comm = mpi_comm
        self.backend = backend
        self.rank: int = mpi_comm.Get_rank()
        self.size: int = mpi_comm.Get_size()

    def start_all_gather(self, buffer: Array) -> Wait:
        self.backend.synchronize()
        if buffer.nbytes <= self.piece_bytes:
            requests = [self.mpi_comm.Iallgather(self._mpi.IN_PLACE, buffer.view(np.uint8))]
        else:
            requests = [
                self.mpi_comm.Ibcast(piece, root)
                for root, block in enumerate(buffer.reshape(self.size, -1))
                for piece in self._byte_pieces(block)
            ]
        if self._overlaps:
            return kept_moving(requests)
        return lambda: self._mpi.Request.Waitall(requests)

    def all_reduce(self, buffer: Array, op: Reduction) -> None:
        self.backend.synchronize()
        for piece in self._pieces(buffer):
            self.mpi_comm.Allreduce(self._mpi.IN_PLACE, piece, getattr(self._mpi, op.upper()))

    def reduce_scatter(self, blocks: Array, out: Array) -> None:
        # A pairwise exchange moves the least data possible, adds in a fixed order, and needs no
        # scratch copy of the whole input, which MPI's own Reduce_scatter makes.
        blocks = blocks.reshape(self.size, out.size)
        received = self.backend.empty(out.shape, out.dtype) if self.size > 2 else None
        for distance in range(1, self.size):
            to, source = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            self._exchange({to: blocks[to]}, {source: out if distance == 1 else received})
            out += blocks[self.rank] if distance == 1 else received

    def start_reduce_scatter(self, blocks: Array, out: Array) -> Wait:
        """To overlap, all pairs exchange at once, into a second buffer as large as `blocks`."""
        if not self._overlaps:
            return super().start_reduce_scatter(blocks, out)
        blocks = blocks.reshape(self.size, out.size)
        sources = [(self.rank - distance) % self.size for distance in range(1, self.size)]
        received = [out, *self.backend.empty((self.size - 2, out.size), out.dtype)]
        outgoing = {to: blocks[to] for to in reversed(sources)}
        wait = kept_moving(self._post(outgoing, dict(zip(sources, received, strict=True))))

        def finish() -> None:
            wait()
            for term in (blocks[self.rank], *received[1:]):  # in `reduce_scatter`'s order
                np.add(out, term, out=out)

        return finish

    def all_to_all(
        self, send: Array, send_counts: Sequence[int], out: Array, receive_counts: Sequence[int]
    ) -> None:
        outgoing, incoming = _segments(send, send_counts), _segments(out, receive_counts)
        incoming.pop(self.rank)[...] = outgoing.pop(self.rank)
        self._exchange(outgoing, incoming)

    def broadcast(self, buffer: Array, root: int) -> None:
        self.backend.synchronize()
        for piece in self._byte_pieces(buffer):
            self.mpi_comm.Bcast(piece, root)

    @functools.cached_property
    def _spans_hosts(self) -> bool:
        """The first use is a collective."""
        name = zlib.crc32(self._mpi.Get_processor_name().encode())
        self.all_reduce(extremes := np.array([name, -name], np.int64), "max")
        return bool(extremes.sum())

    def _exchange(self, outgoing: dict[int, Array], incoming: dict[int, Array]) -> None:
        self._mpi.Request.Waitall(self._post(outgoing, incoming))

    def _post(self, outgoing: dict[int, Array], incoming: dict[int, Array]) -> list[Any]:
        self.backend.synchronize()
        return [
            start(piece, peer, tag=0)
            for start, arrays in ((self.mpi_comm.Irecv, incoming), (self.mpi_comm.Isend, outgoing))
            for peer, array in arrays.items()
            for piece in self._byte_pieces(array)
        ]

    def _pieces(self, array: Array) -> Iterator[Array]:
        step = self.piece_bytes // array.dtype.itemsize
        return (array[start : start + step] for start in range(0, array.size, step))

    def _byte_pieces(self, array: Array) -> Iterator[Array]:
        """As bytes, since MPI has no type for bfloat16."""
        return (piece.view(np.uint8) for piece in self._pieces(array))


class StagedTransport(Transport):
    """Copies device arrays to the host and back, so that MPI never sees a device pointer."""

    def __init__(self, backend: Backend, host: Transport) -> None:
        self.backend = backend
        self.host = host

    def host_buffer(self, size: int, dtype: DType) -> HostArray:
        """Uninitialised host memory to receive into."""
        return np.empty(size, dtype)

    def download(self, array: Array) -> HostArray:
        """A finished copy of the array on the host."""
        return self.backend.to_host(array)

    def upload(self, staged: HostArray, out: Array) -> None:
        out[...] = self.backend.asarray(staged)

    def start_all_gather(self, buffer: Array) -> Wait:
        staged = self.download(buffer)
        wait = self.host.start_all_gather(staged)

        def finish() -> None:
            wait()
            self.upload(staged, buffer)

        return finish

    def all_reduce(self, buffer: Array, op: Reduction) -> None:
        staged = self.download(buffer)
        self.host.all_reduce(staged, op)
        self.upload(staged, buffer)

    def reduce_scatter(self, blocks: Array, out: Array) -> None:
        staged = self.host_buffer(out.size, out.dtype)
        self.host.reduce_scatter(self.download(blocks), staged)
        self.upload(staged, out)

    def start_reduce_scatter(self, blocks: Array, out: Array) -> Wait:
        staged = self.host_buffer(out.size, out.dtype)
        wait = self.host.start_reduce_scatter(self.download(blocks), staged)

        def finish() -> None:
            wait()
            self.upload(staged, out)

        return finish

    def all_to_all(
        self, send: Array, send_counts: Sequence[int], out: Array, receive_counts: Sequence[int]
    ) -> None:
        staged = self.host_buffer(out.size, out.dtype)
        self.host.all_to_all(self.download(send), send_counts, staged, receive_counts)
        self.upload(staged, out)

    def broadcast(self, buffer: Array, root: int) -> None:
        staged = self.download(buffer)
        self.host.broadcast(staged, root)
        self.upload(staged, buffer)


def transport_for(backend: Backend, host: MpiTransport) -> Transport:
    """The transport of a backend's arrays among the ranks of `host`. All of them must call it."""
    make = getattr(backend, "make_transport", None)
    is_direct = backend.device == "cpu" and not make
    # Within one host a message is a copy by the processor, which nothing can hide.
    overlaps = host._spans_hosts
    host = MpiTransport(host.mpi_comm, backend if is_direct else host.backend)
    host._overlaps = overlaps
    if make:
        return make(host)
    return host if is_direct else StagedTransport(backend, host)


def _segments(flat: Array, counts: Sequence[int]) -> dict[int, Array]:
    edges = itertools.accumulate(counts, initial=0)
    return {rank: flat[start:stop] for rank, (start, stop) in enumerate(itertools.pairwise(edges))}
