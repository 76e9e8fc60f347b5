import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np import ops
from ruda_np.backend.portable import convolution as portable
from ruda_np_cpu.buffers import BUFFERS
from ruda_np_cpu.kernels import convolution as tuned
from tests.support.catalogue_checks import strided
from tests.support.compare import assert_close
from tests.support.differentiate import assert_backends_agree, normals, value_and_gradients


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def by_definition(x, weight, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in padding)])
    spans = [d * (k - 1) + 1 for d, k in zip(dilation, weight.shape[2:], strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, axis=(2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    blocks = zip(np.split(windows, groups, axis=1), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("nihwab,oiab->nohw", *block) for block in blocks], axis=1)


@settings(max_examples=120)
@given(
    batch=st.integers(1, 3),
    channels=st.tuples(st.integers(1, 5), st.integers(1, 18)),
    size=pairs(1, 14),
    kernel=pairs(1, 4),
    options=st.fixed_dictionaries(
        {
            "stride": pairs(1, 3),
            "padding": pairs(0, 3),
            "dilation": pairs(1, 3),
            "groups": st.integers(1, 3),
        }
    ),
    layout=st.sampled_from([np.asarray, strided]),
    backend=st.sampled_from(["reference", "cpu"]),
)
def test_conv2d_and_its_adjoints_follow_the_definition(
    batch, channels, size, kernel, options, layout, backend
):
    slack = np.add(size, np.multiply(2, options["padding"])) - 1
    slack -= np.multiply(options["dilation"], np.subtract(kernel, 1))
    assume(slack.min() >= 0)
    (inputs, outputs), groups = channels, options["groups"]
    shapes = (batch, inputs * groups, *size), (outputs * groups, inputs, *kernel)
    x, weight, x_step, weight_step = map(layout, normals(*shapes, *shapes))

    with rn.use_backend(backend):
        y, pullback = rn.vjp(lambda *arrays: ops.conv2d(*arrays, **options), x, weight)
        grad = layout(*normals(y.shape))
        dx, dweight = pullback(grad)
        leftover = tuple(slack % options["stride"])
        transposed = ops.conv_transpose2d(grad, weight, **options, output_padding=leftover)

    assert_close(y, by_definition(x, weight, **options), 1e-12)
    # A convolution is linear in each argument, so these hold exactly.
    for found, step, moved in [
        (dx, x_step, by_definition(x_step, weight, **options)),
        (dweight, weight_step, by_definition(x, weight_step, **options)),
    ]:
        assert np.sum(found * step) == pytest.approx(np.sum(grad * moved), abs=1e-10)
    assert_close(transposed, dx, 1e-12)


@settings(max_examples=60)
@given(
    length=st.integers(1, 300),
    kernel=st.integers(1, 5),
    options=st.fixed_dictionaries(
        {"stride": st.integers(1, 6), "padding": st.integers(0, 5), "dilation": st.integers(1, 9)}
    ),
    extra=st.integers(0, 8),
)
def test_conv_transpose1d_adds_each_input_onto_its_window(length, kernel, options, extra):
    stride, padding, dilation = (options[name] for name in ("stride", "padding", "dilation"))
    extra %= max(stride, dilation)
    uncropped = (length - 1) * stride + dilation * (kernel - 1) + 1 + extra
    assume(uncropped > 2 * padding)
    x, weight, bias = normals((2, 3, length), (3, 9, kernel), (9,))
    expected = np.zeros((2, 9, uncropped)) + bias[:, None]
    for t, k in itertools.product(range(length), range(kernel)):
        expected[:, :, t * stride + k * dilation] += x[:, :, t] @ weight[:, :, k]

    def function(*arrays):
        return ops.conv_transpose1d(*arrays, **options, output_padding=extra)

    assert_close(function(x, weight, bias), expected[:, :, padding : uncropped - padding], 1e-12)
    assert_backends_agree(function, x, weight, bias)


LARGE = {
    "blocks_cut_rows": ((3, 5, 67, 71), (11, 5, 3, 3), {"padding": 1}),
    "strided": ((2, 3, 131, 97), (9, 3, 5, 4), {"padding": 2, "stride": (2, 3)}),
    "depthwise": ((5, 6, 45, 45), (12, 1, 3, 3), {"padding": 1, "groups": 6}),
    "deep": ((1, 500, 9, 9), (19, 500, 3, 3), {"padding": 1}),
    "pointwise": ((2, 150, 33, 33), (9, 150, 1, 1), {}),
    "margins_exceed_blocks": ((1, 2, 1, 9000), (3, 2, 1, 3), {"dilation": 2500}),
}


@pytest.mark.parametrize("name", LARGE)
def test_images_larger_than_a_block_give_one_result_on_any_thread_count(name, monkeypatch):
    *shapes, options = LARGE[name]
    arrays = normals(*shapes, shapes[1][:1])

    def function(*arrays):
        return ops.conv2d(*arrays, **options)

    assert_backends_agree(function, *arrays)
    expected = value_and_gradients(function, *arrays)
    for threads in 1, 7:
        monkeypatch.setattr(tuned, "planned_threads", lambda _, threads=threads: threads)
        np.testing.assert_equal(value_and_gradients(function, *arrays), expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_memory_does_not_grow_with_the_kernel(backend, monkeypatch):
    monkeypatch.setattr(portable, "UNFOLDED_ELEMENTS", 70_000)
    x, weight = normals((2, 4, 64, 64), (4, 4, 11, 11))
    expected = by_definition(x, weight, (1, 1), (5, 5), (1, 1), 1)

    def function(*arrays):
        return ops.conv2d(*arrays, padding="same")

    with rn.use_backend(backend):
        rn.gradcheck(function, x, weight, directions=1)
        # tracemalloc does not see the pool's memory.
        monkeypatch.setattr(BUFFERS, "take", np.empty)
        tracemalloc.start()
        y, *_ = value_and_gradients(function, x, weight)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_close(y, expected, 1e-12)
    assert peak < 15 * x.nbytes  # all the windows would take 121 times x


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_nan_reaches_only_the_windows_that_hold_it(backend):
    x, weight = normals((2, 2, 6, 6), (8, 2, 3, 3))
    x[0, 1, -1, -1] = np.nan
    with rn.use_backend(backend):
        y = ops.conv2d(x, weight, padding=1)
    expected = np.zeros(y.shape, bool)
    expected[0, :, -2:, -2:] = True
    np.testing.assert_array_equal(np.isnan(y), expected)
