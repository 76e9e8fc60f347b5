"""A bfloat16 product, as a linear layer makes it."""

from typing import Any

import numpy as np

import ruda_np as rn
from bench.compiling import compiled_if
from bench.row import ANY_UNIT, Comparison, Run
from ruda_np import ops

_ROWS, _INPUTS, _OUTPUTS = 512, 576, 1536


def _operands(small: bool) -> list[Any]:
    """x and a weight [outputs, inputs]. Neither side is given them packed."""
    rng = np.random.default_rng(0)
    heights = (40, 72) if small else (_ROWS, _OUTPUTS)
    return [rng.standard_normal((height, _INPUTS), np.float32) for height in heights]


def _ours(small: bool) -> Run:
    x, weight = (array.astype(rn.bfloat16) for array in _operands(small))
    return lambda: {"output": ops.linear(x, weight)}


def _torch(small: bool, compiled: bool = False) -> Run:
    import torch

    x, weight = (torch.from_numpy(array).bfloat16() for array in _operands(small))
    linear = compiled_if(compiled, lambda x, weight: torch.nn.functional.linear(x, weight))
    return lambda: {"output": linear(x, weight)}


ROWS = [
    Comparison(
        "bfloat16_product",
        f"bfloat16 product, {_ROWS}×{_INPUTS}×{_OUTPUTS}, packing included",
        _ours,
        _torch,
        "PyTorch",
        compiles=True,
        must=0.85,
        aim=1,
        tolerance=2**-7,  # both sum in float32, and may round to neighbours
        units=ANY_UNIT,
    )
]
