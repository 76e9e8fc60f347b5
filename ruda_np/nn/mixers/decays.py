"""The first values of a layer's decay exp(−exp(A_log)·softplus(a + dt_bias)).

They are Mamba-2's (Dao and Gu, arXiv 2405.21060), and give memories of 1 to 1000 tokens.
"""

import numpy as np

from ruda_np.backend import HostArray, Shape
from ruda_np.common.exact_math import exp, expm1, log, uniform


def log_rates(
    generator: "np.random.Generator", shape: Shape, low: float = 1, high: float = 16
) -> HostArray:
    """A_log, for rates that are uniform from `low` to `high`."""
    return np.asarray(log(uniform(generator, low, high, shape)))


def step_biases(
    generator: "np.random.Generator",
    shape: Shape,
    low: float = 0.001,
    high: float = 0.1,
    floor: float = 0,
) -> HostArray:
    """dt_bias, for steps that are log-uniform from `low` to `high`, and at least `floor`."""
    steps = exp(uniform(generator, log(low), log(high), shape))
    return np.asarray(log(expm1(np.maximum(steps, floor))))
