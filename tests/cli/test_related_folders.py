"""Runs that depend on another folder, or share theirs."""

import shutil

import pytest

from ruda_np import models
from ruda_np.checkpoint import loading
from tests.cli.support import BRIEF, TINY, refusal, run_cli, snapshot, succeed

FLAGS = (*BRIEF, "--steps", 2)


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


def test_nothing_is_written_over_a_run_or_its_base(tmp_path, trained):
    base, run = tmp_path / "base", tmp_path / "run"
    succeed("export", "--model", trained, "--out", base)
    succeed("train", "--model", base, "--out", run, "--lora-rank", 2, *FLAGS)
    succeed("export", "--model", run, "--out", tmp_path / "adapter", "--adapter")
    before = snapshot(tmp_path)
    for model in (run, tmp_path / "adapter"):
        assert "base model" in refusal("export", "--model", model, "--out", base, "--overwrite")
    for out in (run, run / "checkpoint", run / "model"):
        assert "a run" in refusal("export", "--model", run, "--out", out, "--overwrite")
    assert "is part of the run" in refusal("train", "--out", run / "checkpoint")
    assert snapshot(tmp_path) == before


def test_a_run_is_not_hidden_by_a_model_in_its_folder(tmp_path, new_model, trained):
    succeed("export", "--model", trained, "--out", tmp_path / "shared")
    scores = set()
    for name in ("shared", "own"):
        succeed("train", "--out", tmp_path / name, *new_model, *BRIEF, "--steps", 1)
        scores.add(succeed("eval", "--model", tmp_path / name, "--eval-rows", 2))
    assert len(scores) == 1


def test_held_out_text_does_not_become_training_text_on_a_resume(base, documents):
    assert "--eval-data" in refusal("train", "--out", base, "--resume", "--eval-data", documents)


def test_a_base_or_a_teacher_may_move(tmp_path, base):
    lora, student, moved = tmp_path / "lora", tmp_path / "student", tmp_path / "moved"
    succeed("train", "--model", base, "--out", lora, "--lora-rank", 2, *FLAGS)
    succeed("distill", "--teacher", base, "--out", student, *FLAGS)
    succeed("train", "--model", base, "--out", tmp_path / "other", *FLAGS)
    base.rename(moved)
    assert f"change `model` in {lora}/settings.toml" in refusal("generate", "--model", lora)
    for command, run, flag in (("train", lora, "--model"), ("distill", student, "--teacher")):
        resume = (command, "--out", run, "--resume", "--steps", 3, flag)
        assert f"{tmp_path}/other has other weights" in refusal(*resume, tmp_path / "other")
        succeed(*resume, moved)
    succeed("generate", "--model", lora, "--max-new-tokens", 1)


def test_an_adapter_on_a_run_comes_with_a_warning(tmp_path, trained):
    succeed("train", "--model", trained, "--out", tmp_path / "lora", "--lora-rank", 2, *FLAGS)
    outcome = run_cli("export", "--model", tmp_path / "lora", "--out", tmp_path / "a", "--adapter")
    assert outcome.code == 0
    assert f"export {trained} too" in outcome.err


@pytest.fixture
def with_kept(tmp_path):
    succeed("train", "--out", tmp_path / "run", *TINY, "--steps", 2, "--save-every", 1)
    return tmp_path / "run/kept/step-1"


def test_a_kept_checkpoint_opens_through_a_link_and_from_inside(tmp_path, with_kept, monkeypatch):
    (tmp_path / "link").symlink_to(with_kept)
    monkeypatch.chdir(with_kept.parent)
    names = with_kept, tmp_path / "link", with_kept.name, tmp_path / "run"
    tables = [table(models.load(name)) for name in names]
    assert tables[0] == tables[1] == tables[2] != tables[3]


def test_adapters_on_a_kept_checkpoint_get_a_warning(tmp_path, with_kept):
    for name, model in {"kept": with_kept, "latest": tmp_path / "run"}.items():
        done = run_cli(
            "train", "--out", tmp_path / name, "--model", model, "--lora-rank", 2, *FLAGS
        )
        assert (done.code, "start from an export" in done.err) == (0, name == "kept")


@pytest.mark.parametrize("name", ["kept", "abandoned-carts"])
def test_the_users_data_may_lie_in_out_under_a_name_like_the_runs(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "a.txt").write_text("some words " * 99)
    flags = ("--out", tmp_path, "--data", tmp_path, *TINY, "--save-every", 1)
    succeed("train", *flags, "--steps", 3)
    succeed("train", *flags, "--steps", 4, "--resume")


def table(model):
    return model.lm_head.weight.data.tobytes()


def test_a_model_stays_readable_while_its_run_trains_on(with_kept):
    run = with_kept.parent.parent
    expected, unread = table(models.load(run)), models.load(run)
    succeed("train", "--out", run, "--resume", "--steps", 3, "--keep-checkpoints", 0)
    assert table(unread) == expected != table(models.load(run))


def test_a_save_between_the_manifest_and_the_shards_is_no_damage(with_kept, monkeypatch):
    run, hold = with_kept.parent.parent, loading.hold

    def after_a_save(*arguments):
        monkeypatch.undo()
        succeed("train", "--out", run, "--resume", "--steps", 3)
        return hold(*arguments)

    monkeypatch.setattr(loading, "hold", after_a_save)
    assert table(models.load(run)) == table(models.load(run)) != table(models.load(with_kept))


def test_more_shards_than_can_be_held_open_are_read_and_checked(with_kept, monkeypatch):
    expected = table(models.load(with_kept))
    monkeypatch.setattr(loading, "_MOST_HELD", 0)
    assert table(models.load(with_kept)) == expected
    next(with_kept.glob("shard-*")).unlink()
    with pytest.raises(ValueError, match="safetensors is missing"):
        models.load(with_kept)
