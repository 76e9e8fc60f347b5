"""Whole weights outside `forward`: what works inside a `gathered` block, and what is refused."""

from types import SimpleNamespace

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import checkpoint, nn, ops, optim
from ruda_np import distributed as dist
from tests.distributed.harness import (
    EXACT,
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
from tests.distributed.small_models import (
    COTANGENT,
    IDS,
    Block,
    Bypass,
    Stack,
    assert_same_stack,
    stack_step,
)
from tests.support.compare import assert_close

CHECKS = Checks()


class Nested(nn.Module):
    """It keeps its layers in a namespace, and names them itself."""

    def __init__(self):
        self.layers = SimpleNamespace(first=nn.Linear(3, 3, **F64), last=nn.Linear(3, 2, **F64))

    def named_children(self):
        return iter(vars(self.layers).items())

    def forward(self, x):
        return ops.linear(self.layers.first(x), self.layers.last.weight)


@CHECKS.add
def children_that_a_module_names_itself_are_gathered(comm):
    rn.manual_seed(0)
    model, x = Nested(), np.arange(6.0).reshape(2, 3)
    expected = model(x).numpy()
    assert_close(dist.fully_shard(model, comm)(x).numpy(), expected, EXACT)


@CHECKS.add
def a_gathered_head_serves_many_chunks(comm):
    def build():
        head = nn.TransformerHead(3, 5, norm=nn.RMSNorm(3, **F64), **F64)
        head = nn.AdaptedTransformerHead(head, 2, 3.0)
        head.projection.lora_b.data = normal(2, 5)
        return head

    sharded, dense = twins(build)
    dist.fully_shard(sharded, comm)

    def loss(head, rank):
        with dist.gathered(head):
            assert head.projection.weight.shape == (3, 5)
            return sum(ops.tanh(head(normal(2, 3, seed=i))).sum() for i in range(rank + 2))

    comm.traffic.clear()
    backward(lambda: loss(sharded, comm.rank))
    assert comm.size == 1 or comm.traffic.calls["reduce_scatter"] == 1
    assert comm.size == 1 or comm.traffic.calls["all_gather"] == 1
    backward(lambda: sum(loss(dense, rank) for rank in range(comm.size)))
    assert_same_gradients(sharded, dense)


@CHECKS.add
def weights_outside_forward(comm):
    sharded, dense = twins(Stack)
    dist.fully_shard(sharded, comm)

    def by_method(ids):
        with dist.gathered(sharded, lazy=True):
            head = sharded.head.projection
            return ops.linear(sharded.features(ids), sharded.table.weight, head.bias)

    def with_a_weight_that_left_the_block(ids):
        with dist.gathered(sharded, lazy=True):
            x, head = sharded.features(ids), sharded.head.projection
            weight, bias = head.weight, head.bias
        return ops.linear(x, weight, bias)

    assert_same_stack(comm, sharded, dense, by_method)
    assert_same_stack(comm, sharded, dense, with_a_weight_that_left_the_block)
    assert_same_stack(comm, sharded, dense, lambda ids: sharded.head(sharded.features(ids)))
    with dist.gathered(sharded):
        stack_step(sharded, share(5, comm))
    stack_step(dense, range(5))
    assert_same_gradients(sharded, dense)
    with dist.gathered(sharded.eval()):
        comm.traffic.clear()
        for _ in range(comm.rank + 1):
            assert_close(sharded(IDS), dense.eval()(IDS), EXACT)
        assert not comm.traffic.calls


@CHECKS.add
def gathered_blocks_need_not_nest(comm):
    """Two generators end in the order that they began, and a backward may follow the block."""
    sharded, dense = twins(lambda: Stack("inside"))
    first, second = (dist.gathered(dist.fully_shard(m, comm)) for m in (sharded, Stack()))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert_same_stack(comm, sharded, dense)

    rows = share(5, comm)
    with dist.gathered(sharded), rn.random_step(0, rows=rows), rn.Tape() as tape:
        loss = total(sharded(IDS[rows]) * COTANGENT[rows])
    tape.backward(loss)
    stack_step(dense, range(5))
    assert_same_gradients(sharded, dense)


@CHECKS.add
def freezing_inside_a_gathered_block_lasts(comm):
    model = dist.fully_shard(Bypass(), comm)
    with dist.gathered(model):
        model.gain.requires_grad = False
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, True]


@CHECKS.add
def gathered_weights_are_read_only(comm):
    sharded, dense = twins(Stack)
    dist.fully_shard(sharded, comm)
    for lazy in (False, True):
        with dist.gathered(sharded, lazy=lazy):
            weight = sharded.table.weight
            for array in (weight.data, weight.numpy(), np.asarray(weight)):
                with pytest.raises(ValueError, match="read-only"):
                    array[0] = 0
            with pytest.raises(ValueError, match="would be lost"):
                sharded.load_state_dict(dense.state_dict())
            with pytest.raises(ValueError, match="load outside"):
                dist.load_full_state_dict(sharded, dense.state_dict())
    assert_same_weights(sharded, dense, 0)


@CHECKS.add
def training_and_saving_inside_a_gathered_block_reach_the_slices(comm):
    sharded, dense = twins(Stack)
    dist.fully_shard(sharded, comm)
    for model, rows in ((sharded, share(5, comm)), (dense, range(5))):
        with dist.gathered(model):
            optimizer = optim.AdamW(model.parameters(), 0.1, eps=1e-3)
            for _ in range(2):
                model.zero_grad()
                stack_step(model, rows)
                optim.clip_grad_norm(model.parameters(), 0.5)
                optimizer.step()
    assert_same_gradients(sharded, dense)
    assert_same_weights(sharded, dense)

    loaded = dist.fully_shard(Stack(), comm)
    with scratch_folder(comm) as folder, dist.gathered(sharded), dist.gathered(loaded):
        checkpoint.save(folder, sharded, comm=comm)
        checkpoint.load(folder, loaded, comm=comm)
        assert_close(loaded.table.weight.data, dense.table.weight.data, EXACT)
    assert_same_weights(loaded, dense)


@CHECKS.add
def a_prefetch_from_before_an_update_is_not_used(comm):
    """In one block, the last gather of a call comes to prefetch the first of the next call."""
    x, results = normal(2, 3), []
    sharded, dense = twins(lambda: nn.Sequential(Block(), Block()).eval())
    for model in (dist.fully_shard(sharded, comm), dense):
        optimizer = optim.AdamW(model.parameters(), 0.1, weight_decay=1)
        for parameter in model.parameters():
            parameter.grad = np.zeros(parameter.shape)
        with dist.gathered(model, lazy=True):
            for _ in range(4):
                y = model(x)
                optimizer.step()
        results.append(y)
    assert_close(*results, EXACT)
