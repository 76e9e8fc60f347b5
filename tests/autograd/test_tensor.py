import numpy as np
import pytest

import ruda_np as rn
from ruda_np.backend import to_host


def test_tensor_copies_and_keeps_the_dtype():
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = rn.tensor(array.T)
    array[:] = 0
    assert (x.shape, x.dtype, x.device, x.ndim, x.size, len(x)) == (
        (3, 2),
        "float32",
        "cpu",
        2,
        6,
        3,
    )
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert rn.tensor([0.1]).dtype == np.float64
    assert rn.tensor([1], dtype="bfloat16").dtype == rn.bfloat16
    assert rn.tensor(2.5, dtype=rn.bfloat16).item() == 2.5


def test_numpy_and_dlpack_share_the_memory():
    x = rn.tensor([1.0, 2.0], requires_grad=True)
    for view in (x.numpy(), np.asarray(x), np.from_dlpack(x), x.detach().data):
        assert np.shares_memory(view, x.data)
    assert not x.detach().requires_grad


def test_bfloat16_crosses_dlpack():
    x = rn.tensor([1.5, -3.0], dtype="bfloat16")
    back = to_host(x)
    assert back.dtype == rn.bfloat16
    assert back.tolist() == [1.5, -3.0]
    assert np.shares_memory(back, x.data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rn.tensor([1], requires_grad=True), "dtype int64, expected float64"),
        (lambda: rn.Parameter([1, 2]), "dtype int64, expected float64"),
        (lambda: rn.tensor(["a"]), "data has dtype <U1"),
        (lambda: rn.tensor([1j]), "data has dtype complex128"),
        (lambda: rn.tensor([1], dtype="float33"), "dtype is 'float33'"),
        (lambda: rn.tensor([1], device="gpu"), "device is 'gpu'"),
        (lambda: rn.tensor([1], device="reference"), "device is 'reference'"),
        (lambda: rn.tensor([1, 2]).item(), r"shape \(2,\), expected one element"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_parameter_counts_replacements_and_updates():
    weight = rn.Parameter(np.zeros((2, 3)).T)
    assert weight.data.flags.c_contiguous
    assert weight.version == 0
    weight.data -= 1
    weight.mark_updated()
    assert weight.version == 2


def test_a_deferred_parameter_reads_only_what_is_asked():
    reads = []

    def source(start, stop):
        reads.append((start, stop))
        return np.arange(start, stop) + 2.0**-10

    weight = rn.Parameter.deferred((2, 3), source, dtype="bfloat16")
    weight._convert(dtype="float64")
    assert (weight.shape, weight.size, weight.dtype, reads) == ((2, 3), 6, "float64", [])
    assert weight._flat_source()(4, 6).tolist() == [4, 5]  # rounded to bfloat16 on the way
    assert weight.is_deferred
    assert weight.data[1].tolist() == [3, 4, 5]
    assert weight._flat_source()(1, 3).tolist() == [1, 2]
    assert reads == [(4, 6), (0, 6)]
