"""What tensors share with NumPy's arrays. tests/peers/test_habits.py has PyTorch's methods."""

import copy
import json
import pickle
import subprocess
import sys

import einops
import numpy as np
import pytest

import ruda_np as rn
from ruda_np import arrays
from ruda_np.autograd.methods import TensorMethods
from tests.support.differentiate import normals


def test_type_checkers_are_told_of_every_member():
    members = {*arrays.operators.MEMBERS, *arrays.methods.MEMBERS, *arrays.in_place.MEMBERS}
    assert members - {"__eq__", "__ne__"} == set(TensorMethods.__annotations__)


EINOPS = [
    lambda x: einops.rearrange(x, "a (b c) d -> (d b) a c", b=2),
    lambda x: einops.rearrange([x, x * 2], "n a b c -> a (n b) c"),
    *(lambda x, op=op: einops.reduce(x, "a b c -> c a", op) for op in ("mean", "max", "prod")),
    lambda x: einops.repeat(x, "a b c -> a (n b) c m", n=2, m=3),
    lambda x: einops.einsum(x, x, "a q d, a k d -> a q k"),
    lambda x: einops.pack([x, x[:, 0]], "a * c")[0],
    lambda x: einops.unpack(x, [[1], [3]], "a * c")[1],
]


@pytest.mark.parametrize(
    "method",
    [
        lambda x: x.sum(axis=0) + x.mean(axis=(0, 1), keepdims=True)[0],
        lambda x: x.max(axis=-1, keepdims=True) - x.min(axis=1).prod(),
        lambda x: x.var(axis=1) + x.std(axis=1, ddof=1) + x.std(keepdims=True)[0],
        lambda x: x.cumsum(axis=1) + x.cumprod(axis=-1) + x.cumsum().reshape(x.shape),
        lambda x: x.transpose(2, 0, 1) + x.transpose((2, 0, 1)) + x.transpose().swapaxes(1, 2),
        lambda x: x[None].squeeze(axis=0).mT.ravel().copy().astype(float),
        lambda x: x.clip(-0.5, 0.5).repeat(2, axis=1).dot(np.ones(3)),
        lambda x: (+x % 0.7) * (x // 0.7) * x.round(1),
        lambda x: x * ((x > 0) & ~(x > 1) | (x < -1) ^ True) + (x > 0).mean(),
        lambda x: x * x.argmax(axis=1, keepdims=True) * (x > 0).any(axis=0) * x.argsort(axis=0),
        *EINOPS,
    ],
)
def test_gives_what_it_gives_on_an_array_and_its_gradient(method):
    (x,) = normals((2, 4, 3))
    found = method(rn.tensor(x))
    assert isinstance(found, rn.Tensor)
    np.testing.assert_allclose(found.data, method(x), 1e-13, strict=True)
    assert rn.gradcheck(method, x)


@pytest.mark.parametrize("imports", ["einops, ruda_np", "ruda_np, einops"])
def test_einops_works_whichever_is_imported_first(imports):
    code = f"import {imports}; einops.rearrange(ruda_np.tensor([[1.0]]), 'a b -> b a').numpy()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_size_is_a_number_and_can_be_called():
    x = rn.tensor(np.ones((2, 3)))
    assert (x.size, x.size(), x.size(-1), json.dumps(x.size)) == (6, (2, 3), 3, "6")
    assert type(copy.deepcopy(x.size)) is int
    assert "abc"[rn.tensor(1)] == "b"
    assert np.arange(3)[rn.tensor([1])].shape == (1,)


def test_logical_operators_refuse_floats():
    with pytest.raises(ValueError, match="compare it first"):
        rn.tensor([1.0]) & True


def test_a_result_is_pickled_without_its_tape():
    with rn.Tape():
        y = rn.tensor([1.5], dtype="bfloat16", requires_grad=True) * 2
    again = pickle.loads(pickle.dumps(y))
    assert (again.tolist(), again.dtype) == ([3], rn.bfloat16)
