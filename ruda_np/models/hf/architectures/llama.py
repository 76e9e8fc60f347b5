"""Llama-style decoders: Llama and SmolLM2, Mistral, Qwen2, Qwen3, SmolLM3."""

from collections.abc import Collection
from typing import Any, ClassVar

from ruda_np.common.checks import each, integer
from ruda_np.common.fields import MAX_LAYERS, MAX_SIZE
from ruda_np.common.json_files import JsonObject
from ruda_np.models.configs import ATTENTION, DecoderConfig
from ruda_np.models.hf.architectures.base import Architecture, Renamings, Table
from ruda_np.models.hf.architectures.rotary import read_rotary, write_rotary

_SLIDING = "sliding_attention"
_SHARED_DEFAULTS: Table = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


class RotaryDecoder(Architecture[DecoderConfig]):
    """What these architectures and the later Qwens share. Their weights have our names."""

    config_type = DecoderConfig
    defaults = _SHARED_DEFAULTS
    fields: ClassVar[Table] = {
        "num_hidden_layers": [],
        "rms_norm_eps": ["norm_eps"],
        "attention_bias": ["qkv_bias", "attention_output_bias"],
    }
    traits: ClassVar[Table] = {"norm": "rms", "qk_norm": False, "attention_gate": False}
    supported: ClassVar[Table] = {"rope_interleaved": [False]}
    other_spellings: ClassVar[Renamings] = (
        (r"^model\.language_model\.", "model."),
        (r"^(embed_tokens|layers|norm)\.", r"model.\1."),
    )
    partial_rotary_factor: ClassVar[float | None] = None
    rope_theta: ClassVar[float] = 10000.0

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        layers = settings.integer("num_hidden_layers", 1, MAX_LAYERS)
        heads = settings.integer("num_attention_heads", 1, MAX_SIZE)
        listed = settings.get("layer_types")
        if listed is not None and not (isinstance(listed, list) and len(listed) == layers):
            raise settings.refusal("layer_types", f"one type for each of the {layers} layers")
        if_null = {
            "num_key_value_heads": heads,
            "head_dim": settings.integer("hidden_size", 1, MAX_SIZE) // heads,
            "attention_dropout": 0.0,
        }
        return {
            **{key: value for key, value in if_null.items() if settings[key] is None},
            # Loading reads a config twice, and once with the weights.
            **read_rotary(
                settings, self.rope_theta, self.partial_rotary_factor, warn=tensors is not None
            ),
            "layer_types": self.layer_types(settings, layers),
        }

    def layer_types(self, settings: JsonObject, layers: int) -> list[str]:
        settings.require("layer_types", None, [ATTENTION] * layers)
        return [ATTENTION] * layers

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        layers = {"num_hidden_layers": config.num_hidden_layers}
        return {**super().write(config), **layers, **write_rotary(config)}


