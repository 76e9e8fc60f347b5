"""Olmo Hybrid: Gated DeltaNet blocks among attention blocks that normalise their outputs."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

from ruda_np import nn
from ruda_np.backend import Shape
from ruda_np.common.fields import MAX_SIZE, POSITIVE
from ruda_np.common.json_files import JsonObject
from ruda_np.common.safetensors import TensorEntry
from ruda_np.models.configs import ATTENTION, GATED_DELTA, DecoderConfig
from ruda_np.models.hf.architectures.base import Refills, Table
from ruda_np.models.hf.architectures.first_values import NOT_NEGATIVE, refill_by, refill_steps
from ruda_np.models.hf.architectures.llama import RotaryDecoder
from ruda_np.models.hf.architectures.qwen3_5 import hybrid_layer_types
from ruda_np.models.hf.architectures.rotary import rope_section
from ruda_np.models.hf.parts import Part
from ruda_np.nn.mixers.decays import log_rates

# Our weights that are stored as three: those of the queries, the keys and the values.
_DIVIDED = {"in_proj_qkv": "proj", "conv1d": "conv1d"}
_FIRST_VALUES = {
    "linear_a_log_min": 0.0,
    "linear_a_log_max": 16.0,
    "linear_dt_min": 0.001,
    "linear_dt_max": 0.1,
    "linear_dt_init_floor": 1e-4,
}


class OlmoHybrid(RotaryDecoder):
    model_type = "olmo_hybrid"
    class_name = "OlmoHybridForCausalLM"
    defaults: ClassVar[Table] = {
        **RotaryDecoder.defaults,
        "vocab_size": 100352,
        "hidden_size": 3840,
        "intermediate_size": 11008,
        "num_attention_heads": 30,
        "num_key_value_heads": None,
        "max_position_embeddings": 65536,
        "attention_bias": False,
        "pad_token_id": 100277,
        "eos_token_id": 100257,
        "linear_num_key_heads": None,
        "linear_num_value_heads": None,
        "linear_key_head_dim": None,
        "linear_value_head_dim": None,
        "linear_conv_kernel_dim": 4,
        "linear_allow_neg_eigval": True,
    }
    traits: ClassVar[Table] = {
        **RotaryDecoder.traits,
        "qk_norm": True,
        "qk_norm_across_heads": True,
        "linear_norm_eps": 1e-5,
    }
    # It also sets the activation of the short convolution.
    supported: ClassVar[Table] = {**RotaryDecoder.supported, "hidden_act": ["silu", "swish"]}
    names = (
        (r"linear_attn\.in_proj_z", "linear_attn.g_proj"),
        (r"linear_attn\.in_proj_([ab])", r"linear_attn.\1_proj"),
        (r"linear_attn\.norm", "linear_attn.o_norm"),
        (r"linear_attn\.out_proj", "linear_attn.o_proj"),
    )
    other_spellings = (
        *RotaryDecoder.other_spellings,
        ("attention_layer_norm", "input_layernorm"),
        ("feedforward_layer_norm", "post_attention_layernorm"),
    )
    foreign_weights = r"^mtp\."

    def layer_types(self, settings: JsonObject, layers: int) -> list[str]:
        interval = {"full_attention_interval": min(4, layers)}
        kinds = hybrid_layer_types(settings.updated(interval), layers)
        if len(set(kinds)) < 2:
            raise settings.refusal("layer_types", f"both {ATTENTION!r} and {GATED_DELTA!r}")
        return kinds

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        def size(key: str, if_null: int) -> int:
            return if_null if settings[key] is None else settings.integer(key, 1, MAX_SIZE)

        derived, heads = super().derive(settings, tensors), settings["num_attention_heads"]
        key_heads = size("linear_num_key_heads", heads)
        key_width = size("linear_key_head_dim", 3 * settings["hidden_size"] // (4 * key_heads))
        if rope_section(settings).get("rope_theta", settings.get("rope_theta", ...)) is None:
            derived["partial_rotary_factor"] = 0.0
        kinds = derived["layer_types"]
        return {
            **derived,
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": size("linear_num_value_heads", heads),
            "linear_key_head_dim": key_width,
            "linear_value_head_dim": size("linear_value_head_dim", 2 * key_width),
            "post_norm_layers": [layer for layer, kind in enumerate(kinds) if kind == ATTENTION],
        }

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        written = {**super().write(config), "layer_types": config.layer_types}
        if not config.rotary_dim:
            written = {key: value for key, value in written.items() if "rope" not in key}
            written.pop("partial_rotary_factor", None)
            written["rope_parameters"] = {"rope_type": "default", "rope_theta": None}
        return written

    def refills(self, file: JsonObject, config: DecoderConfig) -> Refills:
        settings = file.over(_FIRST_VALUES)
        slowest = settings.value("linear_a_log_min", NOT_NEGATIVE)
        fastest = settings.value("linear_a_log_max", POSITIVE)
        return {
            "A_log": refill_by(functools.partial(log_rates, low=slowest, high=fastest)),
            "dt_bias": refill_steps(
                settings, "linear_dt_min", "linear_dt_max", "linear_dt_init_floor"
            ),
            "conv1d.weight": functools.partial(nn.init.normal_, std=config.initializer_range),
        }

    def parts(self, name: str, shape: Shape, config: DecoderConfig) -> Iterable[Part]:
        *path, module, last = name.split(".")
        if module not in _DIVIDED:
            return super().parts(name, shape, config)
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        return [
            Part(".".join([*path, f"{letter}_{_DIVIDED[module]}", last]), (rows, *shape[1:]))
            for letter, rows in zip("qkv", (keys, keys, shape[0] - 2 * keys), strict=True)
        ]

    def parts_among(
        self, tensors: Mapping[str, TensorEntry], name: str, shape: Shape, config: DecoderConfig
    ) -> Iterable[Part]:
        """transformers saves a convolution in thirds, whatever the widths of keys and values."""
        parts, third = list(self.parts(name, shape, config)), math.ceil(shape[0] / 3)
        first = tensors.get(parts[0].tensor)
        if not name.endswith(".conv1d.weight") or first is None or first.shape[:1] != (third,):
            return parts
        return [
            Part(part.tensor, (rows, *shape[1:]))
            for part, rows in zip(parts, (third, third, shape[0] - 2 * third), strict=True)
        ]
