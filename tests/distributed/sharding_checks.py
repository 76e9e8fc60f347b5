"""fully_shard against the same module on one process, whatever the module does."""

import copy
import weakref
from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, nn, ops
from ruda_np.distributed import sharding
from tests.distributed.harness import (
    EXACT,
    F64,
    Checks,
    assert_same_gradients,
    assert_same_weights,
    backward,
    normal,
    share,
    total,
    twins,
)
from tests.support.compare import assert_close

CHECKS = Checks()


class Block(nn.Module):
    def __init__(self, recompute=False):
        self.recompute = recompute
        self.norm = nn.LayerNorm(3, **F64)
        self.linear = nn.Linear(3, 3, **F64)
        self.gain = rn.Parameter(np.float64(0.7))
        self.dropout = nn.Dropout(0.3)

    def branch(self, x):
        return self.dropout(ops.tanh(self.linear(self.norm(x)))) * self.gain

    def forward(self, x):
        return x + (rn.recompute(self.branch, x) if self.recompute else self.branch(x))


class Stack(nn.Module):
    """Three blocks between the two uses of a tied 5×3 table."""

    def __init__(self, recompute=None):
        self.recompute = recompute
        self.table = nn.Embedding(5, 3, **F64)
        self.blocks = nn.ModuleList(Block(recompute in ("inside", "both")) for _ in range(3))
        self.head = nn.TransformerHead(3, 5, tied_to=self.table.weight)

    def features(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = rn.recompute(block, x) if self.recompute in ("outside", "both") else block(x)
        return x

    def forward(self, ids):
        whole = self.recompute == "all blocks"
        return self.head(rn.recompute(self.features, ids) if whole else self.features(ids))


IDS = np.random.default_rng(0).integers(5, size=(5, 4))
COTANGENT = normal(5, 4, 5)


def stack_step(model, rows, call=None):
    with rn.random_step(0, rows=rows):
        return backward(lambda: total((call or model)(IDS[rows]) * COTANGENT[rows]))


def assert_same_stack(comm, sharded, dense, call=None, steps=2):
    """From the second step on, gathers are prefetched and gradients accumulate."""
    for _ in range(steps):
        loss = comm.all_reduce(stack_step(sharded, share(5, comm), call))
        assert_close(loss, stack_step(dense, range(5)), EXACT)
        assert_same_gradients(sharded, dense)


@CHECKS.add
def slices_are_flat_and_padded_with_zeros(comm):
    layer = nn.Module()
    weight = layer.weight = rn.Parameter(np.arange(1.0, 6.0).reshape(5, 1))
    assert dist.fully_shard(layer, comm) is layer
    size = -(-5 // comm.size)
    padded = np.pad(np.arange(1.0, 6.0), (0, size * comm.size - 5))
    assert layer.weight is weight
    np.testing.assert_array_equal(weight.data, padded.reshape(comm.size, size)[comm.rank])
    assert weight.placement.shape == (5, 1)


@CHECKS.add
def every_option_and_every_place_for_recomputation(comm):
    for recompute in (None, "inside", "outside", "both", "all blocks"):
        sharded, dense = twins(lambda recompute=recompute: Stack(recompute))
        assert_same_stack(comm, dist.fully_shard(sharded, comm), dense)
    for options in ({"reshard_after_forward": False}, {"prefetch": False}, {"blocks": []}):
        sharded, dense = twins(Stack)
        assert_same_stack(comm, dist.fully_shard(sharded, comm, **options), dense)
    assert_same_stack(comm, sharded, dense, lambda ids: rn.recompute(sharded, ids))
    assert sharded.head.projection.weight is sharded.table.weight


@CHECKS.add
def blocks_sharded_one_by_one_and_large_weights(comm):
    sharded, dense = twins(Stack)
    for module in (*sharded.blocks, sharded):
        dist.fully_shard(module, comm)
    assert_same_stack(comm, sharded, dense)
    sharded, dense = twins(Stack)
    with mock.patch.object(sharding, "_TRAVELS_ALONE", 9):
        assert_same_stack(comm, dist.fully_shard(sharded, comm), dense)


@CHECKS.add
def one_collective_a_block(comm):
    # The table and the head's bias are one block, and there are three more.
    for recompute, options, gathers in [
        (None, {}, 8),
        ("inside", {}, 8),
        ("outside", {}, 8),
        (None, {"reshard_after_forward": False}, 4),
    ]:
        model = dist.fully_shard(Stack(recompute), comm, **options)
        for _ in range(3):
            comm.traffic.clear()
            stack_step(model, range(5))
            expected = {"all_gather": gathers, "reduce_scatter": 4}
            found = {name: count for name, count in comm.traffic.calls.items() if name != "vote"}
            assert found == (expected if comm.size > 1 else {}), (recompute, options, found)


@CHECKS.add
def weights_are_freed_and_the_next_block_is_prefetched(comm):
    model, memories, gathers = Stack(), [], []

    def watch(block):
        def wrapper(call, x):
            assert comm.size == 1 or all(memory() is None for memory in memories)
            weight = block.linear.weight.data
            memories.append(weakref.ref(weight if weight.base is None else weight.base))
            gathers.append(comm.traffic.calls["all_gather"])
            return call(x)

        block.wrap_calls(wrapper)

    for block in model.blocks:
        watch(block)
    dist.fully_shard(model, comm)
    with rn.use_backend("reference"):
        for _ in range(2):
            comm.traffic.clear()
            stack_step(model, range(5))
    assert comm.size == 1 or gathers == [2, 3, 4, 3, 4, 4]
    assert comm.size == 1 or all(memory() is None for memory in memories)


class Router(nn.Module):
    """Calls the experts that it is told to, reads one's weights directly, and leaves one out."""

    def __init__(self, recompute):
        self.recompute = recompute
        self.experts = nn.ModuleList(Block() for _ in range(4))
        self.offset = rn.Parameter(normal(3))
        self.unused = rn.Parameter(normal(2))

    def forward(self, x, route, comm):
        for expert in route:
            if expert == "direct":
                x = ops.linear(x, self.experts[2].linear.weight) + self.offset
            else:
                expert = self.experts[expert]
                x = rn.recompute(expert, x) if self.recompute else expert(x)
        assert comm.all_reduce(1) == comm.size
        return x


@CHECKS.add
def ranks_take_different_paths(comm):
    routes = [[0], [1], [], [1, 0, 1], ["direct", 0], [0, 0]]
    for recompute in (False, True):
        sharded, dense = twins(lambda recompute=recompute: Router(recompute).eval())
        dist.fully_shard(sharded, comm)

        def run(model, rank, step, comm):
            x = rn.tensor(normal(2, 3, seed=rank), requires_grad=True)
            route = routes[(rank + step) % len(routes)]
            backward(lambda: ops.tanh(model(x, route, comm)).sum())

        for step in (0, 0, 1, 2, 3, 4):
            sharded.zero_grad()
            dense.zero_grad()
            run(sharded, comm.rank, step, comm)
            for rank in range(comm.size):
                run(dense, rank, step, dist.Communicator())
            if any(parameter.grad is not None for parameter in dense.parameters()):
                assert_same_gradients(sharded, dense)
        assert sharded.unused.grad is None
        assert sharded.experts[3].gain.grad is None


@CHECKS.add
def a_loss_that_misses_the_model_on_some_ranks(comm):
    sharded, dense = twins(Stack)
    dist.fully_shard(sharded, comm)
    other = rn.Parameter(np.zeros((5, 4, 5)))
    stack_step(sharded, range(5), lambda ids: (sharded(ids), other)[comm.rank > 0])
    stack_step(dense, range(5))
    assert_same_gradients(sharded, dense)


class Bypass(nn.Module):
    def __init__(self):
        self.gain, self.column = rn.Parameter(np.float64(0.7)), rn.Parameter(normal(2, 1))

    def forward(self, x, used):
        return ops.matmul(x, self.column) * self.gain if used else x[:, :1]


@CHECKS.add
def a_rank_that_uses_no_weight_at_all(comm):
    x = normal(3, 2)
    for call in (Bypass.__call__, rn.recompute):
        sharded, dense = twins(Bypass)
        dist.fully_shard(sharded, comm)
        backward(lambda call=call, model=sharded: total(call(model, x, comm.rank == 0)))
        backward(lambda model=dense: total(model(x, True)))
        assert_same_gradients(sharded, dense)


@CHECKS.add
def a_replay_that_only_one_rank_needs(comm):
    """That rank gathers before its backward pass reaches the call, while the others are in it."""
    sharded, dense = twins(Stack)
    dist.fully_shard(sharded, comm)
    other = rn.Parameter(np.zeros((5, 4, 5)))

    def on_rank_0(ids):
        return (rn.recompute(lambda: ops.tanh(sharded(ids))), other)[comm.rank > 0]

    for _ in range(3):
        stack_step(sharded, range(5), on_rank_0)
        stack_step(dense, range(5), lambda ids: ops.tanh(dense(ids)))
        assert_same_gradients(sharded, dense)


@CHECKS.add
def groups_of_the_users_own_train_apart(comm):
    if comm.size > 1:
        from mpi4py import MPI

        half = dist.Communicator(MPI.COMM_WORLD.Split(comm.rank % 2, -comm.rank))
        sharded, dense = twins(Stack)
        assert_same_stack(half, dist.fully_shard(sharded, half), dense, steps=1 + comm.rank % 2)


@CHECKS.add
def parameters_in_containers_are_refused(comm):
    model = Bypass()
    for hidden in ([model.gain], {"a": (rn.Parameter(normal(2)),)}, (nn.Linear(1, 1),)):
        model.hidden = hidden
        with pytest.raises(ValueError, match=r"Bypass\.hidden is a \w+ with parameters in it"):
            dist.fully_shard(model, comm)
    assert model.gain.placement is None
    model.child = nn.Linear(1, 1)
    model.hidden = (model.child, rn.Parameter(normal(2), requires_grad=False), "text")
    dist.fully_shard(model, comm)


@CHECKS.add
def freezing_inside_a_gathered_block_lasts(comm):
    model = dist.fully_shard(Bypass(), comm)
    with dist.gathered(model):
        model.gain.requires_grad = False
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, True]


@CHECKS.add
def frozen_weights(comm):
    sharded, dense = twins(Stack)
    for model in (sharded, dense):
        model.blocks[1].requires_grad_(False)
        model.blocks[2].linear.weight.requires_grad = False
    assert_same_stack(comm, dist.fully_shard(sharded, comm), dense)
    comm.traffic.clear()
    stack_step(sharded, share(5, comm))
    assert comm.traffic.calls["reduce_scatter"] == (3 if comm.size > 1 else 0)
    for model in (sharded, dense):
        model.requires_grad_(True).zero_grad()
    with rn.Tape() as tape:
        loss = sharded(IDS).sum()
    sharded.requires_grad_(False)
    tape.backward(loss)
    sharded.requires_grad_(True)
    assert_same_stack(comm, sharded, dense)


@CHECKS.add
def means_are_not_averaged(comm):
    """One token with loss 4 and three with loss 1, as micro-batches and as ranks."""
    layer = nn.Linear(1, 1, bias=False, **F64)
    layer.weight.data = np.ones((1, 1))
    dist.fully_shard(layer, comm)
    tokens, mean = np.array([[4.0], [1.0], [1.0], [1.0]]), 0.0
    for part in (tokens[:1], tokens[1:]):
        x = part[share(len(part), comm)]
        mean += backward(
            lambda x=x: losses.LossTerms(layer(x)[:, 0]).global_mean(comm, total_weight=4)
        )
    assert mean == 1.75
    assert layer.weight.placement.gather(layer.weight.grad).item() == 1.75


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
def a_context_keeps_ties_between_modules(comm):
    sharded, dense = twins(Stack)
    context = dist.ShardingContext(comm)
    context.shard(sharded.table)
    context.shard(sharded.blocks)
    dist.fully_shard(sharded.head, comm, context=context)
    assert list(map(id, context.parameters())) == list(map(id, sharded.parameters()))
    assert_same_stack(comm, sharded, dense)
    with pytest.raises(ValueError, match="another communicator"):
        dist.fully_shard(sharded.head, dist.Communicator())


@CHECKS.add
def compute_and_gradient_dtypes(comm):
    sharded, dense = twins(lambda: nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 2)))
    dist.fully_shard(sharded, comm, compute_dtype="bfloat16")
    dense.to("bfloat16")
    for parameter in dense.parameters():
        parameter.grad_dtype = "float32"
    x = normal(5, 3).astype("float32")
    comm.traffic.clear()
    assert sharded(x).dtype == "float32"
    np.testing.assert_array_equal(sharded(x), dense(x.astype(rn.bfloat16)).to("float32"))
    backward(lambda: total(sharded(x[share(5, comm)])))
    backward(lambda: dense(x.astype(rn.bfloat16)).sum())
    assert all(p.dtype == p.grad.dtype == "float32" for p in sharded.parameters())
    assert_same_gradients(sharded, dense, 1e-6)

    # Rank 0 adds 256 and each other rank 1, which a sum in bfloat16 would lose.
    for grad_dtype in ("float32", None):
        layer = dist.fully_shard(nn.Linear(1, 1, dtype="bfloat16"), comm, grad_dtype=grad_dtype)
        x = np.array([[1 if comm.rank else 256]], rn.bfloat16)
        backward(lambda layer=layer, x=x: layer(x).sum())
        expected = np.array([[255 + comm.size]], grad_dtype or rn.bfloat16)
        found = layer.weight.placement.gather(layer.weight.grad)
        np.testing.assert_array_equal(found, expected, strict=True)


