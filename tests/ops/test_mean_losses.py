import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import ruda_np as rn
from ruda_np import ops
from tests.support.catalogue_checks import strided
from tests.support.compare import assert_close
from tests.support.differentiate import normals


def loss_and_gradient(op, first, *constants, **options):
    loss, pullback = rn.vjp(lambda x: op(x, *constants, **options), first)
    assert loss.shape == ()
    return float(loss), pullback(np.ones((), loss.dtype))[0]


@given(shape=array_shapes(min_dims=0, max_dims=4), layout=st.sampled_from([np.asarray, strided]))
def test_error_losses_follow_their_formulas(shape, layout):
    pred, target = map(layout, map(np.asarray, normals(shape, shape)))
    e = pred - target
    for op, terms, slopes in [
        (ops.mse, e**2, 2 * e),
        (ops.l1, abs(e), np.sign(e)),
        (ops.smooth_l1, np.where(abs(e) < 1, e**2 / 2, abs(e) - 0.5), np.clip(e, -1, 1)),
    ]:
        loss, gradient = loss_and_gradient(op, pred, target)
        assert loss == pytest.approx(terms.mean(), rel=1e-12)
        assert_close(gradient, slopes / e.size, 1e-12)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.integers(1, 70))
def test_masked_cross_entropy_is_cross_entropy_of_the_kept_rows(mask, classes):
    mask = np.array([True, *mask])
    logits = strided(*normals((len(mask), classes)))
    targets = np.where(mask, np.arange(len(mask)) % classes, -1)
    logits[~mask] = np.nan
    loss, gradient = loss_and_gradient(ops.masked_cross_entropy, logits, targets, mask)
    kept_loss, kept_gradient = loss_and_gradient(ops.cross_entropy, logits[mask], targets[mask])

    log_probs = logits[mask] - np.logaddexp.reduce(logits[mask], axis=1, keepdims=True)
    expected = -log_probs[np.arange(mask.sum()), targets[mask]].mean()
    assert [loss, kept_loss] == pytest.approx([expected] * 2, abs=1e-12)
    assert_close(gradient[mask], kept_gradient, 1e-12)
    assert not gradient[~mask].any()


def test_a_given_valid_count_is_trusted():
    loss = ops.masked_cross_entropy(np.zeros((3, 4)), [0, 1, 2], [1, 1, 1], valid_count=2)
    assert loss == pytest.approx(1.5 * math.log(4))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_bce_keeps_its_gradient_where_it_clips(dtype):
    pred, target = np.array([[0, 1, -3], [1, 0, 0]], dtype)
    loss, gradient = loss_and_gradient(ops.bce, pred, target)
    assert loss == pytest.approx(-2 * math.log(1e-7) / 3, rel=1e-6)
    assert list(3 * gradient) == pytest.approx([-1e7, 1e7, 1], rel=1e-6)


def test_ppo_stops_the_gradient_only_where_clipping_lowers_the_objective():
    ratio, advantage = np.array([[2, 2, 0.5, 0.5], [1, -1, 1, -1]])
    loss, gradient = loss_and_gradient(ops.ppo_clipped_policy, np.log(ratio), 0 * ratio, advantage)
    assert loss == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4)
    assert list(4 * gradient) == pytest.approx([0, 2, -0.5, 0])


@pytest.mark.parametrize("op", [ops.mse, ops.l1, ops.smooth_l1, ops.bce])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_target_gets_a_gradient_too(op, reduction):
    pred, target = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 4))
    assert rn.gradcheck(lambda *pair: op(*pair, reduction=reduction), pred, target)
