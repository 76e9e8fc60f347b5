"""LoRA exports and imports against PEFT and transformers."""

import numpy as np
import peft
import pytest
import torch
import transformers as hf

from ruda_np import models, nn
from tests.peers.models.checkpoints import IDS, logits_of, opened, saved_and_loaded
from tests.support.compare import assert_close

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DELTA = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("name", "targets", "rslora"),
    [
        ("llama", ATTENTION + MLP, False),
        ("qwen3_5", ATTENTION + DELTA, True),
        ("qwen3_next", ATTENTION + DELTA + MLP, False),
        ("qwen3_moe", ATTENTION, False),
        ("qwen3_5_moe", ATTENTION + DELTA + MLP, False),
        ("mistral", ATTENTION + MLP, False),
        ("olmo_hybrid", ATTENTION + DELTA + MLP, False),
        ("mamba2", ["in_proj"], False),
        ("gpt2", [*ATTENTION, "up_proj", "down_proj"], True),
        ("gpt2", ["q_proj", "v_proj"], False),
        ("bert_sequences", ["q_proj", "o_proj", "down_proj"], False),
    ],
)
def test_adapter_and_merged_model_give_our_logits(name, targets, rslora, tmp_path):
    peer, model = saved_and_loaded(name, tmp_path / "base")
    nn.attach_lora(model, targets, 3, 5.0, rslora=rslora)
    rng = np.random.default_rng(0)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data = rng.normal(0, 0.15, parameter.shape).astype("float32")
    expected = model(IDS).numpy()
    assert np.abs(expected - logits_of(peer)).max() > 1e-2

    models.save(model, tmp_path / "merged")
    assert_close(logits_of(opened(type(peer), tmp_path / "merged")), expected, 1e-5)

    models.save_adapter(model, tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(peer, tmp_path / "adapter")
    assert_close(logits_of(adapted), expected, 1e-5)
    if isinstance(model, models.Decoder):
        by_name = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
        assert_close(logits_of(by_name), expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "qwen2",
            {"target_modules": ["q_proj", "lm_head"], "rank_pattern": {r"1\.self_attn.q_proj": 5}}
            | {"alpha_pattern": {"q_proj": 7}},
        ),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "o_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("bert_sequences", {"target_modules": ["query", "dense"], "layers_to_transform": [1]}),
    ],
)
def test_an_adapter_that_peft_saved_gives_its_logits(name, options, tmp_path):
    peer, base = saved_and_loaded(name, tmp_path / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(opened(type(peer), tmp_path / "base"), config).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = logits_of(adapted)
    assert np.abs(expected - base(IDS).numpy()).max() > 1e-2
    assert_close(models.load(tmp_path / "adapter")(IDS), expected, 1e-5)
