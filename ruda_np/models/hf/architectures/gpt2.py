"""GPT-2: learned positions, LayerNorm, and matrices stored [in, out], with q, k and v joined."""

import functools
import math
import re
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

from ruda_np import nn
from ruda_np.backend import Shape
from ruda_np.common.fields import MAX_LAYERS, MAX_SIZE
from ruda_np.common.json_files import JsonObject
from ruda_np.models.configs import ATTENTION, DecoderConfig
from ruda_np.models.hf.architectures.base import Architecture, Refills, Table
from ruda_np.models.hf.parts import Part

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class Gpt2(Architecture[DecoderConfig]):
    config_type = DecoderConfig
    model_type = "gpt2"
    class_name = "GPT2LMHeadModel"
    defaults: ClassVar[Table] = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "initializer_range": 0.02,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
        "pad_token_id": None,
        "bos_token_id": 50256,
        "eos_token_id": 50256,
    }
    fields: ClassVar[Table] = {
        "n_positions": ["max_position_embeddings"],
        "n_embd": ["hidden_size"],
        "n_layer": [],
        "n_head": ["num_attention_heads", "num_key_value_heads"],
        "n_inner": ["intermediate_size"],
        "activation_function": ["hidden_act"],
        "resid_pdrop": ["residual_dropout"],
        "embd_pdrop": ["embedding_dropout"],
        "attn_pdrop": ["attention_dropout"],
        "layer_norm_epsilon": ["norm_eps"],
    }
    traits: ClassVar[Table] = {
        "positions": "learned",
        "norm": "layer",
        "weight_layout": "in_out",
        "qkv_bias": True,
        "attention_output_bias": True,
        "qk_norm": False,
        "attention_gate": False,
        "gated_mlp": False,
        "mlp_bias": True,
    }
    names = (
        (r"^model\.embed_tokens", "transformer.wte"),
        (r"^model\.embed_positions", "transformer.wpe"),
        (r"^model\.norm", "transformer.ln_f"),
        (r"^model\.layers", "transformer.h"),
        ("input_layernorm", "ln_1"),
        ("post_attention_layernorm", "ln_2"),
        (r"self_attn\.[qkv]_proj", "attn.c_attn"),
        (r"self_attn\.o_proj", "attn.c_proj"),
        ("up_proj", "c_fc"),
        ("down_proj", "c_proj"),
    )
    other_spellings = ((r"^(wte|wpe|ln_f|h)\.", r"transformer.\1."),)
    derived_buffers = r"\.attn\.(masked_)?bias$"

    def read(self, file: JsonObject, tensors: Collection[str] | None = None) -> DecoderConfig:
        aliased = {key: file[alias] for alias, key in _ALIASES.items() if alias in file}
        return super().read(file.updated(aliased), tensors)

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        width, heads = (settings.integer(key, 1, MAX_SIZE) for key in ("n_embd", "n_head"))
        if width % heads:
            raise settings.refusal("n_embd", f"a multiple of n_head, {heads}")
        return {
            "layer_types": [ATTENTION] * settings.integer("n_layer", 1, MAX_LAYERS),
            "head_dim": width // heads,
            "intermediate_size": 4 * width if settings["n_inner"] is None else settings["n_inner"],
        }

    def write(self, config: DecoderConfig) -> dict[str, Any]:
        return {**super().write(config), "n_layer": config.num_hidden_layers}

    def refills(self, file: JsonObject, config: DecoderConfig) -> Refills:
        """The two matrices of each layer that add to the residual stream start smaller."""
        std = config.initializer_range / math.sqrt(2 * config.num_hidden_layers)
        scaled = functools.partial(nn.init.normal_, std=std)
        return {"o_proj.weight": scaled, "down_proj.weight": scaled}

    def parts(self, name: str, shape: Shape, config: DecoderConfig) -> Iterable[Part]:
        match = re.search(r"\.([qkv])_proj\.", name)
        if not match:
            return super().parts(name, shape, config)
        *rows, width = shape
        start = "qkv".index(match[1]) * width
        tensor = self.stored_name(name, config)
        return [Part(tensor, (*rows, 3 * width), axis=len(rows), span=(start, start + width))]
