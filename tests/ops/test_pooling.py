import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np import ops
from tests.support.catalogue_checks import strided
from tests.support.compare import assert_close
from tests.support.differentiate import assert_backends_agree, normals


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


images = st.builds(
    lambda planes, size, layout: layout(*normals((*planes, *size))),
    pairs(1, 5),
    pairs(1, 45),
    st.sampled_from([np.asarray, strided]),
)


@settings(max_examples=60)
@given(x=images, kernel=pairs(1, 5), stride=pairs(1, 4), padding=pairs(0, 2))
def test_pools_reduce_the_real_pixels_of_each_window(x, kernel, stride, padding):
    padding = tuple(np.minimum(padding, np.floor_divide(kernel, 2)))
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=np.nan)
    assume(np.all(np.less_equal(kernel, padded.shape[2:])))
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel, axis=(2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1]]

    largest, indices = ops.max_pool2d(x, kernel, stride, padding, return_indices=True)
    np.testing.assert_array_equal(largest, np.nanmax(windows, axis=(4, 5)))
    np.testing.assert_array_equal(largest, x.ravel()[indices])
    assert_close(ops.avg_pool2d(x, kernel, stride, padding), np.nanmean(windows, (4, 5)), 1e-12)
    assert_backends_agree(lambda x: ops.max_pool2d(x, kernel, stride, padding), x)
    assert_backends_agree(lambda x: ops.avg_pool2d(x, kernel, stride, padding), x)


@given(x=images, size=pairs(1, 12))
def test_adaptive_pooling_averages_its_bins(x, size):
    def bins(array, axis, count):
        edges = np.arange(count + 1) * array.shape[axis] / count
        spans = map(range, np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int))
        return np.stack([array.take(span, axis).mean(axis) for span in spans], axis)

    assert_close(ops.adaptive_avg_pool2d(x, size), bins(bins(x, 2, size[0]), 3, size[1]), 1e-12)
    assert_backends_agree(lambda x: ops.adaptive_avg_pool2d(x, size), x)
    rn.gradcheck(lambda x: ops.adaptive_avg_pool2d(x, size), x, directions=1)


@given(x=images, factor=pairs(1, 4))
def test_upsampling_repeats_or_interpolates(x, factor):
    def interpolation(size, scale):
        places = (np.arange(size * scale) + 0.5) / scale - 0.5
        return np.stack([np.interp(places, np.arange(size), unit) for unit in np.eye(size)])

    rows, columns = map(interpolation, x.shape[2:], factor)
    assert_close(ops.upsample2d(x, factor, "bilinear"), rows.T @ x @ columns, 1e-12)
    np.testing.assert_array_equal(ops.upsample2d(x, factor), np.kron(x, np.ones(factor)))
    assert_backends_agree(lambda x: ops.upsample2d(x, factor, "bilinear"), x)
    rn.gradcheck(lambda x: ops.upsample2d(x, factor, "bilinear"), x, directions=1)


@pytest.mark.usefixtures("each_backend")
class TestMaxPoolEdges:
    def test_a_tie_gives_the_first_pixel_all_of_the_gradient(self):
        x = np.array([[[[0.0, 1], [1, 1]]]])
        _, pullback = rn.vjp(lambda x: ops.max_pool2d(x, 2), x)
        assert pullback(np.ones((1, 1, 1, 1)))[0].tolist() == [[[[0, 1], [0, 0]]]]

    def test_overlapping_windows_add(self):
        x = np.array([[[[0.0, 5, 0]]]])
        _, pullback = rn.vjp(lambda x: ops.max_pool2d(x, (1, 2), 1), x)
        assert pullback(np.array([[[[1.0, 2]]]]))[0].tolist() == [[[[0, 3, 0]]]]

    def test_padding_loses_even_to_minus_infinity(self):
        pooled = ops.max_pool2d(np.full((2, 1, 2, 2), -np.inf), 2, 2, 1, return_indices=True)
        assert np.all(pooled.output == -np.inf)
        assert pooled.indices.ravel().tolist() == list(range(8))

    def test_nan_wins_wherever_it_stands(self):
        x = np.where(np.eye(4), np.nan, np.inf).reshape(4, 1, 2, 2)
        assert np.isnan(ops.max_pool2d(x, 2)).all()

    def test_changing_the_returned_indices_does_not_change_the_gradient(self):
        x = rn.tensor([[[[0.0, 1], [3, 2]]]], requires_grad=True)
        with rn.Tape() as tape:
            output, indices = ops.max_pool2d(x, 2, return_indices=True)
        indices.data[...] = 0
        tape.backward(output)
        assert x.grad.tolist() == [[[[0, 0], [1, 0]]]]
