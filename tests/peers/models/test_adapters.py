"""LoRA exports against PEFT and transformers."""

import numpy as np
import peft
import pytest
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
