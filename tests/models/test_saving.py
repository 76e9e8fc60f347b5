import errno
import json

import numpy as np
import pytest

from ruda_np import models, nn
from ruda_np.models.hf import weight_files
from tests.models.support import IDS, KINDS, edit_config, read_weights, tiny


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("max_file_bytes", [10**9, 3000])
def test_round_trip_is_exact(kind, max_file_bytes, tmp_path):
    model = tiny(kind)
    models.save(model, tmp_path, max_file_bytes=max_file_bytes)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == kind
    assert (tmp_path / "model.safetensors").exists() == (max_file_bytes == 10**9)
    loaded = models.load(tmp_path, dtype="float64")
    assert not loaded.training
    assert np.array_equal(loaded(IDS), model(IDS))
    assert type(loaded.tokenizer) is type(model.tokenizer)


def test_weights_are_written_in_logical_order_and_the_asked_dtype(tmp_path):
    model, transposed = tiny("llama"), np.arange(120.0).reshape(12, 10).T
    model.blocks[0].mlp.up_proj.weight.data = transposed
    models.save(model, tmp_path, dtype="bfloat16")
    stored = read_weights(tmp_path)["model.layers.0.mlp.up_proj.weight"]
    assert stored.dtype == "bfloat16"
    assert np.array_equal(stored, transposed)


def test_values_that_the_dtype_cannot_hold_are_refused(tmp_path):
    model = tiny()
    model.model.norm.weight.data[0] = 1e5
    with pytest.raises(ValueError, match=r"model\.norm\.weight has values too large for float16"):
        models.save(model, tmp_path / "out", dtype="float16")
    assert not contents(tmp_path)


def test_nothing_is_overwritten_unasked_and_other_files_always_stay(tmp_path):
    models.save(tiny(), tmp_path, max_file_bytes=3000)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="is not empty"):
        models.save(tiny("bert"), tmp_path)
    assert contents(tmp_path) == before
    models.save(tiny("bert"), tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {
        *("config.json", "model.safetensors", "notes.txt")
    }


@pytest.mark.parametrize(
    ("name", "indexed"),
    [
        ("model.safetensors-00001-of-00001.safetensors", True),
        ("model.safetensors-00001-of-00001.safetensors", False),
        ("parts/[a].safetensors", True),
        ("pytorch_model.bin", False),
        ("additional_chat_templates/tools.jinja", False),
        ("1_Pooling/config.json", False),
    ],
)
def test_overwriting_leaves_nothing_of_the_old_model(name, indexed, tmp_path):
    for path in tmp_path / name, tmp_path / "mine.safetensors":
        path.parent.mkdir(exist_ok=True)
        path.touch()
    index = json.dumps({"weight_map": {"weight": name}}) if indexed else "damaged"
    (tmp_path / "model.safetensors.index.json").write_text(index)
    models.save(tiny("bert"), tmp_path, overwrite=True)
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"config.json", "model.safetensors", "mine.safetensors"}


def test_a_model_can_be_saved_over_the_folder_that_it_is_read_from(tmp_path):
    models.save(tiny(), tmp_path)
    model = models.load(tmp_path, dtype="float64")
    models.save(model, tmp_path, overwrite=True)
    assert np.array_equal(model(IDS), tiny()(IDS))
    assert np.array_equal(models.load(tmp_path, dtype="float64")(IDS), tiny()(IDS))


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_full_disk_changes_nothing(name, tmp_path, monkeypatch):
    models.save(tiny(), tmp_path / "old")
    before = contents(tmp_path)

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(weight_files, "_rounded", fail)
    with pytest.raises(OSError, match="No space left"):
        models.save(tiny("llama"), tmp_path / name, overwrite=True)
    assert contents(tmp_path) == before


def test_labels_and_side_files_are_carried_along(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    models.save(tiny("bert"), first)
    edit_config(first, id2label={"0": "no", "1": "yes"}, auto_map={"AutoModel": "code.Model"})
    (first / "vocab.txt").write_text("[PAD]\n")
    models.save(models.load(first), second)
    config = json.loads((second / "config.json").read_text())
    assert config["id2label"] == {"0": "no", "1": "yes"}
    assert "auto_map" not in config
    assert (second / "vocab.txt").read_text() == "[PAD]\n"


def test_an_untied_head_is_saved_and_any_other_surgery_is_refused(tmp_path):
    model = tiny()
    model.lm_head.weight = nn.init.normal((257, 12), dtype="float64")
    models.save(model, tmp_path / "untied")
    assert np.array_equal(models.load(tmp_path / "untied", dtype="float64")(IDS), model(IDS))
    model.blocks[0].mlp = nn.GatedMLP(12, 3)
    with pytest.raises(ValueError, match=r"differs from its config in 'model\.layers\.0\.mlp\."):
        models.save(model, tmp_path / "other")


def test_numbers_are_written_in_the_types_that_transformers_insists_on(tmp_path):
    models.save_config(tiny("llama", initializer_range=0, vocab_size=np.int64(9)), tmp_path)
    text = (tmp_path / "config.json").read_text()
    assert '"initializer_range": 0.0,' in text
    assert '"vocab_size": 9\n' in text


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_config_rebuilds_the_architecture(kind, tmp_path):
    model = tiny(kind)
    models.save_config(model, tmp_path)
    again = models.from_config(tmp_path, dtype="float64").eval()
    again.load_state_dict(model.state_dict())
    assert np.array_equal(again(IDS), model(IDS))
