"""Tensor's operators and methods, and how the array ops treat numbers and integers."""

import operator

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops
from tests.support.compare import assert_close
from tests.support.differentiate import normals

DTYPES = ["float64", "float32", "float16", "bfloat16"]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]


@pytest.mark.parametrize("function", [*ARITHMETIC, operator.matmul])
def test_operators_take_an_array_on_either_side(function):
    a, b = map(np.exp, normals((3, 3), (3, 3)))
    for left, right in [(rn.tensor(a), rn.tensor(b)), (rn.tensor(a), b), (a, rn.tensor(b))]:
        result = function(left, right)
        assert isinstance(result, rn.Tensor)
        assert_close(result.data, function(a, b), 1e-15)
    assert rn.gradcheck(function, a, b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("number", [3, 0.1, np.float64(0.1), np.int64(3)], ids=repr)
def test_numbers_never_change_a_dtype(dtype, number):
    x = rn.tensor([0.5, 1.5], dtype=dtype)
    exact = x.data.astype(np.float64)
    tolerance = {"float64": 1e-15, "float32": 2e-7, "float16": 2**-11, "bfloat16": 2**-8}[dtype]
    for function in ARITHMETIC:
        assert function(x, number).dtype == function(number, x).dtype == x.dtype
        assert_close(function(x, number).data, function(exact, number), tolerance)
        assert_close(function(number, x).data, function(number, exact), tolerance)


def test_a_number_is_not_rounded_to_half_precision_first():
    x = rn.tensor([2.0**-10], dtype="float16")
    assert (x * 2.0**20).item() == (x / 2.0**-20).item() == 1024


def test_division_by_zero_gives_ieee_results():
    np.testing.assert_array_equal((rn.tensor([1.0, -1, 0]) / 0).data, [np.inf, -np.inf, np.nan])


def test_integer_arithmetic_is_exact_and_stays_integer():
    ids = rn.tensor([2**60 + 1, 3])
    assert (1 - (-ids * 2 + ids)).tolist() == [2**60 + 2, 4]
    assert (9 - (rn.tensor([3], dtype="uint8") - 1)).tolist() == [7]
    assert (rn.tensor(np.arange(5000, dtype=np.int16)) + 1).dtype == np.int16
    with pytest.raises(ValueError, match=r"0\.5 meets an array of dtype int64"):
        ids * 0.5
    with pytest.raises(ValueError, match="a has dtype int64"):
        ids / ids


def test_mixed_float_dtypes_are_refused():
    for function in [*ARITHMETIC, operator.matmul, operator.lt]:
        with pytest.raises(ValueError, match="b has dtype float32, expected float64"):
            function(rn.tensor([1.0]), rn.tensor([1.0], dtype="float32"))


def test_comparisons_give_masks_and_record_nothing():
    x = rn.tensor([1.0, 2, 3], dtype="bfloat16", requires_grad=True)
    with rn.Tape() as tape:
        masks = [x < 2, x <= 2, x > x[1].detach(), 2 <= x]  # noqa: SIM300
    assert [mask.tolist() for mask in masks] == [[1, 0, 0], [1, 1, 0], [0, 0, 1], [0, 1, 1]]
    assert len(tape._entries) == 1  # the indexing
    assert masks[1].sum().item() == 2
    assert (x * masks[3]).tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (lambda x: -abs(x), lambda x: -abs(x)),
        (lambda x: x.T, lambda x: x.T),
        (lambda x: x.reshape(6, -1), lambda x: x.reshape(6, 4)),
        (lambda x: x.reshape((4, 6)), lambda x: x.reshape(4, 6)),
        (lambda x: x.reshape(-1), lambda x: x.ravel()),
        (lambda x: x.permute(2, 0, 1), lambda x: x.transpose(2, 0, 1)),
        (lambda x: x.transpose(0, -1).flatten(1), lambda x: x.T.reshape(4, 6)),
        (lambda x: x.unsqueeze(0).unsqueeze(2).squeeze(0), lambda x: x[:, None]),
        (lambda x: x.sum(1) + x.mean(), lambda x: x.sum(1) + x.mean()),
        (lambda x: x.max(-1, keepdim=True) - x.min(), lambda x: x.max(-1)[..., None] - x.min()),
    ],
)
def test_methods(method, expected):
    (x,) = normals((2, 3, 4))
    assert_close(method(rn.tensor(x)).data, expected(x), 1e-15)
    assert rn.gradcheck(method, x)


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1],
        np.s_[np.int64(1), ::-2],
        np.s_[..., None, 1:3],
        np.s_[:, [2, 0, 2]],
        np.s_[[0, 0], :, [-1, -1]],
        np.s_[:, np.array([True, False, True]), 1:],
        np.s_[[]],
        np.s_[1, 2, 3],
    ],
    ids=str,
)
def test_indexing_follows_numpy(key):
    (x,) = normals((2, 3, 4))
    np.testing.assert_array_equal(rn.tensor(x)[key].data, x[key], strict=True)
    assert rn.gradcheck(lambda x: x[key], x)


