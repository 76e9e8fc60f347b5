"""Qwen3.5: Gated DeltaNet layers among gated attention layers."""

import functools
from typing import Any, ClassVar

from ruda_np import nn
from ruda_np.common.fields import MAX_SIZE
from ruda_np.common.json_files import JsonObject
from ruda_np.models.configs import ATTENTION, GATED_DELTA, DecoderConfig
from ruda_np.models.hf.architectures.base import Refills, Table
from ruda_np.models.hf.architectures.first_values import refill_by
from ruda_np.models.hf.architectures.llama import RotaryDecoder
from ruda_np.nn.mixers.decays import log_rates


class Qwen35(RotaryDecoder):
    model_type = "qwen3_5_text"
    class_name = "Qwen3_5ForCausalLM"
    defaults: ClassVar[Table] = {
        **RotaryDecoder.defaults,
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attention_bias": False,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    traits: ClassVar[Table] = {"norm": "zero_centered_rms", "qk_norm": True, "attention_gate": True}
    supported: ClassVar[Table] = {
        **RotaryDecoder.supported,
        # It also sets the activation of the short convolution.
        "hidden_act": ["silu", "swish"],
        "attn_output_gate": [True],
        "output_gate_type": ["silu", "swish"],
        "use_sliding_window": [False],
    }
    foreign_weights = r"^(mtp|model\.visual)\."
    partial_rotary_factor = 0.25

    def layer_types(self, settings: JsonObject, layers: int) -> list[str]:
        return hybrid_layer_types(settings, layers)

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        stated = {
            "layer_types": config.layer_types,
            "partial_rotary_factor": config.partial_rotary_factor,
        }
        return {**super().write(config), **stated}

    def refills(self, file: JsonObject, config: DecoderConfig) -> Refills:
        return {
            "A_log": refill_by(functools.partial(log_rates, low=0.01, high=16)),
            "dt_bias": nn.init.ones_,
            "conv1d.weight": functools.partial(nn.init.normal_, std=config.initializer_range),
        }


def hybrid_layer_types(settings: JsonObject, layers: int) -> list[str]:
    if settings.get("layer_types") is not None:
        if not all(kind in (ATTENTION, GATED_DELTA) for kind in settings["layer_types"]):
            raise settings.refusal("layer_types", f"only {ATTENTION!r} and {GATED_DELTA!r}")
        return settings["layer_types"]
    key = "full_attention_interval"
    interval = settings.over({key: 4}).integer(key, 1, MAX_SIZE)
    return [GATED_DELTA if number % interval else ATTENTION for number in range(1, layers + 1)]


def text_part(multimodal: JsonObject) -> JsonObject:
    """The language model's settings in a multimodal config. Either level can tie the head."""
    for key in ("quantization_config", "transformers_weights"):
        multimodal.require(key, None)
    model_type = f"{multimodal['model_type']}_text"
    text = multimodal.section("text_config").over({"model_type": model_type})
    text.require("model_type", model_type)
    tie = "tie_word_embeddings"
    return text.updated({tie: multimodal[tie]}) if multimodal.get(tie) else text
