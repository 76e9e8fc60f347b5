"""Stopping a run, and going on with it."""

import os
import shutil
import signal

import pytest

from ruda_np.training import signals
from ruda_np.training.metrics import MetricsLog
from tests.checkpoint.support import flip, room_for
from tests.cli.support import BRIEF, column, refusal, run_cli, snapshot, succeed, weights


@pytest.fixture
def signal_at(monkeypatch):
    """Arrange for signals to arrive during the steps given as keys."""

    def arrange(by_step):
        write = MetricsLog.write

        def write_then_signal(log, line):
            write(log, line)
            if number := by_step.pop(line["step"] + 1, None):
                os.kill(os.getpid(), number)

        monkeypatch.setattr(MetricsLog, "write", write_then_signal)

    return arrange


@pytest.mark.parametrize(
    ("command", "flags", "number"),
    [
        ("train", ("--hidden-size", 32, "--layers", 1), signal.SIGINT),
        ("train", ("--model", "MODEL", "--dtype", "bfloat16"), signal.SIGTERM),
        (
            "train",
            ("--model", "MODEL", "--dtype", "float16", "--optimizer", "adamw"),
            signal.SIGINT,
        ),
        ("train", ("--model", "MODEL"), signal.SIGTERM),
        ("train", ("--model", "MODEL", "--lora-rank", 2, "--lora-dropout", 0.2), signal.SIGINT),
        ("distill", ("--teacher", "MODEL"), signal.SIGINT),
    ],
)
def test_an_interrupted_run_resumes_bit_for_bit(
    tmp_path, with_dropout, signal_at, command, flags, number
):
    flags = [with_dropout if flag == "MODEL" else flag for flag in (*flags, *BRIEF, "--steps", 4)]
    handler = signal.getsignal(signal.SIGINT)
    succeed(command, "--out", tmp_path / "whole", *flags)
    signal_at({2: number})
    stopped = run_cli(command, "--out", tmp_path / "parts", *flags)
    assert (stopped.code, column(tmp_path / "parts", "step")) == (128 + number, [1, 2])
    assert "Saved step 2" in stopped.out
    assert stopped.out.endswith(f": ruda-np {command} --out {tmp_path / 'parts'} --resume\n")

    succeed(command, "--out", tmp_path / "parts", "--resume")
    for name in ("step", "loss", "lr", "eval_loss", "initial_eval_loss"):
        assert column(tmp_path / "parts", name) == column(tmp_path / "whole", name)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_second_ctrl_c_stops_at_once_and_says_what_is_left(
    tmp_path, new_model, signal_at, monkeypatch, capfd
):
    monkeypatch.setattr(signals, "_REPEAT_SECONDS", -1)
    signal_at({4: signal.SIGINT, 5: signal.SIGINT})
    flags = (*new_model, *BRIEF, "--steps", 9, "--save-every", 2)
    stopped = run_cli("train", "--out", tmp_path, *flags)
    assert "Saving at the end of this step" in capfd.readouterr().out
    assert stopped.code == 128 + signal.SIGINT
    assert "The checkpoint of step 2 is intact. To go on" in stopped.out


def test_after_a_crash_the_steps_since_sigusr1_are_done_again_once(tmp_path, new_model, signal_at):
    signal_at({2: signal.SIGUSR1, 5: signal.SIGUSR2})
    before = signal.signal(signal.SIGUSR2, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_cli("train", "--out", tmp_path, *new_model, *BRIEF, "--steps", 6, "--save-every", 6)
    signal.signal(signal.SIGUSR2, before)
    losses = column(tmp_path, "loss")
    assert "resuming after step 2" in succeed("train", "--out", tmp_path, "--resume")
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]
    assert column(tmp_path, "loss")[:4] == losses


def test_a_finished_run_can_be_extended_but_not_changed(tmp_path, new_model, trained, documents):
    run = shutil.copytree(trained, tmp_path / "run")
    assert "a larger --steps extends it" in succeed("train", "--out", run, "--resume")
    before = snapshot(run)
    for command, *flags, message in [
        ("train", "holds a run already"),
        ("train", "--resume", "--seed", 1, "--seed is 1, but the run to resume has 0"),
        ("train", "--resume", "--steps", 3, "the run is at step 40"),
        ("train", "--resume", "--data", documents, "is not what the run was trained on"),
        ("train", "--resume", "--model", run, "--model is"),
        ("train", "--overwrite", "--data", tmp_path / "none.txt", "no file"),
        ("train", "--overwrite", "--model", run, "--model is in --out"),
        ("distill", "--resume", "resume it with `ruda-np train`"),
    ]:
        assert message in refusal(command, "--out", run, *flags)
        assert snapshot(run) == before
    succeed("train", "--out", run, "--resume", "--steps", 42)
    assert column(run, "step") == list(range(1, 43))

    (shard,) = run.glob("checkpoint/*.safetensors")
    flip(shard, -1)
    before = snapshot(run)
    assert f"{shard} is damaged" in refusal("train", "--out", run, "--resume", "--steps", 43)
    assert snapshot(run) == before

    (run / "notes.txt").write_text("mine")
    succeed("train", "--out", run, "--overwrite", *new_model, *BRIEF, "--steps", 1)
    assert (column(run, "step"), (run / "notes.txt").read_text()) == ([1], "mine")


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, new_model):
    run = tmp_path / "run"
    (tmp_path / "text.txt").write_text("Some words to learn. " * 9)
    flags = ("--out", run, "--data", tmp_path / "text.txt", *new_model, *BRIEF)
    succeed("train", *flags, "--steps", 2)
    with room_for(50_000):
        message = refusal("train", *flags, "--resume", "--steps", 3, code=1)
    assert "step 3 cannot be saved" in message
    assert "The checkpoint of step 2 is intact" in message
    succeed("train", *flags, "--resume")
    assert column(run, "step") == [1, 2, 3]


def test_a_run_that_never_saved_says_how_to_start_again(tmp_path, trained):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "checkpoint/manifest.json").unlink()
    assert "a run already; add --overwrite" in refusal("train", "--out", run)
    assert "start again with --overwrite" in refusal("train", "--out", run, "--resume")
    assert "has not saved yet" in refusal("generate", "--model", run)


def test_bad_metrics_or_no_settings_stop_a_resume_before_it_changes_anything(tmp_path, trained):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "metrics.jsonl").write_text("my notes\n")
    before = snapshot(run)
    assert "line 1: found my notes" in refusal("train", "--out", run, "--resume", "--steps", 41)
    assert snapshot(run) == before
    (run / "settings.toml").unlink()
    assert "settings.toml is missing" in refusal("train", "--out", run, "--resume")
