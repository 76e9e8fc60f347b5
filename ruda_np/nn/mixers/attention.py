"""Self-attention as language models use it (Vaswani et al., arXiv 1706.03762)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor, data_of
from ruda_np.backend import DTypeLike, HostArray, backend_of, to_host, work_dtype
from ruda_np.comm import copy_to_region, reduce_from_region
from ruda_np.nn.caches import KeyValueCache
from ruda_np.nn.head_views import by_head, head_major, merge_heads, split_heads, token_major
from ruda_np.nn.linear import Linear
from ruda_np.nn.mixers.base import Mixer, register_mixer
from ruda_np.nn.module import Module
from ruda_np.nn.norms import RMSNorm
from ruda_np.nn.sequences import SequenceContext
from ruda_np.nn.tensor_plans import Axis, Segment, TensorPlan
from ruda_np.ops import checks as check
from ruda_np.ops.attention.rotary import checked_angles, rotate_heads

if TYPE_CHECKING:
    from ruda_np.models import DecoderConfig


@dataclass(frozen=True, eq=False)
class Rotary:
    """An attention layer's rotary position embedding. The fields are options of `ops.rope`."""

    theta_base: float = 10000.0
    rotary_dim: int | None = None
    inverse_frequencies: HostArray | None = None
    scale: float = 1.0


