"""Kept checkpoints and damaged files, as the commands show them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ruda_np import checkpoint, models
from tests.checkpoint.support import flip
from tests.cli.support import BRIEF, column, refusal, run_cli, snapshot, succeed, weights
from tests.support import mpi

IDS = [[*b"A run"]]
STORED = Path(__file__).with_name("format_2_kept")
RESUME = ("train", "--out", "run", "--data", "text.jsonl", "--resume")
# The losses from step 3 on and the held-out losses, from a run that was not stopped.
UNBROKEN = [5.713944, 5.878894, 5.760691, 5.476243, 5.894679, 5.877269, 5.871051]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    """Never write format_2_kept/ again. It was stopped in the evaluation of step 4 of 6."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.parametrize("flags", [(), ("--resume-from", 3), ("--resume-from", "best")])
def test_the_stored_run_goes_on_from_each_checkpoint_as_it_would_have(flags):
    succeed(*RESUME, *flags)
    assert column("run", "step") == [1, 2, 3, 4, 5, 6]
    found = column("run", "loss")[2:] + column("run", "eval_loss")
    assert found == pytest.approx(UNBROKEN, abs=1e-4)
    assert Path("run/abandoned-1").exists() == bool(flags)


def test_a_kept_checkpoint_serves_as_a_model():
    score = succeed("eval", "--model", "run/kept/best", "--data", "text.jsonl", "--json")
    succeed("export", "--model", "run/kept/step-2", "--out", "exported")
    same = succeed("eval", "--model", "exported", "--data", "text.jsonl", "--seq-len", 8, "--json")
    assert json.loads(score)["loss"] == pytest.approx(json.loads(same)["loss"])
    expected = models.from_config("run").eval()
    checkpoint.load("run/kept/step-2", expected)
    assert np.array_equal(models.load("exported")(IDS), expected(IDS))
    assert not np.array_equal(models.load("run")(IDS), expected(IDS))
    flags = ("--prompt", "A run", "--max-new-tokens", 3)
    assert succeed("generate", "--model", "run/kept/best", *flags) == succeed(
        "generate", "--model", "exported", *flags
    )


def test_a_wrong_name_for_one_changes_nothing():
    before = snapshot(".")
    for *arguments, message in [
        (
            *RESUME,
            "--resume-from",
            1,
            "--resume-from is 1, but run has only these checkpoints: 2, 3, 4, best",
        ),
        (*RESUME, "--resume-from", "last", "expected a step or best"),
        (*RESUME[:-1], "--resume-from", 2, "--overwrite", "--resume-from does not go with"),
        ("generate", "--model", "run/kept/step-1", "name run/kept/step-3 as the model"),
        ("train", "--out", "run/kept/best", "is part of the run in run"),
        ("train", "--out", "run", "--overwrite", "--model", "run/kept/best", "--model is in --out"),
        ("export", "--model", "run", "--out", "run/kept/best", "--overwrite", "belongs to a run"),
    ]:
        assert message in refusal(*arguments)
    assert snapshot(".") == before


READERS = [RESUME, ("generate", "--model", "run"), ("export", "--model", "run", "--out", "new")]
READERS += [("eval", "--model", "run", "--data", "text.jsonl")]


@pytest.mark.parametrize("path", sorted(STORED.glob("run/model/*")), ids=lambda path: path.name)
def test_a_damaged_file_of_the_model_is_named(path):
    path = path.relative_to(STORED)
    flip(path, path.read_bytes().index(b" "))
    before = snapshot(".")
    for command in READERS:
        assert f"{path} is damaged" in refusal(*command)
    assert snapshot(".") == before
    if path.name != "SHA256SUMS":
        path.unlink()
        with pytest.raises(ValueError, match=f"{path} is missing; restore it"):
            models.load("run")


def test_an_edit_on_purpose_is_taken_once_the_list_is_deleted():
    config = Path("run/model/config.json")
    config.write_text(config.read_text() + "\n")
    assert "or delete run/model/SHA256SUMS" in refusal(*RESUME)
    Path("run/model/SHA256SUMS").unlink()
    succeed(*RESUME)
    config.write_text(config.read_text() + "\n")
    assert "config.json is damaged or edited" in refusal(*RESUME)


@pytest.mark.parametrize(
    ("name", "position"), [("shard*", -1), ("manifest*", 0), ("manifest*", -9)]
)
def test_a_damaged_checkpoint_names_an_earlier_one(name, position):
    succeed(*RESUME)
    expected = weights("run")
    flip(path := next(Path("run/checkpoint").glob(name)), position)
    for command in READERS:
        message = refusal(*command)
        assert f"{path} is " in message
        assert "resume with --resume-from 5, or name run/kept/step-5 as the model" in message
    succeed(*RESUME, "--resume-from", 5)
    assert weights("run") == expected


def test_a_change_to_the_settings_file_is_told():
    settings = Path("run/settings.toml")
    assert "warning" not in run_cli(*RESUME, "--stop-after", 5).err
    settings.write_text(settings.read_text().replace("lr = 0.006", "lr = 0.096"))
    told = run_cli(*RESUME).err
    assert "run/settings.toml differs from the settings of step 5" in told
    assert told.endswith("and counts: lr is 0.096, was 0.006\n")


def test_a_command_whose_pipe_closes_saves_and_has_the_status_of_sigpipe():
    reader, writer = os.pipe()
    os.close(reader)
    flags = ("--out", "new", "--model", "run", "--data", "text.jsonl", *BRIEF, "--seq-len", 8)
    command = [sys.executable, "-m", "ruda_np", "train", *map(str, flags)]
    ended = subprocess.run(
        command, stdout=writer, stderr=writer, env=mpi.environment(), timeout=300
    )
    os.close(writer)
    assert ended.returncode == 128 + signal.SIGPIPE
    assert checkpoint.read_extra("new/checkpoint")["step"] == 1
