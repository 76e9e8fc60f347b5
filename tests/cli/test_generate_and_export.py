import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from ruda_np import models
from ruda_np.cli._runs.opening import open_model
from ruda_np.comm.console import printable
from tests.checkpoint.support import flip
from tests.cli.support import BRIEF, refusal, snapshot, succeed
from tests.models.support import IDS, edit_config, read_weights, tiny
from tests.support.compare import assert_close


@pytest.fixture(scope="module")
def folders(tmp_path_factory, new_model):
    root = tmp_path_factory.mktemp("runs")
    (root / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 100)
    models.save(tiny("qwen3_next", "float32"), root / "base")
    models.save(tiny("bert"), root / "bert")
    shared = ("train", "--data", root / "text.txt", "--steps", 2)
    succeed(*shared, *new_model, *BRIEF, "--dtype", "bfloat16", "--out", root / "run")
    lora = ("--model", root / "base", "--lora-rank", 2, "--lr", 0.1)
    succeed(*shared, *BRIEF, *lora, "--out", root / "lora")
    return root


def test_generate_prints_the_prompt_as_it_is_and_then_the_text(folders):
    prompt, model = "[bold]é <|endoftext|>", open_model(str(folders / "run")).model
    text = "".join(models.generate_text(model, prompt, 9, temperature=2.0, top_k=40, seed=3))
    flags = ("--max-new-tokens", 9, "--temperature", 2, "--top-k", 40, "--seed", 3)
    out = succeed("generate", "--model", folders / "run", "--prompt", prompt, *flags)
    assert out == printable(f"{prompt}{text}\n")


def test_generate_refuses_bad_input(folders):
    assert "is an encoder" in refusal("generate", "--model", folders / "bert")
    assert "there is no folder" in refusal("generate", "--model", folders / "absent")
    assert "--top-p is 0" in refusal("generate", "--model", folders / "base", "--top-p", 0)
    assert "--device: " in refusal("generate", "--model", folders / "run", "--device", "tpu")


def test_generate_by_default_stops_where_the_positions_end(tmp_path):
    model = tiny("gpt2")
    model.tokenizer = models.Decoder(models.DecoderConfig(hidden_size=8)).tokenizer
    models.save(model, tmp_path)
    flags = ("generate", "--model", tmp_path, "--prompt", "ab")
    assert succeed(*flags) == succeed(*flags, "--max-new-tokens", 13)
    assert "16 positions" in refusal(*flags, "--max-new-tokens", 128)


def test_a_run_s_weights_are_read_late_but_damage_stops_a_command_before_its_work(
    folders, tmp_path
):
    run = shutil.copytree(folders / "run", tmp_path / "run")
    assert all(parameter.is_deferred for parameter in open_model(str(run)).model.parameters())
    (shard,) = run.glob("checkpoint/*.safetensors")
    flip(shard, -1)
    out = ("--out", tmp_path / "out")
    for command in (("generate",), ("eval",), ("export", *out), ("train", *out)):
        assert f"{shard} is damaged" in refusal(*command, "--model", run)
    assert list(tmp_path.iterdir()) == [run]


def test_export_keeps_the_run_s_dtype_and_overwrites_only_when_asked(folders, tmp_path):
    command = ("export", "--model", folders / "run", "--out", tmp_path)
    succeed(*command)
    assert {array.dtype.name for array in read_weights(tmp_path).values()} == {"bfloat16"}
    exported, run = (models.load(at, dtype="bfloat16") for at in (tmp_path, folders / "run"))
    assert np.array_equal(exported(IDS), run(IDS))
    before = snapshot(tmp_path)
    assert "--overwrite" in refusal(*command, "--dtype", "float32")
    assert "no LoRA layers" in refusal(*command, "--adapter", "--overwrite")
    assert snapshot(tmp_path) == before
    succeed(*command, "--dtype", "float32", "--overwrite")
    assert {array.dtype.name for array in read_weights(tmp_path).values()} == {"float32"}


def test_a_wider_dtype_takes_the_masters_of_a_bfloat16_run(folders, tmp_path):
    """AdamW's first step moves each weight by the rate, which bfloat16 cannot show beside 1."""
    models.save(tiny("llama", "float32"), tmp_path / "base")
    run, norm = tmp_path / "run", "model.norm.weight"
    flags = ("--model", tmp_path / "base", "--data", folders / "text.txt", "--dtype", "bfloat16")
    flags += ("--weight-rounding", "nearest")
    succeed(
        "train", "--out", run, *flags, *BRIEF, "--steps", 1, "--lr", 1e-3, "--optimizer", "adamw"
    )
    for dtype, step in ("float32", 1e-3), ("float64", 1e-3), ("float16", 1e-3), ("bfloat16", 0):
        succeed("export", "--model", run, "--out", tmp_path / dtype, "--dtype", dtype)
        exported = read_weights(tmp_path / dtype)[norm]
        assert np.abs(exported.astype(float) - 1) == pytest.approx(step, rel=0.03)
        assert np.array_equal(models.load(run, dtype=dtype).model.norm.weight.data, exported)


