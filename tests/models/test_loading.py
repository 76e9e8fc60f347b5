import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest

from ruda_np import models
from tests.models.support import IDS, edit_config, read_weights, tiny, write_weights
from tests.models.variants import any_tiny

NORM, TABLE = "model.norm.weight", "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path):
    models.save(tiny("llama"), tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "model_type is 'mamba', expected one of bert, gpt2"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config is"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act is 'relu2'"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is True"),
        ("llama", {"sliding_window": 4}, "sliding_window is 4"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        (
            "llama",
            {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}},
            "partial_rotary_factor is 0.5",
        ),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, "rope_scaling.type is 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "rope_scaling.factor is missing"),
        (
            "llama",
            {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 9}},
            "rope_parameters.rope_theta is 9, expected 10000.0, as rope_scaling overrules it",
        ),
        ("llama", {"attention_chunk_size": 4}, "attention_chunk_size is 4"),
        ("gpt2", {"transformers_weights": "a.safetensors"}, "transformers_weights is 'a.safe"),
        ("llama", {"rms_norm_eps": "1e-6"}, "rms_norm_eps is '1e-6', expected a number"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0, expected an integer from 1"),
        ("smollm3", {"no_rope_layers": [1]}, "1 or 0 for each of the 2 layers"),
        ("olmo_hybrid", {"layer_types": ["full_attention"] * 2}, "expected both"),
        ("mamba2", {"num_heads": 5}, "num_heads is 5, expected expand"),
        ("mamba2", {"n_groups": 4}, "n_groups is 4, expected a divisor of the 6 heads"),
        ("mamba2", {"time_step_limit": [2, 1]}, "time_step_limit is"),
        ("qwen3_next", {"model_type": "qwen3_5_moe_text", "num_experts": 0}, "num_experts is 0"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "as no window is in use"),
        ("qwen3_5_text", {"layer_types": ["full_attention"]}, "one type for each of the 2 layers"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3_next", {"output_router_logits": True}, "output_router_logits is True"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is True"),
        ("gpt2", {"n_head": 5}, "n_embd is 12, expected a multiple of n_head"),
        ("gpt2", {"attn_pdrop": 1.5}, "attn_pdrop is 1.5"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type is"),
        ("bert", {"is_decoder": True}, "is_decoder is True"),
        ("ruda_np", {"format_version": 2}, "format_version is 2"),
        ("ruda_np", {"softcap": 30}, "softcap is 30, expected no such setting"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(kind, changes, message, tmp_path):
    models.save(any_tiny(kind), tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        models.load(tmp_path)


def test_a_window_that_no_layer_uses_is_no_obstacle(tmp_path):
    models.save(tiny("qwen2"), tmp_path)
    edit_config(tmp_path, use_sliding_window=True, sliding_window=4, max_window_layers=2)
    assert np.array_equal(models.load(tmp_path, dtype="float64")(IDS), tiny("qwen2")(IDS))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_is_read_and_passed_on_as_plain_utf_8(encoding, tmp_path):
    models.save(tiny(), tmp_path, max_file_bytes=3000)
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "é"}', "utf-8")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    model = models.load(tmp_path, dtype="float64")
    assert np.array_equal(model(IDS), tiny()(IDS))
    assert isinstance(model.tokenizer, models.ByteTokenizer)

    models.save(model, tmp_path / "again")
    saved = {path.name: json.loads(path.read_text("utf-8")) for path in tmp_path.glob("*/*.json")}
    assert saved["tokenizer_config.json"] == {"chat_template": "é"}
    assert saved["generation_config.json"] == {"bos_token_id": 256, "eos_token_id": 256}


def test_a_folder_of_links_as_in_the_hub_s_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/0a1b"
    models.save(tiny(), blobs, max_file_bytes=3000)
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert np.array_equal(models.load(snapshot, dtype="float64")(IDS), tiny()(IDS))
    with pytest.raises(FileNotFoundError, match="snapshots/0a1b is one"):
        models.load(tmp_path)
    (blobs / "generation_config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"generation_config\.json is a link to .* missing"):
        models.load(snapshot)


def test_dense_layers_of_sentence_transformers_are_skipped_with_a_warning(tmp_path, caplog):
    models.save(tiny("bert"), tmp_path)
    (tmp_path / "2_Dense").mkdir()
    models.load(tmp_path)
    assert "not loaded, being parts of another model: '2_Dense'" in caplog.text


def test_missing_and_unexpected_weights_are_named(folder):
    tensors = read_weights(folder)
    tensors["model.layers.0.self_attn.q_proj.bias"] = tensors.pop(NORM)
    write_weights(folder, tensors)
    with pytest.raises(ValueError, match=rf"missing '{NORM}'; unexpected '.*q_proj\.bias'"):
        models.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"unexpected 'model\.layers\.1\."),
        ({"num_hidden_layers": 3}, r"missing 'model\.layers\.2\."),
        ({"tie_word_embeddings": False}, r"missing 'lm_head\.weight'"),
        ({"vocab_size": 2**31 - 1}, r"shape \[257, 12\], but config.json describes \[2147483647,"),
    ],
)
def test_a_config_that_contradicts_the_weights(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        models.load(folder)


def test_a_stored_head_stays_tied_only_if_it_equals_the_table(folder, caplog):
    tensors = read_weights(folder)
    table = tensors.pop(TABLE)
    for stored in ({}, {TABLE: table}):
        write_weights(folder, {**tensors, **stored, "lm_head.weight": table})
        model = models.load(folder, dtype="float64")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert np.array_equal(model.lm_head.weight, table)

    write_weights(folder, {**tensors, TABLE: table, "lm_head.weight": -table})
    assert np.array_equal(models.load(folder, dtype="float64")(IDS), -tiny("llama")(IDS))
    assert "both are kept" in caplog.text


@pytest.mark.parametrize(
    ("kind", "old", "new", "buffer"),
    [
        ("llama", "model.", "", "layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "transformer.", "", "h.0.attn.bias"),
        ("bert", "LayerNorm.weight", "LayerNorm.gamma", "bert.embeddings.position_ids"),
    ],
)
def test_older_spellings_and_stored_buffers(kind, old, new, buffer, tmp_path):
    models.save(tiny(kind), tmp_path)
    usual = read_weights(tmp_path)
    renamed = {name.replace(old, new): array for name, array in usual.items()}
    write_weights(tmp_path, {**renamed, buffer: np.arange(3)})
    assert np.array_equal(models.load(tmp_path, dtype="float64")(IDS), tiny(kind)(IDS))
    write_weights(tmp_path, usual | renamed)
    with pytest.raises(ValueError, match="twice"):
        models.load(tmp_path)


def test_any_float_dtype_is_read_and_integers_are_refused(folder):
    values = np.arange(12) / 4
    for dtype in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8):
        write_weights(folder, {**tiny("llama").state_dict(), NORM: values.astype(dtype)})
        if dtype is not np.int8:
            assert np.array_equal(models.load(folder).model.norm.weight, values)
    with pytest.raises(ValueError, match=f"{NORM} has dtype 'I8'"):
        models.load(folder)


@pytest.mark.parametrize("keep", [0, 7, 100, -1])
def test_a_file_cut_short(folder, keep):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut short"):
        models.load(folder)


def test_weights_outlive_their_folder_but_not_a_rewrite(folder):
    first, second = (models.load(folder, dtype="float64") for _ in range(2))
    with (folder / "model.safetensors").open("ab") as file:
        shutil.rmtree(folder)
        assert np.array_equal(first(IDS), tiny("llama")(IDS))
        file.write(b"more")
    with pytest.raises(OSError, match="changed while its weights were in use"):
        second(IDS)


@pytest.mark.parametrize(
    ("home", "message"),
    [
        ("../model.safetensors", "inside the folder"),
        ("{parent}/model.safetensors", "inside the folder"),
        ("..\\model.safetensors", "inside the folder"),
        ("config.json", "inside the folder"),
        (None, "inside the folder"),
        ("absent.safetensors", "does not list for that file|is missing"),
    ],
)
def test_an_index_names_only_weights_in_its_folder(folder, home, message):
    models.save(tiny("llama"), folder / "inner", max_file_bytes=3000)
    path = folder / "inner/model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"][NORM] = home and home.format(parent=folder)
    path.write_text(json.dumps(index))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        models.load(folder / "inner")


def test_what_is_no_model_folder(folder):
    for name in (folder / "absent", "~no-such-user/model"):
        with pytest.raises(FileNotFoundError, match="there is no folder"):
            models.load(name)
    with pytest.raises(NotADirectoryError, match="is a file, expected a folder"):
        models.load(folder / "config.json")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="must be converted to safetensors"):
        models.load(folder)
    (folder / "config.json").write_text('{"n_head": 2, "n_head": 3}')
    with pytest.raises(ValueError, match="'n_head' is given twice"):
        models.load(folder)
    (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        models.load(folder)


def test_only_the_hub_and_pretrained_tokenizers_need_the_extra(folder, monkeypatch):
    for package in ("huggingface_hub", "tokenizers"):
        monkeypatch.setitem(sys.modules, package, None)
    assert models.load(folder).tokenizer.encode("a").tolist() == [97]
    (folder / "tokenizer.json").write_text("{}")
    model = models.load(folder)
    for action in (lambda: model.tokenizer.encode("a"), lambda: models.load("owner/name")):
        with pytest.raises(ImportError, match=r"pip install .*\[hf\]"):
            action()
