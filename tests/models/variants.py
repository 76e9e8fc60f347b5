"""Tiny models whose blocks or attention differ from the usual ones, by their model_type."""

from dataclasses import replace

import ruda_np as rn
from ruda_np import models
from tests.models.support import LLAMA, tiny

_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 5}
VARIANTS = {
    "mistral": replace(LLAMA, sliding_window=3),
    "smollm3": replace(LLAMA, nope_layers=(0,), sliding_window=3, global_layers=(1,)),
    "qwen3_moe": replace(LLAMA, qk_norm=True, has_shared_expert=False, **_EXPERTS),
    "olmo_hybrid": replace(
        LLAMA,
        layer_types=("linear_attention", "full_attention"),
        post_norm_layers=(1,),
        qk_norm=True,
        qk_norm_across_heads=True,
        linear_allow_neg_eigval=True,
        linear_norm_eps=1e-5,
    ),
    "mamba2": replace(
        LLAMA,
        layer_types=("mamba2",) * 2,
        mixer_options={"mamba2": {"head_dim": 4, "state_size": 5, "num_groups": 2}},
        has_mlp=False,
        residual_in_fp32=True,
        train_padding_row=True,
    ),
}


def any_tiny(kind, dtype="float64", **changes):
    """`tiny`, for these kinds too."""
    if kind not in VARIANTS:
        return tiny(kind, dtype, **changes)
    rn.manual_seed(0)
    return models.Decoder(replace(VARIANTS[kind], **changes), dtype=dtype).eval()
