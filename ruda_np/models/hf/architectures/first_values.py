"""Draws that several architectures use for a new model's decays."""

import functools
from collections.abc import Callable
from typing import Any

from ruda_np import nn
from ruda_np.autograd import Parameter
from ruda_np.backend import HostArray, Shape
from ruda_np.common.checks import number
from ruda_np.common.fields import MAX_NUMBER, POSITIVE
from ruda_np.common.json_files import JsonObject
from ruda_np.nn.mixers.decays import step_biases

NOT_NEGATIVE = number(at_least=0, at_most=MAX_NUMBER)


def refill_by(draw: Callable[[Any, Shape], HostArray]) -> Callable[[Parameter], object]:
    """A refill with the values of `draw(generator, shape)`."""
    return lambda parameter: nn.init._refilled("drawn", parameter, draw)


def refill_steps(
    settings: JsonObject, low: str, high: str, floor: str
) -> Callable[[Parameter], object]:
    """That of dt_bias, for the step sizes under these keys."""
    shortest, longest = settings.value(low, POSITIVE), settings.value(high, POSITIVE)
    least = settings.value(floor, NOT_NEGATIVE)
    return refill_by(functools.partial(step_biases, low=shortest, high=longest, floor=least))
