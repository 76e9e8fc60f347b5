"""The Gated DeltaNet layer (Yang, Kautz and Hatamizadeh, arXiv 2412.06464)."""

import functools
from typing import TYPE_CHECKING, Any, Self

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor
from ruda_np.backend import DTypeLike
from ruda_np.nn import init
from ruda_np.nn.caches import GatedDeltaCache
from ruda_np.nn.head_views import head_major, merge_heads, split_heads, token_major
from ruda_np.nn.linear import Linear
from ruda_np.nn.mixers.base import RecurrentMixer, register_mixer
from ruda_np.nn.mixers.decays import log_rates, step_biases
from ruda_np.nn.norms import GatedRMSNorm
from ruda_np.nn.sequences import SequenceContext
from ruda_np.nn.short_convolution import ShortConv
from ruda_np.nn.tensor_plans import TensorPlan
from ruda_np.ops import checks as check

if TYPE_CHECKING:
    from ruda_np.models import DecoderConfig


@register_mixer("linear_attention")
class GatedDeltaNet(RecurrentMixer):
    """Linear attention by the gated delta rule over [B, T, hidden_size], as in Qwen3.5.

        q, k, v = silu(conv1d(in_proj_qkv(x))), with q and k scaled to unit length
        beta = σ(in_proj_b(x)),  log_decay = −exp(A_log)·softplus(in_proj_a(x) + dt_bias)
        y = out_proj(norm(gated_delta_rule(q, k, v, beta, log_decay)) · silu(in_proj_z(x)))

    The value heads are as many and as wide as the key heads unless given. Weights have
    transformers' names. Head counts are read from what the projections return, so these can be
    split by heads. `allow_neg_eigval` doubles beta, so that a token can reflect the state (Grazzi
    et al., arXiv 2411.12537).
    """

    block_attribute = "linear_attn"
    handles_context = True

    def __init__(
        self,
        hidden_size: int,
        num_key_heads: int,
        key_head_dim: int,
        *,
        num_value_heads: int | None = None,
        value_head_dim: int | None = None,
        conv_size: int = 4,
        allow_neg_eigval: bool = False,
        eps: float = 1e-6,
        init_std: float | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        size = functools.partial(check.integer, "GatedDeltaNet")
        heads = num_key_heads if num_value_heads is None else num_value_heads
        width = key_head_dim if value_head_dim is None else value_head_dim
        self.hidden_size = size("hidden_size", hidden_size)
        self.num_key_heads = size("num_key_heads", num_key_heads)
        self.key_head_dim = size("key_head_dim", key_head_dim)
        self.num_value_heads = size("num_value_heads", heads)
        self.value_head_dim = size("value_head_dim", width)
        if heads % num_key_heads:
            raise ValueError(
                f"GatedDeltaNet: num_value_heads is {heads}, expected a multiple of "
                f"num_key_heads, {num_key_heads}"
            )
        self.allow_neg_eigval = allow_neg_eigval

        place: dict[str, Any] = {"dtype": dtype, "device": device}
        linear = functools.partial(
            Linear, bias=False, init_std=init_std, dtype=dtype, device=device
        )
        channels = 2 * num_key_heads * key_head_dim + heads * width
        self.A_log = init.drawn([heads], log_rates, role="gain", **place)
        self.dt_bias = init.drawn([heads], step_biases, **place)
        self.in_proj_qkv = linear(hidden_size, channels)
        self.in_proj_z = linear(hidden_size, heads * width)
        self.in_proj_b = linear(hidden_size, heads)
        self.in_proj_a = linear(hidden_size, heads)
        self.in_proj_b.weight.role = self.in_proj_a.weight.role = "table"
        self.conv1d = ShortConv(channels, size("conv_size", conv_size), **place)
        self.norm = GatedRMSNorm(width, eps, **place)
        self.out_proj = linear(heads * width, hidden_size)

    @classmethod
    def from_config(
        cls, config: "DecoderConfig", layer: int, *, dtype: DTypeLike, device: str
    ) -> Self:
        # Only if in use, as a subclass may not take it.
        options: dict[str, Any] = (
            {"allow_neg_eigval": True} if config.linear_allow_neg_eigval else {}
        )
        return cls(
            config.hidden_size,
            config.linear_num_key_heads,
            config.linear_key_head_dim,
            num_value_heads=config.linear_num_value_heads,
            value_head_dim=config.linear_value_head_dim,
            conv_size=config.linear_conv_kernel_dim,
            eps=config.linear_norm_eps or config.norm_eps,
            init_std=config.initializer_range,
            dtype=dtype,
            device=device,
            **{**options, **config.mixer_options.get(config.layer_types[layer], {})},
        )

    def new_cache(self, batch: int, capacity: int) -> GatedDeltaCache:
        return GatedDeltaCache()

    def tensor_plan(self) -> TensorPlan:
        """By key heads, each with its value heads."""
        gates = self.num_value_heads // self.num_key_heads
        values = gates * self.value_head_dim
        channels = [self.key_head_dim, self.key_head_dim, values]
        return TensorPlan(
            heads=self.num_key_heads,
            split={
                **dict.fromkeys(["in_proj_qkv", "conv1d"], channels),
                **dict.fromkeys(["in_proj_b", "in_proj_a", "A_log", "dt_bias"], gates),
                "in_proj_z": values,
            },
            reduced={"out_proj": values},
            shared=["norm"],
        )

    def _mix(self, x: Operand, sequence: SequenceContext, cache: GatedDeltaCache | None) -> Tensor:
        where, cache = self._where(sequence), cache or GatedDeltaCache()
        qkv, cache.convolution = self.conv1d(
            self.in_proj_qkv(x), initial_state=cache.convolution, **where
        )
        z = self.in_proj_z(x)
        keys = (qkv.shape[2] - z.shape[2]) // 2
        q, k, v = ops.split(qkv, (keys, keys, z.shape[2]), dim=2)
        gates = ops.delta_gates(
            b=self.in_proj_b(x), a=self.in_proj_a(x), a_log=self.A_log, dt_bias=self.dt_bias
        )
        if self.allow_neg_eigval:
            gates = gates._replace(beta=2 * gates.beta)
        q, k = head_major(q, self.key_head_dim), head_major(k, self.key_head_dim)
        y = delta_rule(q, k, head_major(v, self.value_head_dim), gates, cache, **where)
        gate = split_heads(z, self.value_head_dim)
        return self.out_proj(merge_heads(self.norm(token_major(y, merged=False), gate)))

    def extra_repr(self) -> str:
        keys = f"{self.num_key_heads} key heads of {self.key_head_dim}"
        return f"{keys}, {self.num_value_heads} value heads of {self.value_head_dim}"


def delta_rule(
    q: Operand, k: Operand, v: Operand, gates: ops.DeltaGates, cache: GatedDeltaCache, **where: Any
) -> Operand:
    """The rule on head-major operands, from the cache's state, which it moves on."""
    rule = ops.gated_delta_rule if v.shape[2] == 1 else ops.chunk_gated_delta_rule
    y, cache.recurrent = rule(
        q, k, v, **gates._asdict(), initial_state=cache.recurrent, l2norm=True, **where
    )
    return y
