"""The tuned update kernels against the portable ones, for each mix of dtypes and at the edges."""

import numpy as np
import pytest

from ruda_np.backend import get_backend
from ruda_np.backend.portable import updates
from tests.support.compare import assert_close

SIZES = [0, 1, 7, 16, 2047, 2048, 2049, 70_003]
GUARD = 32
SCALE = 1e-30  # of gradients whose squares would overflow
LAST_PLACE = {"float32": 1e-6, "bfloat16": 2.0**-7, "float16": 2.0**-10}


def assert_forms_agree(dtypes, call):
    """`call` takes a backend, and an array or None for each dtype, which it may change."""
    for size in SIZES:
        results = []
        for name in "cpu", "reference":
            rng = np.random.default_rng(size)
            rooms = [dtype and rng.normal(size=size + 1 + GUARD).astype(dtype) for dtype in dtypes]
            call(get_backend(name), *(None if x is None else x[1:-GUARD] for x in rooms))
            results.append([x for x in rooms if x is not None])
        for found, expected in zip(*results, strict=True):
            np.testing.assert_array_equal(found[-GUARD:], expected[-GUARD:])
            assert found[0] == expected[0]
            assert_close(found, expected, LAST_PLACE[found.dtype.name])


@pytest.mark.parametrize(
    ("state", "working", "grad", "is_plain"),
    [
        ("float32", None, "float32", True),
        ("float32", "bfloat16", "float32", True),
        ("float32", "float16", "bfloat16", False),
        ("bfloat16", None, "bfloat16", False),
    ],
)
def test_adamw(state, working, grad, is_plain):
    def call(backend, weight, working, grad, m, v, largest):
        grad /= SCALE
        v[...] = np.abs(v)
        step = updates.AdamWStep(0.9, 0.8, 1e-3, 0.7, 0.1, 1.1, cautious=not is_plain)
        updates.adamw_update(backend, weight, working, grad, np.array(SCALE), m, v, largest, step)

    assert_forms_agree([state, working, grad, state, state, None if is_plain else state], call)


@pytest.mark.parametrize("direction", ["float32", "bfloat16"])
@pytest.mark.parametrize(("state", "working"), [("float32", "bfloat16"), ("float16", None)])
def test_muon(state, working, direction):
    def advance(backend, momentum, grad, direction):
        step = updates.MomentumStep(0.9, 0.8, 0.7, 0.6)
        updates.momentum_update(backend, momentum, grad, np.array(0.5), direction, step)

    assert_forms_agree([state, state, direction], advance)
    assert_forms_agree(
        [state, working, direction], lambda *x: updates.direction_update(*x, 0.9, 0.3)
    )


@pytest.mark.parametrize("dtype", LAST_PLACE)
def test_norms_and_scaling(dtype):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype(dtype) for size in [*SIZES, 600_011]]
    expected = [np.linalg.norm(array.astype(np.float64)) for array in arrays]
    np.testing.assert_allclose(updates.euclidean_norms(get_backend("cpu"), arrays), expected, 1e-12)
    assert_forms_agree([dtype], lambda *x: updates.scale_in_place(*x, np.array(0.3)))
