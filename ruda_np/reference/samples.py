"""Recipes for the arrays of a case. They are drawn when needed, from a seed and a name."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np.backend import HostArray, Shape


@dataclass(frozen=True)
class Sample:
    """An array that `recipe(generator)` makes. Float values are float64."""

    recipe: Callable[[np.random.Generator], HostArray]

    def draw(self, seed: int, name: str) -> HostArray:
        return np.asarray(self.recipe(generator_for(seed, name)))

    def then(self, change: Callable[[HostArray], HostArray]) -> "Sample":
        """This sample, passed through a function."""
        return Sample(lambda rng: change(self.recipe(rng)))

    def with_value(self, index: Any, value: float) -> "Sample":
        """This sample with `value` at `index`, as in `.with_value(np.s_[1, 2:], -np.inf)`."""

        def put(array: HostArray) -> HostArray:
            array[index] = value
            return array

        return self.then(put)


def generator_for(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def normal(*shape: int, scale: float = 1.0, shift: float = 0.0) -> Sample:
    return Sample(lambda rng: rng.normal(shift, scale, shape))


def uniform(*shape: int, low: float = 0.0, high: float = 1.0) -> Sample:
    return Sample(lambda rng: rng.uniform(low, high, shape))


def integers(*shape: int, below: int) -> Sample:
    return Sample(lambda rng: rng.integers(below, size=shape))


def booleans(*shape: int, share: float = 0.5) -> Sample:
    """True in about `share` of the places."""
    return Sample(lambda rng: rng.random(shape) < share)


def unit_vectors(*shape: int) -> Sample:
    """Length 1 along the last axis."""
    return normal(*shape).then(lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True))


def probabilities(*shape: int) -> Sample:
    """Positive, and summing to 1 along the last axis."""
    return normal(*shape).then(np.exp).then(lambda x: x / x.sum(axis=-1, keepdims=True))


def cotangent(shape: Shape, seed: int, name: str) -> HostArray:
    return normal(*shape).draw(seed, f"cotangent.{name}")
