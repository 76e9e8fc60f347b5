"""How a setting is declared, and how a value for it is checked."""

import os
import re
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import Field, field
from typing import Any, Literal, NamedTuple, TypeVar

_Value = TypeVar("_Value")


class Range(NamedTuple):
    words: str
    holds: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


_LIMIT = 1 << 31
COUNT = Range("from 1 to 2147483647", lambda value: 1 <= value < _LIMIT)
COUNT_OR_ZERO = Range("from 0 to 2147483647", lambda value: 0 <= value < _LIMIT)
SIZE = Range("from 1 to 1048576", lambda value: 1 <= value <= 1 << 20)
SEED = Range("from 0 to 2^63 - 1", lambda value: 0 <= value < 1 << 63)
POSITIVE = Range("above 0 and at most 1e6", lambda value: 0 < value <= 1e6, float)
NOT_NEGATIVE = Range("from 0 to 1e6", lambda value: 0 <= value <= 1e6, float)
SHARE = Range("from 0 up to, but not, 1", lambda value: 0 <= value < 1, float)
WIDTH = Range("that is a multiple of 32, up to 65536", lambda n: 0 < n <= 65536 and n % 32 == 0)
DEPTH = Range("from 1 to 1024", lambda value: 1 <= value <= 1024)
NAME = Range("that is not empty", bool)
# No shell expands the ~ of --out=~/run, of a quoted glob or of a config file.
PATH = Range("that is not empty", bool, os.path.expanduser)
INDICES = Range(
    'such as "3,7,11"', lambda text: bool(re.fullmatch(r" *\d{1,6}( *, *\d{1,6})* *", text))
)

_ANY = Range("", lambda _: True)
_KIND_WORDS = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def declare(
    default: _Value,
    group: str,
    description: str,
    accepted: Range = _ANY,
    *,
    fixed: bool = False,
    shown: str | None = None,
    metavar: str | None = None,
) -> _Value:
    """`fixed` settings cannot change on a resume. `shown` describes a default that depends."""
    about = {"group": group, "help": description, "accepted": accepted, "fixed": fixed}
    return field(default=default, metadata={**about, "shown": shown, "metavar": metavar})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(setting: Field[Any]) -> Any:
    """int, float, str, bool, a Literal of strings, or list for a setting that repeats."""
    origin, arguments = typing.get_origin(setting.type), typing.get_args(setting.type)
    if origin is tuple:
        return list
    return setting.type if origin in (None, Literal) else arguments[0]


def checked(setting: Field[Any], value: Any, label: str) -> Any:
    """The value as the setting holds it. An error calls it `label`."""
    kind, accepted = kind_of(setting), setting.metadata["accepted"]
    if kind is list:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked_value(str, accepted, item, label) for item in items)
    return _checked_value(kind, accepted, value, label)


def _checked_value(kind: Any, accepted: Range, value: Any, label: str) -> Any:
    if choices := typing.get_args(kind):
        expected, good = "one of " + ", ".join(choices), value in choices
    else:
        expected = f"{_KIND_WORDS[kind]} {accepted.words}".rstrip()
        good = type(value) is kind or (kind is float and type(value) is int)
        good = good and accepted.holds(value)
    if not good:
        raise ValueError(f"{label} is {value!r:.80}, expected {expected}")
    if kind is str and _NOT_TEXT.search(value):
        raise ValueError(f"{label} is {value!r:.80}, expected valid Unicode with no NUL")
    return accepted.convert(value)


@contextmanager
def blaming(name: str, kind: type[Exception] = ValueError) -> Iterator[None]:
    """Start the library's error with this setting's flag, in place of a function's name."""
    try:
        yield
    except kind as error:
        reason = re.sub(r"^\w+: ", "", str(error))
        raise ValueError(f"{flag(name)}: {reason}") from error
