"""An array that a node saved may not change before the backward pass."""

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import nn, ops


class Product(rn.Node):
    def forward(self, x, weight):
        self.kept = {"x": x.T}
        return x * weight

    def backward(self, grad):
        return None, (grad * self.kept["x"].T).sum().reshape(1, 1)


@pytest.mark.parametrize("rows", [1, 50_000])
@pytest.mark.parametrize("wrap", [np.asarray, rn.Tensor, lambda x: rn.Tensor(x)[::-1]])
@pytest.mark.parametrize(
    "use",
    [
        ops.linear,
        np.dot,
        lambda x, weight: Product().apply(x, weight),
        lambda x, weight: rn.recompute(ops.linear, x, weight),
    ],
)
def test_a_refilled_input_buffer_is_an_error(rows, wrap, use):
    weight, buffer = rn.Parameter(np.ones((1, 1))), np.zeros((rows, 1))
    with rn.Tape() as tape:
        total = 0
        for value in (3, 5):
            buffer[:] = value
            total = total + use(wrap(buffer), weight).sum()
    with pytest.raises(rn.TapeError, match=r"was overwritten|other values the second time"):
        tape.backward(total)


@pytest.mark.parametrize(
    "take", [rn.Tensor.numpy, lambda y: y.data, lambda y: y.detach().numpy(), lambda y: y[:1].data]
)
@pytest.mark.parametrize("is_taken_first", [False, True])
def test_a_result_that_is_changed_in_place_is_an_error(take, is_taken_first):
    x = rn.tensor([1.0, 1, 1], requires_grad=True)
    with rn.Tape() as tape:
        y = x + 1 if is_taken_first else ops.exp(x)
        array = take(y)
        total = (y * y if is_taken_first else y).sum()
    array /= 3
    with pytest.raises(rn.TapeError, match=r"shape \[3\] that (exp|Mul) saved"):
        tape.backward(total)


def test_changes_that_spoil_no_gradient_are_allowed():
    layer, history, scratch = nn.Linear(1, 1, dtype="float64"), np.zeros((2, 1, 1)), np.ones((1, 1))
    with rn.Tape() as tape:
        total = 0
        for step, value in enumerate((3, 5)):
            history[step] = value  # another part of the same buffer
            y = layer(history[step])
            y.numpy()[:] = 1  # before anything has saved it
            total = total + (y * y + scratch).sum() / 2
        layer(scratch)  # which the loss does not depend on
    scratch[:] = 9
    tape.backward(total)
    assert layer.weight.grad.tolist() == [[8]]


def test_a_gradient_that_was_set_to_a_tensor_is_added_to():
    p = rn.Parameter(np.ones(2))
    p.grad = rn.tensor([1.0, 1.0])
    with rn.Tape() as tape:
        total = (p * 2.0).sum()
    tape.backward(total)
    assert p.grad.tolist() == [3, 3]


def test_a_view_taken_after_the_block_and_the_result_of_vjp_are_watched_too():
    with rn.Tape() as tape:
        y = rn.Parameter(np.ones(2)).exp()
    y.reshape(2, 1).numpy()[:] = 0
    result, pullback = rn.vjp(np.exp, np.zeros(2))
    result -= 1
    for backward in (lambda seed: tape.backward(y, seed), pullback):
        with pytest.raises(rn.TapeError, match="was overwritten"):
            backward(np.ones(2))


def test_a_replay_that_draws_other_random_numbers_is_an_error():
    rng = np.random.default_rng(0)
    _, pullback = rn.vjp(lambda x: rn.recompute(lambda x: x * rng.random(8), x), np.ones(8))
    with pytest.raises(rn.TapeError, match="other values the second time"):
        pullback(np.ones(8))
