"""Between hosts, gathers and reductions go on while a rank computes. One host stands in here."""

import time
from contextlib import contextmanager
from unittest import mock

import numpy as np

from ruda_np import distributed as dist
from ruda_np import nn
from ruda_np.backend import get_backend, progress
from ruda_np.backend.transport import MpiTransport, StagedTransport
from tests.distributed import replica_checks
from tests.distributed.harness import F64, Checks, backward, normal
from tests.distributed.path_checks import ranks_take_different_paths

CHECKS = Checks()


@contextmanager
def as_if_far_apart(comm):
    with mock.patch.object(MpiTransport, "_spans_hosts", True):
        yield comm.split(0)


def has_come_true(condition):
    """Without any call of MPI."""
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


@CHECKS.add
def messages_move_while_nobody_waits_for_them(comm):
    """They are too long for any MPI to send before the receiver has answered."""
    rows = np.zeros((comm.size, 2**18))
    rows[comm.rank] = 1
    with as_if_far_apart(comm) as far:
        wait = far.start_all_gather(rows)
    assert has_come_true(rows.all)
    wait()
    assert not progress._moving


@CHECKS.add
def ranks_of_one_host_overlap_nothing(comm):
    wait = comm.start_all_gather(np.zeros((comm.size, 2**18)))
    assert not progress._moving
    wait()


@CHECKS.add
def an_overlapped_sum_has_the_bits_of_a_plain_one(comm):
    own = (normal(comm.size * 70, seed=comm.rank) * 10.0**comm.rank).astype("float32")
    expected = comm.reduce_scatter(own)
    with as_if_far_apart(comm) as far, mock.patch.object(MpiTransport, "piece_bytes", 64):
        assert far.reduce_scatter(own).tobytes() == expected.tobytes()
        if comm.size > 1:
            backend, found = get_backend("portable"), np.empty_like(expected)
            StagedTransport(backend, far._transport(backend)).start_reduce_scatter(own, found)()
            assert found.tobytes() == expected.tobytes()


@CHECKS.add
def one_reduction_at_a_time_lasts_through_the_next_block(comm):
    start, running, seen = MpiTransport.start_reduce_scatter, [], []

    def counted(transport, blocks, out):
        wait = start(transport, blocks, out)
        running.append(wait)
        return lambda: (wait(), running.remove(wait))

    class Watching(replica_checks.Summing):
        def backward(self, grad):
            seen.append(len(running))
            return grad

    model = nn.Sequential(*(nn.Linear(3, 3, **F64) for _ in range(4)))
    for layer in model:
        layer.wrap_calls(lambda call, x: Watching(None).apply(call(x)))
    with (
        as_if_far_apart(comm) as far,
        mock.patch.object(MpiTransport, "start_reduce_scatter", counted),
    ):
        dist.fully_shard(model, far)
        backward(lambda: model(normal(2, 3)).sum())
    assert not running
    assert comm.size == 1 or seen == [0, 1, 1, 1]


@CHECKS.add
def overlap_changes_no_result(comm):
    with as_if_far_apart(comm) as far:
        ranks_take_different_paths(far)
        replica_checks.replicas_take_different_paths(far)
        replica_checks.accumulated_passes_cross_between_replicas_once(far)
