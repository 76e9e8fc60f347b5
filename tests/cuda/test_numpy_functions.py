"""NumPy's functions on tensors that are on the GPU, against the same on the host."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np.autograd import trees
from ruda_np.backend import to_host
from tests.support.numpy_calls import CALLS, Draw, function_named, values_and_gradients
from tests.support.torch_methods import METHODS

# Their vectors are defined up to a sign, or their order is open, so libraries may differ.
AMBIGUOUS = ("linalg.eig", "linalg.eigvals", "linalg.eigh", "linalg.svd", "linalg.qr", "partition")


def assert_same_as_on_the_host(backend, function, arrays):
    for dtype, tolerance in [(np.float64, 1e-10), (rn.bfloat16, 2**-6)]:
        inputs = [x.astype(dtype) for x in arrays]
        expected = values_and_gradients(function, inputs)
        found = values_and_gradients(function, list(map(backend.asarray, inputs)))
        for ours, theirs in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
            assert backend.owns(ours)
            assert ours.dtype == theirs.dtype
            ours, theirs = to_host(ours).astype(np.float64), theirs.astype(np.float64)
            np.testing.assert_allclose(
                ours, theirs, 0, tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            )


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=4)
@given(data=st.data())
def test_gives_what_the_host_gives(name, data):
    backend, call = rn.backend.get_backend("cuda"), CALLS[name](Draw(data))
    function = call.of(function_named(name))
    if name in AMBIGUOUS:
        x = backend.asarray(*call.inputs)
        assert rn.gradcheck(lambda x: [*trees.arrays(function(x)).values()], x, tolerance=1e-5)
        return
    assert_same_as_on_the_host(backend, function, call.inputs)


@pytest.mark.parametrize("method", METHODS)
def test_methods_give_what_the_host_gives(backend, method):
    assert_same_as_on_the_host(backend, method, [np.random.default_rng(0).normal(size=(2, 4, 3))])


def test_outside_a_tape_they_give_the_devices_arrays(backend):
    x = rn.tensor([[1.0, 2], [3, 4]], device="cuda", requires_grad=True)
    y = np.matmul(np.exp(x), x)
    assert backend.owns(y)
    np.testing.assert_allclose(to_host(y), np.exp(x.numpy()) @ x.numpy())
    assert to_host(np.sum(x, axis=0)).tolist() == [4, 6]
    assert isinstance(x.data * x, rn.Tensor)


def test_methods_and_updates_in_place(backend):
    p = rn.Parameter(backend.asarray(np.array([[3, 1, 2]], rn.bfloat16)))
    assert p.sort(descending=True).indices.tolist() == [[0, 2, 1]]
    assert p.argmax(1).tolist() == [0]
    assert ((p > 1) & ~(p > 2)).any().item()
    assert p.masked_fill(np.array([True, False, False]), 0).tolist() == [[0, 1, 2]]
    p -= np.ones(3, np.float32)
    p[p == 0] = 7
    p[:, 2] = np.array([5.0])
    assert p.tolist() == [[2, 7, 5]]
