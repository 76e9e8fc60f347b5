"""Groups go back to MPI when all their ranks have let go of them, and no sooner."""

import gc
import time

import numpy as np
import pytest

from ruda_np import distributed as dist
from ruda_np import nn
from tests.support.mpi import run_on_ranks


def handle(comm):
    """MPI's own number for the communicator, which it gives out again once that is freed."""
    return comm._host.mpi_comm.py2f()


def splits_in_a_loop(comm):
    assert len({handle(comm.split(0)) for _ in range(1100)}) < 10
    assert len({handle(dist.Communicator(comm._host.mpi_comm)) for _ in range(30)}) < 10


def sharded_groups_are_freed_though_python_collects_no_cycles(comm):
    handles = set()
    gc.disable()
    for _ in range(200):
        part = comm.split(0)
        dist.fully_shard(nn.Linear(2, 2), part)
        handles.add(handle(part))
    gc.enable()
    assert len(handles) < 100


def a_group_that_one_rank_keeps_is_not_freed(comm):
    part = comm.split(0)
    mpi_comm, kept = part._host.mpi_comm, part if comm.rank == 0 else None
    del part
    comm.split(0)
    assert mpi_comm.allreduce(1) == comm.size
    del kept
    comm.split(0)
    assert not mpi_comm


def a_gather_may_outlive_its_group_and_leaves_no_word_for_the_next(comm):
    rows = np.full((comm.size, 3), comm.rank)
    part = comm.split(0)
    time.sleep(0.7 * comm.rank)  # so rank 0 tells rank 1 that it waits in collective number 1
    part.barrier()
    wait = part.start_all_gather(rows)
    del part
    following = comm.split(0)
    wait()
    assert rows[:, 0].tolist() == list(range(comm.size))
    time.sleep(0.7 * (1 - comm.rank))
    assert following.all_reduce(1) == comm.size


def running_out_is_explained_and_can_be_recovered_from(comm):
    from mpi4py import MPI

    if MPI.get_vendor()[0] == "MPICH":  # Open MPI has room for far more
        kept = []
        with pytest.raises(dist.CommunicationError, match="keep fewer Communicators and Meshes"):
            kept.extend(comm.split(0) for _ in range(5000))
        kept.clear()
        assert comm.split(0).all_reduce(1) == comm.size


def on_two_ranks():
    splits_in_a_loop(comm := dist.world())
    sharded_groups_are_freed_though_python_collects_no_cycles(comm)
    a_group_that_one_rank_keeps_is_not_freed(comm)
    a_gather_may_outlive_its_group_and_leaves_no_word_for_the_next(comm)
    running_out_is_explained_and_can_be_recovered_from(comm)


def on_four_ranks():
    comm, made = dist.world(), []
    gc.disable()
    for turn in range(100):
        mesh = dist.Mesh(comm, tensor=2)
        made += [part._host.mpi_comm for part in (mesh.data, mesh.tensor, mesh.data.split(0))]
        assert mesh.tensor.all_reduce(comm.rank) == (1, 5)[comm.rank // 2]
        if turn % 30 == comm.rank:
            gc.collect()
        assert sum(map(bool, made)) < 100  # a freed one is COMM_NULL


@pytest.mark.parametrize(("ranks", "checks"), [(2, on_two_ranks), (4, on_four_ranks)])
def test_groups_are_freed(ranks, checks):
    assert run_on_ranks(ranks, checks).stderr == ""
