"""Decoders that no class of transformers fits, opened there through the code in their export."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers as hf

import ruda_np as rn
from ruda_np import models, nn
from ruda_np.nn.mixers import base
from tests.models.support import DECODERS, LLAMA
from tests.models.variants import VARIANTS
from tests.peers.models.checkpoints import IDS, backward_of_loss, logits_of
from tests.support.compare import assert_close
from tests.support.configs import GROUPED

ATTENTION, DELTA = "full_attention", "linear_attention"
ALL = (DELTA, "kda", ATTENTION, "mamba2", "mamba3")
SMALL = {"head_dim": 4, "state_size": 8}


def _scaled(rope_type, **options):
    rule = models.RopeScaling(
        rope_type=rope_type, factor=4, original_max_position_embeddings=64, **options
    )
    return replace(LLAMA, layer_types=(ATTENTION, DELTA), rope_scaling=rule, rope_theta=50.0)


def _mamba3(**options):
    return replace(LLAMA, layer_types=("mamba3",), mixer_options={"mamba3": SMALL | options})


CONFIGS = {
    "all_mixers": replace(GROUPED, layer_types=ALL, pad_token_id=3, tie_word_embeddings=False),
    "gpt2": replace(
        DECODERS["gpt2"],
        layer_types=(DELTA, ATTENTION),
        max_position_embeddings=80,
        scale_attn_by_inverse_layer_idx=True,
        pad_token_id=3,
    ),
    "experts": replace(
        DECODERS["qwen3_next"], layer_types=("kda", ATTENTION), mlp_only_layers=(1,)
    ),
    "qwen3_moe": replace(
        VARIANTS["qwen3_moe"], layer_types=(DELTA, ATTENTION), norm_topk_prob=False
    ),
    "smollm3": replace(VARIANTS["smollm3"], layer_types=(ATTENTION, ATTENTION, DELTA)),
    "olmo_hybrid": replace(VARIANTS["olmo_hybrid"], post_norm_layers=(0, 1)),
    "no_mlp": replace(
        VARIANTS["mamba2"],
        layer_types=("mamba2", ATTENTION),
        mixer_options={"mamba2": SMALL | {"dt_limit": (0.01, 0.5), "conv_size": 1}},
        norm="layer",
        pad_token_id=3,
    ),
    "linear_rope": _scaled("linear"),
    "llama3_rope": _scaled("llama3"),
    "yarn": replace(_scaled("yarn", beta_fast=4), partial_rotary_factor=0.5),
    "mamba3": _mamba3(),
    "mamba3_normed": _mamba3(output_norm=True, pairing="half", angle_map="identity"),
    "mamba3_rank_one": _mamba3(mimo=True, bc_norm_weights=False, a_map="softplus", a_floor=0.5),
}
DECODING = ["all_mixers", "gpt2", "smollm3"]


def exported(name, folder, dtype=torch.float32):
    """Our model, with no weight at its start, and transformers' from the export."""
    rn.manual_seed(0)
    model, rng = models.Decoder(CONFIGS[name]).eval(), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.data = parameter.data + rng.normal(0, 0.1, parameter.shape).astype("float32")
    models.save(model, folder)
    assert json.loads((folder / "config.json").read_text())["model_type"] == "ruda_np"
    peer, report = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values()), report
    return model, peer


@pytest.fixture(autouse=True, scope="module")
def _own_module_cache(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("modules"))
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder):
        yield


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_gradients(name, tmp_path):
    """In float64, so that each gradient is judged on its own scale."""
    model, peer = exported(name, tmp_path / "export", torch.float64)
    model, ids = model.to("float64"), torch.tensor(IDS)
    assert_close(logits_of(peer), model(IDS), 1e-9)
    backward_of_loss(model)
    logits = peer(ids).logits[:, :-1]
    torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:]).backward()
    for path, parameter in model.named_parameters():
        found = peer.get_parameter(path).grad
        np.testing.assert_allclose(found, parameter.grad, rtol=1e-6, atol=1e-11, err_msg=path)


