"""An optimizer refuses arrays that are not on its parameters' device."""

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import optim


def test_each_kind_of_stray_array_is_named(backend):
    weight, other = (rn.Parameter(np.ones(3, rn.bfloat16)) for _ in range(2))
    optimizer = optim.Fp32MasterOptimizer(optim.AdamW([weight, other]))
    weight.grad = np.ones(3, np.float32)
    optimizer.step()

    weight._convert(device="cuda")
    with pytest.raises(optim.DeviceMismatch, match="the parameters are on cpu and cuda"):
        optimizer.step()
    other._convert(device="cuda")
    with pytest.raises(optim.DeviceMismatch, match=r"master .* is on cpu.*optimizer\.to"):
        optimizer.step()
    assert optimizer.to("cuda").step()
    assert all(map(backend.owns, optimizer.state[weight].arrays.values()))
    weight.grad = np.ones(3, np.float32)
    with pytest.raises(optim.DeviceMismatch, match=r"the gradient .* is on cpu, expected cuda"):
        optimizer.step()
