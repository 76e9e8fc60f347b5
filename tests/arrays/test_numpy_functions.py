"""Every function in the table, against NumPy's own values and against finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np.arrays.table import FUNCTIONS
from ruda_np.autograd import trees
from tests.support.numpy_calls import CALLS, UNCALLED, Draw, function_named, values_and_gradients


def test_every_function_in_the_table_is_called():
    assert UNCALLED == []
    assert len(FUNCTIONS) >= 180


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=10)
@given(data=st.data())
def test_has_numpys_values_and_the_gradient_of_numpys_function(name, data):
    call = CALLS[name](Draw(data))
    function = call.of(function_named(name))
    for dtype, tolerance in [(np.float64, 1e-11), (np.float32, 2e-4)]:
        inputs = [x.astype(dtype) for x in call.inputs]
        expected, found = function(*inputs), rn.vjp(function, *inputs)[0]
        assert trees.arrays(found).keys() == trees.arrays(expected).keys()
        assert isinstance(found, list) == isinstance(expected, list)
        for path, theirs in trees.arrays(expected).items():
            ours = trees.arrays(found)[path]
            assert ours.shape == theirs.shape
            # NumPy's quantiles of float32 are float64 if there are several.
            assert ours.dtype == theirs.dtype or name in ("quantile", "percentile")
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance)
    # Under `no_grad` the differences are those of NumPy's own function.
    rn.gradcheck(function, *call.inputs, directions=1, tolerance=1e-5)


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=3)
@given(data=st.data())
def test_bfloat16_stays_close_to_float64_and_keeps_its_dtype(name, data):
    call = CALLS[name](Draw(data))
    function = call.of(function_named(name))
    inputs = [x.astype(rn.bfloat16) for x in call.inputs]
    values, gradients = values_and_gradients(function, inputs)
    exact = values_and_gradients(function, [x.astype(np.float64) for x in inputs])
    widens = name in ("astype", "float_power", "cov", "corrcoef")
    assert all(y.dtype == (np.float64 if widens else rn.bfloat16) for y in values)
    for ours, theirs in zip([*values, *gradients], [*exact[0], *exact[1]], strict=True):
        scale = np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours.astype(np.float64), theirs, 0, 2**-5 * scale)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (np.cumprod, [2, 0, 3, 0], [1, 8, 0, 0]),
        (np.prod, [1e200, 1e-200] * 2, [1e-200, 1e200] * 2),
        (lambda x: np.linalg.slogdet(x)[1][0], [[[2]], [[0]]], [[[0.5]], [[0]]]),
        (np.trim_zeros, [0, 0, 2, 0, 3, 0], [0, 0, 1, 1, 1, 0]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
        (np.std, [2, 2], [0, 0]),
        (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (np.linalg.eigvalsh, [[1, 0], [0, 1]], [[1, 0], [0, 1]]),
        (np.sinc, [0, 1e-9], [0, -(np.pi**2) / 3e9]),
        (lambda x: np.sqrt(np.maximum(x, 0)), [-1, 4], [0, 0.25]),
        (lambda x: np.maximum(x, 1), [1, 2], [0.5, 1]),
        (lambda x: np.logaddexp(x, -np.inf), [-np.inf, 800], [0.5, 1]),
        (np.nanmax, [np.nan, np.nan, 1], [0, 0, 1]),
        (np.power.reduce, [2, 3, 2], [192, 128 * np.log(2), 192 * np.log(2)]),
    ],
)
def test_gradients_where_the_obvious_formula_fails(function, x, expected):
    y, pullback = rn.vjp(function, np.array(x, float))
    np.testing.assert_allclose(pullback(np.ones_like(y))[0], expected, 1e-12, 1e-14)


def test_mixed_dtypes_promote_as_in_numpy_and_gradients_keep_theirs():
    half, single = np.ones(2, rn.bfloat16), np.ones(2, np.float32)
    for a, b, dtype in [(single, np.ones(2), "float64"), (half, single, "float32")]:
        y, pullback = rn.vjp(np.multiply, a, b)
        assert y.dtype == dtype
        assert [gradient.dtype for gradient in pullback(y)] == [a.dtype, b.dtype]
    assert rn.vjp(lambda x: np.add(x, np.int8(1)), half)[0].dtype == rn.bfloat16


def test_half_precision_is_summed_in_float32_outside_a_tape_too():
    ones = rn.tensor(np.ones(4096), dtype="bfloat16")
    assert np.sum(ones) == np.einsum("i,i", ones, ones) == 4096
    assert np.mean(ones) == 1


def test_einsum_takes_lists_of_labels():
    a, b = np.arange(6.0).reshape(2, 3), np.arange(3.0)
    for output in ([[..., 30]], []):
        y, _ = rn.vjp(lambda a, b, o=output: np.einsum(a, [30, 1], b, [1], *o), a, b)
        assert y.tolist() == [5, 14]
