"""What a decoder or an encoder is made of. Names follow transformers' wherever it has one."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, cast

from ruda_np import nn
from ruda_np.common.checks import Constraint, brief, each, integer, number, one_of, optional
from ruda_np.common.fields import (
    MAX_LAYERS,
    MAX_NUMBER,
    MAX_SIZE,
    POSITIVE,
    RATE,
    Count,
    FieldError,
    Flag,
    Positive,
    Rate,
    Size,
    TokenId,
    check_fields,
    check_multiple,
    constraints_of,
)
from ruda_np.models.rope_scaling import RopeScaling, amplitude, frequencies

ATTENTION = "full_attention"
GATED_DELTA = "linear_attention"
MAMBA2 = "mamba2"
BUILT_IN_MIXERS = (ATTENTION, GATED_DELTA, "kda", MAMBA2, "mamba3")

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
"""transformers' names, and those of `nn`."""

_ID = integer(-1, MAX_SIZE)
_TOKEN_IDS = Constraint(
    "a token id, a list of them, or none",
    lambda value: each(_ID).accepts(value) or optional(_ID).accepts(value),
    lambda value: (each if isinstance(value, list | tuple) else optional)(_ID).convert(value),
)
_SCALING = Constraint[RopeScaling]("a RopeScaling", lambda value: isinstance(value, RopeScaling))
_BY_NAME = Constraint[Any]("a dict by mixer name", lambda value: isinstance(value, Mapping))
_DEVIATION = number(at_least=0, below=MAX_NUMBER)
_Layers: TypeAlias = Annotated[tuple[int, ...], each(integer(0, MAX_SIZE))]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A causal language model. The defaults are a byte-level Qwen3.5 of about 1M parameters."""

    vocab_size: Size = 257
    hidden_size: Size = 128
    layer_types: tuple[str, ...] = (*[GATED_DELTA] * 3, ATTENTION)
    """Each layer's mixer, by its registered name."""

    mixer_options: Annotated[Mapping[str, Mapping[str, Any]], _BY_NAME] = dataclasses.field(
        default_factory=dict, hash=False
    )
    """For each mixer in use that has `Options`, their values. Defaults are filled in."""

    tie_word_embeddings: Flag = True
    initializer_range: Annotated[float, _DEVIATION] = 0.02
    weight_layout: Annotated[Literal["out_in", "in_out"], one_of("out_in", "in_out")] = "out_in"
    """How the matrices of attention and MLP layers are stored."""

    norm: Annotated[str, one_of("rms", "zero_centered_rms", "layer")] = "zero_centered_rms"
    norm_eps: Positive = 1e-6
    post_norm_layers: _Layers = ()
    """Layers that normalise the outputs of their mixer and MLP, and not the inputs."""

    positions: Annotated[str, one_of("rotary", "learned")] = "rotary"
    max_position_embeddings: Size = 32768
    rope_theta: Annotated[float, number(above=1, below=MAX_NUMBER)] = 10000.0
    partial_rotary_factor: Annotated[float, number(at_least=0, at_most=1)] = 0.25
    rope_scaling: Annotated[RopeScaling | None, optional(_SCALING)] = None
    nope_layers: _Layers = ()
    """Layers whose attention has no rotary embedding."""

    num_attention_heads: Size = 4
    num_key_value_heads: Size = 2
    head_dim: Annotated[int, integer(1, 2**16)] = 32
    qkv_bias: Flag = False
    attention_output_bias: Flag = False
    qk_norm: Flag = True
    qk_norm_across_heads: Flag = False
    attention_gate: Flag = True
    scale_attn_weights: Flag = True
    scale_attn_by_inverse_layer_idx: Flag = False
    sliding_window: Annotated[int | None, optional(integer(1, MAX_SIZE))] = None
    """How many tokens attention sees, the current one included."""

    global_layers: _Layers = ()
    """Layers that the window does not apply to."""

    linear_num_key_heads: Size = 4
    linear_num_value_heads: Size = 4
    linear_key_head_dim: Size = 32
    linear_value_head_dim: Size = 32
    linear_conv_kernel_dim: Size = 4
    linear_allow_neg_eigval: Flag = False
    linear_norm_eps: Annotated[float | None, optional(POSITIVE)] = None
    """Of the Gated DeltaNet's own norm, if it is not `norm_eps`."""

    has_mlp: Flag = True
    residual_in_fp32: Flag = False
    """Whether a half-precision model without MLPs sums its blocks' outputs in float32."""

    intermediate_size: Size = 384
    hidden_act: Annotated[str, one_of(*ACTIVATIONS)] = "silu"
    gated_mlp: Flag = True
    mlp_bias: Flag = False

    num_experts: Count = 0
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 128
    has_shared_expert: Flag = True
    shared_expert_intermediate_size: Size = 128
    norm_topk_prob: Flag = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: _Layers = ()

    embedding_dropout: Rate = 0.0
    attention_dropout: Rate = 0.0
    residual_dropout: Rate = 0.0

    pad_token_id: TokenId = None
    train_padding_row: Flag = False
    """Whether that token's embedding is like any other. It always is with learned positions."""

    bos_token_id: TokenId = None
    eos_token_id: Annotated[int | tuple[int, ...] | None, _TOKEN_IDS] = None

    def __post_init__(self) -> None:
        if not (names := each(one_of(*nn.registered_mixers()))).accepts(self.layer_types):
            expected = f"{names.expected}; import the module of any other mixer first"
            raise FieldError(self, "layer_types", expected)
        check_fields(self)
        if not 1 <= len(self.layer_types) <= MAX_LAYERS:
            raise FieldError(self, "layer_types", f"1 to {MAX_LAYERS} layers")
        object.__setattr__(self, "mixer_options", _complete_options(self))
        check_multiple(self, "num_attention_heads", "num_key_value_heads")
        check_multiple(self, "linear_num_value_heads", "linear_num_key_heads")
        _check_padding(self)
        if self.positions == "rotary" and self.rotary_dim % 2:
            culprit = "head_dim" if self.partial_rotary_factor == 1 else "partial_rotary_factor"
            raise FieldError(self, culprit, "a value that rotates an even number of features")
        if self.num_experts and self.num_experts_per_tok > self.num_experts:
            raise FieldError(self, "num_experts_per_tok", f"at most {self.num_experts}")
        if self.num_experts and ACTIVATIONS[self.hidden_act] != "silu":
            raise FieldError(self, "hidden_act", "'silu' in a model with experts")
        if not self.has_mlp and (self.num_experts or self.post_norm_layers):
            raise FieldError(self, "has_mlp", "true in a model with experts or post_norm_layers")
        if self.has_mlp and self.residual_in_fp32:
            raise FieldError(self, "residual_in_fp32", "false in a model with MLPs")

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layer_types)

    @property
    def max_length(self) -> int | None:
        """The longest sequence that a table of learned positions allows. None if unlimited."""
        return self.max_position_embeddings if self.positions == "learned" else None

    @property
    def rotary_dim(self) -> int:
        """How many of a head's features are rotated."""
        return int(self.head_dim * self.partial_rotary_factor) if self.positions == "rotary" else 0

    @property
    def rotary(self) -> nn.Rotary | None:
        """The rotary embedding of attention layers, if they have one."""
        width = self.rotary_dim
        return _rotary(self.rope_theta, width, self.rope_scaling) if width else None

    def new_norm(self, width: int, **place: Any) -> nn.Module:
        """A norm of the model's kind. `place` is its `dtype` and `device`."""
        if self.norm == "layer":
            return nn.LayerNorm(width, self.norm_eps, **place)
        offset = 1.0 if self.norm == "zero_centered_rms" else 0.0
        return nn.RMSNorm(width, self.norm_eps, weight_offset=offset, **place)

    def _window(self, layer: int) -> int | None:
        return None if layer in self.global_layers else self.sliding_window

    def has_experts(self, layer: int) -> bool:
        sparse = (layer + 1) % self.decoder_sparse_step == 0 and layer not in self.mlp_only_layers
        return sparse and self.num_experts > 0


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """A BERT. The defaults are those of BERT-base."""

    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Annotated[int, integer(1, MAX_LAYERS)] = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: Annotated[str, one_of(*ACTIVATIONS)] = "gelu"
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Positive = 1e-12
    initializer_range: Annotated[float, _DEVIATION] = 0.02
    hidden_dropout_prob: Rate = 0.1
    attention_probs_dropout_prob: Rate = 0.1
    pad_token_id: TokenId = 0

    pooler: Flag = True
    """Whether there is a tanh layer over the first token."""

    classifier: Annotated[str | None, optional(one_of("sequence", "token"))] = None
    num_labels: Size = 2
    classifier_dropout: Annotated[float | None, optional(RATE)] = None

    def __post_init__(self) -> None:
        check_fields(self)
        check_multiple(self, "hidden_size", "num_attention_heads")
        _check_padding(self)
        if self.classifier == "sequence" and not self.pooler:
            raise FieldError(self, "pooler", "true: a sequence classifier reads the pooler")


