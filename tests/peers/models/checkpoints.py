"""Small random checkpoints that transformers saves, and comparisons with its models."""

import numpy as np
import torch
import transformers as hf

import ruda_np as rn
from ruda_np import models

IDS = np.random.default_rng(0).integers(50, size=(2, 70))

_SIZES = {
    "vocab_size": 50,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_ROTARY = {**_SIZES, "num_key_value_heads": 2}
_HYBRID = {
    **_ROTARY,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 12,
}
_FEW_EXPERTS = {key: value for key, value in _EXPERTS.items() if "shared" not in key}
_IDS = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
_WINDOW = {"use_sliding_window": True, "sliding_window": 6}
_OLMO = {**{key: value for key, value in _HYBRID.items() if key != "head_dim"}, **_IDS}
_MAMBA2 = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 2, "chunk_size": 16}
_MAMBA2 |= {"num_heads": 6, "head_dim": 8, "state_size": 5, "n_groups": 2}
_GPT2 = {"vocab_size": 50, "n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 128}
_GPT2 |= {"bos_token_id": 1, "eos_token_id": 1}


def _scaled(**rope):
    return {
        **_ROTARY,
        "head_dim": 16,
        "rope_parameters": {"rope_theta": 500.0, "factor": 4.0, **rope},
    }


DECODERS = {
    "llama": (hf.LlamaForCausalLM, {**_ROTARY, "tie_word_embeddings": True, "pad_token_id": 3}),
    "llama_biases": (
        hf.LlamaForCausalLM,
        {**_SIZES, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ),
    "llama_linear_rope": (hf.LlamaForCausalLM, _scaled(rope_type="linear")),
    "llama3_rope": (
        hf.LlamaForCausalLM,
        _scaled(
            rope_type="llama3",
            low_freq_factor=1.0,
            high_freq_factor=6.0,
            original_max_position_embeddings=64,
        ),
    ),
    "qwen2": (hf.Qwen2ForCausalLM, _ROTARY),
    "qwen3": (hf.Qwen3ForCausalLM, {**_ROTARY, "head_dim": 8}),
    "qwen3_yarn": (
        hf.Qwen3ForCausalLM,
        _scaled(rope_type="yarn", original_max_position_embeddings=512)
        | {"max_position_embeddings": 2048},
    ),
    "qwen3_5": (hf.Qwen3_5ForCausalLM, _HYBRID),
    "qwen3_next": (hf.Qwen3NextForCausalLM, {**_HYBRID, **_EXPERTS}),
    "qwen3_next_partly_dense": (
        hf.Qwen3NextForCausalLM,
        {**_HYBRID, **_EXPERTS, "mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "qwen2_window": (hf.Qwen2ForCausalLM, {**_ROTARY, **_WINDOW, "max_window_layers": 1}),
    "qwen3_window": (
        hf.Qwen3ForCausalLM,
        {**_ROTARY, **_WINDOW, "head_dim": 8}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, {**_ROTARY, **_FEW_EXPERTS, "norm_topk_prob": True}),
    "qwen3_moe_window_partly_dense": (
        hf.Qwen3MoeForCausalLM,
        {**_ROTARY, **_FEW_EXPERTS, **_WINDOW, "decoder_sparse_step": 2, "head_dim": 8},
    ),
    "qwen3_5_moe": (hf.Qwen3_5MoeForCausalLM, {**_HYBRID, **_EXPERTS}),
    "mistral": (hf.MistralForCausalLM, {**_ROTARY, "sliding_window": 6, "head_dim": 8}),
    "mistral_no_window": (hf.MistralForCausalLM, {**_ROTARY, "sliding_window": None}),
    "smollm3": (hf.SmolLM3ForCausalLM, {**_ROTARY, **_IDS, "no_rope_layers": [0, 1]}),
    "smollm3_window": (
        hf.SmolLM3ForCausalLM,
        {**_ROTARY, **_IDS, **_WINDOW, "no_rope_layer_interval": 2, "mlp_bias": True},
    ),
    "olmo_hybrid": (hf.OlmoHybridForCausalLM, _OLMO),
    "olmo_hybrid_no_rotary": (
        hf.OlmoHybridForCausalLM,
        {**_SIZES, **_IDS, "rope_parameters": {"rope_theta": None}, "attention_bias": True}
        | {"linear_allow_neg_eigval": False},
    ),
    "mamba2": (hf.Mamba2ForCausalLM, _MAMBA2),
    "mamba2_biases": (
        hf.Mamba2ForCausalLM,
        {**_MAMBA2, "use_bias": True, "use_conv_bias": False, "n_groups": 1, "conv_kernel": 3}
        | {"time_step_limit": (0.02, float("inf")), "tie_word_embeddings": True}
        | {"residual_in_fp32": False},
    ),
    "gpt2": (hf.GPT2LMHeadModel, {**_GPT2, "pad_token_id": 3}),
    "gpt2_other_scale": (
        hf.GPT2LMHeadModel,
        {**_GPT2, "scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
        | {"n_inner": 20, "activation_function": "relu", "tie_word_embeddings": False},
    ),
}
ENCODERS = {
    "bert": (hf.BertModel, _SIZES),
    "bert_sequences": (hf.BertForSequenceClassification, {**_SIZES, "num_labels": 3}),
    "bert_tokens": (hf.BertForTokenClassification, {**_SIZES, "num_labels": 5}),
}


def shaken(model):
    """Every weight moved off its start, so that no norm is the identity and no bias is zero."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def random_model(name):
    model_class, settings = (DECODERS | ENCODERS)[name]
    torch.manual_seed(0)
    return shaken(model_class(model_class.config_class(**settings)))


def saved_and_loaded(name, folder, **options):
    """transformers' model, and ours from the folder that it saved."""
    peer = random_model(name)
    peer.save_pretrained(folder, **options)
    return peer, models.load(folder)


def opened(model_class, folder):
    """The folder in transformers, which must find exactly the weights that it expects."""
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits_of(peer, ids=IDS):
    with torch.no_grad():
        return peer(torch.tensor(ids)).logits.numpy()


def backward_of_loss(model, ids=IDS):
    with rn.Tape() as tape:
        loss = model(ids, labels=ids).mean()
    tape.backward(loss)
    return loss.item()


def assert_same_gradients(model, peer, folder):
    """To 1e-4 of the largest. Ours get transformers' names by being saved as weights."""
    for parameter in model.parameters():
        parameter.data = parameter.grad
    models.save(model, folder)
    found = dict(opened(type(peer), folder).named_parameters())
    largest = max(parameter.grad.abs().max() for parameter in peer.parameters())
    for name, parameter in peer.named_parameters():
        assert (found[name] - parameter.grad).abs().max() <= 1e-4 * largest, name
