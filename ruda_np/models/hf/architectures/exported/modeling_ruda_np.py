"""A decoder that ruda_np exported, for `AutoModelForCausalLM` with `trust_remote_code=True`.

It is plain PyTorch, and needs transformers 5.27 or later. Rows may be padded on either side.
"""

import torch
from torch import nn
from transformers import Cache, GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .configuration_ruda_np import RudaNpConfig
from .layers_ruda_np import MLP, MoE, Norm, widen
from .mixers_ruda_np import MIXERS


class RudaNpCache(Cache):
    """For each layer, a dict of tensors with the rows on their first axis."""

    def __init__(self, layers):
        super().__init__(layers=[])
        self.memories, self.length = [{} for _ in range(layers)], 0

    def get_seq_length(self, layer_idx=0):
        return self.length

    def reorder_cache(self, beam_idx):
        for memory in self.memories:
            memory.update({name: held[beam_idx.to(held.device)] for name, held in memory.items()})

    batch_select_indices = reorder_cache

    def crop(self, tokens_to_remove):
        raise ValueError("a recurrent state cannot be wound back; generate without an assistant")


class Block(GradientCheckpointingLayer):
    """x + mixer(norm(x)), then x + mlp(norm(x)). In `post_norm_layers` the norms come after."""

    def __init__(self, config, layer):
        super().__init__()

        def norm():
            return Norm(config.hidden_size, config.norm_eps, config.norm)

        self.is_post_norm = layer in config.post_norm_layers
        mixer = MIXERS[config.layer_types[layer]](config, layer)
        self.mixer_name = mixer.attribute
        self.add_module(self.mixer_name, mixer)
        self.add_module(
            "post_feedforward_layernorm" if self.is_post_norm else "input_layernorm", norm()
        )
        self.post_attention_layernorm = norm() if config.has_mlp else None
        self.mlp = feed_forward(config, layer) if config.has_mlp else None
        self.dropout = nn.Dropout(config.residual_dropout)

    def forward(self, x, positions, is_token, memory):
        mixer = getattr(self, self.mixer_name)
        context = positions, is_token, {} if memory is None else memory
        if self.is_post_norm:
            x = x + self.dropout(self.post_attention_layernorm(mixer(x, *context)))
            return x + self.dropout(self.post_feedforward_layernorm(self.mlp(x)))
        x = x + self.dropout(mixer(self.input_layernorm(x), *context))
        if self.mlp is None:
            return x
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


def feed_forward(config, layer):
    is_sparse = (layer + 1) % config.decoder_sparse_step == 0
    if config.num_experts and is_sparse and layer not in config.mlp_only_layers:
        return MoE(config)
    return MLP(
        config.hidden_size,
        config.intermediate_size,
        config.hidden_act,
        config.gated_mlp,
        config.mlp_bias,
        config.weight_layout,
    )


class RudaNpPreTrainedModel(PreTrainedModel):
    config_class = RudaNpConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ("Block",)


class RudaNpModel(RudaNpPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        width, is_learned = config.hidden_size, config.positions == "learned"
        padding = None if is_learned or config.train_padding_row else config.pad_token_id
        self.embed_tokens = nn.Embedding(config.vocab_size, width, padding)
        self.embed_positions = None
        if is_learned:
            self.embed_positions = nn.Embedding(config.max_position_embeddings, width)
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.layers = nn.ModuleList(Block(config, n) for n in range(config.num_hidden_layers))
        self.norm = Norm(width, config.norm_eps, config.norm)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        cache=None,
        inputs_embeds=None,
        use_cache=None,
        output_hidden_states=None,
        **kwargs,
    ):
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = kwargs.get("past_key_values") if cache is None else cache
        if use_cache is None:
            use_cache = not self.training
        # A block that runs again in the backward pass would find its memory changed.
        runs_twice = self.training and torch.is_grad_enabled() and self.is_activation_checkpointing
        if cache is None and use_cache and not runs_twice:
            cache = RudaNpCache(len(self.layers))
        if not isinstance(cache, RudaNpCache | None):
            raise ValueError(f"cache is a {type(cache).__name__}, expected one from this model")
        is_token, positions = layout(x, attention_mask, position_ids, cache)

        if self.embed_positions is not None:
            x = x + self.embed_positions(positions)
        x, states = self.dropout(x), []
        x = widen(x) if self.config.residual_in_fp32 else x
        for layer, block in enumerate(self.layers):
            states += [x] if output_hidden_states else []
            x = block(x, positions, is_token, None if cache is None else cache.memories[layer])
        x = self.norm(x)
        if cache is not None:
            cache.length = is_token.shape[1]
        return BaseModelOutputWithPast(
            last_hidden_state=x, cache=cache, hidden_states=(*states, x) if states else None
        )


def layout(x, attention_mask, position_ids, cache):
    """Which of all tokens so far are no padding, and the positions of the new ones."""
    batch, count = x.shape[:2]
    shape = batch, count + (0 if cache is None else cache.length)
    if attention_mask is None:
        attention_mask = torch.ones(shape, dtype=torch.bool, device=x.device)
    if attention_mask.shape != shape:
        raise ValueError(f"attention_mask has shape {attention_mask.shape}, expected {shape}")
    is_token = attention_mask != 0
    if position_ids is None:
        return is_token, (is_token.cumsum(1) - 1).clamp(min=0)[:, -count:]
    new = is_token[:, -count:]
    if ((position_ids.diff() < 1) & new[:, 1:] & new[:, :-1]).any():
        raise ValueError("position_ids start again within a row; give each document its own row")
    return is_token, position_ids


class RudaNpForCausalLM(RudaNpPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.model = RudaNpModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls):
        return False

    @can_return_tuple
    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        cache=None,
        inputs_embeds=None,
        labels=None,
        use_cache=None,
        logits_to_keep=0,
        **kwargs,
    ):
        body = self.model(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self.lm_head(body.last_hidden_state[:, kept]), None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=body.cache, hidden_states=body.hidden_states
        )
