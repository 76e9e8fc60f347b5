"""Tensor-parallel layers against the dense ones, alone and under fully_shard, on every mesh."""

import functools

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, nn, ops
from tests.distributed.harness import (
    EXACT,
    F64,
    Checks,
    assert_same_gradients,
    assert_same_weights,
    backward,
    meshes,
    normal,
    share,
    twins,
    with_adapters,
)
from tests.support.compare import assert_close

CHECKS = Checks()
equal = np.testing.assert_array_equal


def assert_same_layer(comm, build, split, x):
    """Outputs, input gradients, weight gradients and initial weights, with dropout on."""
    for mesh in meshes(comm):
        divided, dense = twins(build)
        split(divided, mesh.tensor)
        assert_same_weights(divided, dense, 0)
        dist.fully_shard(divided, mesh.data)
        results = []
        for model, rows in ((dense, range(len(x))), (divided, share(len(x), mesh.data))):
            given = rn.tensor(x[rows], requires_grad=x.dtype.kind == "f")
            with rn.random_step(0, rows=rows), rn.Tape() as tape:
                y = model(given)
            tape.backward(y, normal(len(x), *y.shape[1:], seed=1)[rows])
            results.append((y.data, given.grad))
        for expected, found in zip(*results, strict=True):
            if expected is not None:
                assert_close(found, expected[rows], EXACT)
        assert_same_gradients(divided, dense)


@CHECKS.add
def the_four_regions(comm):
    size, own = comm.size, slice(2 * comm.rank, 2 * comm.rank + 2)
    whole, cotangent = normal(3, 2 * size), normal(3, 2 * size, seed=1)
    weight, total = comm.rank + 1, size * (size + 1) / 2
    for region, x, y, dy, dx in [
        (dist.copy_to_region, whole, whole, cotangent * weight, cotangent * total),
        (dist.reduce_from_region, whole * weight, whole * total, cotangent, cotangent),
        (dist.scatter_to_region, whole, whole[:, own], cotangent[:, own], cotangent),
        (dist.gather_from_region, whole[:, own], whole, cotangent, cotangent[:, own]),
    ]:
        for dtype, tolerance in (("float64", 1e-15), (rn.bfloat16, 2**-6)):
            found, pullback = rn.vjp(functools.partial(region, comm=comm), x.astype(dtype))
            (gradient,) = pullback(dy.astype(dtype))
            assert found.dtype == gradient.dtype == dtype
            assert_close(found, y, tolerance)
            assert_close(gradient, dx, tolerance)
    equal(dist.gather_from_region(dist.scatter_to_region(whole.T, comm, 0), comm, 0), whole.T)
    with pytest.raises(ValueError, match="length 0 on axis 1"):
        dist.scatter_to_region(np.empty((2, 0)), comm)


@CHECKS.add
def regions_that_the_loss_misses(comm):
    for region in (dist.copy_to_region, dist.scatter_to_region):
        for users in ([0], []):
            x, other = (rn.Parameter(np.ones(comm.size)) for _ in range(2))
            with rn.Tape() as tape:
                y = region(x, comm)
                loss = (y if comm.rank in users else other).sum()
            tape.backward(loss)
            assert x.grad[0] == 1 if users else x.grad is None


@CHECKS.add
def column_and_row_layers(comm):
    def build(layout, adapted):
        first, second = (nn.Linear(*n, layout=layout, **F64) for n in ((9, 11), (11, 2)))
        model = nn.Sequential(first, nn.Tanh(), second)
        return with_adapters(model, ["0", "2"]).requires_grad_() if adapted else model

    def split(model, comm, whole_between):
        dist.column_parallel(model[0], comm, gather_output=whole_between)
        dist.row_parallel(model[2], comm, input_is_parallel=not whole_between)

    for layout, adapted, whole_between in [
        ("out_in", False, False),
        ("in_out", False, True),
        ("out_in", True, True),
        ("in_out", True, False),
    ]:
        assert_same_layer(
            comm,
            functools.partial(build, layout, adapted),
            functools.partial(split, whole_between=whole_between),
            normal(3, 2, 9),
        )


@CHECKS.add
def mlps_and_token_mixers(comm):
    attention = functools.partial(nn.Attention, 6, head_dim=4, dropout=0.2, bias=True, **F64)
    every_linear = ["q_proj", "k_proj", "v_proj", "o_proj"]
    for build in [
        lambda: nn.GatedMLP(6, 11, bias=True, **F64),
        lambda: nn.MLP(6, 3, activation="gelu", layout="in_out", **F64),
        lambda: attention(9, 3, rotary=nn.Rotary(), qk_norm=nn.RMSNorm, gated=True),
        lambda: with_adapters(attention(4, 1, layout="in_out"), every_linear),
        lambda: nn.GatedDeltaNet(6, 5, 3, num_value_heads=10, value_head_dim=2, **F64),
    ]:
        assert_same_layer(comm, build, dist.tensor_parallel, normal(3, 5, 6))


@CHECKS.add
def a_layer_costs_one_all_reduce_each_way(comm):
    for layer in (nn.GatedMLP(4, 8, **F64), nn.Attention(4, 8, head_dim=2, **F64)):
        dist.tensor_parallel(layer, comm)
        comm.traffic.clear()
        x = rn.tensor(normal(1, 3, 4), requires_grad=True)
        backward(lambda layer=layer, x=x: layer(x).sum())
        assert comm.traffic.calls == ({"all_reduce": 2} if comm.size > 1 else {})
        for parameter in layer.parameters():
            assert comm.all_reduce(parameter.size) == np.prod(parameter.placement.shape)


