"""The communicator's collectives, against values worked out on each rank."""

import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np.backend import ReferenceBackend
from ruda_np.backend.transport import MpiTransport, StagedTransport
from tests.distributed.harness import Checks

CHECKS = Checks()
equal = np.testing.assert_array_equal


@CHECKS.add
def arrays_of_every_dtype(comm):
    for dtype in ("float64", "float32", "float16", rn.bfloat16, "int64", "uint8"):

        def own(rank, dtype=dtype):
            return (np.arange(comm.size * 3).reshape(3, comm.size).T % 5 + rank).astype(dtype)

        everyone = np.stack([own(rank).astype("float64") for rank in range(comm.size)])
        given = own(comm.rank)
        for found, expected in [
            (comm.all_reduce(given), everyone.sum(0)),
            (comm.all_reduce(rn.Tensor(given), "max"), everyone.max(0)),
            (comm.all_reduce(given, "min"), everyone.min(0)),
            (comm.all_gather(given), np.concatenate(everyone)),
            (comm.reduce_scatter(given), everyone.sum(0)[comm.rank][None]),
            (comm.broadcast(given, comm.size - 1), everyone[-1]),
        ]:
            assert (found.dtype, found.shape) == (given.dtype, expected.shape)
            assert not np.shares_memory(found, given)
            equal(found.astype("float64"), expected)
        equal(given, own(comm.rank))


@CHECKS.add
def uneven_exchange(comm):
    def message(source, to):
        return np.full((2 * source + to) % 7, 10.0 * source + to)

    outgoing = [message(comm.rank, to) for to in range(comm.size)]
    incoming = [message(source, comm.rank) for source in range(comm.size)]
    counts = [list(map(len, messages)) for messages in (outgoing, incoming)]
    equal(comm.all_to_all(np.concatenate(outgoing), *counts), np.concatenate(incoming))


@CHECKS.add
def long_messages_go_in_pieces(comm):
    with mock.patch.object(MpiTransport, "piece_bytes", 16):
        arrays_of_every_dtype(comm)
        uneven_exchange(comm)


@CHECKS.add
def a_backend_can_bring_its_own_transport(comm):
    downloads = []

    class Copying(StagedTransport):
        def download(self, array):
            downloads.append(array.size)
            return array.copy()

    def make_transport(backend, host):
        return Copying(backend, host)

    patch = mock.patch.object(ReferenceBackend, "make_transport", make_transport, create=True)
    with patch, rn.use_backend("reference"):
        fresh = comm.split(0)
        arrays_of_every_dtype(fresh)
        uneven_exchange(fresh)
    assert bool(downloads) == (comm.size > 1)


@CHECKS.add
def a_transport_need_not_inherit_or_start_its_reduce_scatter(comm):
    def make_transport(backend, host):
        return SimpleNamespace(reduce_scatter=host.reduce_scatter, end_test=lambda: None)

    patch = mock.patch.object(ReferenceBackend, "make_transport", make_transport, create=True)
    fresh = comm.split(0)
    with patch, rn.use_backend("reference"):
        share = fresh.reduce_scatter(np.arange(comm.size, dtype=float))
    equal(share, [comm.rank * comm.size])


@CHECKS.add
def scalars_empty_arrays_and_booleans(comm):
    assert comm.all_reduce(np.float64(1.5)).shape == ()
    assert comm.all_reduce(1) == comm.size
    equal(comm.all_gather(comm.rank), np.arange(comm.size))
    for op in ("sum", "max"):
        assert comm.all_reduce(np.empty((0, 3)), op).shape == (0, 3)
    assert comm.all_gather(np.empty((2, 0))).shape == (2 * comm.size, 0)
    assert comm.all_reduce(comm.rank == comm.size - 1, "max")
    assert comm.all_reduce(comm.rank == 0, "min") == (comm.size == 1)


@CHECKS.add
def half_precision_is_summed_in_float32(comm):
    # In bfloat16, 256 + 1 is 256.
    total = comm.all_reduce(np.array([256 if comm.rank == 0 else 1], rn.bfloat16))
    equal(total, np.array([255 + comm.size], rn.bfloat16))