def test_a_bfloat16_export_keeps_the_small_updates_that_the_run_has_seen(folders, tmp_path):
    """AdamW's first step moves each master by the rate: far less than most weights' last place."""
    run, base = tmp_path / "run", tmp_path / "base"
    models.save(tiny("llama", "bfloat16"), base)
    flags = ("--model", base, "--data", folders / "text.txt", "--dtype", "bfloat16", "--lr", 1e-5)
    flags += ("--weight-decay", 0)
    succeed("train", "--out", run, *flags, *BRIEF, "--steps", 1, "--optimizer", "adamw")

    def exported(name, *dtype):
        succeed("export", "--model", run, "--out", tmp_path / name, *dtype)
        return joined(read_weights(tmp_path / name))

    def joined(weights):
        return np.concatenate([weights[name].astype(float).ravel() for name in sorted(weights)])

    start, own = joined(read_weights(base)), exported("own")
    assert np.array_equal(exported("half", "--dtype", "bfloat16"), own)
    update = exported("wide", "--dtype", "float32") - start
    assert np.abs(update).max() == pytest.approx(1e-5, rel=0.1)
    assert (own - start) @ update == pytest.approx(update @ update, rel=0.1)


def test_the_adapters_of_a_bfloat16_run_have_masters_too(folders, tmp_path):
    flags = ("--model", folders / "base", "--data", folders / "text.txt", "--lora-rank", 2)
    flags += ("--weight-rounding", "nearest")
    succeed("train", "--out", tmp_path / "run", *flags, *BRIEF, "--steps", 2, "--dtype", "bfloat16")
    stored = []
    for name, dtype in ("own", ()), ("wide", ("--dtype", "float32")):
        succeed(
            "export", "--model", tmp_path / "run", "--out", tmp_path / name, "--adapter", *dtype
        )
        stored.append(load_file(tmp_path / name / "adapter_model.safetensors"))
    own, wide = stored
    assert all(np.array_equal(wide[key].astype(own[key].dtype), own[key]) for key in own)
    assert not any(np.array_equal(wide[key], own[key].astype("float32")) for key in own)

    for dtype in ("bfloat16", "float32"):
        succeed("export", "--model", tmp_path / "run", "--out", tmp_path / dtype, "--dtype", dtype)
    half, single = (read_weights(tmp_path / dtype) for dtype in ("bfloat16", "float32"))
    assert all(np.array_equal(single[key].astype(half[key].dtype), half[key]) for key in half)


def test_a_float32_lora_run_finds_its_bfloat16_base_run_unchanged(folders, tmp_path):
    flags = ("--model", folders / "run", "--data", folders / "text.txt", "--lora-rank", 2)
    succeed("train", "--out", tmp_path, *flags, *BRIEF, "--steps", 1, "--dtype", "float32")
    tuned, base = models.load(tmp_path), models.load(folders / "run", dtype="bfloat16")
    table = base.model.embed_tokens.weight.data.astype("float32")
    assert np.array_equal(tuned.model.embed_tokens.weight.data, table)


@pytest.mark.parametrize("flags", [(), ("--adapter",)])
def test_a_lora_run_is_exported_with_its_own_template_and_end_tokens(flags, folders, tmp_path):
    run = shutil.copytree(folders / "lora", tmp_path / "run")
    (run / "model/SHA256SUMS").unlink()
    (run / "model/chat_template.jinja").write_text("{{ messages }}")
    edit_config(run / "model", "generation_config.json", eos_token_id=[256, 10])
    succeed("export", "--model", run, "--out", tmp_path / "out", *flags)
    models.save(models.load(tmp_path / "out"), tmp_path / "again")
    for out in tmp_path / "out", tmp_path / "again":
        assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
        assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [256, 10]


def test_an_adapter_replaces_the_merged_model_that_it_would_be_added_to(folders, tmp_path):
    command = ("export", "--model", folders / "lora", "--out", tmp_path, "--overwrite")
    succeed(*command)
    merged = models.load(tmp_path)(IDS)
    succeed(*command, "--adapter")
    assert_close(models.load(tmp_path)(IDS), merged, 1e-5)


def test_a_lora_run_on_a_revision_opens_offline_and_names_it_for_peft(folders, hub, tmp_path):
    commit = hub.publish("owner/base", folders / "base")
    hub.publish("owner/base", folders / "bert")
    flags = ("--model", f"owner/base@{commit}", "--data", folders / "text.txt", "--lora-rank", 2)
    succeed("train", "--out", tmp_path / "run", *flags, *BRIEF, "--steps", 2, "--lr", 0.1)
    hub.go_offline()
    succeed("export", "--model", tmp_path / "run", "--out", tmp_path / "adapter", "--adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("owner/base", commit)
    assert_close(models.load(tmp_path / "adapter")(IDS), models.load(folders / "lora")(IDS), 1e-5)


def test_export_of_a_lora_run(folders, tmp_path):
    expected = open_model(str(folders / "lora")).model(IDS).numpy()
    assert np.abs(expected - models.load(folders / "base")(IDS).numpy()).max() > 0.01
    succeed("export", "--model", folders / "lora", "--out", tmp_path / "merged")
    assert_close(models.load(tmp_path / "merged")(IDS), expected, 1e-5)

    succeed("export", "--model", folders / "lora", "--out", tmp_path / "adapter", "--adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(folders / "base")
    assert (settings["r"], settings["lora_alpha"]) == (2, 4)
    flags = ("--prompt", "The", "--max-new-tokens", 5, "--model")
    texts = [succeed("generate", *flags, at) for at in (tmp_path / "adapter", folders / "lora")]
    assert texts[0] == texts[1] != succeed("generate", *flags, folders / "base")