class TableAndHead(nn.Module):
    def __init__(self, tied):
        token = nn.Embedding(5, 3, padding_idx=3, **F64)
        norm = nn.LayerNorm(3, **F64)
        self.embeddings = nn.TransformerEmbeddings(token, norm=norm, dropout=0.2)
        options = {"tied_to": token.weight} if tied else F64
        self.head = nn.TransformerHead(3, 5, norm=nn.RMSNorm(3, **F64), dropout=0.2, **options)
        if not tied:
            self.head = nn.AdaptedTransformerHead(self.head, 2, 1.5, dropout=0.2).requires_grad_()
            self.head.projection.lora_b.data = normal(2, 5)

    def forward(self, ids):
        return self.head(self.embeddings(ids))

    def split(self, comm, layout, gather_output):
        dist.vocab_parallel_embedding(self.embeddings, comm, layout)
        dist.vocab_parallel_head(self.head, comm, layout, gather_output=gather_output)


IDS = np.array([[0, 3, 4, 1], [2, 2, 3, 0], [4, 1, 1, 3]])


def layouts(size):
    """Even, and uneven with padding that fills whole ranks."""
    uneven = losses.VocabParallelLossLayout([2, 4, 1, 3, 1, 1, 1, 1][:size] if size > 1 else [7], 5)
    return losses.VocabParallelLossLayout.even(5, size), uneven


@CHECKS.add
def vocabulary_layers(comm):
    for tied in (True, False):
        for which in (0, 1):

            def split(model, comm, which=which):
                model.split(comm, layouts(comm.size)[which], gather_output=True)

            assert_same_layer(comm, functools.partial(TableAndHead, tied), split, IDS)


@CHECKS.add
def local_logits_feed_the_sharded_loss(comm):
    for layout in layouts(comm.size):
        divided, dense = twins(lambda: TableAndHead(tied=True).eval())
        divided.split(comm, layout, gather_output=False)
        sharded_loss, labels = losses.VocabParallelCrossEntropy(layout, 0.1), IDS[0, ::-1]
        dense_loss = losses.CrossEntropyLoss(0.1)
        with rn.Tape() as tape:
            logits = divided(IDS[0])
            # A cotangent on the padding must go nowhere.
            padding = logits[:, layout.real_classes(comm.rank) :]
            found = sharded_loss.forward_terms(logits, labels, comm).mean()
            root = found + ops.sum(ops.pad(padding, (0, 1)))
        tape.backward(root)
        assert logits.shape == (4, layout.widths[comm.rank])
        assert not padding.data.any()
        with rn.Tape() as tape:
            expected = dense_loss.forward_terms(dense(IDS[0]), labels).mean()
        tape.backward(expected)
        assert_close(found, expected, EXACT)
        assert_same_gradients(divided, dense)
        with pytest.raises(IndexError, match="holds 5, expected 0 to 4"):
            divided(np.array([5]))


@CHECKS.add
def a_tie_that_is_split_on_one_side_is_refused(comm):
    table = nn.Embedding(9, 2)
    model = nn.Sequential(table, nn.TransformerHead(2, 9, tied_to=table.weight))
    dist.vocab_parallel_embedding(table, comm)
    with pytest.raises(ValueError, match=r"Linear '1\.projection' is not split"):
        dist.fully_shard(model, dist.Communicator())
    dist.vocab_parallel_head(model[1], comm)
    dist.fully_shard(model, dist.Communicator())


@CHECKS.add
def wrong_splits_are_refused(comm):
    def linear():
        return nn.Linear(8, 8)

    with pytest.raises(ValueError, match="split already"):
        dist.row_parallel(dist.column_parallel(linear(), comm), comm)
    with pytest.raises(ValueError, match="call fully_shard last"):
        dist.column_parallel(dist.fully_shard(linear(), comm), comm)
    with pytest.raises(ValueError, match="attach adapters before"):
        nn.LoRALinear(dist.column_parallel(linear(), comm), 2, 1.0)
    with pytest.raises(ValueError, match="layer is a Tanh"):
        dist.column_parallel(nn.Tanh(), comm)
    with pytest.raises(ValueError, match="has no MLP"):
        dist.tensor_parallel(linear(), comm)
    with pytest.raises(ValueError, match="comm is a Mesh"):
        dist.tensor_parallel(nn.MLP(2, 8), dist.Mesh(comm))
    with pytest.raises(ValueError, match="the layout has 9 classes"):
        dist.vocab_parallel_head(linear(), comm, losses.VocabParallelLossLayout.even(9, comm.size))
    first, second = linear(), linear()
    second.weight = dist.column_parallel(first, comm).weight
    with pytest.raises(ValueError, match="two different ways"):
        dist.row_parallel(second, comm)
    if comm.size > 1:
        with pytest.raises(ValueError, match=r"comm must be the Mesh whose `\.tensor`"):
            dist.fully_shard(first, comm)
        with pytest.raises(ValueError, match="out_features is 1"):
            dist.column_parallel(nn.Linear(8, 1), comm)
