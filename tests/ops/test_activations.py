"""Activations at their edges, where an error relative to the largest value would show nothing."""

import math

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops
from ruda_np.backend.portable.special import normal_cdf

ACTIVATIONS = {
    **{
        op.__name__: op
        for op in (ops.gelu, ops.silu, ops.relu, ops.tanh, ops.sigmoid, ops.leaky_relu, ops.elu)
    },
    "mish": ops.mish,
    "softplus": ops.softplus,
    "gelu_erf": lambda x: ops.gelu(x, "none"),
}


def value_and_slope(function, x):
    y, pullback = rn.vjp(function, x)
    return y, pullback(np.ones_like(y))[0]


def test_the_normal_cdf_is_accurate_in_float64_down_to_underflow():
    x = np.concatenate([np.linspace(-37, 9, 4001), [0, 1e-300, -1e-9]])
    expected = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in x])
    # Rounding x/√2 alone moves the result by x² roundings.
    assert (np.abs(normal_cdf(np, x) / expected - 1) < 4e-16 * (2 + x * x)).all()
    assert normal_cdf(np, np.array([-np.inf, np.inf])).tolist() == [0, 1]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_float32_keeps_its_digits_near_zero_and_in_the_negative_tail(name, backend):
    x = np.concatenate([-np.geomspace(1e-20, 8, 500), np.geomspace(1e-20, 8, 500)], dtype="float32")
    with rn.use_backend(backend):
        found = ACTIVATIONS[name](x)
    np.testing.assert_allclose(found, ACTIVATIONS[name](x.astype(np.float64)), rtol=2e-5)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_huge_inputs_stay_finite_and_nan_shows(name, backend):
    x = np.tile(np.array([-1e30, 1e30, np.nan], np.float32), 200)
    with rn.use_backend(backend):
        y, slope = value_and_slope(ACTIVATIONS[name], x)
    assert np.isnan(y[2])
    assert np.isfinite(y[:2]).all()
    assert slope[0] == (np.float32(0.01) if name == "leaky_relu" else 0)
    assert slope[1] == (0 if name in ("tanh", "sigmoid") else 1)


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (ops.abs, 0),
        (ops.relu, 0),
        (ops.leaky_relu, 0.01),
        (lambda x: ops.elu(x, 0.5), 0.5),
        (lambda x: ops.clamp_max(x, 0), 1),
        (lambda x: ops.clamp_min(x, 0), 1),
        (ops.sqrt, np.inf),
        (lambda x: x**0, 0),
    ],
)
def test_the_slope_at_zero(function, slope):
    assert value_and_slope(function, np.zeros(1))[1].tolist() == [slope]


@pytest.mark.parametrize("size", [1, 1000])
def test_a_closed_relu_stops_an_infinite_gradient(size):
    _, slope = value_and_slope(lambda x: ops.sqrt(ops.relu(x)), np.full(size, -1, np.float32))
    assert not slope.any()


def test_the_gate_of_silu_mul_is_the_first_half():
    assert ops.silu_mul(np.array([1.0, 3.0])) == pytest.approx([3 / (1 + math.exp(-1))])
