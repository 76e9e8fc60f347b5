"""The backward pass of attention on long sequences, whose partial sums are taken in turns."""

from unittest import mock

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops
from ruda_np_cpu.kernels import attention


@pytest.mark.parametrize(("key_heads", "threads"), [(1, 1), (1, 3), (2, 2), (3, 2)])
def test_turns_leave_the_bits_as_they_are(key_heads, threads):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(1, h, 900, 8)) for h in (4 * key_heads, key_heads, key_heads)]

    def gradients():
        inputs = [rn.Parameter(x.astype("float32")) for x in arrays]
        with rn.use_backend("cpu"), rn.Tape() as tape:
            loss = (ops.flash_attention(*inputs, causal=True, dropout=0.1, seed=1) ** 2).sum()
        with mock.patch.object(attention, "_carried", wraps=attention._carried) as carried:
            tape.backward(loss)
        return [x.grad.tobytes() for x in inputs], carried.call_count

    expected, turns = gradients()
    assert turns == 0
    with mock.patch.multiple(attention, _MAX_SUM_BYTES=0, thread_count=lambda: threads):
        found, turns = gradients()
    assert turns > 1
    assert found == expected