class Llama(RotaryDecoder):
    model_type = "llama"
    class_name = "LlamaForCausalLM"
    defaults: ClassVar[Table] = {
        **_SHARED_DEFAULTS,
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "num_key_value_heads": None,
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "mlp_bias": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    supported: ClassVar[Table] = {**RotaryDecoder.supported, "sliding_window": [None]}

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        derived = super().derive(settings, tensors)
        if settings["hidden_size"] % settings["num_attention_heads"]:
            raise settings.refusal("hidden_size", "a multiple of num_attention_heads")
        return derived


class WindowedDecoder(RotaryDecoder):
    """One whose attention may have a sliding window, in the layers that `layer_types` says."""

    def window(self, settings: JsonObject) -> Any:
        """The value of `sliding_window` that is in force."""
        return settings.get("sliding_window", 4096) if settings.get("use_sliding_window") else None

    def windowed(self, settings: JsonObject, layers: int) -> list[bool]:
        """Which layers have the window, if there is one and `layer_types` is not given."""
        return [True] * layers

    def layer_types(self, settings: JsonObject, layers: int) -> list[str]:
        return [ATTENTION] * layers

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        derived = super().derive(settings, tensors)
        window, listed = self.window(settings), settings.get("layer_types")
        kinds = [ATTENTION] if window is None else [ATTENTION, _SLIDING]
        if listed is not None and not all(kind in kinds for kind in listed):
            reason = ", as no window is in use" if window is None else ""
            raise settings.refusal("layer_types", f"only {' and '.join(map(repr, kinds))}{reason}")
        if window is None:
            return derived
        if listed is None:
            windowed = self.windowed(settings, settings["num_hidden_layers"])
        else:
            windowed = [kind == _SLIDING for kind in listed]
        others = [layer for layer, has_window in enumerate(windowed) if not has_window]
        return derived | (
            {"sliding_window": window, "global_layers": others} if any(windowed) else {}
        )

    def write_window(self, config: DecoderConfig) -> dict[str, Any]:
        if config.sliding_window is None:
            return {}
        layers = range(config.num_hidden_layers)
        return {
            "use_sliding_window": True,
            "sliding_window": config.sliding_window,
            "layer_types": [_SLIDING if config._window(layer) else ATTENTION for layer in layers],
        }

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        return {**super().write(config), **self.write_window(config)}


class Mistral(WindowedDecoder):
    model_type = "mistral"
    class_name = "MistralForCausalLM"
    defaults: ClassVar[Table] = {
        **_SHARED_DEFAULTS,
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }

    def window(self, settings: JsonObject) -> Any:
        return settings.get("sliding_window", 4096)

    def write_window(self, config: DecoderConfig) -> dict[str, Any]:
        # With layer_types, transformers would take the model for a Ministral.
        return {"sliding_window": config.sliding_window}


class Qwen2(WindowedDecoder):
    model_type = "qwen2"
    class_name = "Qwen2ForCausalLM"
    traits: ClassVar[Table] = {**RotaryDecoder.traits, "qkv_bias": True}

    def windowed(self, settings: JsonObject, layers: int) -> list[bool]:
        first = settings.over({"max_window_layers": 28}).integer("max_window_layers", 0, MAX_SIZE)
        return [layer >= first for layer in range(layers)]


class Qwen3(Qwen2):
    model_type = "qwen3"
    class_name = "Qwen3ForCausalLM"
    defaults: ClassVar[Table] = {**_SHARED_DEFAULTS, "head_dim": 128, "attention_bias": False}
    traits: ClassVar[Table] = {**RotaryDecoder.traits, "qk_norm": True}


class SmolLM3(WindowedDecoder):
    """Some layers have no rotary embedding. Its key `no_rope_layers` holds 0 for those."""

    model_type = "smollm3"
    class_name = "SmolLM3ForCausalLM"
    defaults: ClassVar[Table] = {
        **Llama.defaults,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "pad_token_id": 128004,
        "bos_token_id": 128000,
        "eos_token_id": 128001,
    }
    rope_theta = 2000000.0

    def window(self, settings: JsonObject) -> Any:
        in_use = settings.get("use_sliding_window") or settings.get("layer_types")
        return settings.get("sliding_window") if in_use else None

    def windowed(self, settings: JsonObject, layers: int) -> list[bool]:
        return self._without_rotary(settings, layers)

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        derived = super().derive(settings, tensors)
        without = self._without_rotary(settings, settings["num_hidden_layers"])
        return {**derived, "nope_layers": [layer for layer, nope in enumerate(without) if nope]}

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        flags = [int(n not in config.nope_layers) for n in range(config.num_hidden_layers)]
        return {**super().write(config), "no_rope_layers": flags}

    def _without_rotary(self, settings: JsonObject, layers: int) -> list[bool]:
        if (flags := settings.get("no_rope_layers")) is None:
            key = "no_rope_layer_interval"
            interval = settings.over({key: 4}).integer(key, 1, MAX_SIZE)
            return [number % interval == 0 for number in range(1, layers + 1)]
        if not (each(integer(0, 1)).accepts(flags) and len(flags) >= layers):
            raise settings.refusal("no_rope_layers", f"1 or 0 for each of the {layers} layers")
        return [not flag for flag in flags[:layers]]
