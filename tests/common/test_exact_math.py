"""The portable functions against NumPy's in extended precision, and sums against fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruda_np.common import exact_math

UNIFORM = np.random.default_rng(0).uniform(-1, 1, 20_000)
SPECIAL = np.array([0.0, 1, -1, -2, np.inf, -np.inf, np.nan, 5e-324, 1e308, -1e308, 710, -746])
RANGES = {
    "exp": [UNIFORM * 700, UNIFORM],
    "expm1": [UNIFORM * 700, UNIFORM, UNIFORM * 1e-9],
    "log": [np.exp(UNIFORM * 720 - 15), 1 + UNIFORM / 2, 1 + UNIFORM * 1e-9],
    "log1p": [np.exp(UNIFORM * 700), UNIFORM, UNIFORM * 1e-12],
    "tanh": [UNIFORM * 30, UNIFORM * 1e-9],
    "sin": [UNIFORM * 4, UNIFORM * 1e7, UNIFORM * 1e-9],
    "cos": [UNIFORM * 4, UNIFORM * 1e7],
}


@pytest.mark.parametrize("name", RANGES)
def test_a_function_is_within_4_units_of_the_last_place(name):
    for x in RANGES[name]:
        exact = getattr(np, name)(x.astype(np.longdouble))
        errors = np.abs(getattr(exact_math, name)(x) - exact) / np.spacing(
            np.abs(exact, dtype=float)
        )
        assert errors.max() <= 4


@np.errstate(all="ignore")
def test_special_values_are_numpys():
    for name in RANGES:
        x = SPECIAL[:8] if name in ("sin", "cos") else SPECIAL
        np.testing.assert_allclose(getattr(exact_math, name)(x), getattr(np, name)(x), 1e-15)
    pairs = SPECIAL[:, None], SPECIAL
    np.testing.assert_allclose(exact_math.logaddexp(*pairs), np.logaddexp(*pairs), 1e-15)


def test_shapes_and_dtypes_are_numpys():
    xp, x = exact_math.ExactNumPy(), UNIFORM[:12].astype(np.float32).reshape(3, 4).T
    for call in (
        lambda xp: xp.exp(x),
        lambda xp: xp.logaddexp(0, x),
        lambda xp: xp.log(x[:0]),
        lambda xp: xp.tanh(x[0, 0]),
        lambda xp: xp.cos(2),
        lambda xp: xp.exp(x, out=np.empty_like(x)),
        lambda xp: xp.sqrt(np.abs(x)),
    ):
        np.testing.assert_allclose(call(xp), call(np), 3e-7, strict=True)
    assert xp.exp is exact_math.exp


def test_powers():
    exponents = -np.arange(64) / 64
    np.testing.assert_allclose(exact_math.power(1e6, exponents), 1e6**exponents, 4e-15)
    for base, count in (0.9, 1), (0.999, 1000), (0.0, 3), (0.5, 0), (0.95, 10**6):
        assert exact_math.whole_power(base, count) == pytest.approx(base**count, 1e-13, 0)


def test_uniform_draws_are_numpys():
    ours = exact_math.uniform(np.random.default_rng(1), -0.3, 0.7, (5, 9))
    np.testing.assert_allclose(ours, np.random.default_rng(1).uniform(-0.3, 0.7, (5, 9)), 0, 2e-16)


@given(st.lists(st.floats(-1e300, 1e300)))
def test_a_sum_is_rounded_once(values):
    assert exact_math.exact_sum(values) == float(sum(map(Fraction, values)))


def test_sums_that_are_not_finite():
    assert exact_math.exact_sum([1e308, 1e308]) == exact_math.exact_sum([1, math.inf]) == math.inf
    assert exact_math.exact_sum([1e308, 1e308, -1e308]) == 1e308
    assert math.isnan(exact_math.exact_sum([math.inf, -math.inf]))
