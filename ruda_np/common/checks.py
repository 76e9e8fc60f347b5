"""Constraints on single values: the arguments of ops and optimizers, config fields and settings.

Every refusal reads "where: name is found, expected this".
"""

import codecs
import datetime
import functools
import itertools
import math
import numbers
import reprlib
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

Value = TypeVar("Value")

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def brief(value: object) -> str:
    """A value, short enough for a message."""
    return _BRIEF.repr(value)


def kind_of(value: object) -> str:
    """A value's class for a message. Other libraries have a Tensor and a Linear too."""
    package = type(value).__module__.partition(".")[0]
    prefix = f"{package}." if package in ("torch", "jax", "jaxlib", "tensorflow", "mlx") else ""
    return prefix + type(value).__name__


def listing(names: Collection[object], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(brief, itertools.islice(names, most))) + more


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Constraint(Generic[Value]):
    expected: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Value] = _unchanged
    """To the plain Python type, which never changes an array's dtype and which JSON can hold."""

    def __call__(
        self, where: str | None, name: str, value: Any, error: type[Exception] = ValueError
    ) -> Value:
        """The converted value, or an error."""
        if self.accepts(value):
            return self.convert(value)
        label = f"{where}: {name}" if where else name
        raise error(f"{label} is {brief(value)}, expected {self.expected}")


def is_integer(value: object) -> bool:
    return type(value) is int or (type(value) is not bool and isinstance(value, numbers.Integral))


@functools.cache
def integer(at_least: int, at_most: float = math.inf) -> Constraint[int]:
    bounds = f"of at least {at_least}" if at_most == math.inf else f"from {at_least} to {at_most}"
    return Constraint(
        f"an integer {bounds}", lambda n: is_integer(n) and at_least <= n <= at_most, int
    )


@functools.cache
def number(
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
    bools: bool = False,
) -> Constraint[float]:
    """A finite number within the bounds. With `bools`, True and False count as 1 and 0."""

    def accepts(value: Any) -> bool:
        if type(value) is float:
            return at_least <= value <= at_most and above < value < below
        if not isinstance(value, float | int | numbers.Real):  # the abstract class is slow to test
            return False
        exact: Any = value.item() if isinstance(value, np.generic) else value
        within = at_least <= exact <= at_most and above < exact < below
        return within and abs(exact) <= sys.float_info.max and (bools or type(value) is not bool)

    words = {"of at least": at_least, "above": above, "at most": at_most, "below": below}
    limits = [f"{word} {bound:g}" for word, bound in words.items() if math.isfinite(bound)]
    if math.isfinite(at_least) and math.isfinite(at_most):
        limits = [f"from {at_least:g} to {at_most:g}"]
    kind = "a number" if math.isfinite(min(at_most, below)) else "a finite number"
    return Constraint(f"{kind} {' and '.join(limits)}".rstrip(), accepts, float)


def one_of(*choices: str) -> Constraint[str]:
    return Constraint(
        f"one of {', '.join(map(repr, choices))}",
        lambda value: isinstance(value, str) and value in choices,
    )


def optional(inner: Constraint[Value]) -> Constraint[Value | None]:
    return Constraint(
        f"{inner.expected}, or none",
        lambda value: value is None or inner.accepts(value),
        lambda value: None if value is None else inner.convert(value),
    )


def each(inner: Constraint[Value]) -> Constraint[tuple[Value, ...]]:
    return Constraint(
        f"a list, each item {inner.expected}",
        lambda items: isinstance(items, list | tuple) and all(map(inner.accepts, items)),
        lambda items: tuple(map(inner.convert, items)),
    )


FLAG = Constraint("true or false", lambda value: isinstance(value, bool | np.bool_), bool)
TEXT = Constraint[str]("a string", lambda value: isinstance(value, str))


def _is_encoding(name: object) -> bool:
    try:
        return isinstance(name, str) and codecs.lookup(name)._is_text_encoding
    except (LookupError, ValueError):
        return False


def _is_date(text: object) -> bool:
    try:
        return bool(datetime.date.fromisoformat(text))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False


ENCODING = Constraint[str]("the name of an encoding, such as cp1252 or utf-16-le", _is_encoding)
DATE = Constraint[str]('a date such as "2026-01-31"', _is_date)
