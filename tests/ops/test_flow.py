import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np import ops
from tests.support.catalogue_checks import strided
from tests.support.compare import assert_close
from tests.support.differentiate import normals


@st.composite
def shape_and_broadcast(draw):
    shape = draw(st.lists(st.integers(1, 3), max_size=4))
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(shape), tuple(draw(st.sampled_from([1, size])) for size in kept)


@pytest.mark.parametrize("width", [2, 3])
def test_a_time_for_each_sample_runs_along_the_batch_axis(width):
    clean, noise = np.zeros((2, width)), np.ones((2, width))
    state, pullback = rn.vjp(ops.flow_linear_state, clean, noise, np.array([0.25, 2]))
    assert state.tolist() == [[0.25] * width, [2] * width]
    dclean, dnoise, dtime = pullback(np.array([[1.0] * width, [0] * width]))
    assert dclean.tolist() == [[0.75] * width, [0] * width]
    assert dnoise.tolist() == [[0.25] * width, [0] * width]
    assert dtime.tolist() == [width, 0]


@given(shape_and_broadcast())
def test_one_euler_step_back_to_time_zero_recovers_the_sample(shapes):
    shape, time_shape = shapes
    clean, noise, time = map(strided, map(np.asarray, normals(shape, shape, time_shape)))
    rn.gradcheck(ops.flow_linear_match, clean, noise, time, directions=1)
    state, velocity = ops.flow_linear_match(clean, noise, np.full(time_shape, 0.7))
    assert_close(ops.flow_euler_step(state, velocity, -0.7), clean, 1e-12)


@given(shape_and_broadcast(), st.sampled_from([1e-3, 1, 50]))
def test_the_mask_counts_after_broadcasting(shapes, scale):
    shape, mask_shape = shapes
    pred, target, mask = map(np.asarray, normals(shape, shape, mask_shape))
    mask = np.asarray(scale * abs(mask))
    weights = np.broadcast_to(mask, shape)
    expected = np.sum(weights * (pred - target) ** 2) / max(weights.sum(), 1)
    assert_close(ops.flow_masked_mse(pred, target, mask), expected, 1e-12)
    rn.gradcheck(lambda pred: ops.flow_masked_mse(pred, target, mask), pred, directions=1)


def test_a_rank_one_mask_runs_along_the_last_axis():
    pred = np.array([[1.0, 2], [3, 4]])
    assert ops.flow_masked_mse(pred, 0 * pred, np.array([True, False])) == (1 + 9) / 2
