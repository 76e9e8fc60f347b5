import numpy as np
import pytest

import ruda_np as rn
from tests.autograd.nodes import Pair, Product

X = np.array([1.0, -2.0, 3.0])


def test_vjp_gives_plain_arrays_and_one_gradient_per_input():
    out, pullback = rn.vjp(lambda a, unused, count: Product().apply(a, a), X, X, np.arange(2))
    assert type(out) is np.ndarray
    used, unused, count = pullback(np.array([1.0, 10.0, 100.0]))
    assert (used.tolist(), unused.tolist(), count) == ([2, -40, 600], [0, 0, 0], None)
    with pytest.raises(rn.TapeError, match="consumed"):
        pullback(X)


def test_vjp_takes_a_cotangent_shaped_like_the_result():
    (_, _, same), pullback = rn.vjp(lambda x: (*Pair().apply(x), x), X)
    np.testing.assert_array_equal(same, X)
    with pytest.raises(ValueError, match="tuple of 3"):
        pullback(X)
    assert pullback((None, np.ones(3), X))[0].tolist() == [4, 1, 6]


def test_vjp_leaves_parameters_alone():
    weight = rn.Parameter(X)
    _, pullback = rn.vjp(lambda x: Product().apply(x, weight), X)
    np.testing.assert_array_equal(pullback(np.ones(3))[0], X)
    assert weight.grad is None


def test_gradcheck_passes_a_right_backward():
    assert rn.gradcheck(lambda a, b: Pair().apply(Product().apply(a, b)), X, X + 5)


@pytest.mark.parametrize("factor", [1.0001, 0.0, np.nan, np.inf])
@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_gradcheck_names_the_input_of_a_wrong_backward_at_any_scale(factor, scale):
    class Wrong(Product):
        def backward(self, grad):
            return grad * self.b, grad * self.a * factor

    with pytest.raises(AssertionError, match="input 1"):
        rn.gradcheck(lambda a, b: Product().apply(Wrong().apply(a, b), np.full(3, scale)), X, X)


def test_gradcheck_sees_through_a_backward_that_is_right_only_for_a_sum():
    class Reversed(rn.Node):
        def forward(self, x):
            return x[::-1]

        def backward(self, grad):
            return grad

    with pytest.raises(AssertionError):
        rn.gradcheck(lambda x: Reversed().apply(x), X)


def test_gradcheck_wants_float64():
    with pytest.raises(ValueError, match="float32, expected float64"):
        rn.gradcheck(lambda x: x, X.astype(np.float32))
