"""Ranks that keep to one path stop voting, and nothing goes wrong when they then leave it."""

import functools
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import models, nn, ops
from ruda_np.distributed.fsdp import shard
from tests.distributed.harness import (
    EXACT,
    F64,
    Checks,
    assert_same_gradients,
    backward,
    normal,
    share,
    total,
    twins,
    with_adapters,
)
from tests.distributed.path_checks import Router
from tests.distributed.small_models import Block, Stack, assert_same_stack, stack_step
from tests.distributed.training_checks import ALONE, HYBRID, LIKE_GPT2, WITH_EXPERTS
from tests.support.compare import assert_close

CHECKS = Checks()
IDS = np.random.default_rng(0).integers(11, size=(3, 7))


@functools.cache
def sharding_meshes(comm):
    sizes = [{}, {"context": comm.size}] if comm.size > 1 else []
    if comm.size == 4:
        sizes += [{"context": 2}, {"tensor": 2}, {"replicate": 2}]
    return [dist.Mesh(comm, **each) for each in sizes]


def decoder_step(model, mesh, count=3, through_values=False):
    rows = share(count, mesh.batch)

    def loss():
        terms = model(IDS[rows], labels=IDS[rows])
        return (total(terms.values) if through_values else terms.loss_sum()) / mesh.context.size

    mesh.shards.traffic.clear()
    with rn.random_step(0, rows=rows):
        backward(loss)
    return dict(mesh.shards.traffic.calls)


@CHECKS.add
def built_in_models_vote_only_at_the_ends_of_a_pass(comm):
    """On four ranks, one has no rows."""
    alone = dist.Mesh(ALONE)
    builders = [
        lambda: models.Decoder(WITH_EXPERTS, **F64),
        lambda: with_adapters(models.Decoder(LIKE_GPT2, **F64), ["q_proj"]),
    ]
    for number, mesh in enumerate(sharding_meshes(comm)):
        sharded, dense = twins(builders[number % 2])
        sharded.recompute = number > 1
        models.parallelize(sharded, mesh)
        calls = [decoder_step(sharded, mesh) for _ in range(2)]
        sharded.zero_grad()
        calls.append(decoder_step(sharded, mesh))
        decoder_step(dense, alone)
        assert_same_gradients(sharded, dense)
        first, _, last = (each.pop("vote") for each in calls)
        # Before a pass's first block, context ranks compare their rows, or have three for the loss.
        assert last == 4 + 4 * (mesh.context.size > 1) < first, (mesh, first, last)
        assert calls[0] == calls[2], mesh

        # A loss of another kind on some ranks, and then fewer rows than ranks.
        decoder_step(sharded, mesh, through_values=mesh.batch.rank == 0)
        decoder_step(sharded, mesh, count=1)
        decoder_step(dense, alone)
        decoder_step(dense, alone, count=1)
        assert_same_gradients(sharded, dense)


@CHECKS.add
def generation_follows_a_routine_too(comm):
    sharded, dense = twins(lambda: models.Decoder(HYBRID, **F64))
    dist.fully_shard(sharded, comm)
    comm.traffic.clear()
    found = models.generate_batch(sharded, [[1, 2]], 5, seed=0, stop_ids=[])
    assert found.ids == models.generate_batch(dense, [[1, 2]], 5, seed=0, stop_ids=[]).ids
    assert comm.size == 1 or comm.traffic.calls["vote"] == (3 + 1) + 4 * 2


class Quiet:
    """For a `Router` that has no collective of its own."""

    size = 1

    def all_reduce(self, x):
        return x


