"""The first values of a layer's decay exp(−exp(A_log)·softplus(a + dt_bias)).

They are Mamba-2's (Dao and Gu, arXiv 2405.21060), and give memories of 1 to 1000 tokens.
"""

import numpy as np

from ruda_np.backend import HostArray, Shape
from ruda_np.common.exact_math import exp, expm1, log, uniform


def log_rates(generator: "np.random.Generator", shape: Shape) -> HostArray:
    """A_log, for rates that are uniform from 1 to 16."""
    return np.asarray(log(uniform(generator, 1, 16, shape)))


def step_biases(generator: "np.random.Generator", shape: Shape) -> HostArray:
    """dt_bias, for steps that are log-uniform from 0.001 to 0.1."""
    steps = exp(uniform(generator, log(0.001), log(0.1), shape))
    return np.asarray(log(expm1(steps)))
