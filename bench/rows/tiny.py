"""What an op costs when its arrays are too small to matter."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import ruda_np as rn
from bench.row import Comparison, Run
from ruda_np import ops

_LINKS = 100

Link = Callable[..., Any]
"""From `x`, a weight, a bias and the framework's tanh, the next `x`."""


def _elementwise(x: Any, weight: Any, bias: Any, tanh: Any) -> Any:
    return tanh(x * weight + bias) * 0.5 + x


def _mixed(x: Any, weight: Any, bias: Any, tanh: Any) -> Any:
    return tanh(x @ weight + bias[0]).transpose(0, 1)


def _chain(link: Link, leaves: list[Any], tanh: Any) -> Any:
    x, weight, bias = leaves
    for leaf in leaves:
        leaf.grad = None
    for _ in range(_LINKS):
        x = link(x, weight, bias, tanh)
    return x.sum()


def _inputs() -> list[Any]:
    return list(0.1 * np.random.default_rng(0).standard_normal((3, 4, 4), np.float32))


def _ours(link: Link, _small: bool) -> Run:
    leaves = [rn.Parameter(array) for array in _inputs()]

    def run() -> dict[str, Any]:
        with rn.Tape() as tape:
            total = _chain(link, leaves, ops.tanh)
        tape.backward(total)
        return {"total": total, "dweight": leaves[1].grad}

    return run


def _torch(link: Link, _small: bool) -> Run:
    import torch

    leaves = [torch.tensor(array, requires_grad=True) for array in _inputs()]

    def run() -> dict[str, Any]:
        total = _chain(link, leaves, torch.tanh)
        total.backward()
        return {"total": total, "dweight": leaves[1].grad}

    return run


def _row(name: str, kind: str, link: Link, **targets: Any) -> Comparison:
    title = f"A chain of {5 * _LINKS} {kind} on 4×4 arrays, with backward"
    sides = partial(_ours, link), partial(_torch, link)
    return Comparison(name, title, *sides, "PyTorch", **targets)


ROWS = [
    _row("tiny_ops", "element-by-element ops", _elementwise, must=1, aim=2),
    _row("tiny_mixed_ops", "products, views, broadcast sums and tanhs", _mixed, must=0.8, aim=1),
]
