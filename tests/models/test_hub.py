"""Models by their names on a hub, which is a mock on localhost."""

import json

import huggingface_hub
import numpy as np
import pytest

from ruda_np import models
from ruda_np.common.hub import HubName
from tests.models.support import IDS, adapted, edit_config, tiny
from tests.support.compare import assert_close

NAME = "owner/tiny"


def publish(hub, folder, kind="llama", **options):
    models.save(tiny(kind), folder, overwrite=True)
    return hub.publish(NAME, folder, **options)


def logits(name):
    return models.load(name, dtype="float64")(IDS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpt2", ("gpt2", None)),
        ("a/b.c@v1.0", ("a/b.c", "v1.0")),
        ("a/b@refs/pr/7", ("a/b", "refs/pr/7")),
        *((text, None) for text in ("a/b@", "a/b@../x", "a/b@c@d", "a/b/c", "./a@b", "/a/b")),
    ],
)
def test_a_name_is_split_from_its_revision(text, expected):
    assert HubName.parse(text) == expected


def test_a_revision_chooses_the_weights_and_the_pinned_name_keeps_them(hub, tmp_path):
    first = publish(hub, tmp_path)
    pinned = models.load(NAME)._origin.pinned_name
    assert pinned == f"{NAME}@{first}"
    publish(hub, tmp_path, "gpt2")
    other = publish(hub, tmp_path, "qwen3_next", branch="refs/pr/1")
    assert models.load(f"{NAME}@refs/pr/1")._origin.pinned_name == f"{NAME}@{other}"
    assert models.from_config(f"{NAME}@refs/pr/1").config == tiny("qwen3_next").config
    assert models.load(tmp_path)._origin.pinned_name is None
    for _ in ("online", "offline"):
        for name, kind in (pinned, "llama"), (NAME, "gpt2"), (f"{NAME}@refs/pr/1", "qwen3_next"):
            assert np.array_equal(logits(name), tiny(kind)(IDS))
        hub.go_offline()


def test_a_folder_goes_before_a_hub_name_with_a_revision(hub, tmp_path, monkeypatch):
    publish(hub, tmp_path / "published")
    monkeypatch.chdir(tmp_path)
    models.save(tiny("gpt2"), f"{NAME}@main")
    assert np.array_equal(logits(f"{NAME}@main"), tiny("gpt2")(IDS))


def test_an_adapter_names_its_base_and_its_revision_apart(hub, tmp_path):
    publish(hub, tmp_path / "base", branch="v1")
    publish(hub, tmp_path / "base", "gpt2")
    model = adapted(models.load(f"{NAME}@v1", dtype="float64"))
    models.save_adapter(model, tmp_path / "adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, "v1")
    commit = hub.publish("owner/adapter", tmp_path / "adapter")
    for _ in ("online", "offline"):
        assert_close(logits("owner/adapter"), model(IDS), 1e-12)
        hub.go_offline()
    assert models.load("owner/adapter")._origin.pinned_name == f"owner/adapter@{commit}"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (NAME, "Cannot access gated repo .* Access to owner/tiny is restricted"),
        ("owner/tinny", "Repository Not Found"),
        (f"{NAME}@v9", "Revision Not Found .* Invalid rev id: v9"),
    ],
)
def test_a_refusal_gives_the_hub_s_own_reason(name, reason, hub, tmp_path):
    publish(hub, tmp_path, gated=True)
    with pytest.raises(FileNotFoundError, match=f"^'{name}' is no folder here.* Hub: {reason}"):
        models.load(name)


@pytest.mark.parametrize("pinned", [False, True])
def test_offline_the_cache_needs_only_the_files_that_are_read(pinned, hub, tmp_path):
    models.save(tiny(), tmp_path)
    (tmp_path / "merges.txt").touch()
    commit = hub.publish(NAME, tmp_path)
    huggingface_hub.snapshot_download(NAME, ignore_patterns="merges.txt")
    hub.go_offline()
    model = models.load(f"{NAME}@{commit}" if pinned else NAME, dtype="float64")
    assert np.array_equal(model(IDS), tiny()(IDS))
    assert model.tokenizer.encode("a").tolist() == [97]
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        models.load("owner/other")


def test_a_hub_that_is_down_is_not_asked_again_for_each_file(hub, tmp_path, monkeypatch):
    publish(hub, tmp_path)
    huggingface_hub.snapshot_download(NAME, ignore_patterns="generation_config.json")
    hub.shutdown(), hub.server_close()
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waits to try again"))
    assert np.array_equal(logits(NAME), tiny("llama")(IDS))


@pytest.mark.parametrize("cached", [[], ["config.json"]])
def test_a_hub_that_lists_nothing_still_gives_the_whole_model(cached, hub, tmp_path):
    models.save(tiny(), tmp_path, max_file_bytes=3000)
    commit = hub.publish(NAME, tmp_path)
    hub.lists = False
    for file in cached:
        huggingface_hub.hf_hub_download(NAME, file)
    model = models.load(NAME, dtype="float64")
    assert np.array_equal(model(IDS), tiny()(IDS))
    assert sorted(hub.downloads) == sorted(path.name for path in tmp_path.iterdir())
    assert model._origin.pinned_name == f"{NAME}@{commit}"


def test_only_what_is_needed_is_downloaded(hub, tmp_path):
    publish(hub, tmp_path)
    edit_config(tmp_path, model_type="unheard_of")
    hub.publish("owner/unknown", tmp_path)
    models.from_config(NAME), models.load_tokenizer("owner/unknown")
    with pytest.raises(ValueError, match="model_type is 'unheard_of'"):
        models.load("owner/unknown")
    assert "model.safetensors" not in hub.downloads


def test_a_dense_layer_of_sentence_transformers_is_warned_of(hub, tmp_path, caplog):
    models.save(tiny("bert"), tmp_path)
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "2_Dense/config.json").write_text("{}")
    hub.publish(NAME, tmp_path)
    models.load(NAME)
    assert caplog.messages[-1].endswith("not loaded, being parts of another model: '2_Dense'")


def test_the_mock_serves_data_sets(hub):
    files = {"data/train.jsonl": "old", "README.md": ""}
    commit = hub.publish(NAME, files, repo_type="dataset")
    hub.publish(NAME, files | {"data/train.jsonl": "new"}, repo_type="dataset")
    assert huggingface_hub.list_repo_files(NAME, repo_type="dataset") == sorted(files)
    folder = huggingface_hub.snapshot_download(
        NAME, repo_type="dataset", revision=commit, allow_patterns="data/*"
    )
    assert [path.read_text() for path in hub.cache.glob(f"*/snapshots/{commit}/*/*")] == ["old"]
    assert folder.endswith(commit)
