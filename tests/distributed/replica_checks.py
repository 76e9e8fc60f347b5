"""Replicas give the gradients and weights of one process, and have the same bits as each other."""

import functools
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import checkpoint, losses, models, nn, ops, optim, training
from ruda_np import distributed as dist
from ruda_np.distributed.fsdp import buckets
from tests.distributed import exact_checks
from tests.distributed.harness import (
    F64,
    Checks,
    assert_same_gradients,
    assert_same_weights,
    backward,
    normal,
    scratch_folder,
    share,
    total,
    twins,
)
from tests.distributed.path_checks import Router
from tests.distributed.small_models import IDS, Bypass, Stack, assert_same_stack, stack_step
from tests.distributed.training_checks import ALONE, WITH_EXPERTS, muon

CHECKS = Checks()


@functools.cache
def replicated_meshes(comm):
    sizes = [{"replicate": comm.size}] * (comm.size > 1)
    if comm.size > 2 and comm.size % 2 == 0:
        sizes += [{"replicate": 2}, {"replicate": 2, "tensor": 2}]
    return [dist.Mesh(comm, **each) for each in sizes]


def on_each_mesh(check):
    @functools.wraps(check)
    def run(comm):
        for mesh in replicated_meshes(comm):
            check(mesh)

    return CHECKS.add(run)


def assert_equal_in_all_replicas(mesh, model):
    for name, parameter in model.named_parameters():
        own = [exact_checks.bits(array) for array in (parameter.data, parameter.grad)]
        assert len(set(mesh.replicate.all_gather_values(repr(own)))) == 1, name


