import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruda_np import ops
from tests.support.catalogue_checks import strided
from tests.support.compare import assert_close
from tests.support.differentiate import normals, value_and_gradients


@pytest.mark.parametrize(
    ("scan", "cell", "blocks"), [(ops.rnn_scan, ops.rnn_cell, 1), (ops.gru_scan, ops.gru_cell, 3)]
)
@given(
    batch=st.integers(1, 15),
    steps=st.integers(1, 7),
    size=st.integers(1, 70),
    layout=st.sampled_from([np.asarray, strided]),
)
def test_a_scan_is_its_cell_step_by_step(scan, cell, blocks, batch, steps, size, layout):
    width = blocks * size
    gates, weight, bias, h0 = normals((batch, steps, width), (width, size), (width,), (batch, size))
    arrays = [layout(array) for array in (gates, weight / size**0.5, bias, h0)]

    def stepwise(gates, weight, bias, h):
        return ops.stack([h := cell(gates[:, t], h, weight, bias) for t in range(steps)], 1)

    found, expected = (value_and_gradients(function, *arrays) for function in (scan, stepwise))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, 1e-12)


def test_the_reset_gate_covers_the_recurrent_bias():
    # r = 1/4 and z = 3/4.
    gates, hidden = np.array([[-math.log(3), math.log(3), 0.5]]), np.array([[2.0]])
    weight, bias = np.array([[0.0], [0], [1]]), np.array([0.0, 0, 4])
    expected = math.tanh(0.5 + (2 + 4) / 4) / 4 + 2 * 3 / 4
    assert ops.gru_cell(gates, hidden, weight, bias).item() == pytest.approx(expected, rel=1e-14)
