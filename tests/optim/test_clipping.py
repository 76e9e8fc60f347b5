import numpy as np
import pytest

import ruda_np as rn
from ruda_np import optim
from tests.optim.test_updates import parameter


@pytest.fixture(autouse=True, params=["reference", "cpu"])
def _backend(request):
    with rn.use_backend(request.param):
        yield


def as_the_rule_sees_them(build, *gradients):
    """With β₁ = 0, the first moment is the gradient that the update was given."""
    weights = [parameter(np.zeros(len(gradient)), gradient) for gradient in gradients]
    optimizer = build(lambda **options: optim.AdamW(weights, betas=(0, 0), **options))
    optimizer.step()
    for weight, gradient in zip(weights, gradients, strict=True):
        np.testing.assert_array_equal(weight.grad, gradient)
    seen = [optimizer.state[weight].arrays["exp_avg"] for weight in weights]
    return np.concatenate(seen), optimizer.gradient_norm


@pytest.mark.parametrize(
    ("clipping", "expected", "norm"),
    [
        (optim.ClipByValue(3.5), [3, -3.5, 3.5, 0], None),
        (optim.ClipByNorm(6), [3, -4, 6, 0], None),
        (optim.ClipByGlobalNorm(7, eps=1), [1.5, -2, 6, 0], 13),
        (optim.ClipByGlobalNorm(20), [3, -4, 12, 0], 13),
    ],
)
def test_clipping_comes_after_unscaling(clipping, expected, norm):
    plain = as_the_rule_sees_them(lambda adamw: adamw(clipping=clipping), [3, -4], [12], [0])
    scaled = as_the_rule_sees_them(
        lambda adamw: optim.Fp32MasterOptimizer(adamw(), 8, clipping), [24, -32], [96], [0]
    )
    for seen, measured in plain, scaled:
        assert seen.tolist() == pytest.approx(expected)
        assert measured == pytest.approx(norm)


def test_the_inner_clipping_comes_before_the_wrappers():
    seen, norm = as_the_rule_sees_them(
        lambda adamw: optim.Fp32MasterOptimizer(
            adamw(clipping=optim.ClipByValue(4)), clipping=optim.ClipByGlobalNorm(1, 0)
        ),
        [3, 100],
    )
    assert (seen.tolist(), norm) == (pytest.approx([0.6, 0.8]), 5)


def test_adamw_clipping_leaves_muon_alone():
    matrix, bias = parameter([[0]], [[9]]), parameter([0], [9])
    optimizer = optim.MuonAdamW(
        [matrix], [bias], 1, betas=(0, 0), adamw_clipping=optim.ClipByNorm(1)
    )
    optimizer.step()
    assert optimizer.state[matrix].arrays["momentum"] == 9
    assert optimizer.state[bias].arrays["exp_avg"] == pytest.approx(1)


def test_nan_passes_through_value_clipping():
    seen, _ = as_the_rule_sees_them(lambda adamw: adamw(clipping=optim.ClipByValue(1)), [np.nan, 2])
    np.testing.assert_array_equal(seen, [np.nan, 1])


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [
        ("float64", 1e300),
        ("float64", 1e-300),
        ("float32", 1e30),
        ("float32", 1e-30),
        ("float16", 8192),
    ],
)
def test_the_norm_neither_overflows_nor_vanishes(dtype, unit):
    first, second, absent = (
        parameter([0], [3 * unit], dtype),
        parameter([0], [4 * unit], dtype),
        parameter([0]),
    )
    norm = optim.clip_grad_norm([first, second, first, absent], 2.5 * unit, eps=0)
    assert norm / unit == pytest.approx(5)
    assert [float(p.grad[0]) / unit for p in (first, second)] == pytest.approx([1.5, 2])
    assert first.grad.dtype == dtype
    assert absent.grad is None


def test_the_separate_call_can_widen_and_takes_no_gradients():
    weight = parameter([0, 0], [3, 4], "bfloat16")
    optim.clip_grad_norm([weight], 1, dtype="float32")
    assert weight.grad.tolist() == pytest.approx([0.6, 0.8])
    assert optim.clip_grad_norm([parameter([1])], 1) == optim.clip_grad_norm([], 1) == 0
    assert optim.clip_grad_norm([parameter([1], [0])], 1, eps=0) == 0


def test_an_array_that_is_two_gradients_is_scaled_once():
    first, second = rn.Parameter(np.ones(2)), rn.Parameter(np.ones(2))
    first.grad = second.grad = np.array([3.0, 4])
    optim.clip_grad_norm([first, second], 2**0.5, eps=0)
    np.testing.assert_allclose([first.grad, second.grad], [[0.6, 0.8]] * 2, 1e-14)