@on_each_mesh
def replicas_sum_their_gradients(mesh):
    for recompute, least, options in [
        (None, 2**17, {}),
        ("both", 2, {}),
        (None, 1, {"reshard_after_forward": False}),
    ]:
        sharded, dense = twins(lambda recompute=recompute: Stack(recompute))
        with mock.patch.object(buckets, "_MIN_UNPACKED", least):
            dist.fully_shard(sharded, mesh, **options)
            assert_same_stack(mesh.loss, sharded, dense, steps=3)
        assert_equal_in_all_replicas(mesh, sharded)
    assert sharded.table.weight.size == -(-15 // mesh.shards.size)

    def with_a_weight_that_left_the_block(ids):
        _ = weight.data  # before any call on this tape
        return ops.linear(sharded.features(ids), weight, bias)

    with dist.gathered(sharded, lazy=True):
        weight, bias = sharded.head.projection.weight, sharded.head.projection.bias
    assert_same_stack(mesh.loss, sharded, dense, with_a_weight_that_left_the_block)
    for model in (sharded, dense):
        model.zero_grad()
        model.blocks[1].requires_grad_(False)
    assert_same_stack(mesh.loss, sharded, dense)


class Summing(rn.Node):
    always_runs = True

    def __init__(self, comm):
        self.comm = comm

    def forward(self, x):
        return x

    def backward(self, grad):
        assert self.comm.all_reduce(1) == self.comm.size
        return grad


@on_each_mesh
def replicas_take_different_paths(mesh):
    """They meet in a collective of their own both ways, and one weight serves a single replica."""
    routes, comm = [[0], [1], [], [1, 0, 1], ["direct", 0], [0, 0]], mesh.loss
    sharded, dense = twins(lambda: nn.Sequential(Router(False), Router(True)).eval())
    dist.fully_shard(sharded, mesh, blocks=[*sharded[0].experts, *sharded[1].experts])

    def run(model, rank, step, comm):
        x = rn.tensor(normal(2, 3, seed=rank), requires_grad=True)
        route = routes[(rank + step) % len(routes)]

        def loss():
            with dist.gathered(model, lazy=True):
                y = Summing(comm).apply(model[0](x, route, comm))
                return ops.tanh(model[1](y, route[::-1], comm)).sum()

        backward(loss)

    for step in (0, 0, 0, 1, 2, 3, 3, 3, 4):
        sharded.zero_grad()
        dense.zero_grad()
        run(sharded, comm.rank, step, comm)
        for rank in range(comm.size):
            run(dense, rank, step, ALONE)
        assert_same_gradients(sharded, dense)
    assert_equal_in_all_replicas(mesh, sharded)

    sharded, dense = twins(Bypass)
    dist.fully_shard(sharded, mesh)
    backward(lambda: total(sharded(normal(3, 2), comm.rank == comm.size - 1)))
    backward(lambda: total(dense(normal(3, 2), True)))
    assert_same_gradients(sharded, dense)


@on_each_mesh
def accumulated_passes_cross_between_replicas_once(mesh):
    sharded, dense = twins(Stack)
    optimizer = optim.SGD(dist.fully_shard(sharded, mesh).parameters(), 0.1)
    rows, sent = share(5, mesh.loss), []
    for promised, made in ((3, 3), (3, 3), (4, 3), (3, 3), (1, 2)):
        with dist.accumulating(sharded, promised):
            for _ in range(made):
                mesh.replicate.traffic.clear()
                stack_step(sharded, rows)
                sent.append(dict(mesh.replicate.traffic.calls))
                stack_step(dense, range(5))
            if made < promised:
                with pytest.raises(optim.OptimizerError, match="not yet summed between replicas"):
                    optimizer.step()
            else:
                assert_same_gradients(sharded, dense)
        assert_same_gradients(sharded, dense)
    assert sent[3:5] == [{}, {}]
    assert sent[5]["reduce_scatter"] == sent[5]["all_gather"] == 4

    with pytest.raises(KeyError), dist.accumulating(sharded, 2):  # noqa: PT012
        stack_step(sharded, rows)
        raise KeyError
    assert_same_stack(mesh.loss, sharded, dense)


@on_each_mesh
def blocks_leave_for_other_replicas_during_backward(mesh):
    """Even a model that is called twice sends each block once."""
    sharded, dense = twins(Stack)
    dist.fully_shard(sharded, mesh)
    calls, seen = mesh.replicate.traffic.calls, []

    class Watch(rn.Node):
        def forward(self, x):
            return x

        def backward(self, grad):
            seen.append(calls["reduce_scatter"])
            return grad

    sharded.table.wrap_calls(lambda call, ids: Watch().apply(call(ids)))
    for model in (sharded.eval(), dense.eval()):
        rows = share(5, mesh.loss) if model is sharded else range(5)
        for _ in range(2):
            calls.clear()
            stack_step(model, rows, lambda ids, model=model: model(ids) * model(ids))
            assert model is dense or calls["reduce_scatter"] == 4
    assert seen[:3] == [0, 0, 0]
    assert seen[3] >= 2
    assert_same_gradients(sharded, dense)


@on_each_mesh
def a_replicated_decoder_trains_and_is_saved_once(mesh):
    ids = np.random.default_rng(0).integers(11, size=(9, 6))

    def trained(mesh):
        rn.manual_seed(1)
        model = models.Decoder(WITH_EXPERTS, **F64)
        options = {"steps": 2, "batch_size": 9, "micro_batch_size": 2, "progress": False}
        trainer = training.Trainer(
            model, lambda model, x: model(x, labels=x), ids, muon, mesh=mesh, **options
        )
        mesh.replicate.traffic.clear()
        trainer.run()
        return model, trainer.optimizer

    (dense, _), (model, optimizer) = trained(dist.Mesh(ALONE)), trained(mesh)
    assert mesh.replicate.traffic.calls["reduce_scatter"] == 2 * 3
    assert_equal_in_all_replicas(mesh, model)
    expected = models.Decoder(WITH_EXPERTS, **F64)
    expected.load_state_dict(dist.full_state_dict(dense))
    assert_same_weights(model, expected)
    sampled = models.generate_batch(model, [[1, 2]], 4, temperature=9.0).ids
    assert mesh.world.all_gather_values(sampled) == [sampled] * mesh.world.size

    with scratch_folder(mesh.world) as folder:
        checkpoint.save(folder, model, optimizer, comm=mesh.world)
        sizes = [path.stat().st_size for path in sorted(folder.glob("*.safetensors"))]
        assert len(sizes) == mesh.world.size
        assert sum(size > 1000 for size in sizes) == mesh.world.size // mesh.replicate.size
        loaded = models.parallelize(models.Decoder(WITH_EXPERTS, **F64), mesh)
        checkpoint.load(folder, loaded, comm=mesh.world)
    assert_same_weights(loaded, expected)


@on_each_mesh
def replicas_skip_a_step_together(mesh):
    layer = dist.fully_shard(nn.Linear(2, 3, dtype="float16"), mesh, grad_dtype="float32")
    optimizer = optim.Fp32MasterOptimizer(optim.SGD(layer.parameters(), 0.1), 4, growth_interval=9)
    is_last, before = mesh.loss.rank == mesh.loss.size - 1, optimizer.weight_digest()
    backward(lambda: layer(np.ones((1, 2), "float16")).sum())
    assert not optimizer.step(skip=is_last)
    backward(lambda: layer(np.full((1, 2), np.inf if is_last else 1, "float16")).sum())
    assert not optimizer.step()
    assert (optimizer.gradient_scale, optimizer.weight_digest()) == (2, before)


@on_each_mesh
def replicas_that_differ_are_noticed(mesh):
    rn.manual_seed(mesh.replicate.rank)
    with pytest.raises(ValueError, match="differs between replicas, expected the same weights"):
        stack_step(dist.fully_shard(Stack(), mesh), range(5))
    layer = dist.fully_shard(twins(lambda: nn.Linear(4, 2, bias=False, **F64))[0], mesh)
    optimizer = optim.SGD(layer.parameters(), 0.1)
    backward(lambda: layer(normal(1, 4)).sum())
    before = optimizer.weight_digest()
    layer.weight.data = layer.weight.data + mesh.replicate.rank
    assert len({before, *mesh.world.all_gather_values(optimizer.weight_digest())}) == 2
    assert optimizer.weight_digest() != before
    with pytest.warns(RuntimeWarning, match="differs between replicas"):
        backward(lambda: layer(normal(1, 4)).sum())


@CHECKS.add
def a_group_that_leaves_ranks_out_is_refused(comm):
    if comm.size == 1:
        return
    for mesh in (*replicated_meshes(comm), split := dist.Mesh(comm, context=comm.size)):
        for group in {mesh.data, mesh.shards} - {mesh.loss}:
            with pytest.raises(ValueError, match="pass the Mesh itself"):
                dist.fully_shard(Stack(), group)
            with pytest.raises(ValueError, match="pass the Mesh itself"):
                dist.ShardingContext(group)
            with rn.Tape(), pytest.raises(ValueError, match=r"pass mesh\.loss"):
                losses.LossTerms(rn.Parameter(normal(3))).global_mean(group)
        if mesh is not split:
            with pytest.raises(ValueError, match=r"use mesh\.batch"):
                mesh.data.rows(4)
            with pytest.raises(ValueError, match=r"use mesh\.batch"):
                mesh.shards.micro_batches(4, 1)
            apart = dist.fully_shard(Stack(), mesh.shards.split(0))
            with pytest.raises(ValueError, match=r"has 1 replica\(s\), expected the mesh's"):
                training.Trainer(apart, total, IDS, muon, steps=1, batch_size=1, mesh=mesh)
            sharded, dense = twins(Stack)
            assert_same_stack(mesh.loss, dist.ShardingContext(mesh).shard(sharded), dense)


@on_each_mesh
def exact_mode_has_the_same_bits_with_replicas(mesh):
    with rn.use_backend("cpu"), rn.exact_mode():
        for dtype, build_optimizer, size in (
            ("float32", exact_checks.muon, 1),
            ("bfloat16", lambda model: optim.Fp32MasterOptimizer(exact_checks.muon(model)), 1),
            ("float64", exact_checks.muon, 3),
        ):
            alone = exact_checks.trained(ALONE, dtype, build_optimizer, size)
            assert exact_checks.trained(mesh.loss, dtype, build_optimizer, size, mesh) == alone