@CHECKS.add
def a_maximum_keeps_nan_from_any_rank(comm):
    values = np.where(np.arange(comm.size) == comm.rank, np.nan, 1.0)
    assert np.isnan(comm.all_reduce(values, "max")).all()


@CHECKS.add
def small_values(comm):
    values = [{"name": "é" * rank, "rank": rank} for rank in range(comm.size)]
    assert comm.all_gather_values(values[comm.rank]) == values
    assert comm.broadcast_value(values[comm.rank], comm.size - 1) == values[-1]
    assert comm.run_on_root(lambda: [comm.rank]) == [0]


@CHECKS.add
def one_ranks_error_is_raised_on_all(comm):
    for error, kind in [
        (FileNotFoundError(2, "No such file", "a.txt"), FileNotFoundError),
        (KeyError("width"), KeyError),
        (json.JSONDecodeError("bad", "{", 1), ValueError),
    ]:
        with pytest.raises(kind) as caught, comm.shared_errors():  # noqa: PT012
            if comm.rank == comm.size - 1:
                raise error
        assert str(caught.value) == str(error)
    with pytest.raises(ZeroDivisionError):
        comm.run_on_root(lambda: 1 / 0)
    with pytest.raises(TypeError, match="JSON"):
        comm.run_on_root(object)


@CHECKS.add
def rows_cover_the_batch_once(comm):
    for count in (0, 1, 7):
        shares = comm.all_gather_values(list(comm.rows(count)))
        assert shares == [part.tolist() for part in np.array_split(range(count), comm.size)]


@CHECKS.add
def traffic_is_counted(comm):
    comm.traffic.clear()
    comm.all_gather(np.zeros(5, "float32"))
    assert comm.traffic.calls == ({"all_gather": 1} if comm.size > 1 else {})
    assert comm.traffic.bytes == ({"all_gather": 20 * comm.size} if comm.size > 1 else {})


@CHECKS.add
def the_debug_switch_names_the_odd_rank(comm):
    if comm.size == 1:
        return
    comm, odd = comm.split(0), comm.rank == 1
    comm.debug = True
    with pytest.raises(dist.CommunicationError, match=r"rank 1 issued all_reduce.*float64\[3\]"):
        comm.all_reduce(np.zeros(3 if odd else 2))
    with pytest.raises(dist.CommunicationError, match="rank 1 issued barrier"):
        comm.barrier() if odd else comm.all_gather(1)
    with pytest.raises(
        dist.CommunicationError, match="sends 1 elements to rank 1, which expects 2"
    ):
        comm.all_to_all(np.zeros(comm.size), [1] * comm.size, [1 + odd] * comm.size)


@CHECKS.add
def mesh_ranks(comm):
    for tensor in (size for size in range(1, comm.size + 1) if comm.size % size == 0):
        mesh = dist.Mesh(comm, tensor=tensor)
        assert (mesh.data.size, mesh.tensor.size) == (comm.size // tensor, tensor)
        assert (mesh.data.rank, mesh.tensor.rank) == divmod(comm.rank, tensor)
        equal(mesh.data.all_gather(comm.rank), np.arange(comm.rank % tensor, comm.size, tensor))
        assert mesh.data._includes_root_of(comm) == (mesh.tensor.rank == 0)
    with pytest.raises(ValueError, match=f"tensor is 5, expected .* ranks, {comm.size}"):
        dist.Mesh(comm, tensor=5)


@CHECKS.add
def a_users_own_communicator(comm):
    if comm.size > 1:
        from mpi4py import MPI

        with pytest.raises(ValueError, match="COMM_NULL"):
            dist.Communicator(MPI.COMM_NULL)
        half = dist.Communicator(MPI.COMM_WORLD.Split(comm.rank % 2))
        assert half.all_reduce(comm.rank) == sum(range(comm.rank % 2, comm.size, 2))
