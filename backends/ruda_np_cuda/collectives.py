"""Collectives on device arrays: by NCCL, by a CUDA-aware MPI, or through pinned host memory."""

import ctypes
import functools
import importlib
import os
import socket
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from ruda_np.backend import Array, Backend, BackendError, DType, HostArray
from ruda_np.backend.transport import MpiTransport, Reduction, StagedTransport, Transport, Wait

CHOICE_VARIABLE = "RUDA_NP_CUDA_TRANSPORT"
_TRANSPORTS = ("nccl", "mpi", "staged")  # in order of preference
_NCCL_ID_BYTES = 128

# Destroying one is a collective, which the garbage collector would start on each rank at a time of
# its own. So they last until `close`, or as long as the process.
_nccl_communicators: list[Any] = []


def choose_transport(backend: Backend, host: MpiTransport) -> Transport:
    """The best transport that every rank has and allows. All ranks call this together."""
    choice = os.environ.get(CHOICE_VARIABLE, "")
    nccl = load_nccl() if choice in ("", "nccl") else None
    usable = {"nccl": nccl is not None, "mpi": mpi_reads_device_memory(), "staged": True}
    offer = [usable[name] and choice in ("", name) for name in _TRANSPORTS]

    table = np.zeros((host.size, len(offer) + 2), np.int64)
    place = (socket.gethostname(), cupy.cuda.Device().pci_bus_id)
    table[host.rank] = [*offer, *(zlib.crc32(text.encode()) for text in place)]
    host.all_reduce(table.reshape(-1), "sum")
    by_nccl, by_mpi, by_staging = (column.all() for column in table.T[: len(offer)])
    gpus_are_distinct = len(np.unique(table[:, len(offer) :], axis=0)) == host.size

    if by_nccl and gpus_are_distinct:  # NCCL refuses two ranks on one GPU
        return NcclTransport(nccl, host)
    if by_mpi:
        return MpiTransport(host.mpi_comm, backend)
    if by_staging:
        return PinnedTransport(backend, host)
    raise BackendError(
        f"{CHOICE_VARIABLE} is {choice!r} here, and not every rank can use it. It takes nccl "
        "(NCCL installed, and a GPU for each rank), mpi (a CUDA-aware MPI) or staged; unset it "
        "to use the best one that works"
    )


