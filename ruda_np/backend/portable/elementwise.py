"""Arithmetic on whole arrays, rounded once."""

from ruda_np.backend.kernel import kernel
from ruda_np.backend.protocol import Array, Backend


@kernel
def add(backend: Backend, a: Array, b: Array) -> Array:
    """a + b, for arrays of one dtype whose shapes broadcast."""
    return backend.cast(backend.widen(a) + backend.widen(b), a.dtype)


@kernel
def subtract(backend: Backend, a: Array, b: Array) -> Array:
    return backend.cast(backend.widen(a) - backend.widen(b), a.dtype)


@kernel
def multiply(backend: Backend, a: Array, b: Array) -> Array:
    return backend.cast(backend.widen(a) * backend.widen(b), a.dtype)


@kernel
def affine(backend: Backend, x: Array, factor: float, shift: float) -> Array:
    """factor·x + shift."""
    y = backend.widen(x) * factor
    return backend.cast(y + shift if shift else y, x.dtype)


@kernel
def copy_into(backend: Backend, target: Array, source: Array) -> None:
    """target[...] = source. The shapes and dtypes are equal, and the two do not overlap."""
    target[...] = source
