"""Kimi Delta Attention, the linear attention of Kimi Linear (Kimi Team, arXiv 2510.26692)."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor
from ruda_np.backend import DTypeLike
from ruda_np.common.fields import Size
from ruda_np.nn import init
from ruda_np.nn.caches import GatedDeltaCache
from ruda_np.nn.head_views import by_head, head_major, token_major
from ruda_np.nn.linear import Linear
from ruda_np.nn.mixers.base import RecurrentMixer, register_mixer
from ruda_np.nn.mixers.decays import log_rates, step_biases
from ruda_np.nn.mixers.gated_delta import delta_rule
from ruda_np.nn.module import Module
from ruda_np.nn.norms import RMSNorm
from ruda_np.nn.sequences import SequenceContext
from ruda_np.nn.short_convolution import ShortConv
from ruda_np.nn.tensor_plans import TensorPlan
from ruda_np.ops import checks as check


@register_mixer("kda")
class KDA(RecurrentMixer):
    """The gated delta rule with a decay for each key channel, over [B, T, hidden_size].

        q, k, v = silu(conv1d(q_proj(x), k_proj(x), v_proj(x))), with q and k of unit length
        beta = σ(b_proj(x)),  log_decay = −exp(A_log)·softplus(f_b_proj(f_a_proj(x)) + dt_bias)
        y = o_proj(o_norm(gated_delta_rule(q, k, v, beta, log_decay)) · σ(g_b_proj(g_a_proj(x))))

    By default there are ⌈hidden_size/head_dim⌉ heads. Weights have the names and shapes of
    transformers' `kimi_linear` layer, and with `init_std` its first values too.
    """

    handles_context = True

    @dataclass(frozen=True)
    class Options:
        num_heads: Size | None = None
        head_dim: Size = 32
        conv_size: Size = 4

    def __init__(
        self,
        hidden_size: int,
        num_heads: int | None = None,
        head_dim: int = 128,
        *,
        conv_size: int = 4,
        eps: float = 1e-5,
        init_std: float | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        size = functools.partial(check.integer, "KDA")
        self.hidden_size = size("hidden_size", hidden_size)
        self.head_dim = size("head_dim", head_dim)
        self.num_heads = size(
            "num_heads", math.ceil(hidden_size / head_dim) if num_heads is None else num_heads
        )

        place: dict[str, Any] = {"dtype": dtype, "device": device}
        linear = functools.partial(
            Linear, bias=False, init_std=init_std, dtype=dtype, device=device
        )
        width = self.num_heads * head_dim
        self.q_proj, self.k_proj, self.v_proj = (linear(hidden_size, width) for _ in "qkv")
        self.conv1d = ShortConv(3 * width, size("conv_size", conv_size), init_std=init_std, **place)
        self.forget_gate = _ForgetGate(hidden_size, self.num_heads, head_dim, linear, **place)
        self.b_proj = linear(hidden_size, self.num_heads)
        self.b_proj.weight.role = "table"
        self.g_a_proj = linear(hidden_size, head_dim)
        self.g_b_proj = linear(head_dim, width)
        self.o_norm = RMSNorm(head_dim, check.positive("KDA", "eps", eps), **place)
        self.o_proj = linear(width, hidden_size)

    def new_cache(self, batch: int, capacity: int) -> GatedDeltaCache:
        return GatedDeltaCache()

    def tensor_plan(self) -> TensorPlan:
        """By heads. The first factor of each low-rank gate serves them all."""
        width = self.head_dim
        return TensorPlan(
            heads=self.num_heads,
            split={
                **dict.fromkeys(["q_proj", "k_proj", "v_proj", "g_b_proj"], width),
                **dict.fromkeys(["forget_gate.f_b_proj", "forget_gate.dt_bias"], width),
                **dict.fromkeys(["b_proj", "forget_gate.A_log"], 1),
                "conv1d": [width] * 3,
            },
            reduced={"o_proj": width},
            shared=["forget_gate.f_a_proj", "g_a_proj", "o_norm"],
        )

    def _mix(self, x: Operand, sequence: SequenceContext, cache: GatedDeltaCache | None) -> Tensor:
        where, cache = self._where(sequence), cache or GatedDeltaCache()
        qkv, cache.convolution = self.conv1d(
            ops.concat([self.q_proj(x), self.k_proj(x), self.v_proj(x)], 2),
            initial_state=cache.convolution,
            **where,
        )
        q, k, v = (head_major(part, self.head_dim) for part in ops.split(qkv, qkv.shape[2] // 3, 2))
        y = delta_rule(q, k, v, self.forget_gate(x, self.b_proj(x)), cache, **where)
        y = ops.flatten(self.o_norm(token_major(y, merged=False)), 2)
        return self.o_proj(ops.sigmoid_gate(y, self.g_b_proj(self.g_a_proj(x))))

    def extra_repr(self) -> str:
        return f"{self.num_heads} heads of {self.head_dim}"


class _ForgetGate(Module):
    """The decay's weights. It also forms beta from the logits b, since one op gives both."""

    def __init__(
        self, hidden_size: int, heads: int, width: int, linear: Callable[..., Linear], **place: Any
    ) -> None:
        self.head_dim = width
        self.dt_bias = init.drawn([heads * width], step_biases, role="bias", **place)
        self.A_log = init.drawn([1, 1, heads, 1], log_rates, role="gain", **place)
        self.f_a_proj = linear(hidden_size, width)
        self.f_b_proj = linear(width, heads * width)

    def forward(self, x: Operand, b: Operand) -> ops.DeltaGates:
        a = self.f_b_proj(self.f_a_proj(x))
        return ops.delta_gates(
            b=b,
            a=ops.reshape(a, by_head(a, self.head_dim)),
            a_log=ops.flatten(self.A_log),
            dt_bias=ops.reshape(self.dt_bias, (-1, self.head_dim)),
        )
