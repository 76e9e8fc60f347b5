"""Reshaping and un-broadcasting that many nodes share."""

import math

from ruda_np.backend import Array, Backend, Shape


def as_rows(array: Array) -> Array:
    """[..., D] → [R, D]. Unlike `reshape(-1, D)`, it takes empty arrays."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def unbroadcast(backend: Backend, grad: Array, shape: Shape) -> Array:
    """Sum a gradient back to the shape of an input that was broadcast."""
    if grad.shape == shape:
        return grad
    added = grad.ndim - len(shape)
    stretched = (added + axis for axis, size in enumerate(shape) if size == 1)
    return backend.widen(grad).sum(axis=(*range(added), *stretched)).reshape(shape)
