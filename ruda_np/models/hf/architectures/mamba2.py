"""Mamba-2: blocks of a norm and a mixer, with no MLP and no positions."""

import functools
import math
from collections.abc import Collection
from typing import Any, ClassVar

from ruda_np import nn
from ruda_np.common.checks import FLAG, each
from ruda_np.common.fields import MAX_LAYERS, MAX_NUMBER, MAX_SIZE
from ruda_np.common.json_files import JsonObject
from ruda_np.models.configs import MAMBA2, DecoderConfig
from ruda_np.models.hf.architectures.base import Architecture, Refills, Table
from ruda_np.models.hf.architectures.first_values import NOT_NEGATIVE, refill_steps

# The mixer's options, each with its key and transformers' default.
_SIZES = {
    "head_dim": ("head_dim", 64),
    "state_size": ("state_size", 128),
    "expand": ("expand", 2),
    "num_groups": ("n_groups", 8),
    "conv_size": ("conv_kernel", 4),
}
_FLAGS = {"bias": ("use_bias", False), "conv_bias": ("use_conv_bias", True)}
_FIRST_VALUES = {
    "time_step_min": 0.001,
    "time_step_max": 0.1,
    "time_step_floor": 1e-4,
    "rescale_prenorm_residual": False,
}
_INFINITE = (math.inf, {"__float__": "Infinity"})  # as transformers 4 and 5 write it


class Mamba2(Architecture[DecoderConfig]):
    config_type = DecoderConfig
    model_type = "mamba2"
    class_name = "Mamba2ForCausalLM"
    defaults: ClassVar[Table] = {
        "vocab_size": 32768,
        "hidden_size": 4096,
        "num_hidden_layers": 64,
        "layer_norm_epsilon": 1e-5,
        "initializer_range": 0.1,
        "residual_in_fp32": True,
        "tie_word_embeddings": False,
        "pad_token_id": 1,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    fields: ClassVar[Table] = {"num_hidden_layers": [], "layer_norm_epsilon": ["norm_eps"]}
    traits: ClassVar[Table] = {"norm": "rms", "has_mlp": False, "train_padding_row": True}
    supported: ClassVar[Table] = {"hidden_act": ["silu", "swish"]}
    names = (
        (r"^model\.embed_tokens", "backbone.embeddings"),
        (r"^model\.norm", "backbone.norm_f"),
        (r"^model\.layers", "backbone.layers"),
        ("input_layernorm", "norm"),
    )
    other_spellings = (
        (r"^(embeddings?|layers|norm_f)\.", r"backbone.\1."),
        (r"^backbone\.embedding\.", "backbone.embeddings."),
    )

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        settings = settings.over(dict([*_SIZES.values(), *_FLAGS.values()], num_heads=128))
        sizes = {name: settings.integer(key, 1, MAX_SIZE) for name, (key, _) in _SIZES.items()}
        flags = {name: settings.value(key, FLAG) for name, (key, _) in _FLAGS.items()}
        width, heads = (settings.integer(key, 1, MAX_SIZE) for key in ("hidden_size", "num_heads"))
        if heads * sizes["head_dim"] != sizes["expand"] * width:
            raise settings.refusal("num_heads", "expand·hidden_size/head_dim")
        if heads % sizes["num_groups"]:
            raise settings.refusal("n_groups", f"a divisor of the {heads} heads")
        return {
            "layer_types": [MAMBA2] * settings.integer("num_hidden_layers", 1, MAX_LAYERS),
            "mixer_options": {MAMBA2: {**sizes, **flags, "dt_limit": _read_limit(settings)}},
        }

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        written = {**super().write(config), "num_hidden_layers": config.num_hidden_layers}
        if options := config.mixer_options.get(MAMBA2):
            written |= {key: options[name] for name, (key, _) in (_SIZES | _FLAGS).items()}
            written["num_heads"] = options["expand"] * config.hidden_size // options["head_dim"]
            if options["dt_limit"]:
                written["time_step_limit"] = options["dt_limit"]
        return written

    def refills(self, file: JsonObject, config: DecoderConfig) -> Refills:
        settings = file.over(_FIRST_VALUES)
        inputs = config.mixer_options[MAMBA2]["expand"] * config.hidden_size
        depth = config.num_hidden_layers if settings["rescale_prenorm_residual"] else 1
        bound = 1 / math.sqrt(inputs * depth)
        return {
            "dt_bias": refill_steps(settings, "time_step_min", "time_step_max", "time_step_floor"),
            "out_proj.weight": functools.partial(nn.init.uniform_, a=-bound, b=bound),
        }


def _read_limit(settings: JsonObject) -> tuple[float, float] | None:
    limit = settings.get("time_step_limit", [0, math.inf])
    if isinstance(limit, list):
        limit = [MAX_NUMBER if bound in _INFINITE else bound for bound in limit]
    if not (each(NOT_NEGATIVE).accepts(limit) and len(limit) == 2 and limit[0] <= limit[1] > 0):
        raise settings.refusal("time_step_limit", "[low, high] with 0 ≤ low ≤ high and high > 0")
    return None if limit == [0, MAX_NUMBER] else (limit[0], limit[1])
