"""Qwen3 and Qwen3.5 with mixtures of experts."""

from collections.abc import Collection, Iterable
from typing import Any, ClassVar

from ruda_np.backend import Shape
from ruda_np.common.fields import MAX_SIZE
from ruda_np.common.json_files import JsonObject
from ruda_np.models.configs import DecoderConfig
from ruda_np.models.hf.architectures.base import Table
from ruda_np.models.hf.architectures.llama import Qwen3, RotaryDecoder, WindowedDecoder
from ruda_np.models.hf.architectures.qwen3_5 import Qwen35
from ruda_np.models.hf.parts import Part

_PER_EXPERT = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}


class WithExperts(RotaryDecoder):
    """Experts are written one by one. Stacked ones have our names, and so are read as well."""

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        # With the routers' logits, transformers adds a load-balancing term to the loss.
        settings.require("output_router_logits", False)
        if_null = {"mlp_only_layers": ()} if settings.get("mlp_only_layers") is None else {}
        return {**super().derive(settings, tensors), **if_null}

    def parts(self, name: str, shape: Shape, config: DecoderConfig) -> Iterable[Part]:
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts"):
            return super().parts(name, shape, config)
        matrices = _PER_EXPERT[last]
        stored = (shape[1] // len(matrices), shape[2])
        return (
            Part(f"{module}.{expert}.{matrix}.weight", stored)
            for expert in range(config.num_experts)
            for matrix in matrices
        )


class Qwen3Moe(WithExperts, WindowedDecoder):
    model_type = "qwen3_moe"
    class_name = "Qwen3MoeForCausalLM"
    defaults: ClassVar[Table] = {
        **Qwen3.defaults,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    traits: ClassVar[Table] = {**Qwen3.traits, "has_shared_expert": False}

    def read(self, file: JsonObject, tensors: Collection[str] | None = None) -> DecoderConfig:
        if "num_local_experts" in file:  # the key that transformers 5 writes
            file = file.updated({"num_experts": file.integer("num_local_experts", 0, MAX_SIZE)})
        config = super().read(file, tensors)
        if config.global_layers or config.sliding_window != self.window(file):
            raise file.refusal("layer_types", "the window in all layers, where one is in use")
        return config

    def write_window(self, config: DecoderConfig) -> dict[str, Any]:
        window = config.sliding_window
        return {"use_sliding_window": window is not None, "sliding_window": window}


class Qwen35Moe(WithExperts, Qwen35):
    """Every layer has experts, and their weights are always renormalised."""

    model_type = "qwen3_5_moe_text"
    class_name = "Qwen3_5MoeForCausalLM"
    defaults: ClassVar[Table] = {
        **{key: value for key, value in Qwen35.defaults.items() if key != "intermediate_size"},
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def derive(self, settings: JsonObject, tensors: Collection[str] | None) -> dict[str, Any]:
        settings.integer("num_experts", 1, MAX_SIZE)
        return super().derive(settings, tensors)