def mpi_reads_device_memory() -> bool:
    """Open MPI and MPICH answer this through an extension. One that cannot answer counts as no."""
    from mpi4py import MPI

    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def load_nccl() -> Any:
    """CuPy's binding, or None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuPy warns of a missing NCCL, which is optional here
        nccl = importlib.import_module("cupy.cuda.nccl")
    return nccl if nccl.available else None


class CollectiveStream:
    """The stream on which NCCL runs, beside the one that computes. Events order the two.

    All communicators share it, so their collectives run in program order on every rank, which
    NCCL needs to be free of deadlock.
    """

    def __init__(self) -> None:
        # An ordinary stream would take turns with the default one. The priority lets NCCL's few
        # blocks start before the rest of a large kernel's.
        self._stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._in_flight: deque[tuple[Any, list[Array]]] = deque()
        self.latest_end: Any = None

    def start(self, queue: Callable[[int], None], *arrays: Array) -> Wait:
        """Call `queue` with the stream's handle, for a collective that follows all work so far.

        CuPy's pool would hand a freed array to the very next kernel. So the arrays are held until
        the compute stream has been told to wait or, if it never is, until the collective has ended.
        """
        while self._in_flight and self._in_flight[0][0].done:
            self._in_flight.popleft()
        compute, held = cupy.cuda.get_current_stream(), list(arrays)
        self._stream.wait_event(_mark(compute))
        queue(self._stream.ptr)
        self.latest_end = end = _mark(self._stream)
        self._in_flight.append((end, held))

        def wait() -> None:
            compute.wait_event(end)
            if (current := cupy.cuda.get_current_stream()).ptr != compute.ptr:
                current.wait_event(end)
            held.clear()

        return wait


@functools.cache
def collective_stream() -> CollectiveStream:
    return CollectiveStream()


def _mark(stream: Any) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    return event


class NcclTransport(Transport):
    """Only queues collectives. It is the compute stream that waits for them, never the host."""

    def __init__(self, nccl: Any, host: MpiTransport) -> None:
        self._nccl, self._rank, self._size = nccl, host.rank, host.size
        identifier = np.zeros(_NCCL_ID_BYTES, np.uint8)
        if host.rank == 0:
            identifier[:] = np.frombuffer(nccl.get_unique_id(), np.uint8)
        host.broadcast(identifier, 0)
        self._comm = nccl.NcclCommunicator(host.size, identifier.tobytes(), host.rank)
        _nccl_communicators.append(self._comm)
        self._stream = collective_stream()

    def start_all_gather(self, buffer: Array) -> Wait:
        block, pointer = buffer.nbytes // self._size, buffer.data.ptr
        arguments = (pointer + self._rank * block, pointer, block, self._nccl.NCCL_UINT8)
        return self._stream.start(functools.partial(self._comm.allGather, *arguments), buffer)

    def all_reduce(self, buffer: Array, op: Reduction) -> None:
        wide = self._reducible(buffer)
        operation = getattr(self._nccl, f"NCCL_{op.upper()}")
        arguments = (wide.data.ptr, wide.data.ptr, wide.size, self._type(wide), operation)
        self._stream.start(functools.partial(self._comm.allReduce, *arguments), wide)()
        if wide is not buffer:
            buffer[...] = wide

    def reduce_scatter(self, blocks: Array, out: Array) -> None:
        self.start_reduce_scatter(blocks, out)()

    def start_reduce_scatter(self, blocks: Array, out: Array) -> Wait:
        blocks, wide = self._reducible(blocks), self._reducible(out)
        arguments = (blocks.data.ptr, wide.data.ptr, out.size, self._type(wide))
        queue = functools.partial(self._comm.reduceScatter, *arguments, self._nccl.NCCL_SUM)
        wait = self._stream.start(queue, blocks, wide)

        def finish() -> None:
            wait()
            if wide is not out:
                out[...] = wide

        return finish

    def all_to_all(
        self, send: Array, send_counts: Sequence[int], out: Array, receive_counts: Sequence[int]
    ) -> None:
        def queue(stream: int) -> None:
            with self._group():
                for transfer, array, counts in (
                    (self._comm.send, send, send_counts),
                    (self._comm.recv, out, receive_counts),
                ):
                    pointer = array.data.ptr
                    for peer, count in enumerate(counts):
                        if length := int(count) * array.itemsize:
                            transfer(pointer, length, self._nccl.NCCL_UINT8, peer, stream)
                            pointer += length

        self._stream.start(queue, send, out)()

    def broadcast(self, buffer: Array, root: int) -> None:
        arguments = (buffer.data.ptr, buffer.data.ptr, buffer.nbytes, self._nccl.NCCL_UINT8, root)
        self._stream.start(functools.partial(self._comm.broadcast, *arguments), buffer)()

    def end_test(self) -> Callable[[], bool]:
        gpu, event = cupy.cuda.Device(), self._stream.latest_end

        def has_ended() -> bool:
            try:
                gpu.use()  # or the asking thread would make a context on device 0
            except RuntimeError:  # the GPU has failed, and the next op raises that
                return True
            return event.done

        return has_ended

    def close(self) -> None:
        if self._stream.latest_end is not None:
            self._stream.latest_end.synchronize()
        self._comm.destroy()
        _nccl_communicators.remove(self._comm)

    @contextmanager
    def _group(self) -> Iterator[None]:
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()

    def _type(self, array: Array) -> int:
        return getattr(self._nccl, f"NCCL_{array.dtype.name.upper()}")

    @staticmethod
    def _reducible(array: Array) -> Array:
        """NCCL has no 16-bit integers."""
        return array.astype(np.int32) if array.itemsize == 2 else array


class PinnedTransport(StagedTransport):
    """Stages through page-locked memory, which the GPU copies to and from directly."""

    def host_buffer(self, size: int, dtype: DType) -> HostArray:
        memory = cupy.cuda.alloc_pinned_memory(max(1, size * dtype.itemsize))
        return np.frombuffer(memory, np.uint8, size * dtype.itemsize).view(dtype)

    def download(self, array: Array) -> HostArray:
        return array.get(out=self.host_buffer(array.size, array.dtype))

    def upload(self, staged: HostArray, out: Array) -> None:
        out.set(staged)
        # The copy is asynchronous, and the buffer goes back to CuPy's pool on return.
        cupy.cuda.get_current_stream().synchronize()
