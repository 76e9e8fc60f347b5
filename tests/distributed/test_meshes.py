"""Every mesh of up to 8 ranks against one process. A checkpoint passes from each to the next."""

import dataclasses
import itertools
import math
import tracemalloc

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import checkpoint, models, nn, optim
from ruda_np import distributed as dist
from tests.distributed.harness import (
    EXACT,
    assert_same_gradients,
    assert_same_weights,
    backward,
    scratch_folder,
)
from tests.support.configs import HYBRID
from tests.support.mpi import run_on_ranks

AXES = ("replicate", "data", "context", "tensor")
CONFIG = dataclasses.replace(
    HYBRID,
    hidden_size=32,
    layer_types=models.configs.BUILT_IN_MIXERS,
    num_experts=3,
    mlp_only_layers=(0, 2, 3),
    embedding_dropout=0.1,
    attention_dropout=0.2,
    residual_dropout=0.1,
)
ROWS, LENGTH = 3, 13


def every_shape(ranks):
    sizes = itertools.product(range(1, ranks + 1), repeat=len(AXES))
    return [dict(zip(AXES, each, strict=True)) for each in sizes if math.prod(each) == ranks]


def build(mesh, seed=0):
    rn.manual_seed(seed)
    model = models.Decoder(CONFIG, dtype="float64")
    model = models.parallelize(model, mesh) if mesh else model
    rn.manual_seed(0)
    # Unlike AdamW's, its update does not magnify the rounding of a tiny gradient.
    return model, optim.SGD(model.parameters(), 0.05, momentum=0.9)


def loss_of(model, mesh, step):
    rows = mesh.batch.rows(ROWS)
    ids = np.random.default_rng(step).integers(257, size=(ROWS, LENGTH))[rows]
    edges = np.array([0, 2, 3, 11, 20, ROWS * LENGTH]) - rows.start * LENGTH
    model.recompute = bool(step % 2)
    with rn.random_step(step, rows=rows):
        terms, extras = model(ids, labels=ids, cu_seqlens=edges.clip(0, ids.size), auxiliary=True)
    return terms.global_mean(mesh.loss), nn.balance_loss(extras["routing"], comm=mesh.loss)


def take_step(model, optimizer, mesh, step):
    parts = []
    optimizer.zero_grad()
    backward(lambda: parts.extend(loss_of(model, mesh, step)) or parts[0] + parts[1])
    optimizer.step()
    return parts[0].item(), float(mesh.loss.all_reduce(parts[1].item()))


def through_every_mesh(*sizes):
    """The first ranks form groups of these sizes, and each of them also follows alone."""
    world, alone = dist.world(), dist.Mesh(dist.Communicator())
    dense, step = build(None), 0
    with rn.use_backend("portable"), scratch_folder(world) as folder:
        for size in sorted(sizes, reverse=True):
            comm = world.split(int(world.rank >= size))
            for shape in every_shape(size) if world.rank < size else ():
                mesh = dist.Mesh(comm, **shape)
                assert {axis: getattr(mesh, axis).size for axis in AXES} == shape
                run = build(mesh, seed=step)
                if step:
                    checkpoint.load(folder, *run, comm=comm)
                    assert_same_weights(run[0], dense[0])
                    # Each step is judged from one start, as training magnifies earlier rounding.
                    checkpoint.load(folder, *dense, comm=alone.world)
                expected = take_step(*dense, alone, step)
                assert take_step(*run, mesh, step) == pytest.approx(expected, rel=EXACT), mesh
                assert_same_gradients(run[0], dense[0])
                assert_same_weights(run[0], dense[0])
                checkpoint.save(folder, *run, comm=comm)
                step += 1
    if world.rank == 0:
        print(f"{step} meshes")


@pytest.mark.parametrize(("sizes", "count"), [((8,), 20), ((7, 6), 20), ((5, 4, 3, 2, 1), 23)])
def test_every_mesh_follows_one_process(sizes, count):
    assert f"{count} meshes" in run_on_ranks(sizes[0], through_every_mesh, *sizes).stdout


def test_a_context_rank_keeps_its_share_of_the_activations():
    run_on_ranks(4, check_what_is_kept)


def check_what_is_kept():
    def kept_for_backward(comm, name):
        config = models.DecoderConfig(hidden_size=64, layer_types=[name])
        model = models.parallelize(models.Decoder(config), dist.Mesh(comm, context=comm.size))
        ids = np.zeros((1, 1024), int)
        model(ids[:, :8])  # makes the weights, and imports what is loaded late
        tracemalloc.start()
        with rn.Tape() as tape:
            loss = model(ids, labels=ids).loss_sum()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        tape.backward(loss)
        return kept

    with rn.use_backend("portable"):
        for name in models.configs.BUILT_IN_MIXERS:
            whole = kept_for_backward(dist.Communicator(), name)
            assert kept_for_backward(dist.world(), name) < 1.3 / 4 * whole, name


def test_a_rank_counts_through_the_axes_from_the_last():
    run_on_ranks(8, check_the_groups)


def check_the_groups():
    world = dist.world()
    mesh, rank = dist.Mesh(world, replicate=2, context=2), world.rank
    for group, mask in [
        (mesh.replicate, 4),
        (mesh.data, 2),
        (mesh.context, 1),
        (mesh.tensor, 0),
        (mesh.batch, 6),
        (mesh.shards, 3),
        (mesh.loss, 7),
    ]:
        assert group.all_gather_values(rank) == [r for r in range(8) if r & ~mask == rank & ~mask]
    assert repr(mesh) == "Mesh(replicate=2, data=2, context=2, tensor=1)"
    assert repr(dist.Mesh(world, 2, context=2)) == "Mesh(data=2, context=2, tensor=2)"
    with pytest.raises(ValueError, match="context is 3, expected data × context × tensor to be"):
        dist.Mesh(world, context=3)
