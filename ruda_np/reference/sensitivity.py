"""How far an op's exact answer moves when its inputs move by one rounding.

This is Monte Carlo arithmetic (Parker, UCLA CSD-970002, 1997) at the op's edges: on its inputs,
its cotangents, and the results that its backward pass reads.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import HostArray, is_float
from ruda_np.reference.evaluation import Perturb, evaluate, widened
from ruda_np.reference.records import OpRecord, is_listed
from ruda_np.reference.rows import finite_magnitudes

_DRAWS = 3


def slopes_of(
    record: OpRecord,
    arguments: Mapping[str, Any],
    cotangents: Mapping[str, HostArray],
    starts: Mapping[str, str],
    values: Mapping[str, HostArray],
    scales: Mapping[str, float],
    *,
    ones_are_exact: bool,
) -> dict[str, HostArray]:
    """Each element's largest response to a relative perturbation, over that perturbation's size.

    `values` are the exact answers, less their `starts`. `scales` are the sizes of their terms.
    With `ones_are_exact`, ±1 stays as it is, as it does when it is stored in half precision.
    """
    record = replace(record, function=record.kernel_form or record.function)
    size, rng = record.perturbation, np.random.default_rng(0)
    slopes = {key: np.zeros(value.shape) for key, value in values.items()}
    for draw in range(_DRAWS):
        # The first draw leans towards 0, as equal values all round one way. It leaves saved results
        # alone, for a backward pass that finds a maximum by `==`.
        perturb = functools.partial(_perturbed, rng, size, not draw, ones_are_exact)
        move = functools.partial(_moved, perturb, record)
        moved, seeds = (trees.map_arrays(move, widened(dict(x))) for x in (arguments, cotangents))
        origins = {key: trees.arrays(moved)[path].copy() for key, path in starts.items()}
        results = evaluate(record, moved, seeds, perturb_saved=perturb if draw else None).by_key()
        for key, value in values.items():
            slope = finite_magnitudes((results[key] - origins.get(key, 0.0) - value) / size)
            slope = _without_jumps(slope, scales[key] * size ** (-2 / 3))
            np.maximum(slopes[key], slope, out=slopes[key])
    return slopes


def at_most_as_one(perturb: Perturb, array: HostArray) -> HostArray:
    """For what may be a logarithm or an angle, which kernels keep in float32."""
    clipped = np.clip(array, -1, 1)
    return np.asarray(array + (perturb(clipped) - clipped))


def _moved(perturb: Perturb, record: OpRecord, path: str, array: HostArray) -> HostArray:
    if not is_float(array.dtype):
        return array
    return at_most_as_one(perturb, array) if is_listed(path, record.wide) else perturb(array)


def _perturbed(
    rng: np.random.Generator, size: float, leaning: bool, ones_are_exact: bool, x: HostArray
) -> HostArray:
    moved = x * (1 + size * ((1 if leaning else 2) * rng.random(x.shape) - 1))
    # A probability stays one.
    return np.where(np.abs(x) == 1, x if ones_are_exact else np.clip(moved, -1, 1), moved)


def _without_jumps(slopes: HostArray, jump: float) -> HostArray:
    """A slope this steep is a tie or a kink, and not rounding. Chaos gets there too, by degrees."""
    is_chaotic = np.count_nonzero((slopes > jump / 16) & (slopes < jump)) >= 16
    return slopes if is_chaotic else np.where(slopes < jump, slopes, 0)