@register_mixer("full_attention")
class Attention(Mixer):
    """Multi-head self-attention over [B, T, hidden_size], with grouped key and value heads.

    `qk_norm` makes the norm for a head's queries, and that for its keys, from `head_dim`; with
    `norm_across_heads` each spans all the heads instead. With `gated`, q_proj gives each head a
    gate after its query, and the head's result is multiplied by σ(gate). A token sees only those
    fewer than `window` positions away. `output_bias` follows `bias` unless it is set. Weights have
    transformers' names.

    Head counts are read from what the projections return, so these can be split by heads.
    Grouped heads are from Ainslie et al., arXiv 2305.13245; the gate from Qiu et al., 2505.06708.
    """

    handles_documents = handles_context = True
    block_attribute = "self_attn"

    head_offset = 0
    """The number of the first head in a split made by hand, which keeps dropout masks apart."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        causal: bool = True,
        rotary: Rotary | None = None,
        qk_norm: Callable[[int], Module] | None = None,
        norm_across_heads: bool = False,
        gated: bool = False,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        bias: bool = False,
        output_bias: bool | None = None,
        layout: Literal["out_in", "in_out"] = "out_in",
        init_std: float | None = None,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
    ) -> None:
        size = functools.partial(check.integer, "Attention")
        self.hidden_size = size("hidden_size", hidden_size)
        self.num_heads = size("num_heads", num_heads)
        self.num_kv_heads = (
            num_heads if num_kv_heads is None else size("num_kv_heads", num_kv_heads)
        )
        self.head_dim = hidden_size // num_heads if head_dim is None else size("head_dim", head_dim)
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(
                f"Attention: hidden_size is {hidden_size}, expected a multiple of num_heads, "
                f"{num_heads}; or give head_dim"
            )
        if num_heads % self.num_kv_heads:
            raise ValueError(
                f"Attention: num_kv_heads is {num_kv_heads}, expected a divisor of num_heads, "
                f"{num_heads}"
            )
        self.causal, self.rotary, self.gated, self.scale = causal, rotary, gated, scale
        self.dropout = check.drop_rate("Attention", "dropout", dropout)
        self._window = None if window is None else size("window", window)
        self.norm_across_heads = norm_across_heads and qk_norm is not None

        linear = functools.partial(
            Linear, layout=layout, init_std=init_std, dtype=dtype, device=device
        )
        queries, keys = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = linear(hidden_size, 2 * queries if gated else queries, bias)
        self.k_proj = linear(hidden_size, keys, bias)
        self.v_proj = linear(hidden_size, keys, bias)
        self.o_proj = linear(queries, hidden_size, bias if output_bias is None else output_bias)
        self.q_norm, self.k_norm = (
            qk_norm(width).to(dtype=dtype, device=device) if qk_norm else None
            for width in ((queries, keys) if norm_across_heads else (self.head_dim,) * 2)
        )

    @classmethod
    def from_config(
        cls, config: "DecoderConfig", layer: int, *, dtype: DTypeLike, device: str
    ) -> Self:
        scale = config.head_dim**-0.5 if config.scale_attn_weights else 1.0
        new_norm = functools.partial(config.new_norm, dtype=dtype, device=device)
        # Only if in use, as a subclass may not take these, or have an option of the same name.
        rare = {"window": config._window(layer), "norm_across_heads": config.qk_norm_across_heads}
        options: dict[str, Any] = {name: value for name, value in rare.items() if value}
        return cls(
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            rotary=None if layer in config.nope_layers else config.rotary,
            qk_norm=new_norm if config.qk_norm else None,
            gated=config.attention_gate,
            scale=scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale,
            dropout=config.attention_dropout,
            bias=config.qkv_bias,
            output_bias=config.attention_output_bias,
            layout=config.weight_layout,
            init_std=config.initializer_range,
            dtype=dtype,
            device=device,
            **{**options, **config.mixer_options.get(config.layer_types[layer], {})},
        )

    def new_cache(self, batch: int, capacity: int) -> KeyValueCache:
        return KeyValueCache(capacity)

    def tensor_plan(self) -> TensorPlan | None:
        """By heads. The layer stays whole if a norm across them is not an `RMSNorm`."""
        if self.norm_across_heads and type(self.q_norm) is not RMSNorm:
            return None
        width, per_group = self.head_dim, Segment(self.head_dim, "group")
        queries = 2 * width if self.gated else width
        split: dict[str, Axis] = {"q_proj": queries, "k_proj": per_group, "v_proj": per_group}
        if self.norm_across_heads:
            split |= {"q_norm": width, "k_norm": per_group}
        return TensorPlan(
            heads=self.num_heads,
            groups=self.num_kv_heads,
            split=split,
            reduced={"o_proj": width},
            shared=[] if self.norm_across_heads else ["q_norm", "k_norm"],
        )

    def forward(
        self,
        x: Operand,
        sequence: SequenceContext | None = None,
        cache: KeyValueCache | None = None,
        *,
        cu_seqlens: Any = None,
        key_mask: Any = None,
    ) -> Tensor:
        """[B, T, hidden_size] → the same shape.

        `cu_seqlens` cuts the B·T tokens into documents that do not see each other. `key_mask`
        [B, keys] is True for the tokens that may be seen. With `cache`, x follows the tokens in it.
        """
        if key_mask is None:
            return self.with_sequence(self._attend, x, sequence, cache, cu_seqlens)

        def attend(rows: Operand, sequence: SequenceContext, cache: KeyValueCache | None) -> Tensor:
            mask = key_mask
            if not hasattr(mask, "shape"):
                mask = check.host_array("Attention", "key_mask", mask)
            # Here, before the cache has changed.
            keys = x.shape[1] + (cache.length if cache else 0)
            check.shape("Attention", "key_mask", mask, (x.shape[0], keys))
            if sequence.cu_seqlens is not None:
                mask = to_host(data_of(mask)).reshape(1, -1)
            return self._attend(rows, sequence, cache, mask)

        return self.with_sequence(attend, x, sequence, cache, cu_seqlens)

    def _attend(
        self,
        x: Operand,
        sequence: SequenceContext,
        cache: KeyValueCache | None,
        key_mask: Any = None,
    ) -> Tensor:
        width, gate = self.head_dim, None
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if self.gated:
            q, gate = ops.split(split_heads(q, 2 * width), (width, width), dim=3)
        if self.norm_across_heads:
            q = self._across_heads(self.q_norm, merge_heads(q) if self.gated else q)
            k = self._across_heads(self.k_norm, k)
        elif self.q_norm and self.k_norm:
            q = self.q_norm(q if self.gated else split_heads(q, width))
            k = self.k_norm(split_heads(k, width))
        if self.rotary:
            q, k = self._rotated(q, sequence, self.rotary), self._rotated(k, sequence, self.rotary)
        y = sequence.attend(
            head_major(q, width),
            head_major(k, width),
            head_major(v, width),
            cache,
            scale=self.scale,
            causal=self.causal,
            window=self._window,
            key_mask=key_mask,
            dropout=self.dropout if self.training else 0.0,
            head_offset=self.tensor_share.heads.start if self.tensor_share else self.head_offset,
        )
        if gate is None:
            return self.o_proj(token_major(y, merged=True))
        return self.o_proj(merge_heads(ops.sigmoid_gate(token_major(y, merged=False), gate)))

    def _across_heads(self, norm: Any, x: Operand) -> Operand:
        """`norm` over the features of all heads, of which x [B, T, ·] may hold only this rank's."""
        if (share := self.tensor_share) is None:
            return norm(x)
        wide = ops.cast(x, work_dtype(x.dtype))
        # Weighting by query heads counts a key head once, however many ranks compute it.
        part = len(share.heads) / self.num_heads / x.shape[2]
        weights = backend_of(data_of(x)).xp.full((1, x.shape[2]), part, wide.dtype)
        mean_square = reduce_from_region(ops.linear(wide * wide, weights), share.comm)
        unit = wide / ops.sqrt(copy_to_region(mean_square, share.comm) + norm.eps)
        return ops.cast(unit * (ops.cast(norm.weight, wide.dtype) + norm.weight_offset), x.dtype)

    def _rotated(self, x: Operand, sequence: SequenceContext, rotary: Rotary) -> Operand:
        shape = by_head(x, self.head_dim)
        if (angles := sequence._shared.get((rotary, self.head_dim))) is None:
            check.not_empty("Attention", "x", x, first_axis=1)
            angles = checked_angles(shape, positions=sequence.positions, **vars(rotary))
            sequence._shared[rotary, self.head_dim] = angles
        return rotate_heads(x, shape, angles)

    def extra_repr(self) -> str:
        heads = f"{self.num_heads} heads of {self.head_dim}"
        return f"{heads}, num_kv_heads={self.num_kv_heads}, causal={self.causal}"
