"""A Llama of a few thousand weights, for ports to be compared with."""

import numpy as np

import ruda_np as rn
from ruda_np import models

WIDTH, HEADS, KV_HEADS, HEAD_DIM, LAYERS, VOCABULARY = 32, 4, 2, 8, 3, 61
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 11))


def small_llama(dtype="float32", **changes):
    """Its weights are large enough for attention to be sharp, and no gain is 1."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "layer_types": ("full_attention",) * LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "norm": "rms",
        "partial_rotary_factor": 1.0,
        "qk_norm": False,
        "attention_gate": False,
        "tie_word_embeddings": False,
    }
    rn.manual_seed(0)
    model, rng = (
        models.Decoder(models.DecoderConfig(**settings | changes)),
        np.random.default_rng(1),
    )
    for parameter in model.parameters():
        parameter.data += 0.2 * rng.standard_normal(parameter.shape, np.float32)
    return model.to(dtype).eval()


def faulty_modules(report):
    return {fault.module for fault in report.faults}
