"""BatchNorm's running statistics, the only arguments that an op changes."""

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops
from tests.support.compare import assert_close
from tests.support.differentiate import normals

X, SEED = normals((2, 3, 4, 4), (2, 3, 4, 4))


@pytest.mark.parametrize("training", [True, False])
def test_updating_statistics_held_as_parameters_leaves_the_gradient_alone(training):
    def norm(x, mean, variance):
        return ops.batch_norm2d(x, np.ones(3), None, mean, variance, training)

    _, pullback = rn.vjp(lambda x: norm(x, np.zeros(3), np.ones(3)), X)
    x = rn.tensor(X, requires_grad=True)
    mean, variance = rn.Parameter(np.zeros(3)), rn.Parameter(np.ones(3))
    with rn.Tape() as tape, pytest.warns(rn.GradientWarning, match="as a constant"):
        y = norm(x, mean, variance)
    ops.batch_norm2d(X, np.ones(3), None, mean, variance, momentum=1)
    tape.backward(y, SEED)
    assert_close(x.grad, pullback(SEED)[0], 1e-15)
    assert_close(variance.data, X.var((0, 2, 3)), 1e-14)


def test_read_only_statistics_serve_evaluation_and_are_refused_in_training_before_any_moves():
    mean, variance = np.zeros(3), np.broadcast_to(4.0, 3)
    y = ops.batch_norm2d(X, np.ones(3), None, mean, variance, training=False, eps=1e-30)
    assert_close(y, X / 2, 1e-15)
    with pytest.raises(ValueError, match="running_var is read-only"):
        ops.batch_norm2d(X, np.ones(3), None, mean, variance)
    assert not mean.any()
