"""Large arrays on the GPU: making them, and comparing samples of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ruda_np.backend import BFLOAT16, Array, HostArray, get_backend, to_host

_PERIOD = 262_147  # a prime, so that no two rows, tiles or heads get the same values
_SAMPLE_SIZE = 2**16


def normal(shape: Sequence[int], seed: int, dtype: Any = BFLOAT16, scale: float = 1.0) -> Array:
    return _tiled(shape, seed, dtype, lambda rng, size: rng.normal(0, scale, size))


def uniform(shape: Sequence[int], seed: int, low: float, high: float, dtype: Any) -> Array:
    return _tiled(shape, seed, dtype, lambda rng, size: rng.uniform(low, high, size))


def _tiled(shape: Sequence[int], seed: int, dtype: Any, draw: Callable[..., HostArray]) -> Array:
    """The host draws one period, which the GPU repeats."""
    backend, size = get_backend("cuda"), math.prod(shape)
    period = backend.asarray(draw(np.random.default_rng(seed), min(size, _PERIOD)), dtype)
    flat, whole = backend.empty((size,), period.dtype), size - size % period.size
    flat[:whole].reshape(-1, period.size)[...] = period
    flat[whole:] = period[: size - whole]
    return flat.reshape(shape)


def sample(array: Any) -> HostArray:
    """Evenly spaced elements, in float64, of one of our arrays or of a PyTorch tensor."""
    flat = array.reshape(-1)
    chosen = flat[:: len(flat) // _SAMPLE_SIZE | 1]
    host = chosen.detach().double().cpu().numpy() if hasattr(chosen, "detach") else to_host(chosen)
    return host.astype(np.float64)


def difference(found: Sequence[HostArray], expected: Sequence[HostArray]) -> float:
    """The largest ‖found − expected‖ / ‖expected‖. It is not finite if any value is not."""
    with np.errstate(all="ignore"):
        errors = [
            np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            if ours.shape == theirs.shape
            else np.inf
            for ours, theirs in zip(found, expected, strict=True)
        ]
    return float(np.max(errors))
