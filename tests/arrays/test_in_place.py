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


def test_any_other_tensor_is_rebound():
    for requires_grad in (False, True):
        x = other = rn.tensor([2.0], requires_grad=requires_grad)
        x *= 3
        assert (x.tolist(), other.tolist()) == ([6], [2])
    with rn.no_grad(), pytest.warns(rn.GradientWarning, match=r"it is no rn\.Parameter"):
        other *= 3


def test_a_forward_pass_that_starts_a_sum_from_a_weight_leaves_it_alone():
    class Total(nn.Module):
        def __init__(self):
            self.start = rn.Parameter(np.zeros(2))

        def forward(self, x):
            h = self.start
            h += x
            return h

    model = Total()
    for block in (rn.no_grad(), rn.Tape(), rn.keep_tensors()):
        with block:
            assert model(np.ones(2)).tolist() == [1, 1]
    assert model.start.tolist() == [0, 0]


def test_an_update_that_cannot_happen_is_loud():
    p = weight = rn.Parameter(np.ones(2))
    with pytest.warns(rn.GradientWarning, match="does not have its shape"):
        p += np.ones((1, 2))
    with pytest.raises(ValueError, match=r"x\[i\] = value"):
        weight[0].zero_()
    with rn.Tape():
        p = weight
        with pytest.warns(rn.GradientWarning, match=r"`p -= 1` makes a new tensor.*no_grad"):
            p -= 1
        for change in (weight.zero_, lambda: rn.tensor([0.0, 0]).add_(p), p[:1].zero_):
            with pytest.raises(rn.TapeError, match="no leaf or view"):
                change()
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize("key", [np.s_[1], np.s_[:, :1], np.s_[[0, 2, 0]], np.s_[..., ::-1]])
def test_a_recorded_result_can_be_assigned_to(key):
    def assigned(x, values):
        y = np.einsum("ij,k->ji", x, np.ones(1))[[2, 0, 1]]
        y = np.tile(np.exp(y), 1)
        total = np.sum(y * y)
        y[key] = values
        y[y > 2] = 0
        np.maximum(y, 0.5, out=y)
        y.sort()
        return y * total

    x, values = np.random.default_rng(0).normal(size=(2, 3, 3))
    values = values[key]
    np.testing.assert_allclose(rn.vjp(assigned, x, values)[0], assigned(x, values))
    assert rn.gradcheck(assigned, x, values)


def test_a_result_that_numpy_writes_to_leaves_the_tape():
    with rn.Tape():
        y = np.exp(rn.Parameter(np.zeros((2, 2))))
        with pytest.warns(rn.GradientWarning, match="fill_diagonal cannot"):
            np.fill_diagonal(y, 0)
    assert (y.tolist(), y.requires_grad) == ([[0, 1], [1, 0]], False)


@pytest.mark.parametrize(
    "update",
    [
        lambda p: p.__setitem__(0, 5),
        lambda p: p.detach().mul_(2),
        lambda p: p[:1].zero_(),
        lambda p: np.copyto(p, 5),
        lambda p: np.clip(p, 0, 0.5, out=p),
    ],
)
def test_an_update_between_forward_and_backward_is_refused(update):
    p = rn.Parameter(np.ones(2))
    with rn.Tape() as tape:
        loss = (p * p).sum()
    update(p)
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
