"""Students for distillation: a teacher with attention layers turned into Gated DeltaNet layers."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import cast

import numpy as np

from ruda_np.autograd import FlatSource
from ruda_np.backend import DTypeLike, HostArray
from ruda_np.common.exact_math import expm1, log
from ruda_np.models.configs import ATTENTION, GATED_DELTA, DecoderConfig
from ruda_np.models.decoder import Decoder
from ruda_np.models.hf.weights import TOKEN_TABLE, MergedWeights, true_config
from ruda_np.ops import checks as check

# Heads start with memories from 2 to 256 tokens long.
_DECAY_RATES = (1 / 2, 1 / 256)


def spread_layers(config: DecoderConfig, share: float = 0.25) -> list[int]:
    """That share of the attention layers, at least one, evenly spaced."""
    if not isinstance(config, DecoderConfig):
        raise ValueError(
            f"spread_layers: config has type {type(config).__name__}, expected a DecoderConfig, "
            "such as teacher.config"
        )
    if check.positive("spread_layers", "share", share) > 1:
        raise ValueError(f"spread_layers: share is {share}, expected above 0 and at most 1")
    candidates = _attention_layers(config)
    count = max(round(share * len(candidates)), 1)
    return [candidates[int((n + 0.5) * len(candidates) / count)] for n in range(count)]


def build_student(
    teacher: Decoder, layers: Iterable[int], *, dtype: DTypeLike | None = None
) -> Decoder:
    """A trainable copy of the teacher, with Gated DeltaNet in place of these attention layers.

    A new layer takes the attention's query, key, value and output matrices, without their biases.
    Its convolution starts as the identity and its output gate shut, so that it adds no noise to
    the residual stream. Build the student before sharding the teacher.
    """
    if not isinstance(teacher, Decoder):
        raise ValueError(f"the teacher has type {type(teacher).__name__}, expected a Decoder")
    if any(parameter.placement for parameter in teacher.parameters()):
        raise ValueError("the teacher is sharded; build the student first, then shard both")
    config = _student_config(cast(DecoderConfig, true_config(teacher)), list(layers))
    weights = MergedWeights(teacher)
    table = weights.parameters[TOKEN_TABLE]
    student = Decoder(config, dtype=table.dtype if dtype is None else dtype, device=table.device)
    student.tokenizer = teacher.tokenizer
    if teacher._origin:
        student._origin = dataclasses.replace(teacher._origin, name=None)

    sources = {name: _snapshot(weights, name) for name in weights.parameters}
    for layer in range(config.num_hidden_layers):
        if config.layer_types[layer] != teacher.config.layer_types[layer]:
            sources |= _delta_sources(config, f"model.layers.{layer}", sources, weights)
    for name, parameter in student.named_parameters():
        if name in sources:
            parameter._defer(sources[name])
    return student


def _attention_layers(config: DecoderConfig) -> list[int]:
    layers = [layer for layer, kind in enumerate(config.layer_types) if kind == ATTENTION]
    if not layers:
        raise ValueError("the teacher has no attention layer to replace")
    return layers


def _student_config(config: DecoderConfig, layers: list[int]) -> DecoderConfig:
    candidates = _attention_layers(config)
    if not layers or not all(layer in candidates for layer in layers):
        raise ValueError(
            f"layers is {layers}, expected some of the teacher's attention layers, {candidates}"
        )
    kinds = [GATED_DELTA if n in layers else kind for n, kind in enumerate(config.layer_types)]
    if GATED_DELTA not in config.layer_types:
        config = dataclasses.replace(
            config,
            linear_num_key_heads=config.num_attention_heads,
            linear_num_value_heads=config.num_attention_heads,
            linear_key_head_dim=config.head_dim,
            linear_value_head_dim=config.head_dim,
        )
    return dataclasses.replace(config, layer_types=tuple(kinds))


def _snapshot(weights: MergedWeights, name: str) -> FlatSource:
    """A reader of the weight as it is now, whatever becomes of the teacher."""
    parameter = weights.parameters[name]
    if parameter.is_deferred and not weights.is_adapted(name):
        return parameter._flat_source()
    values = weights.read(name)
    return _sliced(lambda: values)


def _sliced(make: Callable[[], HostArray]) -> FlatSource:
    return lambda start, stop: make().reshape(-1)[start:stop].copy()


def _delta_sources(
    config: DecoderConfig, block: str, sources: dict[str, FlatSource], weights: MergedWeights
) -> dict[str, FlatSource]:
    """The starting values of a Gated DeltaNet layer, from the attention that it replaces."""
    names = {letter: f"{block}.self_attn.{letter}_proj.weight" for letter in "qkvo"}
    stored = {letter: (sources[n], weights.parameters[n].shape) for letter, n in names.items()}
    rows, heads = _matching_rows(config), config.linear_num_value_heads

    def matrix(letter: str) -> HostArray:
        source, shape = stored[letter]
        values = source(0, shape[0] * shape[1]).reshape(shape)
        return values if config.weight_layout == "out_in" else values.T

    def zeros(start: int, stop: int) -> HostArray:
        return np.zeros(stop - start)

    channels, taps = sum(len(rows[letter]) for letter in "qkv"), config.linear_conv_kernel_dim
    values = {
        "in_proj_qkv.weight": _sliced(lambda: np.vstack([matrix(x)[rows[x]] for x in "qkv"])),
        "out_proj.weight": _sliced(lambda: matrix("o")[:, rows["o"]]),
        "conv1d.weight": _sliced(lambda: np.tile(np.eye(taps)[-1], channels)),
        "A_log": _sliced(lambda: np.linspace(log(_DECAY_RATES[0]), log(_DECAY_RATES[1]), heads)),
        # softplus gives 1 here, which leaves the rates as they are.
        "dt_bias": _sliced(lambda: np.full(heads, log(expm1(1)))),
        **{f"in_proj_{letter}.weight": zeros for letter in "zba"},
    }
    return {f"{block}.linear_attn.{name}": source for name, source in values.items()}


def _matching_rows(config: DecoderConfig) -> dict[str, HostArray]:
    """For each feature of the new layer, the attention's: rows of q, k and v, and columns of o.

    Shared key and value heads are repeated. A teacher that has Gated DeltaNet layers already
    dictates their sizes, and then the attention's features are cut short or taken again.
    """
    width, heads = config.head_dim, config.num_attention_heads
    group = heads // config.num_key_value_heads
    values = config.linear_num_value_heads * config.linear_value_head_dim
    outputs = np.arange(values) % (heads * width)
    # Each key head follows the attention head that its first value comes from.
    head = outputs[:: values // config.linear_num_key_heads, None] // width
    feature = np.arange(config.linear_key_head_dim) % width
    return {
        "q": (head * width * (2 if config.attention_gate else 1) + feature).reshape(-1),
        "k": (head // group * width + feature).reshape(-1),
        "v": outputs // width // group * width + outputs % width,
        "o": outputs,
    }
