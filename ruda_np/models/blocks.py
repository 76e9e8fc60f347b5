"""One block of a decoder, built from its config."""

import functools
from typing import Any

from ruda_np import nn
from ruda_np.autograd import Tensor
from ruda_np.backend import work_dtype
from ruda_np.common.checks import kind_of
from ruda_np.models.configs import ACTIVATIONS, ATTENTION, DecoderConfig
from ruda_np.nn.mixers.calling import call_mixer
from ruda_np.nn.residual import add_and_normalize


class DecoderBlock(nn.Module):
    """x + mixer(norm(x)), then x + mlp(norm(x)).

    In `post_norm_layers` it is x + norm(mixer(x)), then x + norm(mlp(x)), as in OLMo 2 (arXiv
    2501.00656), and `input_layernorm` is the identity. Without `has_mlp`, `mlp` is None.
    `mixer` is stored under its class's `block_attribute`, such as `self_attn` or `linear_attn`.
    """

    def __init__(self, config: DecoderConfig, layer: int, **place: Any) -> None:
        kind = nn.registered_mixers()[config.layer_types[layer]]
        new_norm = functools.partial(config.new_norm, config.hidden_size, **place)
        self._is_post_norm = layer in config.post_norm_layers
        self._has_wide_residual = config.residual_in_fp32
        self.input_layernorm: Any = nn.Identity() if self._is_post_norm else new_norm()
        self._mixer_name = kind.block_attribute
        self.mixer = kind.from_config(config, layer, **place)
        if config.has_mlp:
            self.post_attention_layernorm = new_norm()
        self.mlp = _feed_forward(config, layer, **place) if config.has_mlp else None
        if self._is_post_norm:
            self.post_feedforward_layernorm = new_norm()
        self.dropout = nn.Dropout(config.residual_dropout)

    @property
    def mixer(self) -> nn.Module:
        return vars(self)[self._mixer_name]

    @mixer.setter
    def mixer(self, mixer: nn.Module) -> None:
        vars(self)[self._mixer_name] = mixer

    def forward(
        self, x: Tensor, edges: Any, cache: nn.Cache | None, *, auxiliary: bool = False
    ) -> Any:
        """`edges` is the call's `SequenceContext`, or else its `cu_seqlens` or None.

        With `auxiliary` the result is a pair. Its second part is a dict, which holds the "routing"
        of a block with experts.
        """
        sequence = nn.SequenceContext.of("DecoderBlock", x.shape, edges, cache)
        x, branch, extras = self.up_to_sum(x, None, sequence, cache, auxiliary)
        return (x + branch, extras) if auxiliary else x + branch

    def up_to_sum(
        self,
        x: Tensor,
        branch: Tensor | None,
        sequence: nn.SequenceContext,
        cache: nn.Cache | None,
        auxiliary: bool = False,
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The block on x + branch, with its last sum left for the next norm to fuse."""
        if self._has_wide_residual:
            x = x.to(work_dtype(x.dtype)) if branch is None else x + branch
            normalized = self.input_layernorm(x.to(self.input_layernorm.weight.dtype))
        else:
            x, normalized = add_and_normalize(self.input_layernorm, x, branch)
        mixed = call_mixer(self.mixer, normalized, sequence, cache)
        if self.mlp is None:
            return x, self.dropout(mixed).to(x.dtype), {}
        if self._is_post_norm:
            x = normalized = x + self.dropout(self.post_attention_layernorm(mixed))
        else:
            x, normalized = add_and_normalize(self.post_attention_layernorm, x, self.dropout(mixed))
        extras = {}
        if auxiliary and isinstance(self.mlp, nn.MoE):
            branch, extras["routing"] = self.mlp(normalized, return_routing=True)
        else:
            branch = self.mlp(normalized)
        if self._is_post_norm:
            branch = self.post_feedforward_layernorm(branch)
        return x, self.dropout(branch), extras


_KNOWN_FORWARD = DecoderBlock.forward


def takes_context(block: Any) -> bool:
    """False for a block of a user's, or a patched one, which expects `cu_seqlens`."""
    return getattr(block.forward, "__func__", None) is _KNOWN_FORWARD


def call_block(
    block: nn.Module,
    x: Tensor,
    sequence: nn.SequenceContext,
    cache: nn.Cache | None,
    **options: Any,
) -> Any:
    if takes_context(block):
        return block(x, sequence, cache, **options)
    return sequence._on_all_tokens(lambda x, whole: block(x, whole.cu_seqlens, cache, **options), x)


def is_untouched(block: Any) -> bool:
    """Whether a call of the block is just `up_to_sum` and the sum."""
    return not block._wrappers and takes_context(block)


def new_block_cache(block: nn.Module, layer_type: str, capacity: int) -> nn.Cache:
    """That of the block's mixer. A module in its place, or in the block's, gets the same kind."""
    mixer, kind = getattr(block, "mixer", None), nn.registered_mixers()[layer_type]
    if not isinstance(mixer, nn.Mixer):
        mixer = next((each for each in block.modules() if isinstance(each, kind)), None)
    if mixer is None:
        return nn.KeyValueCache(capacity) if layer_type == ATTENTION else nn.GatedDeltaCache()
    cache = mixer.new_cache(1, capacity)
    if not isinstance(cache, nn.Cache):
        raise ValueError(
            f"{type(mixer).__name__}.new_cache gave a {kind_of(cache)}, expected an "
            "nn.Cache, such as nn.StateCache(state=None)"
        )
    return cache


def _feed_forward(config: DecoderConfig, layer: int, **place: Any) -> nn.Module:
    width, options = config.hidden_size, {"init_std": config.initializer_range, **place}
    if config.has_experts(layer):
        shared = None
        if config.has_shared_expert:
            shared = nn.GatedMLP(width, config.shared_expert_intermediate_size, **options)
        return nn.MoE(
            width,
            config.moe_intermediate_size,
            config.num_experts,
            config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            shared_expert=shared,
            **options,
        )
    return (nn.GatedMLP if config.gated_mlp else nn.MLP)(
        width,
        config.intermediate_size,
        activation=ACTIVATIONS[config.hidden_act],
        bias=config.mlp_bias,
        layout=config.weight_layout,
        **options,
    )
