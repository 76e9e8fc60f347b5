import numpy as np
import pytest
from scipy import special

from ruda_np_cpu.runtime import (
    exp,
    expm1,
    inline,
    jit,
    lanes,
    log,
    mills_ratio,
    row_max,
    sigmoid,
    softplus,
    tanh,
    vload,
    vstore,
)

EXPECTED = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "tanh": np.tanh,
}
MAGNITUDES = np.concatenate(
    [np.linspace(0, 110, 30_001), np.geomspace(1e-44, 3e38, 30_001), [np.inf]]
)
POINTS = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan]])


@inline
def each_function(x):
    return exp(x), expm1(x), log(x), sigmoid(x), softplus(x), tanh(x)


@jit
def by_scalars_and_by_vectors(x, out):
    for i in range(x.size):
        for kind, value in enumerate(each_function(x[i])):
            out[0, kind, i] = value
    for i in range(0, x.size, lanes(x)):
        for kind, value in enumerate(each_function(vload(x, i, x.size - i))):
            vstore(out, (1, kind, i), value, x.size - i)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_functions_are_right_to_the_last_few_bits_and_at_special_values(dtype):
    x = POINTS.astype(dtype)
    out = np.empty((2, len(EXPECTED), x.size), dtype)
    by_scalars_and_by_vectors(x, out)
    for found, (name, function) in zip(out.swapaxes(0, 1), EXPECTED.items(), strict=True):
        exact = function(x.astype(np.float64))
        rounded = exact.astype(dtype)
        special_value = ~np.isfinite(rounded) | ~np.isfinite(x)
        for form in found:
            np.testing.assert_array_equal(form[special_value], rounded[special_value], name)
            if dtype == "float32":
                last_places = abs(form - exact) / np.spacing(abs(rounded))
                assert last_places[~special_value].max() <= 6, name
            else:
                np.testing.assert_allclose(form, exact, rtol=1e-12, atol=1e-300, err_msg=name)


@jit
def mills_ratios(x, out):
    for i in range(x.size):
        out[i] = mills_ratio(x[i])


def test_the_mills_ratio_is_right_wherever_the_normal_density_is_not_zero():
    x = np.linspace(-15, 15, 60_001, dtype=np.float32)
    exact = np.sqrt(np.pi / 2) * special.erfcx(abs(x.astype(np.float64)) / np.sqrt(2))
    found = np.empty_like(x)
    mills_ratios(x, found)
    assert np.max(abs(found - exact) / np.spacing(found)) <= 6


@jit
def largest(row):
    return row_max(row)


@pytest.mark.parametrize("size", [1, 15, 32, 101])
def test_row_max_finds_the_largest_or_a_nan_anywhere(size):
    for position in range(size):
        for value in 7.0, np.nan:
            row = np.full(size, -np.inf, np.float32)
            row[position] = value
            np.testing.assert_equal(largest(row), value)
    assert largest(np.empty(0, np.float32)) == -np.inf