def test_tensors_index_and_iterate():
    x = rn.tensor([[1.0, -2], [-3, 4]])
    assert x[x > 0].tolist() == [1, 4]
    assert x[rn.tensor([1, 1]), 0].tolist() == [-3, -3]
    assert [row.tolist() for row in x] == x.tolist()


def test_changing_an_index_array_after_forward_does_not_move_the_gradient():
    picks = np.array([0, 0])
    _, pullback = rn.vjp(lambda x: (x[picks], ops.embedding(picks, x)), np.ones((2, 1)))
    picks[:] = 1
    assert pullback((np.ones((2, 1)), np.ones((2, 1))))[0].tolist() == [[4], [0]]


@pytest.mark.parametrize("source", DTYPES)
@pytest.mark.parametrize("target", DTYPES)
def test_casts_pass_the_gradient_back_in_the_source_dtype(source, target):
    x = rn.tensor([1.5, -2.0], dtype=source, requires_grad=True)
    with rn.Tape() as tape:
        y = x.to(target)
        total = (y * y + ops.cast(x, target)).sum()
    tape.backward(total)
    assert y.dtype == target
    assert (y is x) == (source == target)
    assert x.grad.dtype == source
    assert x.grad.tolist() == [4, -3]


def test_to_takes_a_device_and_names_an_unknown_target():
    x = rn.tensor([1.0])
    assert x.to("cpu") is x
    assert x.to("cpu", "float16").dtype == x.to(device="cpu", dtype=np.float16).dtype == np.float16
    with pytest.raises(ValueError, match="the target is 'gpu'"):
        x.to("gpu")


def test_slice_and_copy_own_their_memory_and_split_does_not():
    x = np.ones((2, 4))
    assert not np.shares_memory(ops.slice(x, 0, 0, 2), x)
    assert not np.shares_memory(ops.copy(x), x)
    assert all(np.shares_memory(piece, x) for piece in ops.split(x, 2, 1))


def test_an_unused_piece_of_a_split_gets_zeros():
    _, pullback = rn.vjp(lambda x: ops.split(x, [1, 2])[1], np.ones(3))
    assert pullback(np.array([5.0, 6]))[0].tolist() == [0, 5, 6]


def test_a_value_used_on_both_sides_gets_both_gradients():
    _, pullback = rn.vjp(lambda x: (x + x) * x - x, np.array([3.0]))
    assert pullback(np.ones(1))[0].tolist() == [11]


def test_a_broadcast_gradient_is_summed_in_float32():
    ones = np.ones(4096, rn.bfloat16)
    for function in (ops.add, ops.mul):
        _, pullback = rn.vjp(function, ones, ones[:1])
        assert pullback(ones)[1].tolist() == [4096]


def test_long_float32_sums_do_not_drift():
    tenths = np.full((200_000, 2), 0.1, np.float32)
    assert_close(ops.mean(tenths, 0), [0.1, 0.1], 1e-7)
    totals, pullback = rn.vjp(lambda x: ops.cumsum(x, 0), tenths)
    assert_close([totals[-1], pullback(tenths)[0][0]], np.full((2, 2), 20_000), 1e-7)


def test_equality_goes_element_by_element():
    labels = rn.tensor([2, 0, 2])
    assert (labels == 2).tolist() == (np.array([2, 1, 2]) == labels).tolist() == [1, 0, 1]
    assert (labels != rn.tensor([2.0])).tolist() == (labels < 0.5).tolist() == [0, 1, 0]
    assert rn.tensor(0.1, dtype="bfloat16") == 0.1
    assert operator.eq(labels, None) is False
    assert {labels: "hashed by identity"}[labels]


def test_parameters_are_found_in_lists_by_identity():
    first, twin, other = (rn.Parameter(np.ones(size)) for size in (2, 2, 3))
    assert [other, twin, first].index(first) == 2
    assert first != twin
