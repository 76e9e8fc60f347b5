"""NCCL on its own stream: the order that events give, and what overlaps with computing."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import models
from ruda_np.backend import FLOAT32, get_backend, to_host
from tests.cuda import support
from tests.cuda.test_collectives import check_collectives, transport_in_use
from tests.models.support import IDS, LLAMA
from tests.support import mpi
from tests.support.compare import assert_all_close

BLOCKS = 4
NO_LOOPBACK = "NCCL did not connect"


def sharded_model(device, replicas=1, **options):
    rn.manual_seed(0)
    config = dataclasses.replace(LLAMA, layer_types=LLAMA.layer_types[:1] * BLOCKS)
    model = models.Decoder(config, dtype="float64", device=device).train()
    return dist.fully_shard(model, dist.Mesh(dist.world(), replicate=replicas), **options)


def backward_pass(model):
    ids = IDS[dist.world().rank][None]
    with rn.Tape() as tape:
        loss = model(ids, labels=ids).mean()
    tape.backward(loss)


def gradients(model):
    return {name: to_host(parameter.grad) for name, parameter in model.named_parameters()}


def gradients_of_two_passes(device, **options):
    """The second one prefetches, and adds to the first."""
    with rn.use_backend("portable"):
        model = sharded_model(device, **options)
        backward_pass(model)
        backward_pass(model)
        return gradients(model)


def one_rank():
    """Large buffers, each written just before its collective and freed just after it starts."""
    support.prepare()
    from ruda_np_cuda import collectives

    backend, size = get_backend("cuda"), 2**26 if support.ON_GPU else 8
    alone = SimpleNamespace(rank=0, size=1, broadcast=lambda *_: None)
    transport = collectives.NcclTransport(collectives.load_nccl(), alone)

    def full(value):
        array = backend.zeros((size,), FLOAT32)
        for _ in range(value):  # a queue of kernels, which a collective could overtake
            array += 1
        return array

    for value in range(20, 24):
        out, moved = full(0), full(0)
        wait = transport.start_reduce_scatter(full(value), out)
        bystander = full(1)
        wait()
        transport.all_reduce(out, "sum")
        transport.all_to_all(out, [size], moved, [size])
        transport.broadcast(moved, 0)
        transport.start_all_gather(moved)()
        assert to_host(moved == value).all()
        assert to_host(bystander == 1).all()
    assert transport.end_test()()


@pytest.fixture
def _nccl():
    from ruda_np_cuda.collectives import load_nccl

    if not load_nccl():
        support.skip_for_want_of("NCCL")


@pytest.mark.usefixtures("_nccl")
def test_nccl_on_one_rank():
    """It needs no MPI on a GPU."""
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.one_rank()"]
    subprocess.run(command, env=mpi.environment(), check=True, timeout=200)


def two_ranks():
    support.prepare()
    from ruda_np_cuda import collectives

    # NCCL lets two ranks share a GPU if it takes them for two hosts, which then talk on loopback.
    host = f"rank-{dist.world().rank}"
    os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    with mock.patch.object(collectives, "socket", SimpleNamespace(gethostname=lambda: host)):
        try:
            dist.world().broadcast(get_backend("cuda").zeros((1,), FLOAT32))
        except RuntimeError as error:
            print(f"{NO_LOOPBACK}: {error}", flush=True)
            raise
        assert transport_in_use() == "NcclTransport"
        for options in ({}, {"reshard_after_forward": False}, {"replicas": 2}):
            found, expected = (gradients_of_two_passes(x, **options) for x in ("cuda", "cpu"))
            assert_all_close(found, expected, 1e-10)


@pytest.mark.usefixtures("_nccl")
def test_nccl_on_two_ranks_gives_the_gradients_that_mpi_does():
    finished = mpi.run_on_ranks(2, two_ranks, timeout=200, check=False)
    if support.ON_GPU and re.search(
        f"{NO_LOOPBACK}: NCCL_ERROR_(SYSTEM|INVALID_USAGE)", finished.stdout
    ):
        support.skip_for_want_of("an NCCL that connects two ranks over loopback")
    assert finished.returncode == 0, finished.stdout + finished.stderr


def overlaps():
    support.prepare()
    from tests.cuda.stand_in import streams

    model = sharded_model("cuda")
    backward_pass(model)
    streams.overlaps.clear()
    backward_pass(model)
    for name, least in (("allGather", 2 * (BLOCKS - 1)), ("reduceScatter", BLOCKS - 1)):
        # More work than the unpacking of a block's weights could be.
        hidden = [x for x in streams.overlaps if x.name == name and x.work > 60]
        assert len(hidden) >= least, streams.overlaps

    check_collectives(dist.world().split(0))
    assert len({x.stream for x in streams.overlaps}) == 1, "communicators keep one order"


@support.emulated_only
def test_gathers_and_reductions_run_during_the_next_block():
    mpi.run_on_ranks(2, overlaps)


def planted_faults():
    support.prepare()
    from ruda_np_cuda import collectives
    from tests.cuda.stand_in import streams

    comm, backend = dist.world(), get_backend("cuda")

    def is_right():
        total = to_host(comm.reduce_scatter(backend.asarray(np.ones(4)) * (1 + comm.rank)))
        return (total == 3).all()

    assert is_right()
    with mock.patch.object(collectives.collective_stream()._stream, "wait_event"):
        assert not is_right(), "NCCL did not wait for its input"

    buffer = backend.zeros((2, 3), FLOAT32)
    wait = comm.start_all_gather(buffer)
    assert np.isnan(to_host(buffer)).any(), "nothing has waited for NCCL"
    wait()
    assert not to_host(buffer).any()

    comm.start_all_gather(backend.zeros((2, 3), FLOAT32))  # dropped, with no wait
    assert is_right()
    comm.start_all_gather(backend.zeros((2, 3), FLOAT32))
    collectives.collective_stream()._in_flight.clear()
    with pytest.raises(AssertionError, match="memory was freed during allGather"):
        streams.finish_all()


@support.emulated_only
def test_a_missing_wait_gives_wrong_numbers_and_an_early_free_is_found():
    mpi.run_on_ranks(2, planted_faults)


def failed_pass():
    support.prepare()
    from ruda_np.distributed.fsdp.buckets import Bucket

    model, start, started = sharded_model("cuda"), Bucket.start_reduce_scatter, []
    backward_pass(model)
    expected = gradients(model)

    def fail_after_one_start(bucket):
        if started:
            raise KeyboardInterrupt
        return release(bucket)

    release = Bucket.release
    with (
        mock.patch.object(
            Bucket, "start_reduce_scatter", lambda x, **how: started.append(x) or start(x, **how)
        ),
        mock.patch.object(Bucket, "release", fail_after_one_start),
        contextlib.suppress(KeyboardInterrupt),
    ):
        backward_pass(model)
    assert len(started) == 1
    model.zero_grad()
    backward_pass(model)
    assert_all_close(gradients(model), expected, 1e-12)


@support.emulated_only
def test_a_reduction_that_a_failed_pass_left_running_reaches_no_gradient():
    mpi.run_on_ranks(2, failed_pass)
