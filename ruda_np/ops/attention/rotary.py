"""Rotary position embeddings (Su et al., arXiv 2104.09864)."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ruda_np.autograd import Node, Operand
from ruda_np.backend import Array, Backend, DType, Shape, is_float, work_dtype
from ruda_np.backend.portable.rotary import rotate
from ruda_np.common import exact_math
from ruda_np.ops import checks as check


class Angles(NamedTuple):
    """What the tables depend on. Arrays are held as bytes, so that this can key a cache."""

    length: int
    offset: int
    positions: bytes | None
    width: int
    theta_base: float
    rates: bytes | None
    scale: float


@functools.lru_cache(maxsize=4)  # every layer of a model asks for the same tables
def _tables(backend: Backend, dtype: DType, given: Angles) -> tuple[Array, Array]:
    """cos and sin, [1 or B, T, width/2]."""
    positions = np.arange(given.length)
    if given.positions is not None:
        positions = np.frombuffer(given.positions, np.int64)
    functions = exact_math if backend.is_exact else np
    rates = functions.power(given.theta_base, -np.arange(0, given.width, 2) / given.width)
    if given.rates is not None:
        rates = np.frombuffer(given.rates)
    angles = (positions + given.offset).reshape(-1, given.length, 1) * rates
    waves = functions.cos(angles), functions.sin(angles)
    cos, sin = ((given.scale * wave).astype(dtype) for wave in waves)
    return backend.asarray(cos), backend.asarray(sin)


@dataclass
class _Rope(Node):
    """Saves only the positions and the frequencies."""

    heads_shape: Shape
    angles: Angles
    interleaved: bool

    fresh_gradients = True

    def rotated(self, x: Array, *, inverse: bool) -> Array:
        cos, sin = _tables(self.backend, work_dtype(x.dtype), self.angles)
        y = rotate(self.backend, x.reshape(self.heads_shape), cos, sin, self.interleaved, inverse)
        return y.reshape(x.shape)

    def forward(self, x: Array) -> Array:
        return self.rotated(x, inverse=False)

    def backward(self, grad: Array) -> Array:
        return self.rotated(grad, inverse=True)


def _heads_shape(x: Operand, num_heads: int, head_dim: int) -> Shape:
    """x's shape as [B, T, H, D]."""
    heads = num_heads, head_dim
    if x.ndim == 4:
        check.shape("rope", "x", x, ("B", "T", *heads))
    else:
        check.shape("rope", "x", x, (*["B"] * (x.ndim > 2), "T", num_heads * head_dim))
    check.not_empty("rope", "x", x, first_axis=int(x.ndim > 2))
    return (1, x.shape[0], *heads) if x.ndim == 2 else (*x.shape[:2], *heads)


def _positions(given: Any, batch: int, length: int) -> bytes:
    positions = check.host_integers("rope", "positions", given)
    if positions.shape not in ((length,), (1, length), (batch, length)):
        raise ValueError(
            f"rope: positions has shape {list(positions.shape)}, expected [{length}] or "
            f"[{batch}, {length}]"
        )
    return positions.tobytes()


def _rates(given: Any, width: int) -> bytes:
    rates = check.host_array("rope", "inverse_frequencies", given)
    check.shape("rope", "inverse_frequencies", rates, (width // 2,))
    if not (is_float(rates.dtype) or rates.dtype.kind in "iu") or not np.isfinite(rates).all():
        raise ValueError(f"rope: inverse_frequencies is {rates}, expected finite numbers")
    return rates.astype(np.float64).tobytes()


def rope(
    x: Operand,
    num_heads: int,
    head_dim: int,
    theta_base: float = 10000.0,
    position_offset: int = 0,
    *,
    rotary_dim: int | None = None,
    positions: Any = None,
    inverse_frequencies: Any = None,
    scale: float = 1.0,
    interleaved: bool = False,
) -> Operand:
    """Turn pair j of each head by φ = (t + position_offset)·theta_base^(−2j/R), formed in float64.

    x is [T, H·D], [B, T, H·D] or [B, T, H, D]. The first R = `rotary_dim` elements of a head turn,
    all D by default. Element j pairs with j + R/2 as in Llama, or 2j with 2j + 1 if `interleaved`.

    `positions`, integers [T] or [B, T], replace t. `inverse_frequencies` [R/2] replace the powers
    of `theta_base`, and `scale` multiplies cos φ and sin φ, as context extensions such as YaRN do.
    Both arrays are read on the host.
    """
    check.float_dtype("rope", x=x)
    num_heads = check.integer("rope", "num_heads", num_heads)
    head_dim = check.integer("rope", "head_dim", head_dim)
    shape = _heads_shape(x, num_heads, head_dim)
    angles = checked_angles(
        shape, theta_base, position_offset, rotary_dim, positions, inverse_frequencies, scale
    )
    return rotate_heads(x, shape, angles, bool(interleaved))


def checked_angles(
    shape: Shape,
    theta_base: float,
    position_offset: int = 0,
    rotary_dim: int | None = None,
    positions: Any = None,
    inverse_frequencies: Any = None,
    scale: float = 1.0,
) -> Angles:
    """The options of `rope` for heads of shape [B, T, any H, D], which many calls can share."""
    head_dim = shape[3]
    name, width = ("head_dim", head_dim) if rotary_dim is None else ("rotary_dim", rotary_dim)
    width = check.integer("rope", name, width)
    if width % 2 or width > head_dim:
        limit = "" if rotary_dim is None else f" up to head_dim, {head_dim}"
        raise ValueError(f"rope: {name} is {width}, expected an even number{limit}")
    return Angles(
        shape[1],
        check.integer("rope", "position_offset", position_offset, minimum=0),
        None if positions is None else _positions(positions, *shape[:2]),
        width,
        check.positive("rope", "theta_base", theta_base),
        None if inverse_frequencies is None else _rates(inverse_frequencies, width),
        check.finite("rope", "scale", scale),
    )


def rotate_heads(x: Operand, shape: Shape, angles: Angles, interleaved: bool = False) -> Operand:
    """`rope` without checks, for an x that can be viewed as `shape`, [B, T, H, D]."""
    return _Rope(shape, angles, interleaved).apply(x)
