"""Functions whose bits are the same on every processor, as NumPy's and the C library's are not.

They work in float64, from operations that IEEE 754 defines to the last bit, and are right to a few
units in the last place. Arguments are reduced as in Cody and Waite, Software Manual for the
Elementary Functions (1980).
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

_BLOCK = 2**13  # elements, so that the many passes stay in the cache


def _pieces(digits: str, count: int) -> list[float]:
    """A constant as a sum. All terms but the last have so few bits that multiples are exact."""
    rest, pieces = Fraction(digits), []
    for _ in range(count - 1):
        fraction, exponent = math.frexp(rest)
        pieces.append(math.ldexp(round(fraction * 2**24), exponent - 24))
        rest -= Fraction(pieces[-1])
    return [*pieces, float(rest)]


_LN2 = _pieces("0.693147180559945309417232121458176568075500134360", 2)
_QUARTER_TURN = _pieces("1.570796326794896619231321691639751442098584699688", 3)

# Taylor series, highest power first.
_EXP = [1 / math.factorial(n) for n in range(14, 1, -1)]  # (eʳ − 1 − r)/r²
_ATANH = [2 / n for n in range(23, 1, -2)]  # (2·atanh s − 2s)/s³, in s²
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8, 0, -1)]  # (sin r − r)/r³, in r²
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(9, 0, -1)]  # (cos r − 1)/r², in r²


def _like_numpys(formula: Callable[..., Any]) -> Callable[..., Any]:
    """A formula on flat float64 arrays, as a function with the dtypes of NumPy's of that name."""
    ufunc = getattr(np, formula.__name__.lstrip("_"))

    @functools.wraps(formula)
    def function(*operands: Any, **options: Any) -> Any:
        if options or len(operands) != ufunc.nin or np.result_type(*operands, 1.0).kind != "f":
            return ufunc(*operands, **options)
        arrays = np.broadcast_arrays(*operands)
        result = np.empty(arrays[0].shape, np.result_type(*operands, 1.0))
        flat = [array.reshape(-1) for array in arrays]
        with np.errstate(all="ignore"):
            for start in range(0, result.size, _BLOCK):
                block = slice(start, start + _BLOCK)
                result.reshape(-1)[block] = formula(*(x[block].astype(np.float64) for x in flat))
        return result[()]

    return function


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total *= x
        total += coefficient
    return total


def _reduced(x: Any, step: Sequence[float]) -> tuple[Any, Any]:
    """n and r, for x = n·step + r with |r| up to half a step."""
    n = np.rint(x * (1 / math.fsum(step)))
    for piece in step:
        x = x - n * piece
    return n.astype(np.int64), x


def _exp_parts(x: Any) -> tuple[Any, Any]:
    """n and f, for eˣ = 2ⁿ·(1 + f)."""
    n, r = _reduced(np.clip(x, -800, 800), _LN2)
    return n.astype(np.intc), r + r * r * _polynomial(r, _EXP)


def _exp(x: Any) -> Any:
    n, f = _exp_parts(x)
    return np.ldexp(1 + f, n)


def _expm1(x: Any) -> Any:
    n, f = _exp_parts(x)
    return np.where(n > 60, np.ldexp(1 + f, n), np.ldexp(f, n) + (np.ldexp(1.0, n) - 1))


def _log(x: Any) -> Any:
    """n·ln 2 + 2·atanh(f/(2 + f)), with 1 + f in [√½, √2)."""
    fraction, n = np.frexp(x)
    is_low = fraction < math.sqrt(0.5)
    f, n = np.where(is_low, 2 * fraction, fraction) - 1, n - is_low
    s = f / (2 + f)
    result = n * _LN2[0] + (f - (s * (f - s * s * _polynomial(s * s, _ATANH)) - n * _LN2[1]))
    return np.where((x > 0) & (x < np.inf), result, np.log(x))


def _log1p(x: Any) -> Any:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return _log(rounded) + np.where(np.isfinite(lost), lost, 0)


def _logaddexp(a: Any, b: Any) -> Any:
    return np.maximum(a, b) + _log1p(_exp(np.where(a == b, 0, -np.abs(a - b))))


def _tanh(x: Any) -> Any:
    below_one = _expm1(-2 * np.abs(x))
    return np.copysign(below_one / (below_one + 2), x)


def _sin(x: Any, quarter_turns: int = 0) -> Any:
    """Beyond 2²⁹ the error grows with x, to that of rounding x itself."""
    n, r = _reduced(x, _QUARTER_TURN)
    n, square = n + quarter_turns, r * r
    sine, cosine = (
        r + r * square * _polynomial(square, _SIN),
        1 + square * _polynomial(square, _COS),
    )
    return np.clip(np.where(n & 1, cosine, sine) * (1 - (n & 2)), -1, 1)


def _cos(x: Any) -> Any:
    return _sin(x, 1)


_FORMULAS: list[Any] = [_exp, _expm1, _log, _log1p, _logaddexp, _tanh, _sin, _cos]
exp, expm1, log, log1p, logaddexp, tanh, sin, cos = map(_like_numpys, _FORMULAS)


class ExactNumPy:
    """NumPy, with this module's functions in the place of its own."""

    def __init__(self) -> None:
        vars(self).update(exp=exp, expm1=expm1, log=log, log1p=log1p, logaddexp=logaddexp)
        vars(self).update(tanh=tanh, sin=sin, cos=cos)

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(np, name))


def power(base: float, exponents: Any) -> Any:
    """For a positive base. The error grows with the logarithm of the result."""
    return exp(exponents * log(float(base)))


def whole_power(base: float, exponent: int) -> float:
    """For an exponent of 0 or more, by squaring."""
    result = 1.0
    while exponent:
        result *= base if exponent & 1 else 1
        base, exponent = base * base, exponent >> 1
    return result


def uniform(generator: "np.random.Generator", low: float, high: float, shape: Any) -> Any:
    """`generator.uniform`, whose product and sum are fused on some processors and not on others."""
    values = np.asarray(generator.random(shape))
    values *= high - low
    values += low
    return values


def exact_sum(values: Iterable[float]) -> float:
    """Rounded once, so that their order does not matter."""
    values = list(values)
    if not all(map(math.isfinite, values)):
        return sum(value for value in values if not math.isfinite(value))
    try:
        return math.fsum(values)
    except OverflowError:
        return math.fsum(value * 2.0**-64 for value in values) * 2.0**64
