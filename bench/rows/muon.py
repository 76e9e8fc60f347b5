"""A Muon step over the matrices of SmolLM2-135M."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

import ruda_np as rn
from bench.row import Comparison, Run
from ruda_np import distributed as dist
from ruda_np import nn, optim

_LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
_LR, _MOMENTUM, _COEFFICIENTS = 0.02, 0.95, (3.4445, -4.775, 2.0315)


def _shapes(small: bool) -> list[tuple[int, int]]:
    return [(m // 24, n // 24) for m, n in _LAYER] if small else _LAYER * 30


def _gradients(small: bool) -> Iterator[Any]:
    for seed, shape in enumerate(_shapes(small)):
        yield np.random.default_rng(seed).standard_normal(shape, np.float32)


def _last_layer(weights: list[Any]) -> dict[str, Any]:
    """The weights start at zero, so it is the update itself that is compared."""
    return {f"weight.{i}": weight for i, weight in enumerate(weights[-len(_LAYER) :])}


def _ours(small: bool, exchange: Literal["owner", "gather"] = "owner") -> Run:
    model, comm = nn.Module(), dist.world()
    for index, shape in enumerate(_shapes(small)):
        setattr(model, f"weight{index}", rn.Parameter(np.zeros(shape, np.float32)))
    if comm.size > 1:
        dist.fully_shard(model, comm)
    weights = list(model.parameters())
    for weight, gradient in zip(weights, _gradients(small), strict=True):
        weight.grad = gradient if weight.placement is None else weight.placement.cut(gradient)
    optimizer = optim.Muon(weights, _LR, exchange=exchange)

    def run() -> dict[str, Any]:
        optimizer.step()
        return _last_layer(weights)

    return run


def _torch(small: bool) -> Run:
    """`torch.optim.Muon`'s own operations, but in float32, as ours iterates by default."""
    import torch

    gradients = [torch.from_numpy(gradient) for gradient in _gradients(small)]
    weights, momenta = ([torch.zeros_like(g) for g in gradients] for _ in range(2))
    a, b, c = _COEFFICIENTS

    def run() -> dict[str, Any]:
        for weight, momentum, gradient in zip(weights, momenta, gradients, strict=True):
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            x, (rows, columns) = gradient.lerp(momentum, _MOMENTUM), weight.shape
            x = x.T if rows > columns else x
            x.div_(x.norm().clamp(min=1e-7))
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            rate = _LR * math.sqrt(max(1, rows / columns))
            weight.add_(x.T if rows > columns else x, alpha=-rate)
        return _last_layer(weights)

    return run


ROWS = [
    Comparison(
        "muon_step",
        "Muon step over SmolLM2's matrices",
        _ours,
        _torch,
        "float32 Newton-Schulz in torch",
        must=1.25,
        aim=2,
    ),
    Comparison(
        "muon_step_2_ranks",
        "Muon step over SmolLM2's matrices, 2 ranks",
        _ours,
        partial(_ours, exchange="gather"),
        "our gather-everywhere form",
        must=1.7,
        aim=1.95,
        ranks=2,
        peer_is_torch=False,
    ),
]
