"""Checks of the options of optimizers, clipping and schedules."""

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ruda_np.autograd import Parameter
from ruda_np.optim.errors import InvalidConfig, UnknownParameter
from ruda_np.parallel.placement import lasting

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def number(
    name: str,
    value: Any,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
) -> float:
    """A finite number within the bounds, as a Python float."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = float(value)
        if at_least <= result <= at_most and above < result < below:
            return result
    bounds = {"≥": at_least, ">": above, "≤": at_most, "<": below}
    limits = [f" {sign} {bound:g}" for sign, bound in bounds.items() if math.isfinite(bound)]
    raise InvalidConfig(f"{name} is {value!r}, expected a finite number{' and'.join(limits)}")


def rate(name: str, value: Any) -> float:
    return number(name, value, at_least=0, at_most=LARGEST_FLOAT32)


def numbers_in(name: str, values: Any, count: int, **bounds: float) -> tuple[Any, ...]:
    if not isinstance(values, Collection) or len(values) != count:
        raise InvalidConfig(f"{name} is {values!r}, expected {count} numbers")
    return tuple(number(f"{name}[{i}]", value, **bounds) for i, value in enumerate(values))


def integer(name: str, value: Any, at_least: int, at_most: float = math.inf) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not at_least <= value <= at_most:
        bounds = (
            f"of at least {at_least}" if at_most == math.inf else f"from {at_least} to {at_most}"
        )
        raise InvalidConfig(f"{name} is {value!r}, expected an integer {bounds}")
    return int(value)


def choice(name: str, value: Any, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        expected = ", ".join(map(repr, choices))
        raise InvalidConfig(f"{name} is {value!r}, expected one of {expected}")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidConfig(f"{name} is {value!r}, expected True or False")
    return bool(value)


def ordered(params: Any) -> list[Any]:
    """One parameter or a collection, as a list whose order is the same on every rank."""
    if isinstance(params, set | frozenset) or not isinstance(params, Iterable):
        raise InvalidConfig(
            f"params is a {type(params).__name__}, expected an ordered collection of parameters, "
            "such as model.parameters()"
        )
    return [params] if isinstance(params, Parameter) else list(params)


def parameters(params: Any) -> list[Parameter]:
    listed = ordered(params)
    for item in listed:
        if not isinstance(item, Parameter):
            raise UnknownParameter(f"params holds a {type(item).__name__}, expected rn.Parameter")
    # Inside `dist.gathered`, a module lists stand-ins, which keep no gradient and take no update.
    return [lasting(item) for item in listed]