Config = DecoderConfig | EncoderConfig


@functools.lru_cache(maxsize=1)  # A model's layers share one, and with it their tables.
def _rotary(theta: float, width: int, scaling: RopeScaling | None) -> nn.Rotary:
    if scaling is None:
        return nn.Rotary(theta, width)
    return nn.Rotary(theta, width, frequencies(scaling, theta, width), amplitude(scaling))


def _complete_options(config: DecoderConfig) -> dict[str, dict[str, Any]]:
    """With the defaults written out, a saved model does not change when they do."""
    known, complete = nn.registered_mixers(), {}
    for name in dict.fromkeys([*config.layer_types, *config.mixer_options]):
        if name not in known:
            raise FieldError(config, "mixer_options", f"keys among {', '.join(map(repr, known))}")
        kind, given = known[name].Options, config.mixer_options.get(name, {})
        constraints = constraints_of(cast(type, kind)) if kind else {}
        given = dataclasses.asdict(given) if kind and isinstance(given, kind) else given
        if not isinstance(given, Mapping) or not constraints.keys() >= given.keys():
            takes = f"a dict with keys among {', '.join(constraints)}" if kind else "no options"
            raise FieldError(config, "mixer_options", f"{takes} for {name!r}")
        if kind is None:
            continue
        values = {field.name: field.default for field in dataclasses.fields(kind)} | dict(given)
        for key, constraint in constraints.items():
            if not constraint.accepts(values[key]):
                wanted = f"{name}'s {key}, {brief(values[key])}, to be {constraint.expected}"
                raise FieldError(config, "mixer_options", wanted)
            values[key] = constraint.convert(values[key])
        kind(**values)  # for its own checks
        if name in config.layer_types:
            complete[name] = values
    return complete


