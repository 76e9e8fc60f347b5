"""Rules that slow a rotary embedding's frequencies, to reach past the length of pretraining."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.common.checks import one_of, optional
from ruda_np.common.exact_math import log, power
from ruda_np.common.fields import POSITIVE, Flag, Positive, Size, check_fields


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Frequencies are divided by `factor`: all of them, or only the slow ones.

    "llama3" and "yarn" count how often a pair rotates within the original length. Fast pairs keep
    their frequency, slow ones are divided, and those between are blended.

    "linear" is position interpolation (Chen et al., arXiv:2306.15595), and "yarn" is YaRN (Peng et
    al., arXiv:2309.00071, section 3). "llama3" is the rule of Llama 3.1 (Grattafiori et al.,
    arXiv:2407.21783), whose formula is `apply_scaling` in Meta's llama-models.
    """

    rope_type: Annotated[str, one_of("linear", "llama3", "yarn")]
    factor: Positive
    original_max_position_embeddings: Size = 8192

    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0

    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: Flag = True
    attention_factor: Annotated[float | None, optional(POSITIVE)] = None

    def __post_init__(self) -> None:
        check_fields(self)


def amplitude(scaling: RopeScaling) -> float:
    """YaRN's attention factor √(1/t), on the rotated features of queries and keys."""
    if scaling.rope_type != "yarn":
        return 1.0
    return scaling.attention_factor or yarn_amplitude(scaling.factor)


def yarn_amplitude(factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * float(log(max(factor, 1)))


def frequencies(scaling: RopeScaling, theta: float, rotary_dim: int) -> HostArray:
    """Radians a position, for each of the rotary_dim / 2 pairs."""
    pairs = np.arange(rotary_dim // 2)
    plain = power(theta, -2.0 * pairs / rotary_dim)
    rotations = plain * scaling.original_max_position_embeddings / math.tau
    if scaling.rope_type == "llama3":
        slow, fast = scaling.low_freq_factor, scaling.high_freq_factor
        # With no band between the two, the rule is a step.
        ramp = (
            np.clip((fast - rotations) / (fast - slow), 0, 1)
            if fast > slow
            else 1.0 * (rotations < slow)
        )
    elif scaling.rope_type == "yarn":
        first, last = (
            rotary_dim / 2 * log(rotations[0] / count) / log(theta)
            for count in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary_dim - 1)
        ramp = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    else:
        ramp = np.ones(len(pairs))
    return plain * (1 - ramp + ramp / scaling.factor)
