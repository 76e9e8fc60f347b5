"""Each architecture against transformers, on small random checkpoints."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.models.qwen3_next.modeling_qwen3_next import load_balancing_loss_func

import ruda_np as rn
from ruda_np import models, nn
from tests.models.support import edit_config
from tests.peers.models.checkpoints import (
    DECODERS,
    ENCODERS,
    IDS,
    assert_same_gradients,
    backward_of_loss,
    logits_of,
    opened,
    random_model,
    saved_and_loaded,
    shaken,
)
from tests.support.compare import assert_close

GENERATING = ["qwen2", "qwen3_5", "qwen3_next", "gpt2", "qwen3_moe", "qwen3_5_moe", "mistral"]
GENERATING += ["smollm3_window", "olmo_hybrid", "mamba2"]


@pytest.mark.parametrize("name", DECODERS)
def test_decoder_logits_export_and_gradients(name, tmp_path):
    peer, model = saved_and_loaded(name, tmp_path / "theirs")
    assert_close(model(IDS), logits_of(peer), 1e-5)

    models.save(model, tmp_path / "ours")
    exported = opened(hf.AutoModelForCausalLM, tmp_path / "ours")
    assert type(exported) is type(peer)
    assert np.array_equal(logits_of(exported), logits_of(peer))
    assert np.array_equal(models.load(tmp_path / "ours")(IDS), model(IDS))

    loss = peer(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
    loss.backward()
    assert backward_of_loss(model) == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(model, peer, tmp_path / "gradients")


@pytest.mark.parametrize("name", GENERATING)
def test_greedy_generation(name, tmp_path):
    peer, model = saved_and_loaded(name, tmp_path)
    prompt = IDS[:1, 10:15]
    expected = peer.generate(torch.tensor(prompt), max_new_tokens=32, eos_token_id=None)
    assert list(models.generate(model, prompt, 32, stop_ids=())) == expected[0, 5:].tolist()


@pytest.mark.parametrize("name", GENERATING)
def test_batched_generation_and_its_log_probabilities(name, tmp_path):
    peer, model = saved_and_loaded(name, tmp_path)
    prompts = [IDS[0, :9], IDS[1, :1], IDS[1, 3:]]
    found = models.generate_batch(model, prompts, 8, stop_ids=())
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    for prompt, ids, scores in zip(prompts, found.ids, found.log_probabilities, strict=True):
        given = torch.tensor(prompt[None])
        mask = torch.ones_like(given)
        expected = peer.generate(given, attention_mask=mask, max_new_tokens=8, **options)
        assert ids == expected.sequences[0, len(prompt) :].tolist()
        assert_close(scores, torch.cat(expected.logits).log_softmax(-1)[range(8), ids], 1e-5)


@pytest.mark.parametrize("name", ["mistral", "olmo_hybrid", "mamba2"])
def test_packed_documents_get_the_logits_of_each_alone(name, tmp_path):
    peer, model = saved_and_loaded(name, tmp_path)
    expected = [logits_of(peer, document) for document in np.split(IDS[:1], [4, 30, 37], axis=1)]
    found = model(IDS[:1], cu_seqlens=[0, 4, 30, 37, 70])
    assert_close(found, np.concatenate(expected, 1), 1e-5)


def test_the_balance_loss_of_micro_batches_and_its_gradients(tmp_path):
    peer, model = saved_and_loaded("qwen3_next", tmp_path / "theirs")
    logits = peer(torch.tensor(IDS), output_router_logits=True).router_logits

    def theirs(*layers):
        """At ours' scale, which is top_k at an even load."""
        even = tuple(0 * layer.detach() for layer in layers)
        return 2 * load_balancing_loss_func(layers, 4, 2) / load_balancing_loss_func(even, 4, 2)

    with rn.Tape() as tape:
        parts = [model(row[None], auxiliary=True)[1]["routing"] for row in IDS]
        counts = sum(map(nn.expert_counts, parts))
        pooled = sum(nn.balance_loss(part, counts, pooled=True) for part in parts)
        averaged = sum(nn.balance_loss(part, counts) for part in parts)
        loss = pooled + averaged
    tape.backward(loss)
    expected = theirs(*logits), sum(map(theirs, logits)) / len(logits)
    assert_close(pooled, expected[0].detach(), 1e-6)
    assert_close(averaged, expected[1].detach(), 1e-6)
    sum(expected).backward()
    for name, parameter in model.named_parameters():
        if name.endswith((".gate.weight", "embed_tokens.weight")):
            assert_close(parameter.grad, peer.get_parameter(name).grad, 1e-4)


