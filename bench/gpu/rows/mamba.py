"""Mamba-3, against our portable kernels on the same card."""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from bench.gpu.row import Op, Row, Setting, Work
from bench.gpu.shapes import mamba_inputs
from ruda_np import ops
from ruda_np.backend import get_backend

_WIDTH, _SIZE = 64, 128


def rows(setting: Setting) -> Iterator[Row]:
    batch, length, heads = (1, 32, 1) if setting.small else (2, 2048, 32)
    op = Op(
        setting,
        f"Mamba-3 SISO, {batch} x {length}, {heads} heads of {_WIDTH} x {_SIZE}",
        functools.partial(mamba_inputs, batch, length, heads, _WIDTH, _SIZE),
        ops.mamba3_siso,
    )
    return op.rows(
        "our portable kernels",
        lambda backward: {"on CuPy": lambda: Work(*map(_portable, op.our_work(backward)))},
        needs=(),
    )


def _portable(function: Callable[[], Any]) -> Callable[[], Any]:
    return mock.patch.object(get_backend("cuda"), "tuned_package", None)(function)
