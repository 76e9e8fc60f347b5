"""How a setting is declared, and how a value for it is checked."""

import os
import re
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import Field, field
from typing import Any, Literal, TypeVar

from ruda_np.common.checks import FLAG, Constraint, integer, number, one_of

_Value = TypeVar("_Value")


def text(
    expected: str, pattern: str = ".+", convert: Callable[[str], str] = str
) -> Constraint[str]:
    matches = re.compile(pattern, re.DOTALL).fullmatch
    return Constraint(expected, lambda value: type(value) is str and bool(matches(value)), convert)


COUNT = integer(1, 2**31 - 1)
COUNT_OR_ZERO = integer(0, 2**31 - 1)
SIZE = integer(1, 2**20)
SEED = integer(0, 2**63 - 1)
DEPTH = integer(1, 1024)
WIDTH = Constraint[int](
    "an integer that is a multiple of 32, up to 65536",
    lambda n: integer(32, 65536).accepts(n) and n % 32 == 0,
)
POSITIVE = number(above=0, at_most=1e6)
NOT_NEGATIVE = number(at_least=0, at_most=1e6)
SHARE = number(at_least=0, below=1)
PART = number(at_least=0, at_most=1)
NAME = text("a string that is not empty")
# No shell expands the ~ of --out=~/run, of a quoted glob or of a config file.
PATH = text(NAME.expected, convert=os.path.expanduser)
_NAMES = text("", r" *\w+( *, *\w+)* *")
NAMES = Constraint[str](
    'names with commas between them, such as "kda,full_attention"',
    lambda value: _NAMES.accepts(_joined(value)),
    lambda value: _joined(value).replace(" ", ""),
)
INDICES = text('a string such as "3,7,11"', r" *\d{1,6}( *, *\d{1,6})* *")

_BY_KIND: dict[type, Constraint[Any]] = {bool: FLAG, str: text("a string", ".*")}
_UNICODE = text("valid Unicode with no NUL", "[^\0\ud800-\udfff]*")


def _joined(value: Any) -> Any:
    """A TOML file may hold a list."""
    is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return ",".join(value) if is_list else value


def declare(
    default: _Value,
    group: str,
    description: str,
    accepted: Constraint[Any] | None = None,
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
    if choices := typing.get_args(kind):
        accepted = one_of(*choices)

    def check(item: Any) -> Any:
        if isinstance(item, str):
            _UNICODE(None, label, item)
        return (accepted or _BY_KIND[kind])(None, label, item)

    if kind is list:
        return tuple(map(check, value if isinstance(value, list | tuple) else [value]))
    return check(value)


@contextmanager
def blaming(
    name: str, kind: type[Exception] | tuple[type[Exception], ...] = ValueError
) -> Iterator[None]:
    """Start the library's error with this setting's flag, in place of a function's name."""
    try:
        yield
    except kind as error:
        reason = re.sub(r"^\w+: ", "", str(error))
        raise ValueError(f"{flag(name)}: {reason}") from error
