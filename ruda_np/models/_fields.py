"""Config fields that state their own valid values."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias, get_args

import numpy as np

from ruda_np.models._settings import brief

MOST_LAYERS = 4096
LARGEST_SIZE = 2**31 - 1


class Rule(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]


class FieldError(ValueError):
    """Keeps its parts, so that a reader can speak of the key that the field came from."""

    def __init__(self, config: object, field: str, expected: str) -> None:
        self.field, self.expected = field, expected
        found = brief(getattr(config, field))
        super().__init__(f"{type(config).__name__}: {field} is {found}, expected {expected}")


def integer(lowest: int, highest: int = LARGEST_SIZE) -> Rule:
    return Rule(
        f"an integer from {lowest} to {highest}",
        lambda value: type(value) is int and lowest <= value <= highest,
    )


def number(expected: str, within: Callable[[float], bool]) -> Rule:
    return Rule(
        f"a number {expected}",
        lambda value: (
            isinstance(value, int | float)
            and not isinstance(value, bool)
            and abs(value) < math.ldexp(1, 127)
            and within(value)
        ),
    )


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def optional(rule: Rule) -> Rule:
    return Rule(f"{rule.expected}, or none", lambda value: value is None or rule.accepts(value))


def each(rule: Rule) -> Rule:
    return Rule(
        f"a list, each item {rule.expected}",
        lambda value: isinstance(value, tuple) and all(map(rule.accepts, value)),
    )


POSITIVE = number("above 0", lambda value: value > 0)
FRACTION = number("from 0 to 1", lambda value: 0 <= value <= 1)
RATE = number("from 0 to below 1", lambda value: 0 <= value < 1)

Size: TypeAlias = Annotated[int, integer(1)]
Count: TypeAlias = Annotated[int, integer(0)]
Positive: TypeAlias = Annotated[float, POSITIVE]
Rate: TypeAlias = Annotated[float, RATE]
Flag: TypeAlias = Annotated[bool, Rule("true or false", lambda value: isinstance(value, bool))]
TokenId: TypeAlias = Annotated[int | None, optional(integer(-LARGEST_SIZE))]


def check_fields(config: Any) -> None:
    """Apply the rules of a frozen dataclass, and give each value the plain type of its field."""
    for field in dataclasses.fields(config):
        value = _plain(getattr(config, field.name))
        object.__setattr__(config, field.name, value)
        kind, *rules = get_args(field.type)
        for rule in rules:
            if not rule.accepts(value):
                raise FieldError(config, field.name, rule.expected)
        # transformers refuses a config.json that has 1 where it expects 1.0.
        if kind in (float, float | None) and value is not None:
            object.__setattr__(config, field.name, float(value))


def _plain(value: Any) -> Any:
    """Lists, as JSON gives them, become tuples, and NumPy's scalars become Python's."""
    if isinstance(value, list):
        return tuple(value)
    return value.item() if isinstance(value, np.generic) else value


def check_multiple(config: Any, field: str, of: str) -> None:
    if getattr(config, field) % getattr(config, of):
        raise FieldError(config, field, f"a multiple of {of}, {getattr(config, of)}")
