"""The optimizers' CUDA kernels against the portable ones and float64, many tensors at a time."""

from unittest import mock

import numpy as np
import pytest

from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, get_backend, to_host
from ruda_np.backend.portable import updates
from ruda_np.backend.portable.newton_schulz import orthogonalize_in_place
from ruda_np.optim.muon_polynomials import JORDAN, polynomials_of
from tests.cuda.support import normal
from tests.support import rounding
from tests.support.compare import assert_close

# Sizes, and elements past an aligned address. A block takes 8192 elements.
VIEWS = [
    (0, 0),
    (1, 0),
    (7, 1),
    (0, 0),
    (0, 0),
    (1030, 0),
    (8192, 0),
    (8193, 2),
    (17001, 0),
    (0, 0),
]
GUARD = 16
LAST_PLACE = {"float64": 1e-14, "float32": 1e-6, "bfloat16": 2.0**-7, "float16": 2.0**-10}


def assert_forms_agree(kernel, mixes, arguments):
    """A call for each view and mix of dtypes. `arguments` takes a number, a factor and arrays."""
    results = []
    for backend in get_backend("cuda"), get_backend("portable"):
        rng, calls, rooms = np.random.default_rng(0), [], []
        for size, offset in VIEWS:
            for mix in mixes:
                number, start = len(calls), GUARD + offset
                own = [x and backend.asarray(rng.normal(size=size + 2 * start), x) for x in mix]
                views = [None if x is None else x[start:-start] for x in own]
                factor = backend.asarray(np.array(1 / (number % 3 + 1)))
                calls.append(arguments(number, factor, *views))
                rooms += [(x, start) for x in own if x is not None]
        kernel(backend, calls)
        results.append([(to_host(x), start) for x, start in rooms])
    for (found, start), (expected, _) in zip(*results, strict=True):
        for guard in slice(start), slice(-start, None):
            np.testing.assert_array_equal(found[guard], expected[guard])
        assert_close(found, expected, LAST_PLACE[found.dtype.name])


def test_adamw():
    def arguments(number, factor, weight, working, grad, m, v, largest):
        v[...] = v * v
        rate, cautious = 0.1 + number / 100, number % 3 == 0
        step = updates.AdamWStep(0.9, 0.8, 1e-3, 0.7, rate, 1.1, cautious)
        return weight, working, grad, factor, m, v, largest, step, False

    mixes = [
        (state, working, grad, state, state, state if amsgrad else None)
        for state, working, grad, amsgrad in [
            ("float32", "bfloat16", "float32", False),
            ("float32", "bfloat16", "float32", True),
            ("float32", "float16", "bfloat16", False),
            ("bfloat16", None, "bfloat16", True),
            ("float64", None, "float64", False),
        ]
    ]
    assert_forms_agree(updates.adamw_update_each, mixes, arguments)


def test_momentum():
    def arguments(number, factor, momentum, grad, direction):
        return momentum, grad, factor, direction, updates.MomentumStep(0.9, number / 9, 0.7, 0.6)

    mixes = [("float32", "float32", "bfloat16"), ("bfloat16",) * 3, ("float64",) * 3]
    assert_forms_agree(updates.momentum_update_each, mixes, arguments)


def test_directions():
    mixes = [
        ("float32", "float16", "bfloat16"),
        ("float32", None, "float32"),
        ("float64", None, "bfloat16"),
    ]
    assert_forms_agree(
        updates.direction_update_each, mixes, lambda n, _, *x: (*x, 0.9, n / 9, False)
    )


@pytest.mark.parametrize("name", rounding.OPTIMIZERS)
def test_dithered_rounding_has_the_hosts_bits(name):
    rounding.check_rounding(name, "cuda")


def test_dithered_rounding_keeps_zeros_infinities_and_nans():
    rounding.check_special_values("cuda")


def test_scaling():
    mixes = [(dtype,) for dtype in LAST_PLACE]
    assert_forms_agree(updates.scale_each, mixes, lambda _, factor, x: (x, factor))


def test_copies():
    mixes = [(dtype, dtype) for dtype in LAST_PLACE]
    assert_forms_agree(updates.copy_each, mixes, lambda _, __, *arrays: arrays)


def test_norms(backend):
    hosts, views = [], []
    for size, offset in VIEWS:
        for dtype, scale in ("float32", 1e30), ("bfloat16", 1e-30), ("float64", 1), ("float16", 1):
            room = (scale * normal(offset + size)).astype(dtype)
            hosts.append(room[offset:].astype(FLOAT64))
            views.append(backend.asarray(room)[offset:])
    found = to_host(updates.euclidean_norms(backend, views))
    np.testing.assert_allclose(found, [np.linalg.norm(x) for x in hosts], 1e-13)


def test_a_norm_has_the_same_bits_at_any_address(backend):
    values, room = normal(9001).astype(FLOAT32), backend.zeros((9002,), FLOAT32)
    room[1:] = aligned = backend.asarray(values)
    first, second = to_host(updates.euclidean_norms(backend, [aligned, room[1:]]))
    assert first == second


