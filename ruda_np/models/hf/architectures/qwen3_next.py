"""Qwen3-Next: Qwen3.5's layers with experts, and the Gated DeltaNet's projections stored joined."""

import itertools
from collections.abc import Iterable
from typing import ClassVar

from ruda_np.backend import Shape
from ruda_np.models.configs import DecoderConfig
from ruda_np.models.hf.architectures.base import Table
from ruda_np.models.hf.architectures.qwen3_5 import Qwen35
from ruda_np.models.hf.architectures.qwen_moe import WithExperts
from ruda_np.models.hf.parts import Part

# The stored matrix that holds each of ours, and which of a key head's segments are ours.
_JOINED = {
    "in_proj_qkv": ("in_proj_qkvz", [0, 1, 2]),
    "in_proj_z": ("in_proj_qkvz", [3]),
    "in_proj_b": ("in_proj_ba", [0]),
    "in_proj_a": ("in_proj_ba", [1]),
}


class Qwen3Next(WithExperts, Qwen35):
    model_type = "qwen3_next"
    class_name = "Qwen3NextForCausalLM"
    defaults: ClassVar[Table] = {
        **Qwen35.defaults,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }

    def parts(self, name: str, shape: Shape, config: DecoderConfig) -> Iterable[Part]:
        *path, module, last = name.split(".")
        if module not in _JOINED:
            return super().parts(name, shape, config)

        joined, ours = _JOINED[module]
        heads, key = config.linear_num_key_heads, config.linear_key_head_dim
        group = config.linear_num_value_heads // heads
        value = group * config.linear_value_head_dim
        segments = [key, key, value, value] if joined == "in_proj_qkvz" else [group, group]
        spans = list(itertools.pairwise(itertools.accumulate(segments, initial=0)))
        tensor, stored = ".".join([*path, joined, last]), (heads * sum(segments), shape[1])
        return [Part(tensor, stored, groups=heads, span=spans[segment]) for segment in ours]
