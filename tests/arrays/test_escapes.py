"""Every way off the tape is loud or loses nothing, and outside a tape nothing has changed."""

import collections
import copy
import math
import operator
import sys
import warnings

import numpy as np
import pytest
import scipy.special

import ruda_np as rn
from ruda_np import distributed as dist
from ruda_np import ops


def leaf(values=(1.0, 2.0), **options):
    return rn.tensor(values, requires_grad=True, **options)


def gradient_of(function, x):
    with rn.Tape() as tape:
        loss = function(x)
    tape.backward(loss)
    return x.grad.tolist()


def test_numpy_calls_and_operators_mix():
    assert gradient_of(lambda x: x.sum() + np.square(x).sum(), leaf()) == [3, 5]
    assert gradient_of(lambda v: np.sum(np.exp(v) - v), leaf([1.0])) == [pytest.approx(math.e - 1)]
    assert gradient_of(lambda x: np.stack(collections.deque([x, x])).sum(), leaf()) == [2, 2]


def fill_a_buffer(t):
    np.zeros(2)[:] = t


ESCAPES = [
    (fill_a_buffer, r"`np.zeros\(2\)\[:\] = t` converts"),
    (lambda t: np.array([t, t]), r"np.array\(\[t, t\]\).* converts"),
    (lambda t: rn.tensor([t, t]), r"rn.tensor\(\[t, t\]\).* converts"),
    (lambda t: np.sum([t, t]), r"np.sum\(\[t, t\]\).* converts"),
    (scipy.special.softmax, "scipy.special.softmax in .* converts"),
    (scipy.special.expit, "expit cannot be differentiated"),
    (np.fft.rfft, "np.fft.rfft cannot be differentiated"),
    (lambda t: np.interp(0.5, [0, 1], t), "np.interp cannot"),
    (lambda t: np.exp(t, out=np.zeros(2)), "np.exp with out="),
    (lambda t: np.sum(t, 0, None, np.zeros(())), "np.sum with out="),
    (lambda t: np.pad(t, 1, "mean"), "np.pad with mode='mean'"),
    (lambda t: np.multiply(t, 1j), "np.multiply with dtype complex"),
    (lambda t: np.add.at(np.zeros(2), [0, 1], t), "np.add.at cannot"),
    (lambda t: np.copyto(np.zeros(2), t), "np.copyto cannot"),
    (lambda t: math.exp(t[0]), "into a Python float"),
    (rn.tensor, "makes a new leaf"),
    (rn.Tensor, "makes a new leaf"),
    (rn.Parameter, "makes a new leaf"),
    (np.from_dlpack, "exports a tensor"),
    (copy.deepcopy, "copy.deepcopy in .* copies"),
    (dist.Communicator().all_reduce, "gives a communicator"),
]


@pytest.mark.parametrize(("escape", "message"), ESCAPES)
def test_an_escape_warns_at_the_users_line_and_only_while_recording(escape, message):
    x = leaf()
    with rn.Tape():
        t = x * 1.0
        with pytest.warns(rn.GradientWarning, match=message) as caught:
            escape(t)
        assert caught[0].filename == __file__
        assert ".detach()" in str(caught[0].message)
        escape(t.detach())
        with rn.no_grad():
            escape(t)
        with rn.Tape():
            escape(t)
    escape(t)


def test_an_unsupported_form_still_gives_numpys_result():
    total = np.ones(2)
    with rn.Tape(), pytest.warns(rn.GradientWarning):
        result = np.add(total, leaf(), out=total)
    assert result is total
    assert total.tolist() == [2, 3]


@pytest.mark.parametrize(
    "function",
    [
        *(np.argmax, np.argsort, np.isnan, np.nonzero, np.sign, np.floor, np.round, np.zeros_like),
        *(np.shape, np.ndim, np.array2string, np.any, np.where, np.count_nonzero),
        lambda t: np.greater(t, 1),
        lambda t: np.allclose(t, t),
        lambda t: np.where(t, 1.0, 2.0),
        lambda t: np.astype(t, int),
        lambda t: np.full_like(t, 3),
    ],
)
def test_a_function_without_a_gradient_gives_plain_values_quietly(function):
    with rn.Tape():
        found = function(leaf())
    assert not isinstance(found, rn.Tensor)
    np.testing.assert_equal(found, function(np.array([1.0, 2.0])))


