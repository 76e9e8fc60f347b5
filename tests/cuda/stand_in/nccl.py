"""NCCL's calls on raw pointers, carried out by MPI on host memory."""

import os
import zlib

import numpy as np

from tests.cuda.stand_in import cuda, streams
from tests.cuda.stand_in.cublas import memory

available = True

NCCL_SUM, NCCL_MAX, NCCL_MIN = 0, 2, 3
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT32, NCCL_FLOAT64 = 7, 8

_DTYPES = dict(zip((0, 1, 2, 3, 4, 5, 7, 8), "bBiIlLfd", strict=True))
# NCCL does not promise to pass NaN on through a maximum or minimum.
_REDUCTIONS = {NCCL_SUM: np.add, NCCL_MAX: np.fmax, NCCL_MIN: np.fmin}

_open_groups = []


def get_unique_id():
    from mpi4py import MPI

    return np.int64(MPI.COMM_WORLD.rank).tobytes() + os.urandom(120)


def groupStart():
    _open_groups.append([])


def groupEnd():
    transfers = _open_groups.pop()
    for request, _ in transfers:
        request.Wait()
    for _, deliver in transfers:
        deliver()


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        """As in NCCL, the others find the first rank through the id, and it introduces them."""
        from mpi4py import MPI

        assert type(commId) is bytes
        assert len(commId) == 128
        world, tag = MPI.COMM_WORLD, zlib.crc32(commId) % 2**15
        first = int(np.frombuffer(commId, np.int64)[0])
        if world.rank == first:
            members = dict([(rank, first), *(world.recv(tag=tag) for _ in range(ndev - 1))])
            for member in set(members.values()) - {first}:
                world.send(members, member, tag)
        else:
            world.send((rank, world.rank), first, tag)
            members = world.recv(source=first, tag=tag)
        self._comm = world.Create_group(world.group.Incl([members[i] for i in range(ndev)]), tag)
        assert len(set(self._comm.allgather(cuda.Device().id))) == ndev, "Duplicate GPU detected"

    def destroy(self):
        self._comm.Free()

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        own, out = (memory(pointer, count, _DTYPES[datatype]) for pointer in (sendbuf, recvbuf))
        total = self._reduced(streams.read(stream, own), op)
        streams.deliver(stream, "allReduce", total, out, own)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        blocks = memory(sendbuf, recvcount * self._comm.size, _DTYPES[datatype])
        start = self._comm.rank * recvcount
        total = self._reduced(streams.read(stream, blocks), op)[start : start + recvcount]
        out = memory(recvbuf, recvcount, blocks.dtype)
        streams.deliver(stream, "reduceScatter", total, out, blocks)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        own = memory(sendbuf, count, _DTYPES[datatype])
        everyone = self._gathered(streams.read(stream, own)).reshape(-1)
        out = memory(recvbuf, everyone.size, own.dtype)
        streams.deliver(stream, "allGather", everyone, out, own)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        assert sendbuff == recvbuff
        out = memory(recvbuff, count, _DTYPES[datatype])
        self._comm.Bcast(values := streams.read(stream, out), root)
        streams.deliver(stream, "broadcast", values, out)

    def send(self, sendbuf, count, datatype, peer, stream):
        values = streams.read(stream, memory(sendbuf, count, _DTYPES[datatype]))
        _open_groups[-1].append((self._comm.Isend(values, peer), lambda: None))

    def recv(self, recvbuf, count, datatype, peer, stream):
        out = memory(recvbuf, count, _DTYPES[datatype])
        request = self._comm.Irecv(values := np.empty_like(out), peer)
        _open_groups[-1].append((request, lambda: streams.deliver(stream, "recv", values, out)))

    def _gathered(self, own):
        everyone = np.empty((self._comm.size, own.size), own.dtype)
        self._comm.Allgather(own, everyone)
        return everyone

    def _reduced(self, own, op):
        with np.errstate(all="ignore"):
            return _REDUCTIONS[op].reduce(self._gathered(own), dtype=own.dtype)