@pytest.mark.parametrize("name", ENCODERS)
def test_encoder_outputs_export_and_gradients(name, tmp_path):
    peer, model = saved_and_loaded(name, tmp_path / "theirs")
    mask, types = np.arange(70) < np.array([[70], [41]]), IDS % 2
    inputs = {"input_ids": IDS, "attention_mask": mask, "token_type_ids": types}
    inputs = {key: torch.tensor(value) for key, value in inputs.items()}
    expected = list(peer(**inputs).values())
    with rn.Tape() as tape:
        found = [model(IDS, mask, types)]
        found += [model(IDS, mask, types, output="pooler")] if name == "bert" else []
        cotangents = [np.random.default_rng(1).normal(size=y.shape).astype("f4") for y in found]
        loss = sum((y * cotangent).sum() for y, cotangent in zip(found, cotangents, strict=True))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs.detach(), 1e-5)

    models.save(model, tmp_path / "ours")
    assert torch.equal(opened(type(peer), tmp_path / "ours")(**inputs)[0], expected[0])

    tape.backward(loss)
    torch.autograd.backward(expected, [torch.tensor(cotangent) for cotangent in cotangents])
    assert_same_gradients(model, peer, tmp_path / "gradients")


def test_bert_with_a_pretraining_head_loads_without_it(tmp_path, caplog):
    peer = shaken(hf.BertForMaskedLM(hf.BertConfig(**ENCODERS["bert"][1])))
    peer.save_pretrained(tmp_path)
    model = models.load(tmp_path)
    assert "cls.predictions" in caplog.text
    assert not model.config.pooler
    assert_close(model(IDS), peer.bert(torch.tensor(IDS))[0].detach(), 1e-5)