def _check_padding(config: Config) -> None:
    if not -config.vocab_size <= (config.pad_token_id or 0) < config.vocab_size:
        raise FieldError(config, "pad_token_id", f"an id below {config.vocab_size}")


def fields_in_use(config: Config) -> dict[str, Any]:
    """The fields that have an effect: a model without experts has no use for their width."""
    unused: list[str] = []
    if isinstance(config, DecoderConfig):
        unused += _unused_prefixes(config)
    elif config.classifier is None:
        unused += ["num_labels"]
    values = dataclasses.asdict(config)
    return {name: value for name, value in values.items() if not name.startswith(tuple(unused))}


def _unused_prefixes(config: DecoderConfig) -> Iterator[str]:
    if GATED_DELTA not in config.layer_types:
        yield "linear_"
    if config.positions != "rotary":
        yield "partial_rotary_factor"
    if not config.rotary_dim:
        yield from ("rope_", "nope_layers")
    if config.sliding_window is None:
        yield "global_layers"
    # A user's mixer may read the settings of attention.
    if ATTENTION not in config.layer_types and set(config.layer_types) <= set(BUILT_IN_MIXERS):
        yield from ("num_attention_heads", "num_key_value_heads", "head_dim", "attention_", "qk")
        yield from ("scale_attn_", "rope_", "partial_rotary_factor", "nope_layers")
        yield from ("sliding_window", "global_layers")
    if not config.has_mlp or all(map(config.has_experts, range(config.num_hidden_layers))):
        yield "intermediate_size"
    if not config.num_experts:
        yield from ("num_experts_per_tok", "moe_", "has_shared_expert", "norm_topk_prob")
        yield from ("decoder_sparse_step", "mlp_only_layers")
    if not (config.num_experts and config.has_shared_expert):
        yield "shared_expert_"
