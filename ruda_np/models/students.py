"""Students for distillation: a teacher with some attention layers turned into other mixers."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np

from ruda_np import nn
from ruda_np.autograd import FlatSource
from ruda_np.backend import DTypeLike, HostArray
from ruda_np.common.checks import brief, one_of
from ruda_np.models.configs import ATTENTION, GATED_DELTA, DecoderConfig
from ruda_np.models.decoder import Decoder
from ruda_np.models.hf.weights import TOKEN_TABLE, MergedWeights, true_config
from ruda_np.models.parallelize import is_divided
from ruda_np.models.weight_transfer import AttentionWeights, start_of, with_attention_sizes
from ruda_np.ops import checks as check


def spread_layers(config: DecoderConfig, share: float = 0.25) -> list[int]:
    """That share of the attention layers, at least one, evenly spaced."""
    if not isinstance(config, DecoderConfig):
        raise ValueError(
            f"spread_layers: config has type {type(config).__name__}, expected a DecoderConfig, "
            "such as teacher.config"
        )
    candidates = attention_layers(config)
    count = layer_count("spread_layers", share, len(candidates))
    return [candidates[int((n + 0.5) * len(candidates) / count)] for n in range(count)]


def least_damaging_layers(damage: Mapping[int, float], share: float = 0.25) -> list[int]:
    """That share of the layers of `training.layer_damage`, at least one, in the model's order."""
    if not isinstance(damage, Mapping) or not damage:
        raise ValueError(
            f"least_damaging_layers: damage is {brief(damage)}, expected a number for each layer, "
            "as from training.layer_damage"
        )
    ranked = sorted(damage, key=lambda n: math.inf if math.isnan(damage[n]) else damage[n])
    return sorted(ranked[: layer_count("least_damaging_layers", share, len(damage))])


def build_student(
    teacher: Decoder,
    layers: Iterable[int],
    *,
    mixer: str = GATED_DELTA,
    options: Mapping[str, Any] | None = None,
    dtype: DTypeLike | None = None,
) -> Decoder:
    """A trainable copy of the teacher, with a registered mixer in place of these attention layers.

    A built-in mixer gets the attention's heads, unless the teacher has such layers already, and its
    query, key, value and output matrices, without their biases. Its output starts at zero. Any
    other mixer keeps its own first values, but for weights with the name and the shape of the
    attention's. `options` are the mixer's `Options`. Build the student before sharding the teacher.
    """
    config, layers = _config_of(teacher), list(layers)
    student = _copy(teacher, _student_config(config, layers, mixer, options), dtype)
    weights = MergedWeights(teacher)
    for layer in layers:
        new = student.blocks[layer].mixer
        start = start_of(new, _attention_weights(config, weights, layer))
        for name, parameter in new.named_parameters():
            if name in start:
                parameter._defer(_source(start[name]))
    return student


def frozen_copy(teacher: Decoder) -> Decoder:
    """One that can be sharded in the teacher's stead. Weights not yet read stay in their files."""
    return _copy(teacher, _config_of(teacher), None).requires_grad_(False)


def attention_layers(config: DecoderConfig) -> list[int]:
    layers = [layer for layer, kind in enumerate(config.layer_types) if kind == ATTENTION]
    if not layers:
        raise ValueError("the teacher has no attention layer to replace")
    return layers


def replaced_layers(student: Decoder, teacher: Decoder) -> list[int]:
    kinds = zip(student.config.layer_types, teacher.config.layer_types, strict=True)
    return [layer for layer, (kind, teachers) in enumerate(kinds) if kind != teachers]


def layer_count(caller: str, share: float, candidates: int) -> int:
    if check.positive(caller, "share", share) > 1:
        raise ValueError(f"{caller}: share is {share}, expected above 0 and at most 1")
    return max(round(share * candidates), 1)


def check_student_mixer(caller: str | None, label: str, mixer: object) -> None:
    one_of(*(name for name in nn.registered_mixers() if name != ATTENTION))(caller, label, mixer)


def _config_of(teacher: Decoder) -> DecoderConfig:
    if not isinstance(teacher, Decoder):
        raise ValueError(f"the teacher has type {type(teacher).__name__}, expected a Decoder")
    if is_divided(teacher):
        raise ValueError("the teacher is sharded; build the student first, then shard both")
    return cast(DecoderConfig, true_config(teacher))


def _student_config(
    config: DecoderConfig, layers: list[int], mixer: str, options: Mapping[str, Any] | None
) -> DecoderConfig:
    candidates = attention_layers(config)
    if not layers or not all(layer in candidates for layer in layers):
        raise ValueError(
            f"layers is {layers}, expected some of the teacher's attention layers, {candidates}"
        )
    check_student_mixer("build_student", "mixer", mixer)
    is_new = mixer not in config.layer_types
    if options and not (is_new and isinstance(options, Mapping)):
        raise ValueError(
            f"build_student: options is {brief(options)}, expected a dict, and none for a mixer "
            "that the teacher has already, whose layers share theirs"
        )
    changes = with_attention_sizes(config, mixer) if is_new else {}
    if options:
        known = changes.get("mixer_options", config.mixer_options)
        changes["mixer_options"] = {**known, mixer: {**known.get(mixer, {}), **options}}
    kinds = [mixer if n in layers else kind for n, kind in enumerate(config.layer_types)]
    return dataclasses.replace(config, layer_types=tuple(kinds), **changes)


def _copy(teacher: Decoder, config: DecoderConfig, dtype: DTypeLike | None) -> Decoder:
    """A model of that config, with each of the teacher's weights that fits it."""
    weights = MergedWeights(teacher)
    table, shapes = weights.parameters[TOKEN_TABLE], weights.shapes()
    model = Decoder(config, dtype=table.dtype if dtype is None else dtype, device=table.device)
    model.tokenizer = teacher.tokenizer
    if teacher._origin:
        model._origin = dataclasses.replace(teacher._origin, name=None)
    for name, parameter in model.named_parameters():
        if shapes.get(name) == parameter.shape:
            parameter._defer(_snapshot(weights, name))
    return model


def _attention_weights(
    config: DecoderConfig, weights: MergedWeights, layer: int
) -> AttentionWeights:
    names = {x: f"model.layers.{layer}.self_attn.{x}_proj.weight" for x in "qkvo"}
    stored = {x: (_snapshot(weights, n), weights.parameters[n].shape) for x, n in names.items()}

    def read(letter: str) -> HostArray:
        source, shape = stored[letter]
        values = source(0, shape[0] * shape[1]).reshape(shape)
        return values if config.weight_layout == "out_in" else values.T

    return AttentionWeights(config, read)


def _snapshot(weights: MergedWeights, name: str) -> FlatSource:
    """A reader of the weight as it is now, whatever becomes of the teacher."""
    parameter = weights.parameters[name]
    if parameter.is_deferred and not weights.is_adapted(name):
        return parameter._flat_source()
    values = weights.read(name)
    return _source(lambda: values)


def _source(values: Callable[[], HostArray] | float) -> FlatSource:
    if callable(values):
        return lambda start, stop: values().reshape(-1)[start:stop].copy()
    return lambda start, stop: np.full(stop - start, values)
