"""The models and inputs that are both timed and tested at full size."""

import dataclasses

import ruda_np as rn
from bench.gpu.arrays import normal, uniform
from ruda_np import models
from ruda_np.backend import BFLOAT16, Array

_PERIOD = (*["linear_attention"] * 3, "full_attention")
QWEN = models.DecoderConfig(
    vocab_size=248_320,
    hidden_size=1024,
    layer_types=_PERIOD * 6,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    intermediate_size=3584,
)
SMALL_QWEN = models.DecoderConfig(
    vocab_size=320, hidden_size=64, layer_types=_PERIOD[2:], intermediate_size=64
)

GPT2 = models.DecoderConfig(
    vocab_size=50_257,
    hidden_size=768,
    layer_types=("full_attention",) * 12,
    num_attention_heads=12,
    num_key_value_heads=12,
    head_dim=64,
    intermediate_size=3072,
    positions="learned",
    max_position_embeddings=1024,
    norm="layer",
    norm_eps=1e-5,
    weight_layout="in_out",
    qkv_bias=True,
    attention_output_bias=True,
    qk_norm=False,
    attention_gate=False,
    gated_mlp=False,
    hidden_act="gelu_new",
    mlp_bias=True,
    embedding_dropout=0.1,
    attention_dropout=0.1,
    residual_dropout=0.1,
)
SMALL_GPT2 = dataclasses.replace(
    GPT2,
    vocab_size=301,
    hidden_size=64,
    layer_types=("full_attention",),
    num_attention_heads=1,
    num_key_value_heads=1,
    intermediate_size=64,
    max_position_embeddings=32,
)


def our_model(config: models.DecoderConfig) -> models.Decoder:
    """The same weights at each call. The matrices are filled on the GPU, which is much faster."""
    rn.manual_seed(0)
    model = models.Decoder(config, dtype="bfloat16", device="cuda")
    for seed, parameter in enumerate(model.parameters()):
        if parameter.ndim == 2:
            parameter.data = normal(parameter.shape, seed, scale=config.initializer_range)
    return model


def mamba_inputs(batch: int, length: int, heads: int, width: int, state: int) -> list[Array]:
    """The arguments of `mamba3_siso`. The last three are parameters."""
    gates = (batch, length, heads)
    return [
        *(normal((batch, length, 1, state), seed) for seed in (0, 1)),
        *(normal((*gates, width), seed) for seed in (2, 3)),
        uniform(gates, 4, -0.1, 0, BFLOAT16),
        uniform(gates, 5, 0, 0.1, BFLOAT16),
        normal(gates, 6),
        normal((batch, length, state // 4), 7),
        *(normal((heads, state), seed) for seed in (8, 9)),
        normal((heads,), 10),
    ]
