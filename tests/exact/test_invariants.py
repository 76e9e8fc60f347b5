"""Norms, sums and digests that do not depend on where a tensor is cut."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np import optim
from ruda_np.backend import FLOAT_DTYPES, get_backend
from ruda_np.backend.portable import invariants
from ruda_np.optim.invariants import whole_sums

CPU, PORTABLE = get_backend("cpu"), get_backend("portable")


def values(size, dtype, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=size) * rng.choice([-0.0, 0, 1e-3, 1, 30], size)).astype(dtype)


@given(st.integers(0, 70_000), st.sampled_from(sorted(FLOAT_DTYPES, key=str)), st.floats(0, 1))
def test_the_parts_of_any_cut_give_the_portable_kernels_whole(size, dtype, place):
    x, cut = values(size, dtype), int(size * place)
    parts = x[:cut], x[cut:]
    peaks = [invariants.largest_magnitude(CPU, part) for part in parts]
    assert max(peaks) == invariants.largest_magnitude(PORTABLE, x)
    for shift, squares in (42, False), (17, True):
        sums = [invariants.fixed_point_sum(CPU, part, shift, squares) for part in parts]
        assert sum(sums) == invariants.fixed_point_sum(PORTABLE, x, shift, squares)
    extents = np.array([[0, 0, cut], [cut, cut, size - cut]])
    whole = invariants.position_hash(PORTABLE, x, np.array([[0, 0, size]]))
    assert invariants.position_hash(CPU, x, extents) == whole

    expected = np.where(x == 0, np.zeros_like(x), x).tobytes()
    for backend, copy in (CPU, x.copy()), (PORTABLE, x.copy()):
        invariants.unsign_zeros(backend, copy)
        assert copy.tobytes() == expected


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1), ("float32", 1e36), ("float64", 1e300), ("float64", 1e-300)]
)
def test_sums_and_norms_are_those_of_fractions(dtype, scale):
    x = values(5000, dtype) * scale
    terms = [Fraction(term) / Fraction(scale) for term in x.tolist()]
    (total,), (norm,) = (whole_sums(CPU, [x], None, norms=norms) / scale for norms in (False, True))
    assert total == pytest.approx(float(sum(terms)), abs=1e-10)
    assert norm == pytest.approx(math.sqrt(sum(term * term for term in terms)), rel=1e-14)


def test_norms_and_sums_that_are_not_finite():
    parts = [np.array(x, np.float32) for x in ([1, -np.inf], [np.inf, -np.inf], [np.nan, 1], [])]
    np.testing.assert_equal(whole_sums(CPU, parts, None, norms=True), [np.inf, np.inf, np.nan, 0])
    np.testing.assert_equal(whole_sums(CPU, parts, None, norms=False), [-np.inf, np.nan, np.nan, 0])


def test_a_digest_changes_with_every_bit_and_with_the_order():
    weights = [rn.Parameter(np.arange(1, 4, dtype=np.float32) + n) for n in (0, 5)]
    optimizer = optim.AdamW(weights)
    seen = [optimizer.weight_digest(), optim.AdamW(weights[::-1]).weight_digest()]
    for weight in weights:
        for index, bit in np.ndindex(3, 32):
            weight.data.view(np.uint32)[index] ^= 1 << bit
            seen.append(optimizer.weight_digest())
            weight.data.view(np.uint32)[index] ^= 1 << bit
    assert optimizer.weight_digest() == seen[0]
    weights[0].data = weights[0].data[::-1].copy()
    assert len({*seen, optimizer.weight_digest()}) == len(seen) + 1


def test_a_digest_sees_the_low_bits_of_masters():
    weight = rn.Parameter(np.ones(3, rn.bfloat16))
    optimizer = optim.Fp32MasterOptimizer(optim.SGD([weight], 1e-6))
    before, weight.grad = optimizer.weight_digest(), np.ones(3, rn.bfloat16)
    optimizer.step()
    assert (weight.data == 1).all()
    assert optimizer.weight_digest() != before
