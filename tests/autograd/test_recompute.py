import weakref

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import nn, ops
from ruda_np.autograd.seeds import get_random_state
from tests.autograd.nodes import Product, Total


def gradients(call):
    rn.manual_seed(3)
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    x = rn.tensor(np.linspace(-1, 1, 24).reshape(6, 4), dtype="float32", requires_grad=True)

    def inner(h):
        return ops.dropout(ops.tanh(second(h)), 0.3)

    def outer(h, *, gain):
        h = ops.dropout(first(h), 0.5) * captured
        return call(inner, h) * gain, h

    with rn.Tape() as tape:
        captured = ops.sin(x)
        y, h = call(outer, x, gain=2.0)
        loss = (ops.dropout(y, 0.2) * h).sum()
    tape.backward(loss)
    return [x.grad, first.weight.grad, second.weight.grad, second.bias.grad, get_random_state()]


def test_recomputation_changes_no_bit_with_dropout_closures_and_nesting():
    plain = gradients(lambda function, *args, **kwargs: function(*args, **kwargs))
    np.testing.assert_equal(gradients(rn.recompute), plain)


def test_activations_are_dropped_and_made_again_once():
    activations = []

    def fourth_power(x):
        square = Product().apply(x, x)
        activations.append(weakref.ref(square.data))
        return Product().apply(square, square)

    x = rn.Parameter([2.0])
    with rn.Tape() as tape:
        root = Total().apply(rn.recompute(fourth_power, x))
    assert activations[0]() is None
    tape.backward(root)
    assert x.grad.tolist() == [32]
    assert [array() for array in activations] == [None, None]


def test_running_statistics_are_updated_once():
    norm = nn.BatchNorm2d(1)
    with rn.Tape() as tape:
        root = rn.recompute(norm, np.ones((2, 1, 1, 1), np.float32)).sum()
    tape.backward(root)
    assert norm.running_mean.item() == pytest.approx(0.1)


def test_a_function_that_changes_its_ops_is_refused():
    functions = iter([ops.tanh, ops.relu])
    with rn.Tape() as tape:
        root = rn.recompute(lambda x: next(functions)(x), rn.Parameter([1.0]))
    with pytest.raises(rn.TapeError, match="ran other ops"):
        tape.backward(root)
