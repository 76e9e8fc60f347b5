import numpy as np
import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import nn


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_hand_written_update_changes_the_weights(dtype, is_sharded):
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.constant_(model.weight, 2)
    if is_sharded:
        dist.fully_shard(model, dist.Communicator(), grad_dtype="float32")
    x = np.full((1, 1), 3, dtype)
    with rn.Tape() as tape:
        loss = model(x).sum()
    tape.backward(loss)
    with rn.no_grad():
        for p in model.parameters():
            p -= 0.5 * p.grad
    assert (model.weight.item(), model.weight.dtype, model(x).item()) == (0.5, dtype, 1.5)


def test_a_trainable_tensor_stays_the_same_leaf_and_any_other_is_rebound():
    w = same = rn.tensor([2.0], requires_grad=True)
    w *= 3
    assert w is same
    assert w.tolist() == [6]
    x = other = rn.tensor([2.0])
    x *= 3
    assert (x.tolist(), other.tolist()) == ([6], [2])


def test_a_weight_that_starts_a_broadcast_sum_stays_as_it_is():
    total = bias = rn.Parameter(np.zeros(2))
    total += np.ones((3, 2))
    assert (total.shape, bias.tolist()) == ((3, 2), [0, 0])


def test_an_update_while_recording_is_loud():
    p = weight = rn.Parameter(np.ones(2))
    with rn.Tape():
        with pytest.warns(rn.GradientWarning, match=r"`p -= 1` leaves the weight.*no_grad"):
            p -= 1
        for change in (weight.zero_, lambda: rn.tensor([0.0, 0]).add_(p)):
            with pytest.raises(rn.TapeError, match="in place"):
                change()
        with pytest.raises(rn.TapeError, match="masked_fill"):
            p[0] = 1
    assert weight.tolist() == [1, 1]


def test_an_update_between_forward_and_backward_is_refused():
    p = rn.Parameter(np.ones(2))
    with rn.Tape() as tape:
        loss = (p * p).sum()
    p[0] = 5
    with pytest.raises(rn.TapeError, match="changed between forward and backward"):
        tape.backward(loss)


def test_methods():
    x = rn.tensor([1.0, 2, 3], dtype="float32")
    assert x.add_(np.ones(3), alpha=2).sub_(1).mul_(4).div_(2) is x
    assert x.tolist() == [4, 6, 8]
    assert x.lerp_(rn.tensor([0, 0, 0], dtype="float32"), 0.25).clamp_(max=5).tolist() == [
        3,
        4.5,
        5,
    ]
    x[x > 4.7] = -np.inf
    assert x.masked_fill_(x == 3, 1).tolist() == [1, 4.5, -np.inf]
    assert (x.fill_(2).tolist(), x.copy_([3, 4, 5]).tolist()) == ([2, 2, 2], [3, 4, 5])
    assert x.zero_().requires_grad_().requires_grad
    with pytest.raises(ValueError, match="expected int64"):
        rn.tensor([1]).mul_(0.5)
