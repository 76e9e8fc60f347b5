"""How each built-in mixer starts from the attention that it replaces.

This is the attention weight transfer of RADLADS (Goldstein et al., arXiv 2505.03005). Queries, keys
and values are c, b and x to a state space (Dao and Gu, arXiv 2405.21060). Each new layer's output
starts at zero, so that it adds no noise to the residual stream.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ruda_np import nn
from ruda_np.backend import HostArray
from ruda_np.common.exact_math import exp, expm1, log
from ruda_np.models.configs import GATED_DELTA, DecoderConfig

Start: TypeAlias = dict[str, Callable[[], HostArray] | float]
"""For some of a mixer's weights, what makes their first values, or the one value of all."""

# Heads start with memories from 2 to 256 tokens long.
_DECAY_RATES = (1 / 2, 1 / 256)

# SiLU is nearly linear for values this small, and the norm after the scan restores their size.
_VALUE_GAIN = 0.2


@dataclasses.dataclass(frozen=True)
class AttentionWeights:
    """An attention layer's matrices, cut to fit a mixer with other heads."""

    config: DecoderConfig
    read: Callable[[str], HostArray]
    """From "q", "k", "v" or "o" to that matrix, as [outputs, inputs]."""

    def fitted(self, letter: str, key_heads: int, key_width: int, values: int) -> HostArray:
        """Rows of q, k or v, or columns of o, one for each feature of the new layer.

        Shared key and value heads are repeated. Where the new layer has other sizes, the
        attention's features are cut short or taken again.
        """
        width, heads = self.config.head_dim, self.config.num_attention_heads
        group = heads // self.config.num_key_value_heads
        outputs = np.arange(values) % (heads * width)
        if letter == "o":
            return self.read("o")[:, outputs]
        # Each key head follows the attention head that its first value comes from.
        head = outputs[:: values // key_heads, None] // width
        feature = np.arange(key_width) % width
        rows = {
            "q": head * width * (2 if self.config.attention_gate else 1) + feature,
            "k": head // group * width + feature,
            "v": outputs // width // group * width + outputs % width,
        }
        return self.read(letter)[rows[letter].reshape(-1)]


def with_attention_sizes(config: DecoderConfig, mixer: str) -> dict[str, Any]:
    """The changes to a config that give a built-in mixer the heads of its attention."""
    heads, width = config.num_attention_heads, config.head_dim
    if mixer == GATED_DELTA:
        return {
            "linear_num_key_heads": heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": width,
            "linear_value_head_dim": width,
        }
    expand = -(-heads * width // config.hidden_size)
    head_dim = math.gcd(width, expand * config.hidden_size)
    state_space = {
        "expand": expand,
        "head_dim": head_dim,
        "state_size": width,
        "num_groups": expand * config.hidden_size // head_dim,
    }
    options = {
        "kda": {"num_heads": heads, "head_dim": width},
        "mamba2": {**state_space, "bias": True},
        "mamba3": {**state_space, "output_norm": True},
    }
    return {"mixer_options": {**config.mixer_options, mixer: options.get(mixer, {})}}


def start_of(mixer: nn.Module, attention: AttentionWeights) -> Start:
    """Nothing for a mixer of a user's, which keeps the first values that it gave itself."""
    starts: Mapping[type, Callable[[Any, AttentionWeights], Start]] = {
        nn.GatedDeltaNet: _gated_delta,
        nn.KDA: _kda,
        nn.Mamba2: _mamba2,
        nn.Mamba3: _mamba3,
    }
    return starts[type(mixer)](mixer, attention) if type(mixer) in starts else {}


def _gated_delta(mixer: nn.GatedDeltaNet, attention: AttentionWeights) -> Start:
    heads = mixer.num_value_heads
    sizes = mixer.num_key_heads, mixer.key_head_dim, heads * mixer.value_head_dim
    gains = np.repeat([1, _VALUE_GAIN], [2 * sizes[0] * sizes[1], sizes[2]])
    return {
        "in_proj_qkv.weight": lambda: np.vstack([attention.fitted(x, *sizes) for x in "qkv"]),
        "out_proj.weight": lambda: attention.fitted("o", *sizes),
        "conv1d.weight": lambda: _pointwise(mixer.conv1d, gains),
        "A_log": lambda: _log_rates(heads),
        "dt_bias": _inverse_softplus(1),
        **{f"in_proj_{letter}.weight": 0.0 for letter in "zba"},
    }


def _kda(mixer: nn.KDA, attention: AttentionWeights) -> Start:
    sizes = mixer.num_heads, mixer.head_dim, mixer.num_heads * mixer.head_dim
    gains = np.repeat([1, 1, _VALUE_GAIN], sizes[2])
    return {
        **{f"{x}_proj.weight": functools.partial(attention.fitted, x, *sizes) for x in "qkvo"},
        "conv1d.weight": lambda: _pointwise(mixer.conv1d, gains),
        "forget_gate.A_log": lambda: _log_rates(mixer.num_heads),
        "forget_gate.dt_bias": _inverse_softplus(1),
        **{f"{x}.weight": 0.0 for x in ("forget_gate.f_b_proj", "b_proj", "g_b_proj", "o_norm")},
    }


def _mamba2(mixer: nn.Mamba2, attention: AttentionWeights) -> Start:
    heads, inner = mixer.num_heads, mixer.num_heads * mixer.head_dim
    sizes, keys = (mixer.num_groups, mixer.state_size, inner), mixer.num_groups * mixer.state_size
    gains = np.repeat([_VALUE_GAIN, 1], [inner, 2 * keys])

    def projection() -> HostArray:
        v, k, q = (attention.fitted(x, *sizes) for x in "vkq")
        # The norm follows the gate, which must be open: by a bias, or else by the values.
        z = v if mixer.in_proj.bias is None else np.zeros_like(v)
        return np.vstack([z, v, k, q, np.zeros_like(v[:heads])])

    return {
        "in_proj.weight": projection,
        "in_proj.bias": lambda: np.repeat([1.0, 0.0], [inner, len(gains) + heads]),
        "out_proj.weight": lambda: attention.fitted("o", *sizes),
        "conv1d.weight": lambda: _pointwise(mixer.conv1d, gains),
        "A_log": lambda: _log_rates(heads),
        "dt_bias": _inverse_softplus(1),
        "norm.weight": 0.0,
    }


def _mamba3(mixer: nn.Mamba3, attention: AttentionWeights) -> Start:
    config = mixer.config
    sizes = config.num_groups, config.state_size, config.inner_size

    def projection() -> HostArray:
        v, k, q = (attention.fitted(x, *sizes) for x in "vkq")
        gates = np.zeros((3 * config.num_heads + config.num_rope_angles, v.shape[1]), v.dtype)
        return np.vstack(
            [np.zeros_like(v), v, *[k] * config.mimo_rank, *[q] * config.mimo_rank, gates]
        )

    return {
        "in_proj.weight": projection,
        "out_proj.weight": lambda: attention.fitted("o", *sizes),
        # The rate starts at 1, so the step size is the decay.
        "dt_bias": lambda: log(expm1(exp(_log_rates(config.num_heads)))),
    }


def _pointwise(convolution: nn.ShortConv, gains: HostArray) -> HostArray:
    """Taps that scale each channel of the current token, and see no other."""
    return np.outer(gains, np.eye(convolution.kernel_size)[-1])


def _log_rates(heads: int) -> HostArray:
    return np.linspace(log(_DECAY_RATES[0]), log(_DECAY_RATES[1]), heads)


def _inverse_softplus(value: float) -> float:
    return float(log(expm1(value)))
