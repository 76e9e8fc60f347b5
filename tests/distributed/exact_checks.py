"""A user's own loop in exact mode gives the bits of one process, whatever the ranks do."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import losses, models, nn, ops, optim
from tests.distributed.harness import Checks, backward, normal, total
from tests.support.configs import HYBRID

CHECKS = Checks()
ROWS = 7


def check_in_exact_mode(check):
    @functools.wraps(check)
    def run(comm):
        with rn.use_backend("cpu"), rn.exact_mode():
            check(comm)

    return CHECKS.add(run)


class Branching(nn.Module):
    """The data choose the blocks, which run in any order, and again. One never runs."""

    def __init__(self, dtype):
        self.blocks = nn.ModuleList(nn.Linear(9, 9, dtype=dtype) for _ in range(5))
        self.gain = nn.init.normal((9,), dtype=dtype)

    def forward(self, x, route):
        x = ops.linear(x, self.blocks[1].weight) if len(route) == 2 else x
        for number in route:
            block = self.blocks[number]
            x = ops.tanh(rn.recompute(block, x) if number == 2 else block(x))
        return ops.dropout(x, 0.2) * ops.relu(-self.gain)


ROUTES = [[0, 0, 1], [3, 2, 0], [2], [0, 1], [1, 3, 1, 3], [], [2, 0, 2], [4]]
"""By a micro-batch's first row. The last is that of a rank with no rows."""


def build(dtype):
    rn.manual_seed(1)
    return Branching(dtype)


def loss_of(model, step, rows):
    """The model is called twice, as for a pair of answers."""
    x = rn.tensor(normal(ROWS, 9, seed=step)[rows], dtype=model.gain.dtype)
    with rn.random_step(step, rows=rows):
        first, second = model(x, ROUTES[rows.start]), model(x * 2, ROUTES[rows.start][1:])
        return total(-first * (ops.tanh(second) + 1))


def bits(array):
    return None if array is None else (array.dtype.name, array.tobytes())


@check_in_exact_mode
def micro_batches_are_added_in_their_order(comm):
    """The judge is a dense model, whose gradients NumPy adds. Another tape is left waiting."""
    sharded, dense, expected = dist.fully_shard(build("float32"), comm), build("float32"), {}
    with rn.Tape() as _waiting:
        loss_of(sharded, 0, range(1))
    for rows in comm.micro_batches(ROWS, 1):
        backward(lambda rows=rows: loss_of(sharded, 0, rows))
    for row in range(ROWS):
        dense.zero_grad()
        backward(lambda row=row: loss_of(dense, 0, range(row, row + 1)))
        for name, parameter in dense.named_parameters():
            if parameter.grad is not None:
                expected[name] = expected.get(name, np.float32(0)) + parameter.grad
    assert len(expected) == 9
    for name, parameter in sharded.named_parameters():
        whole = parameter.grad
        whole = None if whole is None else dist.placement_of(parameter).gather(whole)
        assert bits(whole) == bits(expected.get(name)), name


class Centred(optim.UpdateRule):
    """It takes every kind of reduction."""

    def update(self, weight, grad, state, step):
        centred = grad - step.sum(grad) / math.prod(step.shape)
        return weight - step.lr * centred / (step.norm(centred) + step.max(abs(grad)) + 1e-3), state


def muon(model):
    matrices = [block.weight for block in model.blocks]
    rest = [p for p in model.parameters() if len(p.whole_shape) == 1]
    return optim.MuonAdamW(matrices, rest, 0.02, clipping=optim.ClipByGlobalNorm(0.1))


def trained(comm, dtype, build_optimizer, size, mesh=None, **options):
    model = dist.fully_shard(build(dtype), mesh or comm, **options)
    optimizer, history = build_optimizer(model), []
    for step in range(3):
        parts = comm.micro_batches(ROWS, size)
        shares = [backward(lambda s=step, rows=rows: loss_of(model, s, rows)) for rows in parts]
        optimizer.step()
        optimizer.zero_grad()
        history += [
            comm.exact_sum(shares),
            bits(optimizer.gradient_norm),
            optimizer.weight_digest(),
        ]
    state = optimizer.full_state_dict()["state"]
    arrays = [x for entry in state.values() for x in entry.values() if isinstance(x, np.ndarray)]
    return history, [bits(x) for x in [*dist.full_state_dict(model).values(), *arrays]]


@check_in_exact_mode
def own_loops_give_the_bits_of_one_process(comm):
    clipping = optim.ClipByNorm(0.1)
    for dtype, build_optimizer, size, options in (
        ("float32", muon, 1, {}),
        ("float64", muon, 2, {}),
        ("float32", muon, 3, {"compute_dtype": "bfloat16", "reshard_after_forward": False}),
        ("bfloat16", lambda m: optim.Fp32MasterOptimizer(muon(m)), 1, {}),
        ("float32", lambda m: optim.SGD(m.parameters(), 0.1, momentum=0.9), ROWS, {}),
        ("float32", lambda m: optim.Adam(m.parameters(), clipping=clipping), 2, {}),
        ("float64", lambda m: optim.RuleOptimizer(m.parameters(), Centred(), 0.1), 2, {}),
    ):
        alone = trained(dist.Communicator(), dtype, build_optimizer, size, **options)
        assert trained(comm, dtype, build_optimizer, size, **options) == alone, (dtype, size)


@check_in_exact_mode
def a_digest_does_not_depend_on_the_mesh(comm):
    def digest(mesh):
        rn.manual_seed(0)
        model = models.Decoder(HYBRID)
        return optim.AdamW((models.parallelize(model, mesh) if mesh else model).parameters())

    tensor = 2 if comm.size % 2 == 0 else 1
    meshes = None, dist.Mesh(comm), dist.Mesh(comm, tensor=tensor)
    assert len({digest(mesh).weight_digest() for mesh in meshes}) == 1


@check_in_exact_mode
def sums_over_ranks_are_in_their_order(comm):
    terms = (normal(comm.size, 99) * 10.0 ** normal(comm.size, 99, seed=1)).astype(np.float32)
    assert bits(comm.all_reduce(terms[comm.rank])) == bits(functools.reduce(np.add, terms))
    assert comm.exact_sum(terms[comm.rank]) == float(sum(map(Fraction, terms.ravel().tolist())))


@check_in_exact_mode
def what_cannot_be_exact_is_refused_or_named(comm):
    x, unsharded = rn.tensor(np.ones((2, 3), np.float32)), nn.Linear(3, 3)
    with pytest.warns(RuntimeWarning, match="use fully_shard"):
        optim.AdamW(unsharded.parameters()).step()
    sharded = dist.fully_shard(nn.Linear(3, 3), comm)
    with pytest.warns(RuntimeWarning, match="this rank's slice of parameter 'weight'"):
        backward(lambda: total(sharded.weight))
    with pytest.warns(RuntimeWarning, match="use rn.random_step"):
        ops.dropout(x, 0.5)
    with pytest.raises(ValueError, match="total_weight is missing"):
        losses.LossTerms(x).global_mean(comm)
    with pytest.warns(RuntimeWarning, match="comm.micro_batches"):
        comm.rows(4)
    with pytest.warns(RuntimeWarning, match="running statistics"):
        nn.BatchNorm1d(3)(x)
