"""What fusing a head with its loss promises, beyond the values that the catalogue checks."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np import losses, ops
from ruda_np.backend import get_backend
from ruda_np.losses import chunked_head
from tests.support.compare import assert_close

RNG = np.random.default_rng(0)
HIDDEN, WEIGHT = RNG.normal(size=(2, 7, 4)), RNG.normal(size=(9, 4))
LABELS, TOKEN_WEIGHTS = RNG.integers(9, size=(2, 7)), RNG.random((2, 6))


def gradients(loss, *arrays):
    value, pullback = rn.vjp(loss, *arrays)
    return value, *pullback(np.ones((), value.dtype))


@pytest.mark.parametrize("one_pass", [True, False])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda terms: 3 * terms.reshape(12).mean(),
        lambda terms: terms.reweighted(TOKEN_WEIGHTS).mean(),
        lambda terms: terms.loss_sum() + terms.mean() + (terms.values * terms.values).sum(),
    ],
)
def test_any_use_of_the_terms_has_the_gradient_of_the_unfused_loss(reduce, one_pass):
    def fused(h, w):
        options = {"token_chunk_size": 5, "one_pass": one_pass}
        return reduce(losses.linear_cross_entropy(h, w, LABELS, **options))

    def unfused(h, w):
        logits = ops.linear(h[:, :-1], w)
        return reduce(losses.CrossEntropyLoss().forward_token_terms(logits, LABELS[:, 1:]))

    pairs = zip(gradients(fused, HIDDEN, WEIGHT), gradients(unfused, HIDDEN, WEIGHT), strict=True)
    for found, expected in pairs:
        assert_close(found, expected, 1e-13)


@pytest.mark.parametrize(("one_pass", "by_token", "products"), [(True, False, 3), (False, True, 4)])
def test_rows_are_projected_no_more_often_than_needed(monkeypatch, one_pass, by_token, products):
    backend, work = get_backend("reference"), []
    matmul = backend.matmul

    def counting(a, b, **options):
        work.append(a.size * b.shape[-1])
        return matmul(a, b, **options)

    def loss(h, w):
        labels = np.where(np.arange(7) < 4, -100, LABELS)
        terms = losses.linear_cross_entropy(h, w, labels, token_chunk_size=4, one_pass=one_pass)
        return terms.values.sum() if by_token else terms.mean()

    monkeypatch.setattr(backend, "matmul", counting)
    with rn.use_backend("reference"):
        gradients(loss, HIDDEN, WEIGHT)
    assert sum(work) == products * 6 * WEIGHT.size


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("counted", [False, True])
def test_no_gradient_is_read_before_it_is_written(monkeypatch, backend, counted):
    def loss(h, w):
        labels = LABELS if counted else np.full_like(LABELS, -100)
        return losses.linear_cross_entropy(h, w, labels, token_chunk_size=5).mean()

    with rn.use_backend(backend) as chosen:
        expected = gradients(loss, HIDDEN, WEIGHT)
        monkeypatch.setattr(chosen, "empty", lambda shape, dtype: np.full(shape, np.nan, dtype))
        np.testing.assert_equal(gradients(loss, HIDDEN, WEIGHT), expected)


@pytest.mark.parametrize("tokens", range(2, 8))
def test_the_gradients_of_a_mean_need_no_scaling(monkeypatch, tokens):
    factors = []
    monkeypatch.setattr(chunked_head, "scale_in_place", lambda *given: factors.append(given[2]))
    arrays = HIDDEN[:, :tokens].astype("float32"), WEIGHT.astype("float32")
    gradients(lambda h, w: losses.linear_cross_entropy(h, w, LABELS[:, :tokens]).mean(), *arrays)
    assert factors == [1, 1]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [rn.bfloat16, np.float16])
def test_a_head_that_multiplies_halves_follows_one_that_widens_them(monkeypatch, dtype, has_bias):
    def loss(h, w, b):
        options = {"token_chunk_size": 5}
        terms = losses.linear_cross_entropy(h, w, LABELS, bias=b if has_bias else None, **options)
        return (
            terms.mean()
            + losses.linear_distillation(h, w, h.detach(), w.detach() * 0.5, **options).mean()
        )

    arrays = [array.astype(dtype) for array in (HIDDEN, WEIGHT, WEIGHT[:, 0])]
    with rn.use_backend("reference"):
        expected = gradients(loss, *arrays)
    monkeypatch.setattr(chunked_head, "head_operand", lambda _, array: array)
    for found, wanted in zip(gradients(loss, *arrays), expected, strict=True):
        # One rounding of the logits' gradient, and one of each result.
        assert_close(found, wanted, 2.0**-6 if dtype is rn.bfloat16 else 2.0**-9)


def test_nan_in_ignored_rows_reaches_nothing():
    hidden, labels = HIDDEN.copy(), LABELS.copy()
    hidden[:, -1] = hidden[0, 2] = np.nan
    labels[0, 3] = -100
    results = gradients(
        lambda h, w: losses.linear_cross_entropy(h, w, labels).mean(), hidden, WEIGHT
    )
    assert all(np.isfinite(result).all() for result in results)


def test_packed_documents_equal_separate_calls():
    def total(hidden, labels, **options):
        return losses.linear_cross_entropy(hidden, WEIGHT, labels, **options).loss_sum()

    hidden, labels = HIDDEN[0], LABELS[0]
    separate = total(hidden[:3], labels[:3]) + total(hidden[3:], labels[3:])
    assert_close(total(hidden, labels, cu_seqlens=[0, 3, 7]), separate, 1e-14)
    assert losses.count_targets(labels, cu_seqlens=[0, 3, 7]) == 5
    assert losses.count_targets(labels, shift=False, cu_seqlens=[0, 3, 7]) == 7


@pytest.mark.parametrize(
    ("divergence", "expected"),
    [("forward_kl", 0.143841), ("reverse_kl", 0.130812), ("jsd", 0.033822)],
)
def test_teacher_and_student_are_not_swapped(divergence, expected):
    one, student = np.ones((1, 1), np.float32), np.float32([[0], [math.log(3)]])
    teacher = np.zeros((1, 2), rn.bfloat16)
    terms = losses.linear_distillation(
        one,
        student,
        one.astype(rn.bfloat16),
        teacher,
        divergence=divergence,
        teacher_weight_layout="in_out",
    )
    assert terms.mean() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
def test_tuned_distillation_keeps_its_digits_on_long_offset_rows(divergence):
    """Powers of two, so that float32 holds the offset logits exactly."""
    rng = np.random.default_rng(1)
    hidden, bias = np.eye(3), np.full(4500, 4096.0)
    student, teacher = rng.integers(-32, 32, (2, 4500, 3)) / 8

    def run(dtype):
        h, s, t, b = (array.astype(dtype) for array in (hidden, student, teacher, bias))
        options = {"student_bias": b, "teacher_bias": b, "divergence": divergence}
        return gradients(lambda w: losses.linear_distillation(h, w, h, t, **options).mean(), s)

    for found, expected in zip(run(np.float32), run(np.float64), strict=True):
        assert_close(found, expected, 1e-5)


@given(st.integers(1, 30), st.integers(1, 70), st.integers(1, 40), st.sampled_from([0, 0.3]))
def test_the_chunk_size_changes_nothing(tokens, classes, chunk, smoothing):
    rng = np.random.default_rng(tokens)
    hidden, weight = rng.normal(size=(tokens, 3)), rng.normal(size=(classes, 3))
    labels = rng.integers(-1, classes, tokens)

    def run(dtype, size):
        options = {"ignore_index": -1, "label_smoothing": smoothing, "token_chunk_size": size}
        return gradients(
            lambda h, w: losses.linear_cross_entropy(h, w, labels, **options).loss_sum(),
            hidden.astype(dtype),
            weight.astype(dtype),
        )

    for found, expected in zip(run(np.float32, chunk), run(np.float64, None), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda h, w: losses.linear_cross_entropy(h, w, np.zeros(len(h), int), token_chunk_size=16),
        lambda h, w: losses.linear_distillation(
            h, w, h.data, w.data, divergence="jsd", token_chunk_size=16
        ),
    ],
)
def test_memory_is_that_of_a_chunk(loss):
    hidden, weight = np.ones((2048, 4), np.float32), np.ones((1024, 4), np.float32)
    tracemalloc.start()
    try:
        with rn.use_backend("reference"):
            gradients(lambda h, w: loss(h, w).mean(), hidden, weight)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2048 * 1024 * 4 / 6