@CHECKS.add
def one_block_of_several_dtypes(comm):
    def build():
        token, position = nn.Embedding(5, 3, dtype="bfloat16"), nn.Embedding(4, 3, **F64)
        types, norm = nn.Embedding(1, 3, dtype="float16"), nn.LayerNorm(3)
        return nn.TransformerEmbeddings(token, position, types, norm=norm)

    sharded, dense = twins(build)
    dist.fully_shard(sharded, comm)
    arguments, dtypes = (IDS, IDS % 4, IDS * 0), ("float64", "float32")
    found, expected = (model(*arguments, embedding_dtypes=dtypes) for model in (sharded, dense))
    np.testing.assert_array_equal(found.data, expected.data, strict=True)


@CHECKS.add
def a_rank_reads_only_its_own_slice(comm):
    reads = []

    def source(start, stop):
        reads.append((start, stop))
        return np.arange(start, stop, dtype="float64")

    layer = nn.Linear(24, 2, bias=False, **F64)
    layer.weight._defer(source)
    dist.fully_shard(layer, comm)
    assert not reads
    np.testing.assert_array_equal(dist.full_state_dict(layer)["weight"].ravel(), np.arange(48))
    assert reads == [(48 // comm.size * comm.rank, 48 // comm.size * (comm.rank + 1))]


@CHECKS.add
def whole_weights_go_in_and_out(comm):
    sharded, dense = dist.fully_shard(Stack(), comm), Stack()
    dist.load_full_state_dict(sharded, dense.state_dict())
    assert_same_weights(sharded, dense, 0)
    other = dist.fully_shard(Stack(), comm)
    other.load_state_dict(sharded.state_dict())
    assert_same_weights(other, dense, 0)
    with pytest.raises(ValueError, match=r"table.weight has shape \[3, 5\], expected \[5, 3\]"):
        dist.load_full_state_dict(sharded, {"table.weight": np.zeros((3, 5))}, strict=False)


@CHECKS.add
def a_tape_for_chosen_leaves(comm):
    sharded, dense = twins(lambda: Stack().eval())
    dist.fully_shard(sharded, comm)
    for model, rows in ((sharded, share(5, comm)), (dense, range(5))):
        with rn.Tape(leaves=[model.blocks[1].gain]) as tape:
            loss = total(model(IDS[rows]))
        tape.backward(loss)
    assert_same_gradients(sharded, dense)


@CHECKS.add
def errors_leave_the_module_usable(comm):
    sharded, dense = twins(Stack)
    dist.fully_shard(sharded, comm)
    assert_same_stack(comm, sharded, dense)
    with pytest.raises(IndexError):
        sharded(IDS + 9)

    class Failing(rn.Node):
        def forward(self, x):
            return x

        def backward(self, grad):
            raise ZeroDivisionError

    remove = sharded.blocks[2].linear.wrap_calls(lambda call, x: call(Failing().apply(x)))
    with pytest.raises(ZeroDivisionError):
        stack_step(sharded, range(5))
    remove()
    assert_same_stack(comm, sharded, dense)

    with rn.Tape() as tape:
        loss = sharded(IDS).sum()
    sharded.blocks[0].gain.mark_updated()
    with pytest.raises(rn.TapeError, match=r"'blocks\.0\.gain' changed"):
        tape.backward(loss)
    with pytest.raises(ValueError, match="cannot be copied"):
        copy.deepcopy(sharded)
    with pytest.raises(ValueError, match="would be lost"), dist.gathered(sharded):
        sharded.load_state_dict(dense.state_dict())
    sharded.late = rn.Parameter(np.ones(2))
    with pytest.raises(ValueError, match="'late' was added after fully_shard"):
        stack_step(sharded, range(5))
    if comm.size > 1:
        with pytest.raises(ValueError, match="on rank 1 differs from rank 0's"):
            dist.fully_shard(nn.Linear(2, 2 + comm.rank), comm)
