"""What would make ranks drift apart is refused, and an error leaves a sharded module usable."""

import copy

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import nn, optim
from tests.distributed.harness import (
    Checks,
    normal,
    twins,
)
from tests.distributed.small_models import (
    IDS,
    Bypass,
    Stack,
    assert_same_stack,
    stack_step,
)

CHECKS = Checks()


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
def an_unsharded_parameter_beside_sharded_ones_needs_one_gradient_on_all_ranks(comm):
    model, gain = dist.fully_shard(Stack(), comm), rn.Parameter(np.float64(2))
    optimizer = optim.AdamW([*model.parameters(), gain])
    stack_step(model, range(5))
    for gradient in (np.array(1.0 + comm.rank), None if comm.rank else np.array(1.0)):
        gain.grad = gradient
        for call in (optimizer.step, lambda: optim.clip_grad_norm(optimizer.parameters, 1)):
            if comm.size > 1:
                with pytest.raises(optim.UnsupportedDistributed, match="differs between ranks"):
                    call()
    assert not optimizer.state
    gain.grad = comm.all_reduce(np.array(1.0 + comm.rank))
    assert optimizer.step()
    assert gain.item() == pytest.approx(2 * (1 - 1e-5) - 1e-3)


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
    sharded.late = rn.Parameter(np.ones(2))
    with pytest.raises(ValueError, match="'late' was added after fully_shard"):
        stack_step(sharded, range(5))
    if comm.size > 1:
        with pytest.raises(ValueError, match="on rank 1 differs from rank 0's"):
            dist.fully_shard(nn.Linear(2, 2 + comm.rank), comm)
