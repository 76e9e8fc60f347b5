"""Norm layers, running statistics, and the other small layers."""

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import nn, ops
from tests.support.compare import assert_close
from tests.support.differentiate import normals

(IMAGES,) = normals((4, 3, 2, 5))


@pytest.mark.parametrize("unbiased", [False, True])
def test_running_statistics_follow_the_batch(unbiased):
    layer = nn.BatchNorm2d(3, momentum=0.25, unbiased_running_var=unbiased, dtype="float64")
    layer(IMAGES)
    variance = IMAGES.var(axis=(0, 2, 3), ddof=int(unbiased))
    assert_close(layer.running_mean.data, 0.25 * IMAGES.mean(axis=(0, 2, 3)), 1e-14)
    assert_close(layer.running_var.data, 0.75 + 0.25 * variance, 1e-14)
    assert layer.num_batches_tracked.item() == 1


def test_evaluation_and_empty_batches_leave_the_statistics_alone():
    layer = nn.BatchNorm2d(3, dtype="float64")
    before = layer.state_dict()
    layer(IMAGES[:0])
    assert_close(layer.eval()(IMAGES).data, IMAGES / np.sqrt(1 + 1e-5), 1e-14)
    np.testing.assert_equal(layer.state_dict(), before)


def test_recomputation_updates_the_statistics_once():
    plain, recomputed = (nn.BatchNorm2d(3, dtype="float64") for _ in range(2))
    plain(IMAGES)
    with rn.Tape() as tape:
        total = (rn.recompute(recomputed, IMAGES) ** 3).sum()
    tape.backward(total)
    np.testing.assert_equal(recomputed.state_dict(), plain.state_dict())


def test_a_later_update_does_not_reach_a_recorded_evaluation():
    layer = nn.BatchNorm2d(3, dtype="float64").eval()
    _, pullback = rn.vjp(layer, IMAGES)
    layer.train()(IMAGES * 10)
    assert_close(pullback(IMAGES)[0], IMAGES / np.sqrt(1 + 1e-5), 1e-14)


def test_one_value_per_channel_gives_the_bias():
    mean, variance, bias = np.zeros(3), np.ones(3), np.arange(3.0)
    x = IMAGES[:1, :, :1, :1]
    y = ops.batch_norm2d(x, np.ones(3), bias, mean, variance, unbiased_running_var=True)
    assert y.ravel().tolist() == bias.tolist()
    assert variance.tolist() == [0.9] * 3


def test_half_precision_images_may_track_float32_statistics():
    x, mean, variance = IMAGES.astype(rn.bfloat16), np.zeros(3, "float32"), np.ones(3, "float32")
    ops.batch_norm2d(x, np.ones(3, rn.bfloat16), None, mean, variance, momentum=1.0)
    assert_close(mean, x.astype(np.float64).mean(axis=(0, 2, 3)), 1e-6)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.LayerNorm, (3, 20)), (nn.ChannelNorm, (2, 20, 9)), (nn.BatchNorm2d, (2, 20, 3, 3))],
)
def test_a_huge_mean_costs_float32_no_accuracy(layer, shape, backend):
    x = (normals(shape)[0] + 1e5).astype(np.float32)
    with rn.use_backend(backend):
        found = layer(20)(x).data
    assert_close(found, layer(20, dtype="float64")(x.astype(np.float64)).data, 1e-6)


def test_a_weight_offset_changes_what_is_stored_and_not_the_result():
    x, plain, offset = IMAGES.astype(np.float32), nn.RMSNorm(5), nn.RMSNorm(5, weight_offset=1)
    assert not offset.weight.data.any()
    np.testing.assert_array_equal(offset(x).data, plain(x).data)


def test_a_gated_norm_has_a_gain_for_each_head():
    layer, x = nn.GatedRMSNorm(5, groups=2, dtype="float64"), IMAGES
    layer.weight.data[1] = 3
    expected = ops.rms_norm(x, np.ones(5)) * ops.silu(-x) * [[1], [3]]
    assert_close(layer(x, -x).data, expected, 1e-14)


def test_dropout_acts_only_in_training():
    layer = nn.Dropout(0.5)
    assert set(np.unique(layer(IMAGES) / IMAGES)) == {0, 2}
    assert layer.eval()(IMAGES) is IMAGES
    y, pullback = rn.vjp(nn.Dropout(1.0), np.array([1.0, np.inf]))
    assert y.tolist() == pullback(np.ones(2))[0].tolist() == [0, 0]


def test_the_padding_row_starts_at_zero_and_gets_no_gradient():
    layer = nn.Embedding(3, 2, padding_idx=1)
    with rn.Tape() as tape:
        total = layer([[0, 1, 0]]).sum()
    tape.backward(total)
    assert layer.weight.data.any(axis=1).tolist() == [True, False, True]
    assert layer.weight.grad.tolist() == [[2, 2], [0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.LayerNorm(0), "LayerNorm: normalized_shape is 0"),
        (lambda: nn.LayerNorm([]), r"normalized_shape is \[\]"),
        (lambda: nn.RMSNorm(4, eps=0), "RMSNorm: eps is 0"),
        (lambda: nn.GatedRMSNorm(4, groups=0), "groups is 0"),
        (lambda: nn.BatchNorm2d(4, momentum=2), "momentum is 2"),
        (lambda: nn.Dropout(1.5), "p is 1.5"),
        (lambda: nn.Embedding(0, 4), "num_embeddings is 0"),
        (lambda: nn.ShortConv(4, activation="relu"), "activation is 'relu'"),
        (lambda: nn.Linear(2, 2, init_std=-1), "std is -1"),
        (lambda: nn.GELU("erf"), "approximate is 'erf'"),
    ],
)
def test_bad_settings_are_refused_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_several_normalised_axes_must_each_match():
    with pytest.raises(ValueError, match=r"x has shape \[4, 3, 2, 5\], expected \[..., 5, 2\]"):
        nn.LayerNorm((5, 2), dtype="float64")(IMAGES)
