"""Checks of the options of optimizers, clipping and schedules."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ruda_np.autograd import Parameter
from ruda_np.comm.placement import sharded_form
from ruda_np.common import checks
from ruda_np.common.checks import kind_of
from ruda_np.optim.errors import InvalidConfig, UnknownParameter

MAX_FLOAT32 = float(np.finfo(np.float32).max)


def number(name: str, value: Any, **bounds: Any) -> float:
    return checks.number(**bounds)(None, name, value, InvalidConfig)


def rate(name: str, value: Any) -> float:
    return number(name, value, at_least=0, at_most=MAX_FLOAT32)


def numbers_in(name: str, values: Any, count: int, **bounds: float) -> tuple[Any, ...]:
    if not isinstance(values, Collection) or len(values) != count:
        raise InvalidConfig(f"{name} is {values!r}, expected {count} numbers")
    return tuple(number(f"{name}[{i}]", value, **bounds) for i, value in enumerate(values))


def integer(name: str, value: Any, at_least: int, at_most: float = math.inf) -> int:
    return checks.integer(at_least, at_most)(None, name, value, InvalidConfig)


def choice(name: str, value: Any, *choices: str) -> str:
    return checks.one_of(*choices)(None, name, value, InvalidConfig)


def flag(name: str, value: Any) -> bool:
    return checks.FLAG(None, name, value, InvalidConfig)


def nesterov(wanted: bool, momentum: float, dampening: float) -> None:
    if wanted and (dampening or not momentum):
        raise InvalidConfig(
            f"momentum is {momentum} and dampening is {dampening}, expected a momentum above 0 "
            "and no dampening with nesterov; pass nesterov=False"
        )


def ordered(params: Any) -> list[Any]:
    """One parameter or a collection, as a list whose order is the same on every rank."""
    if isinstance(params, set | frozenset) or not isinstance(params, Iterable):
        raise InvalidConfig(
            f"params is a {kind_of(params)}, expected an ordered collection of parameters, "
            "such as model.parameters()"
        )
    return [params] if isinstance(params, Parameter) else list(params)


def parameters(params: Any) -> list[Parameter]:
    listed = ordered(params)
    for item in listed:
        if not isinstance(item, Parameter):
            raise UnknownParameter(f"params holds a {kind_of(item)}, expected rn.Parameter")
    # Inside `dist.gathered`, a module lists stand-ins, which keep no gradient and take no update.
    return [sharded_form(item) for item in listed]