def test_logging_is_quiet():
    with rn.Tape():
        loss = leaf([0.5, 1.0]).sum()
        assert (f"{loss:.2f}", loss.item(), loss.tolist(), round(loss, 1)) == ("1.50", *[1.5] * 3)
        assert f"{loss}" == repr(loss)
        assert loss.numpy() == 1.5


def test_outside_a_tape_numpy_gives_arrays():
    t, array = leaf(), np.ones(2)
    for result in (np.exp(t), np.add(array, t), np.stack([t, t]), np.cumsum(t), np.matmul([t], t)):
        assert type(result) is np.ndarray
    assert type(np.sum(t)) is np.float64
    with rn.Tape():
        assert type(np.exp(t.detach())) is type(np.add(array, t.detach())) is np.ndarray
    assert type(np.squeeze(t)) is type(np.flip(t)) is rn.Tensor  # as they were released


def test_operators_with_an_array_on_the_left_are_the_tensors_own():
    t, start = leaf(dtype="float32"), np.zeros(2, np.float32)
    assert type(operator.add(start, t)) is type(sum([start, t])) is rn.Tensor
    with rn.Tape() as tape:
        total = start
        total += t
        total = np.float64(0.5) * total + np.arange(2) * t
        assert isinstance(start < t, rn.Tensor)
        assert (np.float64(1.5) < t).tolist() == [False, True]
        assert isinstance(start + t.detach(), rn.Tensor)
        with pytest.raises(ValueError, match="has dtype float32, expected float64"):
            np.ones(2) * t
    tape.backward(total, np.ones(2))
    assert (total.dtype, t.grad.tolist(), start.tolist()) == (np.float32, [0.5, 1.5], [0, 0])


@pytest.mark.parametrize(
    "log",
    [
        lambda a: (a > 1.5).sum() / a.size + (1 - (a > 1)).mean(),
        lambda a: (a - np.zeros(2)) / [1, 2] * (a > np.ones(2)),
        lambda a: a[a > 99].sum() + a.trace() + int(a.nonzero()[0].sum()) + a.itemsize,
        lambda a: a.std() + (2 * a.T).var(0) + a.reshape(-1)[1:].std(-1),
        lambda a: a.repeat(2, 0).transpose(0, 1).sum(0, np.float64) + a.repeat(2)[1],
    ],
)
def test_the_result_of_a_numpy_call_behaves_as_the_array_that_it_is_outside_a_tape(log):
    t = leaf([[1, -2], [3, 0.5]], dtype="float32")
    with rn.Tape():
        found = log(np.abs(t))
    found = found.numpy() if isinstance(found, rn.Tensor) else found
    np.testing.assert_allclose(found, log(np.abs(t)), 1e-6, strict=True)


def test_a_half_precision_model_in_numpy_calls_evaluates_as_it_trains_or_warns():
    class Model(rn.nn.Module):
        def forward(self, x):
            return np.mean(np.square(x) / np.sqrt(4))

    x = leaf(np.ones(4096), dtype="bfloat16")
    with rn.Tape():
        assert Model()(x).item() == 0.5
    with rn.keep_tensors():
        assert Model()(x).item() == 0.5
    with pytest.warns(rn.GradientWarning, match="keep_tensors"):
        Model()(x)


def test_an_interrupt_inside_the_protocols_reaches_the_program():
    """NumPy discards errors from looking `__array_ufunc__` up, so no Python code may run there."""
    t, calls = leaf(), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        type(t).__array_ufunc__, type(t).__array_function__
    finally:
        sys.setprofile(None)
    assert calls == []


def test_pytorchs_order_for_attention_warns():
    q = np.ones((2, 16))
    for rate in (0.0, 0.1):
        with pytest.warns(rn.GradientWarning, match="looks like PyTorch's dropout_p"):
            ops.scaled_dot_product_attention(q, q, q, None, rate, True)
    with warnings.catch_warnings(action="error"):
        ops.scaled_dot_product_attention(q, q, q, None, 0.25, True)
        ops.scaled_dot_product_attention(q, q, q, scale=0.1)
    with pytest.raises(ValueError, match="pass training=False"):
        ops.dropout(q, 0.1, False)


def test_errors_teach():
    with pytest.raises(AttributeError, match=r"tape\.backward\(loss\)"):
        leaf().sum().backward()
    with pytest.raises(AttributeError, match=r"x\.argmax\(dim\)"):
        leaf().max(0).indices  # noqa: B018
    for name, hint in [("cat", "ops.concat"), ("chunk", "x.chunk"), ("arange", "np.arange")]:
        with pytest.raises(AttributeError, match=hint):
            getattr(ops, name)
