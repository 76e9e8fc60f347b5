"""Collectives on device arrays under mpirun, by each transport."""

import os
import time
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np.backend import BackendError, get_backend, to_host
from tests.cuda import support
from tests.support.mpi import run_on_ranks

CHOICE = "RUDA_NP_CUDA_TRANSPORT"


def check_collectives(comm):
    backend = get_backend("cuda")

    def expect(found, expected, dtype):
        assert backend.owns(found)
        np.testing.assert_array_equal(to_host(found), expected.astype(dtype), strict=True)

    for dtype in ("float64", "float32", "float16", rn.bfloat16, "int64", "int16", "uint8"):
        for width in (3, 0):
            own = np.arange(comm.size * width).reshape(width, comm.size).T % 5
            everyone = np.stack([own + rank for rank in range(comm.size)])
            given = backend.asarray(everyone[comm.rank].T.copy(), dtype).T
            expect(comm.all_reduce(given), everyone.sum(0), dtype)
            expect(comm.all_reduce(given, "max"), everyone.max(0), dtype)
            expect(comm.all_reduce(given, "min"), everyone.min(0), dtype)
            expect(comm.all_gather(given), np.concatenate(everyone), dtype)
            expect(comm.reduce_scatter(given), everyone.sum(0)[comm.rank][None], dtype)
            expect(comm.broadcast(given, comm.size - 1), everyone[-1], dtype)

    def message(source, to):
        return np.full((2 * source + to) % 3, 10.0 * source + to)

    outgoing = [message(comm.rank, to) for to in range(comm.size)]
    incoming = [message(source, comm.rank) for source in range(comm.size)]
    counts = [list(map(len, messages)) for messages in (outgoing, incoming)]
    sent = backend.asarray(np.concatenate(outgoing))
    expect(comm.all_to_all(sent, *counts), np.concatenate(incoming), "float64")
    spoilt = backend.asarray(np.array([np.nan if comm.rank == comm.size - 1 else 1.0]))
    expect(comm.all_reduce(spoilt, "max"), np.array([np.nan]), "float64")


def transport_in_use():
    """Of a new communicator, after it has passed the checks."""
    from ruda_np_cuda import collectives

    choose, chosen = collectives.choose_transport, []

    def spy(*arguments):
        chosen.append(choose(*arguments))
        return chosen[-1]

    with mock.patch.object(collectives, "choose_transport", spy):
        check_collectives(dist.world().split(0))
    return type(chosen[0]).__name__


def on_this_machine():
    support.prepare()
    transport_in_use()
    with mock.patch.dict(os.environ, {CHOICE: "staged"}):
        assert transport_in_use() == "PinnedTransport"
    with mock.patch.dict(os.environ, {CHOICE: "fast"}), pytest.raises(BackendError, match="'fast'"):
        transport_in_use()


def on_imitated_machines():
    support.prepare()
    from ruda_np_cuda import collectives
    from tests.cuda.stand_in import array, cuda, nccl, waits

    rank = dist.world().rank
    assert get_backend("cuda").gpu.id == rank
    assert transport_in_use() == "NcclTransport"
    pair = dist.world().split(rank // 2)
    check_collectives(pair)
    with waits.watched() as log:
        pair.all_gather(pair.all_reduce(get_backend("cuda").zeros((4,), np.float32)))
    assert log == []
    before = len(collectives._nccl_communicators)
    for _ in range(5):
        dist.world().split(0).all_reduce(get_backend("cuda").zeros((4,), np.float32))
    assert len(collectives._nccl_communicators) <= before + 1

    def mpi_says(answer):
        return mock.patch.object(collectives, "mpi_reads_device_memory", return_value=answer)

    with mpi_says(False), mock.patch.object(cuda.Device, "pci_bus_id", "0000:00:00.0"):
        assert transport_in_use() == "PinnedTransport", "ranks share a GPU"
    with mock.patch.object(nccl, "available", rank != 1):
        with mpi_says(rank != 2):
            assert transport_in_use() == "PinnedTransport"
        with mpi_says(True), pytest.raises(AssertionError, match="an MPI that cannot read it"):
            transport_in_use()
        with mpi_says(True), mock.patch.object(array, "mpi_is_cuda_aware", True):
            assert transport_in_use() == "MpiTransport"


def test_what_this_machine_offers():
    run_on_ranks(2, on_this_machine)


@support.emulated_only
def test_each_transport_is_chosen_only_if_every_rank_has_it():
    run_on_ranks(3, on_imitated_machines)


def hang_on_the_device():
    support.prepare()
    from tests.cuda.stand_in import streams

    comm, array = dist.world(), get_backend("cuda").zeros((4,), np.float32)
    comm.broadcast(array)
    comm.time_limit = 0.5
    streams.finish = lambda *_: None
    comm.all_reduce(array)
    time.sleep(60)  # as the host would, in its next wait for the GPU


@support.emulated_only
def test_the_time_limit_ends_a_job_that_hangs_inside_nccl():
    finished = run_on_ranks(2, hang_on_the_device, check=False)
    assert finished.returncode
    assert "waited more than 0.5 s in all_reduce(sum) of float32[4]" in finished.stderr