def test_a_norm_of_more_blocks_than_a_block_has_threads(backend):
    values = normal(257 * 8192 + 3).astype(FLOAT32)
    (found,) = to_host(updates.euclidean_norms(backend, [backend.asarray(values)]))
    np.testing.assert_allclose(found, np.linalg.norm(values.astype(FLOAT64)), 1e-13)


def test_joint_norms(backend):
    norms = np.abs(normal(300, 6)) * [1, 1e300, 1e-300, 0, 1, 1]
    norms[290, 4:] = np.inf, np.nan
    found = to_host(updates.joint_norms(backend, backend.asarray(norms)))
    np.testing.assert_allclose(found, np.hypot.reduce(norms, axis=0), 1e-13)
    assert updates.joint_norms(backend, backend.asarray([3.0, 4], FLOAT64)).item() == 5


def test_arrays_that_a_kernel_would_misread_are_refused(backend):
    x, half = backend.zeros((8,), FLOAT32), backend.zeros((8,), BFLOAT16)
    for source in x[:4], backend.zeros((16,), FLOAT32)[::2]:
        with pytest.raises(ValueError, match="expected 8 elements side by side"):
            updates.copy_each(backend, [(x, source)])
    step, one = updates.AdamWStep(0, 0, 1, 1, 1, 1, False), backend.asarray(np.array(1.0))
    with pytest.raises(TypeError, match="a moment has dtype bfloat16, expected float32"):
        updates.adamw_update_each(backend, [(x, None, x, one, x, half, None, step, False)])
    with pytest.raises(TypeError, match="has dtype float32, expected float64"):
        updates.adamw_update_each(backend, [(x, None, x, x[0], x, x, None, step, False)])


# ---- Newton-Schulz ----

SHAPES = [(3, 16, 40), (2, 40, 16), (3, 7, 3), (2, 1, 5), (1, 33, 33), (2, 9, 1001)]


def orthogonalized(name, values, dtype, steps=5, epsilon=1e-7, stable=False):
    backend = get_backend(name)
    matrices = backend.asarray(np.array(values).astype(dtype))
    orthogonalize_in_place(backend, matrices, polynomials_of(JORDAN, steps), epsilon, stable)
    return to_host(matrices).astype(FLOAT64)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_iteration_is_as_near_float64_as_the_portable_one(shape):
    values = normal(*shape).astype(BFLOAT16)
    exact = orthogonalized("portable", values, FLOAT64)
    assert_close(orthogonalized("cuda", values, FLOAT32), exact, 2e-5)
    found, portable = (orthogonalized(name, values, BFLOAT16) for name in ("cuda", "portable"))
    assert np.linalg.norm(found - exact) <= 1.5 * np.linalg.norm(portable - exact)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bfloat16_is_rounded_where_the_portable_iteration_rounds(shape):
    """Another order of sums moves a rare element by one place. Another rounding would move most."""
    values = normal(*shape)
    found, expected = (orthogonalized(x, values, BFLOAT16, 2) for x in ("cuda", "portable"))
    assert np.mean(found == expected) > 0.9
    assert_close(found, expected, 2.0**-7)


def test_the_norm_has_a_floor_and_never_overflows():
    values = np.sign(normal(4, 6, 50)) * np.array([3e38, 1e-25, 1e-32, 0])[:, None, None]
    found = orthogonalized("cuda", values, FLOAT32, epsilon=1e-30, stable=True)
    expected = orthogonalized("portable", values, FLOAT64, epsilon=1e-30)
    assert_close(found, expected, 2e-5)


def test_a_batch_goes_in_parts_that_fit_the_scratch_memory(backend, monkeypatch):
    from ruda_np_cuda.kernels import newton_schulz

    values = normal(7, 8, 24)
    whole = orthogonalized("cuda", values, FLOAT32)
    monkeypatch.setattr(newton_schulz, "SCRATCH_BYTES", 3 * (8 * 24 + 2 * 8 * 8) * 4)
    with mock.patch.object(newton_schulz, "_iterate", wraps=newton_schulz._iterate) as spy:
        assert_close(orthogonalized("cuda", values, FLOAT32), whole, 2e-5)
    assert [len(call.args[1]) for call in spy.call_args_list] == [3, 3, 1]


@pytest.mark.parametrize(("steps", "spacing"), [(0, 1), (1, 257)])
def test_a_matrix_whose_blocks_take_longer_stretches(steps, spacing):
    """Products get few terms: a million, in whatever order cuBLAS sums them, may be off by 4e-4."""
    values = np.zeros((1, 2, 128 * 8192 + 5))
    values[..., ::-spacing] = normal(*values[..., ::-spacing].shape)
    expected = orthogonalized("portable", values, FLOAT64, steps)
    assert_close(orthogonalized("cuda", values, FLOAT32, steps), expected, 2e-5)
