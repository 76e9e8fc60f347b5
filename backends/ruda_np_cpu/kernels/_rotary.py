"""Mamba-3's rotations, whose angles are running sums of the data, on padded tiles."""

import math
from typing import Any

from numba import types

from ruda_np.backend import Array
from ruda_np_cpu.runtime import fma, inline, lanes, like, routine, vload, vstore
from ruda_np_cpu.runtime.compiler import intrinsic
from ruda_np_cpu.runtime.expressions import F64, Value, shuffle
from ruda_np_cpu.runtime.vectors import elementwise

_TURN = 2 * math.pi
_SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6, 0, -1)]


def _sine_within_quarter_turn(x: Value) -> Value:
    return (x * x * x).fma((x * x).polynomial(_SINE_SERIES), x)


@elementwise
def _sine(x: Value) -> Value:
    """For |x| ≤ π."""
    if x.element == F64:
        return x.call("sin")
    mirrored = (x.like(math.pi) - abs(x)).call("copysign", x)
    return _sine_within_quarter_turn(x.where(abs(x) < math.pi / 2, mirrored))


@elementwise
def _cosine(x: Value) -> Value:
    """For |x| ≤ π."""
    if x.element == F64:
        return x.call("cos")
    return _sine_within_quarter_turn(x.like(math.pi / 2) - abs(x))


@elementwise
def _within_half_turn(x: Value) -> Value:
    return (x * (1 / _TURN)).call("rint").fma(-_TURN, x)


def _lane_shuffle(order: Any) -> Any:
    """Two vectors → two vectors: of the 2n lanes, the ones that `order(n)` lists."""

    def rearrange(_typing: Any, a: Any, b: Any) -> Any:
        pair, picks = types.UniTuple(a, 2), order(a.lanes)

        def emit(context: Any, builder: Any, _signature: Any, raws: Any) -> Any:
            halves = picks[: a.lanes], picks[a.lanes :]
            return context.make_tuple(
                builder, pair, [shuffle(builder, raws[0], raws[1], half) for half in halves]
            )

        return pair(a, b), emit

    return intrinsic(rearrange)


_unzip = _lane_shuffle(lambda n: [*range(0, 2 * n, 2), *range(1, 2 * n, 2)])
_zip = _lane_shuffle(lambda n: [lane // 2 + lane % 2 * n for lane in range(2 * n)])


@inline
def _places(j: int, count: int, gap: int, step: int) -> tuple[int, int, int, int]:
    """Where the two vectors that hold pairs j and on start, and how many entries each may take."""
    if gap:
        return j, gap + j, count - j, count - j
    return 2 * j, 2 * j + step, 2 * (count - j), 2 * (count - j) - step


@inline
def _load_pairs(tile: Array, i: int, j: int, count: int, gap: int) -> Any:
    """Of a row's `count` pairs, a vector from pair j on. Partners lie `gap` apart, or adjoin."""
    first, second, first_count, second_count = _places(j, count, gap, lanes(tile))
    if j + lanes(tile) <= count:
        u, v = vload(tile, (i, first)), vload(tile, (i, second))
    else:
        u, v = vload(tile, (i, first), first_count), vload(tile, (i, second), second_count)
    return (u, v) if gap else _unzip(u, v)


@inline
def _store_pairs(tile: Array, i: int, j: int, count: int, gap: int, u: Any, v: Any) -> None:
    first, second, first_count, second_count = _places(j, count, gap, lanes(tile))
    u, v = (u, v) if gap else _zip(u, v)
    if j + lanes(tile) <= count:
        vstore(tile, (i, first), u)
        vstore(tile, (i, second), v)
    else:
        vstore(tile, (i, first), u, first_count)
        vstore(tile, (i, second), v, second_count)


@routine
def advance_angles(theta: Array, cos: Array, sin: Array, rate: Array, dt: Array) -> None:
    """Move θ, which is float64, past the tokens of `rate`, and note its cosines and sines."""
    for t in range(len(rate)):
        rates, reduced, step = rate[t], sin[t], dt[t]
        for j in range(len(theta)):
            angle = theta[j] + rates[j] * step
            theta[j], reduced[j] = angle, like(_within_half_turn(angle), sin)
    for j in range(len(theta)):
        theta[j] = _within_half_turn(theta[j])
    for t in range(len(rate)):
        for j in range(0, len(theta), lanes(sin)):
            angle = vload(sin, (t, j))
            vstore(cos, (t, j), _cosine(angle))
            vstore(sin, (t, j), _sine(angle))


@routine
def rotate(tile: Array, cos: Array, sin: Array, rank: int, angles: int, gap: int) -> None:
    """In place. Each token has `rank` rows."""
    for j in range(0, angles, lanes(tile)):
        for r in range(rank):
            for t in range(len(tile) // rank):
                c, s, i = vload(cos, (t, j)), vload(sin, (t, j)), t * rank + r
                u, v = _load_pairs(tile, i, j, angles, gap)
                _store_pairs(tile, i, j, angles, gap, fma(u, c, -v * s), fma(u, s, v * c))


@routine
def rotate_backward(
    grad: Array,
    d_theta: Array,
    rotated: Array,
    cos: Array,
    sin: Array,
    rank: int,
    angles: int,
    gap: int,
) -> None:
    """Turn `grad` back in place, and add to the gradient of each token's angles."""
    for j in range(0, angles, lanes(grad)):
        for r in range(rank):
            for t in range(len(grad) // rank):
                c, s, i = vload(cos, (t, j)), vload(sin, (t, j)), t * rank + r
                u, v = _load_pairs(rotated, i, j, angles, gap)
                du, dv = _load_pairs(grad, i, j, angles, gap)
                vstore(d_theta, (t, j), fma(-du, v, fma(dv, u, vload(d_theta, (t, j)))))
                _store_pairs(grad, i, j, angles, gap, fma(du, c, dv * s), fma(dv, c, -du * s))
