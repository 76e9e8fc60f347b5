"""Optimizer steps alone, on float32 weights."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ruda_np as rn
from bench.gpu.arrays import normal, sample
from bench.gpu.row import Row, Setting, Work, torch
from bench.gpu.shapes import QWEN, SMALL_QWEN
from ruda_np import models, optim
from ruda_np.backend import FLOAT32, HostArray, get_backend

_LR = 0.01
_COMPARED = 8


def rows(setting: Setting) -> Iterator[Row]:
    model = models.Decoder(SMALL_QWEN if setting.small else QWEN)  # whose values are never drawn
    matrices = [parameter.shape for parameter in models.muon_split(model)[0]]
    yield _row(
        setting,
        f"Muon, {len(matrices)} matrices of Qwen3.5-0.8B's shape",
        matrices,
        lambda weights: optim.Muon(weights, _LR, ns_dtype="bfloat16"),
        {"torch.optim.Muon": lambda weights: torch.optim.Muon(weights, _LR, weight_decay=0)},
        tolerance=0.1,  # Newton-Schulz magnifies each rounding of a small singular value
    )
    shapes = [parameter.shape for parameter in model.parameters()]
    yield _row(
        setting,
        f"AdamW, {len(shapes)} tensors of Qwen3.5-0.8B's shape",
        shapes,
        lambda weights: optim.AdamW(weights, _LR),
        {"fused": lambda weights: torch.optim.AdamW(weights, _LR, fused=True)},
        tolerance=1e-3,
    )


def _row(
    setting: Setting,
    name: str,
    shapes: Sequence[tuple[int, ...]],
    ours: Callable[[list[Any]], Any],
    forms: dict[str, Callable[[list[Any]], Any]],
    tolerance: float,
) -> Row:
    def peer_weight(array: Any) -> Any:
        return torch.nn.Parameter(setting.tensor(array))

    def with_shapes(shapes: Sequence[tuple[int, ...]], rehearsal: Row | None = None) -> Row:
        return Row(
            name,
            functools.partial(_work, shapes, ours, rn.Parameter, lambda array: array),
            "PyTorch",
            {
                form: functools.partial(_work, shapes, build, peer_weight, setting.tensor)
                for form, build in forms.items()
            },
            tolerance=tolerance,
            rehearsal=rehearsal,
        )

    return with_shapes(shapes, with_shapes(shapes[-4 * _COMPARED :]))


def _work(
    shapes: Sequence[tuple[int, ...]],
    build: Callable[[list[Any]], Any],
    as_weight: Callable[[Any], Any],
    as_gradient: Callable[[Any], Any],
) -> Work:
    """The weights start at zero, so it is the update itself that is compared."""
    weights = [as_weight(get_backend("cuda").zeros(shape, FLOAT32)) for shape in shapes]
    for seed, (weight, shape) in enumerate(zip(weights, shapes, strict=True)):
        weight.grad = as_gradient(normal(shape, seed, FLOAT32))
    optimizer = build(weights)

    def results() -> list[HostArray]:
        optimizer.step()
        return [sample(weight.data) for weight in weights[-_COMPARED:]]

    return Work(optimizer.step, results)
