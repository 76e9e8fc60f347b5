"""Reductions of flat host arrays that come out the same wherever an array is cut.

Their terms are integers, which add up alike in any order.
"""

import numpy as np

from ruda_np.backend.dtypes import FLOAT64
from ruda_np.backend.kernel import kernel
from ruda_np.backend.portable.dropout import random_bits
from ruda_np.backend.protocol import Array, Backend, HostArray

FIXED_POINT_BITS = 50


@kernel
def largest_magnitude(backend: Backend, flat: Array) -> float:
    """NaN if there is one, and 0 of nothing."""
    return float(np.abs(backend.widen(flat)).max(initial=0))


@kernel
def fixed_point_sum(backend: Backend, flat: Array, shift: int, squares: bool) -> int:
    """Σ round(t), for t = x·2^shift or its square in float64. No |t| may exceed 2⁵⁰."""
    terms = np.ldexp(flat.astype(FLOAT64), shift)
    return sum(np.rint(terms * terms if squares else terms).astype(np.int64).tolist())


@kernel
def position_hash(backend: Backend, flat: Array, extents: HostArray) -> int:
    """The sum modulo 2⁶⁴ of a hash of each element's bits and its place in the whole tensor.

    `extents` are rows of (start in `flat`, start in the whole, length). Sums of hashes are those
    of Bellare and Micciancio (Eurocrypt 1997); at 64 bits they guard against accidents only.
    """
    bits, total = flat.view(f"u{flat.itemsize}"), 0
    for start, home, length in extents.tolist():
        places = np.arange(home, home + length, dtype=np.uint64)
        total += int(random_bits(bits[start : start + length].astype(np.uint64), places).sum())
    return total % 2**64


@kernel
def unsign_zeros(backend: Backend, flat: Array) -> None:
    """In place, −0 becomes +0. Adding a zero of either sign then changes no element."""
    flat[flat == 0] = 0