@pytest.mark.parametrize(
    ("name", "model_class", "tied"),
    [
        ("qwen3_5", hf.Qwen3_5ForConditionalGeneration, False),
        ("qwen3_5", hf.Qwen3_5ForConditionalGeneration, True),
        ("qwen3_5_moe", hf.Qwen3_5MoeForConditionalGeneration, False),
    ],
)
def test_text_part_of_a_multimodal_qwen(tmp_path, caplog, name, model_class, tied):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 24, "num_position_embeddings": 4, "patch_size": 2}
    config = model_class.config_class(
        text_config=DECODERS[name][1], vision_config=vision, tie_word_embeddings=tied
    )
    peer = shaken(model_class(config))
    peer.save_pretrained(tmp_path / "theirs")
    model = models.load(tmp_path / "theirs")
    assert "model.visual" in caplog.text
    assert_close(model(IDS), logits_of(peer), 1e-5)
    models.save(model, tmp_path / "ours")
    assert_close(logits_of(opened(hf.AutoModelForCausalLM, tmp_path / "ours")), model(IDS), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_indexed_files_in_any_stored_dtype(tmp_path, dtype):
    random_model("qwen3_next").to(dtype).save_pretrained(tmp_path / "theirs", max_shard_size="9KB")
    assert (tmp_path / "theirs/model.safetensors.index.json").exists()
    expected = logits_of(opened(hf.Qwen3NextForCausalLM, tmp_path / "theirs"))
    model = models.load(tmp_path / "theirs")
    assert_close(model(IDS), expected, 1e-5)

    stored = str(dtype).removeprefix("torch.")
    models.save(model, tmp_path / "ours", dtype=stored, max_file_bytes=9000)
    assert (tmp_path / "ours/model.safetensors.index.json").exists()
    assert np.array_equal(logits_of(opened(hf.Qwen3NextForCausalLM, tmp_path / "ours")), expected)


@pytest.mark.parametrize(
    ("name", "joined"),
    [
        *[(name, b"experts.gate_up_proj") for name in ("qwen3_next", "qwen3_moe", "qwen3_5_moe")],
        ("olmo_hybrid", b"linear_attn.conv1d"),
    ],
)
def test_weights_stored_joined(name, joined, tmp_path):
    peer, model = saved_and_loaded(name, tmp_path, save_original_format=False)
    assert joined in (tmp_path / "model.safetensors").read_bytes()
    assert_close(model(IDS), logits_of(peer), 1e-5)


@pytest.mark.parametrize("name", ["llama_linear_rope", "llama3_rope", "qwen3_next"])
def test_config_in_the_spelling_of_transformers_4(name, tmp_path):
    peer, _ = saved_and_loaded(name, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    if config.pop("layer_types", None):
        config["full_attention_interval"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_close(models.load(tmp_path)(IDS), logits_of(peer), 1e-5)


def test_a_mamba_2_that_started_rescaled_keeps_its_weights(tmp_path):
    peer, _ = saved_and_loaded("mamba2", tmp_path / "theirs")
    edit_config(tmp_path / "theirs", rescale_prenorm_residual=True)
    models.save(models.load(tmp_path / "theirs"), tmp_path / "ours")
    assert np.array_equal(logits_of(opened(type(peer), tmp_path / "ours")), logits_of(peer))


def test_a_rotary_factor_of_null_rotates_whole_heads(tmp_path):
    random_model("qwen3_5").save_pretrained(tmp_path)
    edit_config(tmp_path, partial_rotary_factor=None, rope_parameters={"rope_theta": 500.0})
    expected = logits_of(opened(hf.Qwen3_5ForCausalLM, tmp_path))
    assert_close(models.load(tmp_path)(IDS), expected, 1e-5)


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 2.0}


@pytest.mark.parametrize(
    ("rope", "ignored"),
    [
        ({**_YARN, "attn_factor": 0.8, "finetuned": True}, "'attn_factor', 'finetuned'"),
        ({**_YARN, "factor": None}, None),
        ({**_YARN, "factor": None, "mscale": 1.0, "mscale_all_dim": 0.5}, None),
        ({**_YARN, "mscale": 2.0}, None),
        ({**_YARN, "mscale": 2.0, "mscale_all_dim": 1, "attention_factor": 1.5}, None),
        ({**_YARN, "beta_fast": 0, "beta_slow": None, "truncate": None}, None),
        ({**_YARN, "original_max_position_embeddings": 64.0, "factor": 0.5}, None),
        ({**_LLAMA3, "high_freq_factor": 2.0, "beta_fast": 3}, "'beta_fast'"),
        ({**_LLAMA3, "high_freq_factor": 1.0}, None),
        ({**_YARN, "rope_type": "linear"}, "'original_max_position_embeddings'"),
        ({"rope_type": "default", "type": "linear", "factor": 4.0}, "'factor'"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor'"),
    ],
)
def test_rotary_keys_that_transformers_tolerates(rope, ignored, tmp_path, caplog):
    random_model("llama_linear_rope").save_pretrained(tmp_path / "theirs")
    edit_config(tmp_path / "theirs", rope_parameters={"rope_theta": 500.0, **rope})
    expected = logits_of(opened(hf.LlamaForCausalLM, tmp_path / "theirs"))
    caplog.clear()
    model = models.load(tmp_path / "theirs")
    said = [record.message for record in caplog.records if record.name == "ruda_np"]
    assert [line.rpartition(": ")[2] for line in said] == ([ignored] if ignored else [])
    assert_close(model(IDS), expected, 1e-5)
    models.save(model, tmp_path / "ours")
    assert_close(logits_of(opened(hf.LlamaForCausalLM, tmp_path / "ours")), expected, 1e-5)


@pytest.mark.parametrize(
    "model_type",
    [
        *("llama", "qwen2", "qwen3", "qwen3_5_text", "qwen3_next", "gpt2", "bert", "qwen3_moe"),
        *("qwen3_5_moe_text", "mistral", "smollm3", "olmo_hybrid", "mamba2"),
    ],
)
def test_missing_keys_take_the_defaults_of_transformers(model_type, tmp_path):
    hf.AutoConfig.for_model(model_type).to_json_file(tmp_path / "config.json", use_diff=False)
    spelled_out = models.from_config(tmp_path).config
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert models.from_config(tmp_path).config == spelled_out


def test_default_model_opens_in_transformers_with_its_tokenizer(tmp_path):
    model, text = models.Decoder(), "Naïve\x00 bytes\r\n\t日本語 ­\x7f🙂 " * 3
    models.save(model, tmp_path / "model")
    ids = model.tokenizer.encode(text + "<|endoftext|>", special_tokens=True)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.encode(text + "<|endoftext|>") == ids.tolist()
    assert tokenizer.decode(ids[:-1]) == text
    assert tokenizer.eos_token_id == 256

    peer, ids = opened(hf.AutoModelForCausalLM, tmp_path / "model"), ids[None]
    assert type(peer) is hf.Qwen3_5ForCausalLM
    assert peer.generation_config.eos_token_id == 256
    assert_close(model(ids), logits_of(peer, ids), 1e-5)
    peer(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    backward_of_loss(model, ids)
    assert_same_gradients(model, peer, tmp_path / "gradients")


def test_state_dict_of_transformers_loads_directly(tmp_path):
    peer = random_model("qwen3_5")
    peer.config.save_pretrained(tmp_path)
    model = models.from_config(tmp_path)
    model.load_state_dict(peer.state_dict())
    assert_close(model(IDS), logits_of(peer), 1e-5)
