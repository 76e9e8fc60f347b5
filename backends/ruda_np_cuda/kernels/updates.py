"""Launches updates.cu."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, Array, Backend
from ruda_np.backend.portable import updates as portable
from ruda_np.backend.portable.updates import AdamWStep, MomentumStep
from ruda_np_cuda.launch import ceil_div, is_aligned, launcher
from ruda_np_cuda.operands import dense, device_attribute
from ruda_np_cuda.self_check import Draw, Family

_THREADS = 256  # as in the source
_VECTOR = 4
_BLOCKS_TO_FILL_A_MULTIPROCESSOR = 8


def _example(backend: Backend, draw: Draw) -> list[Array]:
    weight, grad, first, momentum = (draw(1100) for _ in range(4))
    second, direction = draw(1100, low=0.5), draw(1100, dtype=FLOAT32)
    scale = backend.asarray(np.array(0.5))
    step = AdamWStep(0.9, 0.8, 1e-8, 0.9, 0.5, 1.1, cautious=False)
    portable.adamw_update(backend, weight, None, grad, scale, first, second, None, step)
    portable.momentum_update(backend, momentum, grad, scale, direction, MomentumStep(0.9, 1, 1, 1))
    portable.direction_update(backend, weight, None, direction, 0.9, 0.1)
    return [weight, first, second, momentum, portable.euclidean_norms(backend, [grad, weight])]


family = Family(_example)


@family.replaces(portable.adamw_update)
def adamw_update(
    backend: Backend,
    weight: Array,
    working: Array | None,
    grad: Array,
    grad_scale: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    max_exp_avg_sq: Array | None,
    step: AdamWStep,
) -> None:
    moments = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "max_exp_avg_sq": max_exp_avg_sq}
    _update(
        "adamw_update",
        {"weight": weight, "grad": grad, "working": working, **moments},
        grad_scale=grad_scale,
        rest1=1 - step.beta1,
        rest2=1 - step.beta2,
        **step._asdict(),
    )


@family.replaces(portable.momentum_update)
def momentum_update(
    backend: Backend,
    momentum: Array,
    grad: Array,
    grad_scale: Array,
    direction: Array,
    step: MomentumStep,
) -> None:
    arrays = {"momentum": momentum, "grad": grad, "direction": direction}
    _update("momentum_update", arrays, grad_scale=grad_scale, **step._asdict())


@family.replaces(portable.direction_update)
def direction_update(
    backend: Backend,
    weight: Array,
    working: Array | None,
    direction: Array,
    keep: float,
    rate: float,
) -> None:
    arrays = {"weight": weight, "direction": direction, "working": working}
    _update("direction_update", arrays, keep=keep, rate=rate)


@family.replaces(portable.euclidean_norms)
def euclidean_norms(backend: Backend, arrays: Sequence[Array]) -> Array:
    most_blocks = device_attribute("MultiProcessorCount") * _BLOCKS_TO_FILL_A_MULTIPROCESSOR
    terms = cupy.zeros((len(arrays), most_blocks), FLOAT64)
    for array, own_terms in zip(map(dense, arrays), terms, strict=True):
        vector = _VECTOR if is_aligned(array, _VECTOR) else 1
        definitions = dict.fromkeys(("Stored", "Gradient", "Working"), array.dtype)
        launch = launcher("updates.cu", "sum_squares", VECTOR=vector, **definitions)
        blocks = min(most_blocks, ceil_div(array.size, vector * _THREADS))
        launch(blocks, _THREADS, grad=array, size=array.size, terms=own_terms)
    return cupy.sqrt(terms.sum(axis=1))


def _update(name: str, arrays: dict[str, Array], **arguments: Any) -> None:
    """The first of the arrays is updated, from the second. The third, if any, is only written."""
    stored, gradient, working, *_ = arrays.values()
    is_vectorised = all(x is None or is_aligned(x, _VECTOR) for x in arrays.values())
    vector = _VECTOR if is_vectorised else 1
    launch = launcher(
        "updates.cu",
        name,
        Stored=stored.dtype,
        Gradient=gradient.dtype,
        Working=stored.dtype if working is None else working.dtype,
        VECTOR=vector,
    )
    blocks = ceil_div(stored.size, vector * _THREADS)
    launch(blocks, _THREADS, size=stored.size, **arrays, **arguments)
