"""Recipes for the arrays of a case. They are drawn when needed, from a seed and a name."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np.backend import HostArray, Shape
from ruda_np.ops import checks as check


@dataclass(frozen=True)
class Sample:
    """An array that `recipe(generator)` makes. Float values are float64."""

    recipe: Callable[[np.random.Generator], HostArray]
    at_shape: "Callable[[Shape], Sample] | None" = None
    """Gives a sample of the same kind in another shape."""

    shape: Shape | None = None
    """That of the array, where it is known without a draw."""

    def draw(self, seed: int, name: str) -> HostArray:
        return np.asarray(self.recipe(generator_for(seed, name)))

    def then(self, change: Callable[[HostArray], HostArray]) -> "Sample":
        """This sample, passed through a function."""
        resize = self.at_shape
        return Sample(
            lambda rng: change(self.recipe(rng)),
            None if resize is None else lambda shape: resize(shape).then(change),
        )

    def with_value(self, index: Any, value: float) -> "Sample":
        """This sample with `value` at `index`, as in `.with_value(np.s_[1, 2:], -np.inf)`."""

        def put(array: HostArray) -> HostArray:
            array[index] = value
            return array

        return self.then(put)


def generator_for(seed: int, name: str) -> np.random.Generator:
    seed = check.integer("reference", "seed", seed, minimum=0)
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _shaped(draw: Callable[[np.random.Generator, Shape], HostArray], shape: Shape) -> Sample:
    return Sample(lambda rng: draw(rng, shape), lambda other: _shaped(draw, other))


def normal(*shape: int, scale: float = 1.0, shift: float = 0.0) -> Sample:
    return _shaped(lambda rng, size: rng.normal(shift, scale, size), shape)


def weights(*shape: int, scale: float = 1.0) -> Sample:
    """`normal`, which shrinks at a longer last axis, so that its products keep their size."""

    def draw(rng: np.random.Generator, size: Shape) -> HostArray:
        inputs = size[-1] if size and size[-1] else 1
        return rng.normal(0.0, scale * (shape[-1] / inputs) ** 0.5, size)

    return _shaped(draw, shape)


def uniform(*shape: int, low: float = 0.0, high: float = 1.0) -> Sample:
    return _shaped(lambda rng, size: rng.uniform(low, high, size), shape)


def integers(*shape: int, below: int) -> Sample:
    return _shaped(lambda rng, size: rng.integers(below, size=size), shape)


def booleans(*shape: int, share: float = 0.5) -> Sample:
    """True in about `share` of the places."""
    return _shaped(lambda rng, size: rng.random(size) < share, shape)


def unit_vectors(*shape: int) -> Sample:
    """Length 1 along the last axis."""
    return normal(*shape).then(lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True))


def probabilities(*shape: int) -> Sample:
    """Positive, and summing to 1 along the last axis."""
    return normal(*shape).then(np.exp).then(lambda x: x / x.sum(axis=-1, keepdims=True))


def cotangent(shape: Shape, seed: int, name: str) -> HostArray:
    return normal(*shape).draw(seed, f"cotangent.{name}")
