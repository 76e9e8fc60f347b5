"""Flags of the form NAME=VALUE, which repeat."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ruda_np.common.checks import brief

Value = TypeVar("Value")

_WORDS = {
    "true": True,
    "false": False,
    "null": None,
    **dict.fromkeys(("inf", "infinity"), math.inf),
    **dict.fromkeys(("-inf", "-infinity"), -math.inf),
}


def assignments(
    flag: str, texts: Sequence[str] | None, parse: Callable[[str], Value], example: str
) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for text in texts or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if name in values:
            raise ValueError(f"{flag} names {name} twice, expected it once")
        try:
            if not (equals and name.isidentifier()):
                raise ValueError(text)
            values[name] = parse(value)
        except ValueError:
            raise ValueError(f"{flag} is {brief(text)}, expected the form {example}") from None
    return values


def sizes(text: str) -> tuple[int, ...]:
    """1,8,64, perhaps in brackets as a program prints it, or 1x8x64. No size makes a scalar."""
    inner = text.strip("()[] ").removesuffix(",")
    parts = re.split(r"\s*[,x×]\s*", inner) if inner else []
    if not all(part.isdecimal() for part in parts):
        raise ValueError(text)
    return tuple(map(int, parts))


def sizes_or_range(text: str) -> Sequence[int]:
    if span := re.fullmatch(r"(\d+)\.\.(\d+)", text):
        return range(int(span[1]), int(span[2]) + 1)
    return sizes(text)


def literal(text: str) -> Any:
    """A number, true, false, null, or several numbers with commas. Anything else is text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if not text:
        raise ValueError(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
