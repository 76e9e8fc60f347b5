"""The Mamba-2 layer (Dao and Gu, arXiv 2405.21060)."""

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor, data_of
from ruda_np.backend import DTypeLike, backend_of, work_dtype
from ruda_np.common.exact_math import log
from ruda_np.common.fields import Size
from ruda_np.nn import init
from ruda_np.nn.caches import StateCache
from ruda_np.nn.head_views import by_head
from ruda_np.nn.linear import Linear
from ruda_np.nn.mixers.base import RecurrentMixer, register_mixer
from ruda_np.nn.mixers.decays import step_biases
from ruda_np.nn.module import Module
from ruda_np.nn.sequences import SequenceContext
from ruda_np.nn.short_convolution import ShortConv
from ruda_np.nn.tensor_plans import Segment, TensorPlan, TensorShare
from ruda_np.ops import checks as check


@register_mixer("mamba2")
class Mamba2(RecurrentMixer):
    """A selective state space with one decay for each head, over [B, T, hidden_size].

        z, u, t = in_proj(x),  v, b, c = silu(conv1d(u)),  dt = softplus(t + dt_bias)
        S = exp(−exp(A_log)·dt)·S + dt·v·bᵀ,  y = out_proj(norm((S·c + D·v) · silu(z)))

    There are expand·hidden_size/head_dim heads. Those of a group share b and c, and are normalised
    together, as in state-spaces/mamba. `dt_limit` clips dt to (low, high). Weights have the names
    and shapes of transformers' `mamba2` layer, and with `init_std` its first values too.
    """

    handles_context = True

    @dataclass(frozen=True)
    class Options:
        state_size: Size = 32
        expand: Size = 2
        head_dim: Size = 32
        num_groups: Size = 1
        conv_size: Size = 4
        bias: bool = False
        conv_bias: bool = True
        dt_limit: tuple[float, float] | None = None

    def __init__(
        self,
        hidden_size: int,
        *,
        state_size: int = 128,
        expand: int = 2,
        head_dim: int = 64,
        num_groups: int = 1,
        conv_size: int = 4,
        bias: bool = False,
        conv_bias: bool = True,
        dt_limit: tuple[float, float] | None = None,
        eps: float = 1e-5,
        init_std: float | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        size = functools.partial(check.integer, "Mamba2")
        self.hidden_size = size("hidden_size", hidden_size)
        self.state_size = size("state_size", state_size)
        self.head_dim = size("head_dim", head_dim)
        self.num_groups = size("num_groups", num_groups)
        inner = hidden_size * size("expand", expand)
        if inner % head_dim:
            raise ValueError(
                f"Mamba2: head_dim is {head_dim}, expected a divisor of "
                f"expand·hidden_size = {inner}"
            )
        self.num_heads = heads = inner // head_dim
        if heads % num_groups:
            raise ValueError(
                f"Mamba2: num_groups is {num_groups}, expected a divisor of the {heads} heads"
            )
        self.dt_limit = None if dt_limit is None else _checked_limit(dt_limit)

        place: dict[str, Any] = {"dtype": dtype, "device": device}
        channels = inner + 2 * num_groups * state_size
        self.dt_bias = init.drawn([heads], step_biases, role="bias", **place)
        self.A_log = init.drawn(
            [heads], lambda *_: log(np.arange(1, heads + 1)), role="gain", **place
        )
        self.D = init.constant([heads], 1.0, role="gain", **place)
        self.conv1d = ShortConv(channels, size("conv_size", conv_size), conv_bias, **place)
        self.in_proj = Linear(
            hidden_size, inner + channels + heads, bias, init_std=init_std, **place
        )
        self.norm = _GroupRMSNorm(inner, num_groups, check.positive("Mamba2", "eps", eps), **place)
        self.out_proj = Linear(inner, hidden_size, bias, **place)
        for layer in (self.conv1d, self.out_proj):
            if layer.bias is not None and init_std is not None:
                layer.bias = init.constant(layer.bias.shape, 0.0, **place)

    def new_cache(self, batch: int, capacity: int) -> StateCache:
        return StateCache(convolution=None, recurrent=None)

    def tensor_plan(self) -> TensorPlan:
        """By heads. Ranks that divide a group share its b and c, and its norm's sum of squares."""
        width, key = self.head_dim, Segment(self.state_size, "group")
        return TensorPlan(
            heads=self.num_heads,
            groups=self.num_groups,
            split={
                "in_proj": [width, width, key, key, 1],
                "conv1d": [width, key, key],
                "norm": width,
                **dict.fromkeys(["dt_bias", "A_log", "D"], 1),
            },
            reduced={"out_proj": width},
        )

    def _mix(self, x: Operand, sequence: SequenceContext, cache: StateCache | None) -> Tensor:
        share, where = self.tensor_share, self._where(sequence)
        heads = len(share.heads) if share else self.num_heads
        groups = len(share.groups) if share else self.num_groups
        inner, keys = heads * self.head_dim, groups * self.state_size

        z, u, raw_dt = ops.split(self.in_proj(x), (inner, inner + 2 * keys, heads), dim=2)
        u, convolution = self.conv1d(u, initial_state=cache and cache.convolution, **where)
        v, b, c = ops.split(u, (inner, keys, keys), dim=2)
        v, z = (ops.reshape(part, by_head(part, self.head_dim)) for part in (v, z))
        b, c = (ops.reshape(part, by_head(part, self.state_size)) for part in (b, c))
        y = _scan(
            c,
            b,
            v,
            z,
            *self._decay_and_step(raw_dt),
            self.D,
            state=cache and cache.recurrent,
            return_state=cache is not None,
            **where,
        )
        if cache is not None:
            cache.convolution, (y, cache.recurrent) = convolution, y
        return self.out_proj(self.norm(ops.flatten(y, 2), share))

    def _decay_and_step(self, raw_dt: Operand) -> tuple[Operand, Operand]:
        """Each is rounded once: near −7, a sum in bfloat16 would put dt off by up to 1.6%."""
        wide = functools.partial(ops.cast, dtype=work_dtype(raw_dt.dtype))
        dt = ops.softplus(wide(raw_dt) + wide(self.dt_bias))
        if self.dt_limit is not None:
            low, high = self.dt_limit
            dt = ops.clamp_max(ops.clamp_min(dt, low), high)
        log_decay = -ops.exp(wide(self.A_log)) * dt
        return ops.cast(log_decay, raw_dt.dtype), ops.cast(dt, raw_dt.dtype)

    def extra_repr(self) -> str:
        heads = f"{self.num_heads} heads of {self.head_dim}"
        return f"{heads}, state_size={self.state_size}, num_groups={self.num_groups}"


def _scan(
    c: Operand,
    b: Operand,
    x: Operand,
    z: Operand,
    adt: Operand,
    dt: Operand,
    d: Operand,
    **options: Any,
) -> Any:
    """Mamba-3's scan, with no rotation, no biases, and all the weight on the current token."""
    backend, (batch, tokens, heads) = backend_of(data_of(x)), dt.shape
    trap = backend.cast(backend.xp.full(dt.shape, math.inf, work_dtype(x.dtype)), x.dtype)
    angle, bias = (backend.zeros(n, x.dtype) for n in ((batch, tokens, 0), (heads, b.shape[3])))
    return ops.mamba3_siso(c, b, x, z, adt, dt, trap, angle, bias, bias, d, **options)


class _GroupRMSNorm(Module):
    """An RMS norm over each of the equal parts of [B, T, width], with a gain for every feature."""

    def __init__(self, width: int, groups: int, eps: float, **place: Any) -> None:
        self.groups, self.group_size, self.eps = groups, width // groups, eps
        self.weight = init.constant([width], 1.0, role="gain", **place)

    def forward(self, x: Operand, share: TensorShare | None = None) -> Tensor:
        is_divided = share is not None and self.groups < share.comm.size
        if x.shape[2] == self.group_size and not is_divided:
            return ops.rms_norm(x, self.weight, self.eps)
        wide, xp = ops.cast(x, work_dtype(x.dtype)), backend_of(data_of(x)).xp
        if share is not None and is_divided:
            # A product, since `ops.sum` refuses the empty batch that a rank may get.
            squares = ops.linear(wide * wide, xp.ones((1, x.shape[2]), wide.dtype))
            unit = wide / ops.sqrt(share.sum_over_group(squares) / self.group_size + self.eps)
        else:
            ones = xp.ones(self.group_size, wide.dtype)
            by_group = ops.reshape(wide, by_head(x, self.group_size))
            unit = ops.flatten(ops.rms_norm(by_group, ones, self.eps), 2)
        return ops.cast(unit * ops.cast(self.weight, wide.dtype), x.dtype)

    def extra_repr(self) -> str:
        return f"{self.groups} × {self.group_size}, eps={self.eps}"


def _checked_limit(limit: Any) -> tuple[float, float]:
    is_pair = isinstance(limit, tuple | list) and len(limit) == 2
    is_pair = is_pair and all(isinstance(bound, numbers.Real) for bound in limit)
    if not (is_pair and 0 <= limit[0] <= limit[1] > 0):
        raise ValueError(
            f"Mamba2: dt_limit is {limit!r}, expected None or (low, high) with 0 ≤ low ≤ high "
            "and high > 0"
        )
    return float(limit[0]), float(limit[1])