@CHECKS.add
def ranks_may_leave_a_routine_in_any_way(comm):
    usual = [0, 1, 2]
    changes = [[0], [0, 2], [0, 1, 2, 3], [0, 2, 1], [0, 1, 1, 2], [0, "direct"], [], [3]]
    for number, change in enumerate(changes):
        # Weights that travel alone have no neighbour's flag to say that nobody used them.
        with mock.patch.object(shard, "_MIN_OWN_BUCKET", 9 if number % 2 else 99):
            sharded, dense = twins(lambda n=number: Router(n % 3 == 0).eval())
            dist.fully_shard(sharded, comm)

        def run(model, rank, route, group):
            x = rn.tensor(normal(2, 3, seed=rank), requires_grad=True)
            backward(lambda: ops.tanh(model(x, route, group)).sum())

        for leavers in ([], [], [0], [], [], range(comm.size)):
            sharded.zero_grad()
            dense.zero_grad()
            routes = [change if rank in leavers else usual for rank in range(comm.size)]
            run(sharded, comm.rank, routes[comm.rank], comm if number % 4 == 2 else Quiet())
            for rank, route in enumerate(routes):
                run(dense, rank, route, Quiet())
            if any(routes):
                assert_same_gradients(sharded, dense)


@CHECKS.add
def a_routine_that_misleads_is_followed_less_and_less(comm):
    model, gathers = dist.fully_shard(Router(False).eval(), comm, prefetch=False), []
    for route in [[0, 1, 2], [0]] * 4:
        comm.traffic.clear()
        model(normal(2, 3), route, Quiet())
        gathers.append(comm.traffic.calls["all_gather"])
    assert comm.size == 1 or gathers == [3, 3, 3, 1, 3, 1, 3, 1]


@CHECKS.add
def freezing_and_failures_end_no_routine_badly(comm):
    sharded, dense = twins(Stack)
    assert_same_stack(comm, dist.fully_shard(sharded, comm), dense)

    class Failing(rn.Node):
        def forward(self, x):
            return x

        def backward(self, grad):
            raise KeyError

    for wrapper in (lambda call, x: {}[0], lambda call, x: Failing().apply(call(x))):
        remove = sharded.blocks[1].wrap_calls(wrapper)
        with pytest.raises(KeyError):
            stack_step(sharded, share(5, comm))
        remove()
        sharded.zero_grad()
        dense.zero_grad()
        assert comm.all_reduce(1) == comm.size
        assert_same_stack(comm, sharded, dense, steps=4)
    for model in (sharded, dense):
        model.zero_grad()
        model.blocks[1].requires_grad_(False)
    assert_same_stack(comm, sharded, dense)


@CHECKS.add
def a_users_code_in_a_decoder_may_part_the_ranks_of_a_context_group(comm):
    """Rank 0 wants a block while the other ranks of its group go on to their next collective."""

    class Sometimes(nn.Module):
        def __init__(self, mlp):
            self.mlp, self.extra, self.tokens = mlp, nn.Linear(6, 6, **F64), 0

        def forward(self, x):
            if not self.tokens:
                return self.mlp(x)
            is_chosen = np.arange(x.shape[1])[:, None] < self.tokens
            return self.mlp(x) + self.extra(x) * is_chosen.astype(float)

    def build():
        model = models.Decoder(HYBRID, **F64)
        model.blocks[0].mlp = Sometimes(model.blocks[0].mlp)
        return model

    for mesh in (mesh for mesh in sharding_meshes(comm) if mesh.context.size > 1):
        sharded, dense = twins(build)
        models.parallelize(sharded, mesh, blocks=[*sharded.blocks, sharded.blocks[0].mlp.extra])
        for tokens in (0, 0, 1, 1, 0):
            sharded.blocks[0].mlp.tokens = tokens * (comm.rank == 0)
            dense.blocks[0].mlp.tokens = tokens
            decoder_step(sharded, mesh, count=1)
            decoder_step(dense, dist.Mesh(ALONE), count=1)
            assert_same_gradients(sharded, dense)


@CHECKS.add
def ranks_may_call_different_modules_after_the_same_one(comm):
    sharded, dense = twins(lambda: [nn.Sequential(Block(), Block()).eval() for _ in range(2)])
    for module in sharded:
        dist.fully_shard(module, comm)
    for chosen in (0, 0, 1, 1, comm.rank % 2, 0):
        assert_close(sharded[chosen](normal(2, 3)), dense[chosen](normal(2, 3)), EXACT)
