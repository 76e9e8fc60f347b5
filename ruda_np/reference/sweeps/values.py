"""Draws and hard changes that several families share. All work at any shape."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from ruda_np.backend import HostArray, Shape
from ruda_np.reference.sweeps.spec import Change, Draw, Point


def normal(scale: float = 1.0, shift: float = 0.0) -> Draw:
    return lambda rng, shape, _: rng.normal(shift, scale, shape)


def uniform(low: float, high: float) -> Draw:
    return lambda rng, shape, _: rng.uniform(low, high, shape)


def varied_rows(low: float, high: float, shift: float = 0.0) -> Draw:
    """Each row has its own scale and mean, so that it cannot pass with another's statistics."""

    def draw(rng: Generator, shape: Shape, _: Point) -> HostArray:
        each = (*shape[:-1], 1)[: len(shape)]
        x = rng.standard_normal(shape) + rng.normal(0, shift, each)
        return np.asarray(x * rng.uniform(low, high, each))

    return draw


def fan_in(inputs: Callable[[Point], int], scale: float = 1.0) -> Draw:
    """Weights whose products with standard normal inputs have this scale."""
    return lambda rng, shape, p: rng.normal(0, scale / math.sqrt(max(inputs(p), 1)), shape)


def indices(below: Callable[[Point], int]) -> Draw:
    """From all over the range, and its two ends, where a kernel's index overflows."""

    def draw(rng: Generator, shape: Shape, p: Point) -> HostArray:
        count = max(below(p), 1)
        flat = rng.integers(count, size=math.prod(shape))
        flat[-2:-1], flat[-1:] = 0, count - 1
        return flat.reshape(shape)

    return draw


def document_edges(tokens: int) -> list[int]:
    """Edges on, beside and inside chunks, with empty, one-token and many-chunk documents."""
    inner = [1, 16, 16, 31, 64, 65, 128] if tokens > 255 else [1, 16, 16, 33, 64]
    if tokens <= 33:
        inner = [1, 1, tokens // 2]
    inner += range(131, 1031, 3) if tokens > 2048 else ()  # more than a byte can count
    inner += [tokens - 75, tokens - 1] * (tokens > 500)
    return [0, *sorted(edge for edge in inner if 0 < edge < tokens), tokens]


def documents(p: Point) -> int:
    """How many sequences have a state of their own."""
    return len(document_edges(p.tokens)) - 1 if p.cu_seqlens else int(p.batch)


def offsets(total: Callable[[Point], int]) -> Draw:
    """`document_edges`, or random ones where the shape asks for another number."""

    def draw(rng: Generator, shape: Shape, p: Point) -> HostArray:
        edges = document_edges(total(p))
        if shape != (len(edges),):
            edges = [0, *np.sort(rng.integers(total(p) + 1, size=shape[0] - 2)), total(p)]
        return np.array(edges)

    return draw


def times(factor: float) -> Change:
    return lambda _, x, __: x * factor


def plus(shift: float) -> Change:
    return lambda _, x, __: x + shift


def put(index: Any, value: float) -> Change:
    def change(_: Generator, x: HostArray, __: Point) -> HostArray:
        x[index] = value
        return x

    return change


def redrawn(draw: Draw) -> Change:
    return lambda rng, x, p: draw(rng, x.shape, p)


def in_rows(value: float) -> Change:
    """Every third row, from the second."""

    def change(_: Generator, x: HostArray, __: Point) -> HostArray:
        x.reshape(-1, x.shape[-1])[1::3] = value
        return x

    return change


def outlier_channels(rng: Generator, x: HostArray, _: Point) -> HostArray:
    """A few channels that are 50 times the rest, as in a trained model's residual stream."""
    x[..., rng.integers(x.shape[-1], size=1 + x.shape[-1] // 500)] *= 50
    return x


def beyond_float16(rng: Generator, x: HostArray, _: Point) -> HostArray:
    """A channel that only bfloat16's range holds, as a massive activation may be."""
    x[..., rng.integers(x.shape[-1])] *= 1e5
    return x


def rising(height: float) -> Change:
    """A slope along each row, up or down, so that a running maximum is always or never renewed."""

    def change(rng: Generator, x: HostArray, _: Point) -> HostArray:
        signs = np.resize([1, -1], (*x.shape[:-1], 1))
        return np.asarray(x + signs * np.linspace(-height / 2, height / 2, x.shape[-1]))

    return change


def hidden_blocks(_: Generator, x: HostArray, __: Point) -> HostArray:
    """−∞ in the first half of some rows and in the last of others, which fills whole blocks."""
    flat, half = x.reshape(-1, x.shape[-1]), x.shape[-1] // 2
    flat[::2, :half] = flat[1::2, x.shape[-1] - half :] = -np.inf
    return x
