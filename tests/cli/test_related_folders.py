"""Runs that depend on another folder, or share theirs."""

import shutil

import pytest

from tests.cli.support import TINY, refusal, snapshot, succeed

FLAGS = (*TINY[2:], "--steps", 2)


@pytest.fixture
def base(tmp_path, trained):
    return shutil.copytree(trained, tmp_path / "base")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_adapters_are_not_put_on_a_base_that_has_changed(tmp_path, base, dtype):
    first, second = tmp_path / "first", tmp_path / "second"
    for model, out in ((base, first), (first, second)):
        succeed("train", "--model", model, "--out", out, "--lora-rank", 2, "--dtype", dtype, *FLAGS)
    succeed("train", "--out", second, "--resume", "--steps", 3)
    succeed("eval", "--model", second, "--eval-rows", 1)

    replacing = ("train", "--model", second, "--out", base, "--overwrite", *FLAGS)
    assert "the base model of --model is in --out" in refusal(*replacing)

    succeed("train", "--out", first, "--resume", "--steps", 3)
    assert f"{first} has other weights" in refusal("generate", "--model", second)
    succeed("train", "--out", base, "--resume", "--steps", 42)
    assert f"{base} has other weights" in refusal("eval", "--model", first)
    assert f"{base} has other weights" in refusal("train", "--out", first, "--resume")


def test_distillation_does_not_resume_with_another_teacher(tmp_path, base):
    succeed("distill", "--teacher", base, "--out", tmp_path / "run", *FLAGS)
    resume = ("distill", "--out", tmp_path / "run", "--resume", "--steps", 3)
    succeed(*resume)
    succeed("train", "--out", base, "--resume", "--steps", 42)
    assert f"{base} has other weights" in refusal(*resume)


def test_export_leaves_a_run_and_its_base_alone(tmp_path, trained):
    base, run = tmp_path / "base", tmp_path / "run"
    succeed("export", "--model", trained, "--out", base)
    succeed("train", "--model", base, "--out", run, "--lora-rank", 2, *FLAGS)
    before = snapshot(tmp_path)
    for out, message in ((base, "base model"), (run, "a run"), (run / "checkpoint", "a run")):
        assert message in refusal("export", "--model", run, "--out", out, "--overwrite")
    assert snapshot(tmp_path) == before


def test_a_run_is_not_hidden_by_a_model_in_its_folder(tmp_path, trained):
    succeed("export", "--model", trained, "--out", tmp_path / "shared")
    scores = set()
    for name in ("shared", "own"):
        succeed("train", "--out", tmp_path / name, *TINY, "--steps", 1)
        scores.add(succeed("eval", "--model", tmp_path / name, "--eval-rows", 2))
    assert len(scores) == 1


def test_held_out_text_does_not_become_training_text_on_a_resume(base, documents):
    assert "--eval-data" in refusal("train", "--out", base, "--resume", "--eval-data", documents)


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    succeed("train", "--out=~/run", *TINY, "--steps", 1)
    assert (tmp_path / "home/run/checkpoint").is_dir()
