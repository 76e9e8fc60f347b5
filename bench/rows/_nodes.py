"""The row of one node with its backward, against PyTorch's op."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ruda_np as rn
from bench.compiling import compiled_if
from bench.row import Comparison, Run

Shapes = Sequence[tuple[int, ...]]
Function = Callable[..., Any]


def _normal(shape: tuple[int, ...], seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _inputs(shapes: Shapes, small: bool) -> list[Any]:
    """The first is the data. Weights are scaled down, which keeps a recurrence from chaos."""
    data, *weights = shapes
    scaled = (0.03 * _normal(shape, seed) for seed, shape in enumerate(weights, 1))
    return [_normal((2, *data[1:]) if small else data, 0), *scaled]


def node_row(
    name: str,
    title: str,
    shapes: Shapes,
    ours: Function,
    theirs: Function,
    flops: float | None = None,
    *,
    compiles: bool = True,
) -> Comparison:
    """`compiles` is false where PyTorch's op is one call of a tuned library, with none to fuse."""

    def our_side(small: bool) -> Run:
        inputs = _inputs(shapes, small)
        cotangent = _normal(ours(*inputs).shape, 9)

        def run() -> dict[str, Any]:
            output, pullback = rn.vjp(ours, *inputs)
            return _named(output, pullback(cotangent))

        return run

    def peer(small: bool, compiled: bool = False) -> Run:
        import torch

        inputs = [torch.from_numpy(array).requires_grad_() for array in _inputs(shapes, small)]
        cotangent = torch.from_numpy(_normal(theirs(torch, *inputs).shape, 9))
        forward = compiled_if(compiled, lambda *arrays: theirs(torch, *arrays))

        def run() -> dict[str, Any]:
            output = forward(*inputs)
            return _named(output, torch.autograd.grad(output, inputs, cotangent))

        return run

    return Comparison(
        name,
        title,
        our_side,
        peer,
        "PyTorch",
        compiles=compiles,
        must=0.5,
        aim=1.5,
        flops=flops,
        group="nodes",
    )


def _named(output: Any, gradients: Sequence[Any]) -> dict[str, Any]:
    return {"output": output} | {f"gradient {i}": grad for i, grad in enumerate(gradients)}
