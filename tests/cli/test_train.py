import math
import shutil
import tomllib

import numpy as np
import pytest
from safetensors.numpy import load_file

from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.cli._runs.opening import open_model
from ruda_np.training import trainer
from tests.cli.support import (
    BRIEF,
    TINY,
    column,
    metrics,
    refusal,
    snapshot,
    succeed,
)
from tests.cpu.support import matrix_unit, threads, unit_setting


def test_the_default_model_has_about_a_million_parameters_and_writes_a_sample(tmp_path):
    flags = ("--steps", 1, "--batch-size", 1, "--eval-rows", 1, "--sample-tokens", 5)
    out = succeed("train", "--out", tmp_path, *flags, "--prompt", "[red]\x1b[2J")
    assert "Model: 943,032 parameters" in out
    assert "A sample:\n\n[red]\\x1b[2J" in out
    assert "\x1b" not in out
    assert column(tmp_path, "loss") == [pytest.approx(math.log(257), abs=0.3)]


def test_the_banner_names_the_threads_and_the_matrix_unit(tmp_path):
    with threads(2), matrix_unit("plain"):
        out = succeed("train", "--out", tmp_path, *BRIEF, "--steps", 1, "--dtype", "bfloat16")
    assert "Cores: 2 threads a rank, products on the plain form of a matrix unit\n" in out


def test_a_bad_matrix_unit_is_refused_before_training(tmp_path):
    with unit_setting("fast"):
        message = refusal("train", "--out", tmp_path / "run", *BRIEF, "--dtype", "bfloat16")
    assert "RUDA_NP_MATRIX_UNIT is 'fast', expected one of auto, off" in message
    assert not (tmp_path / "run" / "settings.toml").exists()


