"""What a convention is, and the common ways to make one."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Op: TypeAlias = Callable[..., Any]


class Convention(NamedTuple):
    description: str
    apply: Callable[..., Any]
    """Takes our op, then all its arguments by name, and gives the other convention's result. It
    raises `ValueError` where the arguments rule the convention out."""

    rounds_to: str | None = None
    """The dtype of a rounding that it adds. At a tie that may go either way, so it is judged by
    this dtype's budgets."""


def setting(description: str, **options: Any) -> Convention:
    def apply(op: Op, **arguments: Any) -> Any:
        given = {name: arguments.get(name, ...) for name in options}
        if all(type(given[n]) is type(v) and given[n] == v for n, v in options.items()):
            raise ValueError("the case has these options already")
        return op(**(arguments | options))

    return Convention(description, apply)


def changing(description: str, name: str, change: Callable[[Any], Any]) -> Convention:
    def apply(op: Op, **arguments: Any) -> Any:
        if arguments.get(name) is None:
            raise ValueError(f"the case has no {name}")
        return op(**(arguments | {name: change(arguments[name])}))

    return Convention(description, apply)


def swapping(description: str, first: str, second: str) -> Convention:
    return Convention(description, lambda op, **a: op(**(a | {first: a[second], second: a[first]})))