@pytest.mark.parametrize("name", DECODING)
def test_padding_on_either_side_changes_nothing(name, tmp_path):
    """In float64, since these models magnify float32's rounding to 1e-4 on some processors."""
    model, peer = exported(name, tmp_path / "export", torch.float64)
    model = model.to("float64")
    mask = np.stack([np.arange(70) >= 37, np.arange(70) < 20])
    found = peer(torch.tensor(IDS), attention_mask=torch.tensor(mask)).logits.detach().numpy()
    for row in range(2):
        assert_close(found[row, mask[row]], model(IDS[row, mask[row]][None])[0], 1e-9)


@pytest.mark.parametrize("name", DECODING)
def test_generation_from_a_padded_batch(name, tmp_path):
    model, peer = exported(name, tmp_path / "export")
    mask = np.arange(9) >= np.array([[0], [7]])
    expected = models.generate_batch(model, [IDS[0, :9], IDS[1, 7:9]], 8, stop_ids=())
    given = {"input_ids": torch.tensor(IDS[:, :9]), "attention_mask": torch.tensor(mask).long()}
    given |= {"max_new_tokens": 8, "eos_token_id": None}
    found = peer.generate(**given, output_logits=True, return_dict_in_generate=True)
    assert found.cache.get_seq_length() == 16
    assert found.sequences[:, 9:].tolist() == expected.ids
    scores = torch.stack(found.logits, 1).log_softmax(-1).gather(2, found.sequences[:, 9:, None])
    assert_close(scores[..., 0], np.array(expected.log_probabilities), 1e-4)
    beams = [peer.generate(**given, num_beams=3, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)
    assert torch.equal(peer.train().generate(**given), found.sequences)


def test_it_trains_in_bfloat16_with_recomputation_and_comes_back(tmp_path):
    model, peer = exported("all_mixers", tmp_path / "export", torch.bfloat16)
    peer.train().activation_checkpointing_enable()
    loss = peer(torch.tensor(IDS), labels=torch.tensor(IDS), use_cache=True).loss
    assert loss.item() == pytest.approx(backward_of_loss(model), rel=0.01)
    loss.backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in peer.parameters())

    torch.optim.SGD(peer.parameters(), 0.1).step()
    peer.float().eval().save_pretrained(tmp_path / "again")
    assert_close(models.load(tmp_path / "again")(IDS), logits_of(peer), 1e-4)
    again = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert np.array_equal(logits_of(again), logits_of(peer))


def test_peft_adapts_it_under_autocast(tmp_path):
    _, peer = exported("all_mixers", tmp_path / "export")
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    adapted, ids = peft.get_peft_model(peer, config), torch.tensor(IDS)
    with torch.autocast("cpu", torch.bfloat16):
        adapted.train()(ids, labels=ids).loss.backward()
    assert all(each.grad.any() for name, each in adapted.named_parameters() if "lora_B" in name)
    assert adapted.eval().generate(ids[:, :3], max_new_tokens=2, eos_token_id=None).shape == (2, 5)


def test_what_would_be_silently_wrong_is_refused(tmp_path):
    _, peer = exported("gpt2", tmp_path / "export")
    ids = torch.tensor(IDS[:1, :4])
    with pytest.raises(ValueError, match="position_ids start again"):
        peer(ids, position_ids=torch.tensor([[0, 1, 0, 1]]))
    with pytest.raises(ValueError, match="cache is a DynamicCache"):
        peer(ids, cache=hf.DynamicCache())
    with pytest.raises(ValueError, match="cannot be wound back"):
        peer(ids).cache.crop(-1)


def test_a_users_mixer_gets_a_warning_and_no_code(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(base, "_registry", dict(base._registry))

    @nn.register_mixer("unexported")
    class Unexported(nn.KDA):
        pass

    models.save(models.Decoder(CONFIGS["experts"]), tmp_path)
    config = replace(LLAMA, layer_types=("unexported", ATTENTION))
    models.save(models.Decoder(config), tmp_path, overwrite=True)
    assert "no PyTorch code for 'unexported'" in caplog.text
    assert not list(tmp_path.glob("*.py"))
    assert "auto_map" not in json.loads((tmp_path / "config.json").read_text())