def test_a_sample_that_cannot_be_made_is_refused_before_training(tmp_path, with_dropout):
    model = shutil.copytree(with_dropout, tmp_path / "model")
    (model / "generation_config.json").write_text("{")
    flags = ("--model", model, *BRIEF, "--steps", 1, "--sample-tokens", 1)
    assert "generation_config.json" in refusal("train", "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_a_run_learns_and_records_every_step(trained):
    lines = metrics(trained)
    assert [line["step"] for line in lines] == list(range(1, 41))
    assert [line["step"] for line in lines if "eval_loss" in line] == [10, 20, 30, 40]
    assert all(line["tokens_per_second"] > 0 and line["peak_memory_bytes"] > 1e7 for line in lines)
    # Byte frequencies alone give 3.2.
    assert lines[-1]["eval_loss"] < 2.9
    rates = column(trained, "lr")
    assert rates[:3] + rates[-1:] == pytest.approx([0.01, 0.02, 0.02, 0.02 / 38])


def test_the_saved_settings_repeat_the_run(tmp_path, trained):
    assert tomllib.loads((trained / "settings.toml").read_text())["warmup_steps"] == 2
    succeed("train", "--out", tmp_path, "--config", trained / "settings.toml", "--steps", 3)
    assert column(tmp_path, "loss") == column(trained, "loss")[:3]


def test_accumulation_and_recomputation_change_no_result(tmp_path, with_dropout, documents):
    def measured(*flags):
        flags += ("--model", with_dropout, "--data", documents, "--steps", 3, "--lr", 0.01)
        succeed("train", "--out", tmp_path, "--overwrite", *BRIEF, "--dtype", "float64", *flags)
        return [x for name in ("loss", "grad_norm", "eval_loss") for x in column(tmp_path, name)]

    expected = pytest.approx(measured(), 1e-10)
    assert measured("--micro-batch-size", 2) == expected
    assert measured("--micro-batch-size", 1, "--recompute") == expected


def test_what_is_not_a_run_is_never_replaced(tmp_path):
    (tmp_path / "model").mkdir()
    assert "is not part of a run" in refusal("train", "--out", tmp_path, "--overwrite")
    with RunFolder(tmp_path / "model") as other_job:
        other_job.claim(resume=False, overwrite=False)
        assert "another job" in refusal("train", "--out", tmp_path / "model")


def test_weights_beside_a_copy_of_a_run_s_settings_are_never_replaced(
    tmp_path, trained, with_dropout
):
    shutil.copy(trained / "settings.toml", tmp_path)
    shutil.copytree(with_dropout, tmp_path / "model")
    before = snapshot(tmp_path)
    assert "holds a model's weights" in refusal("train", "--out", tmp_path, "--overwrite")
    assert snapshot(tmp_path) == before
    assert open_model(str(tmp_path / "model")).run is None


def test_a_model_too_large_for_the_memory_gets_one_message(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "read_weights", lambda *_: np.empty(1 << 60, np.uint8))
    assert "out of memory" in refusal("train", "--out", tmp_path / "run", *TINY, code=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--steps", 0), "--steps is 0, expected an integer from 1"),
        (("--steps", "many"), "--steps"),
        (("--lr", "nan"), "--lr is nan"),
        (("--dtype", "int8"), "--dtype"),
        (("--device", "tpu"), "--device: device is 'tpu'"),
        (("--stepz", 3), "--stepz"),
        (("--resume",), "no checkpoint to resume from"),
        (("--tensor-parallel", 2), "does not divide the 1 rank"),
        (("--seq-len", 300000), "is too short"),
        (("--config", "none.toml"), "none.toml cannot be read"),
        (("--data", "[bold]\x1b]0;x\x07.txt"), "[bold]\\x1b]0;x\\x07.txt"),
        (("--model", "."), "has no config.json"),
    ],
)
def test_bad_input_gets_one_message_and_creates_nothing(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("train", "--out", "run", *flags)
    assert not list(tmp_path.iterdir())


def test_a_diverging_run_stops_and_saves_no_bad_weights(tmp_path):
    flags = ("--lr", 1e6, "--weight-decay", 1e6, "--save-every", 1, "--steps", 20)
    message = refusal("train", "--out", tmp_path, *TINY, *flags, code=1)
    assert "lower --lr" in message
    assert all(np.isfinite(p.data).all() for p in open_model(str(tmp_path)).model.parameters())


def test_lora_trains_and_saves_adapters_only(tmp_path, trained):
    flags = ("--model", trained, "--lora-rank", 2, "--lr", 0.01, "--steps", 3, *BRIEF)
    wrong = refusal("train", "--out", tmp_path / "lora", *flags, "--lora-target", "c_attn")
    assert wrong.startswith("error: --lora-target: no Linear matches ['c_attn']")
    succeed("train", "--out", tmp_path / "lora", *flags, "--lora-target", "up_proj")
    (shard,) = tmp_path.glob("lora/checkpoint/*.safetensors")
    assert {key.split(".mlp.")[1] for key in load_file(shard)} == {
        "up_proj.lora_a",
        "up_proj.lora_b",
    }
    base_loss = pytest.approx(column(trained, "eval_loss")[-1], 1e-6)
    assert column(tmp_path / "lora", "initial_eval_loss") == [base_loss]

    opened = open_model(str(tmp_path / "lora" / "checkpoint"))
    assert opened.base == str(trained)
    assert opened.model.blocks[0].mlp.up_proj.lora_b.data.any()
    succeed("train", "--out", tmp_path / "next", "--model", tmp_path / "lora", "--steps", 1, *BRIEF)
    start, end = (
        column(tmp_path / "next", "initial_eval_loss"),
        column(tmp_path / "lora", "eval_loss"),
    )
    assert start == pytest.approx(end, 1e-5)


def test_from_scratch_takes_no_weights_and_eval_data_replaces_the_split(
    tmp_path, trained, documents
):
    copy = shutil.copy(documents, tmp_path / "copy.jsonl")
    flags = ("--model", trained, "--from-scratch", "--data", documents, "--eval-data", copy)
    out = succeed("train", "--out", tmp_path, *flags, "--steps", 1, *BRIEF)
    assert column(tmp_path, "loss")[0] > 5
    tokens = out.split("Data:  ")[1].split()[0]
    assert f"and {tokens} held out" in out
