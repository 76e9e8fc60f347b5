import math
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

import ruda_np as rn
from ruda_np import models
from ruda_np.training import trainer
from ruda_np.training.metrics import MetricsLog
from ruda_np.training.run_folder import RunFolder
from ruda_np.training.runs import open_model
from tests.checkpoint.test_atomic import room_for
from tests.checkpoint.test_damage import flip
from tests.cli.support import TINY, column, metrics, refusal, run_cli, snapshot, succeed, weights


def test_the_default_model_has_about_a_million_parameters_and_writes_a_sample(tmp_path):
    flags = ("--steps", 1, "--batch-size", 1, "--eval-rows", 1, "--sample-tokens", 5)
    out = succeed("train", "--out", tmp_path, *flags, "--prompt", "[red]\x1b[2J")
    assert "Model: 943,032 parameters" in out
    assert "A sample:\n\n[red]\\x1b[2J" in out
    assert "\x1b" not in out
    assert column(tmp_path, "loss") == [pytest.approx(math.log(257), abs=0.3)]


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


@pytest.fixture(scope="module")
def with_dropout(tmp_path_factory, trained):
    """A Hugging Face folder."""
    source, folder = open_model(str(trained)).model, tmp_path_factory.mktemp("hf") / "model"
    model = models.Decoder(replace(source.config, residual_dropout=0.1, embedding_dropout=0.1))
    model.load_state_dict(source.state_dict())
    models.save(model, folder)
    return folder


@pytest.mark.parametrize(
    "flags", [("--micro-batch-size", 2), ("--micro-batch-size", 1, "--recompute")]
)
def test_accumulation_and_recomputation_change_no_result(tmp_path, with_dropout, documents, flags):
    common = (*TINY[2:], "--model", with_dropout, "--data", documents, "--steps", 3, "--lr", 0.01)
    succeed("train", "--out", tmp_path / "a", *common, "--dtype", "float64")
    succeed("train", "--out", tmp_path / "b", *common, "--dtype", "float64", *flags)
    for name in ("loss", "grad_norm", "eval_loss"):
        assert column(tmp_path / "b", name) == pytest.approx(column(tmp_path / "a", name), 1e-10)


@pytest.fixture
def signal_at(monkeypatch):
    """Arrange for signals to arrive during the steps given as keys."""

    def arrange(signals):
        write = MetricsLog.write

        def write_then_signal(log, line):
            write(log, line)
            if number := signals.pop(line["step"] + 1, None):
                os.kill(os.getpid(), number)

        monkeypatch.setattr(MetricsLog, "write", write_then_signal)

    return arrange


@pytest.mark.parametrize(
    ("command", "flags", "number"),
    [
        ("train", ("--hidden-size", 32), signal.SIGINT),
        ("train", ("--hidden-size", 32, "--dtype", "bfloat16"), signal.SIGTERM),
        (
            "train",
            ("--hidden-size", 32, "--dtype", "float16", "--optimizer", "adamw"),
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
    flags = [
        with_dropout if flag == "MODEL" else flag for flag in (*flags, *TINY[2:], "--steps", 4)
    ]
    succeed(command, "--out", tmp_path / "whole", *flags)
    signal_at({2: number})
    stopped = run_cli(command, "--out", tmp_path / "parts", *flags)
    assert (stopped.code, column(tmp_path / "parts", "step")) == (128 + number, [1, 2])
    assert "Saved step 2" in stopped.out

    succeed(command, "--out", tmp_path / "parts", "--resume")
    for name in ("step", "loss", "lr", "eval_loss", "initial_eval_loss"):
        assert column(tmp_path / "parts", name) == column(tmp_path / "whole", name)
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_after_a_crash_the_steps_since_sigusr1_are_done_again_once(
    tmp_path, signal_at, monkeypatch
):
    signal_at({2: signal.SIGUSR1, 5: signal.SIGUSR2})
    before = signal.signal(signal.SIGUSR2, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_cli("train", "--out", tmp_path, *TINY, "--steps", 6)
    signal.signal(signal.SIGUSR2, before)
    losses = column(tmp_path, "loss")
    assert "resuming after step 2" in succeed("train", "--out", tmp_path, "--resume")
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]
    assert column(tmp_path, "loss")[:4] == losses


def test_without_save_every_a_long_run_is_saved_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SAVE_SECONDS", 0)
    flags = ("--out", tmp_path, *TINY, "--steps", 3, "--overwrite")
    assert "Saved step 2" in run_cli("train", *flags).err
    assert "Saved step 2" not in run_cli("train", *flags, "--save-every", 5).err


def test_a_finished_run_can_be_extended_but_not_changed(tmp_path, trained, documents):
    run = shutil.copytree(trained, tmp_path / "run")
    succeed("train", "--out", run, "--resume")
    before = snapshot(run)
    for command, *flags, message in [
        ("train", "holds a run already"),
        ("train", "--resume", "--seed", 1, "--seed is 1, but the run to resume has 0"),
        ("train", "--resume", "--steps", 3, "the run is at step 40"),
        ("train", "--resume", "--data", documents, "not the text that the run was trained on"),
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
    succeed("train", "--out", run, "--overwrite", *TINY, "--steps", 1)
    assert (column(run, "step"), (run / "notes.txt").read_text()) == ([1], "mine")


def test_what_is_not_a_run_is_never_replaced(tmp_path):
    (tmp_path / "model").mkdir()
    assert "is not part of a run" in refusal("train", "--out", tmp_path, "--overwrite")
    with RunFolder(tmp_path / "model") as other_job:
        other_job.claim(resume=False, overwrite=False)
        assert "another job" in refusal("train", "--out", tmp_path / "model")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--steps", 0), "--steps is 0, expected a whole number from 1"),
        (("--steps", "many"), "--steps"),
        (("--lr", "nan"), "--lr is nan"),
        (("--dtype", "int8"), "--dtype"),
        (("--device", "tpu"), "device is 'tpu'"),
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


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, trained):
    run = shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "text.txt").write_text("Some words to learn. " * 9)
    flags = ("--out", run, "--data", tmp_path / "text.txt", *TINY)
    succeed("train", *flags, "--overwrite", "--steps", 2)
    with room_for(50_000):
        message = refusal("train", *flags, "--resume", "--steps", 3, code=1)
    assert "step 3 cannot be saved" in message
    assert "The checkpoint of step 2 is intact" in message
    succeed("train", *flags, "--resume")
    assert column(run, "step") == [1, 2, 3]


def test_lora_trains_and_saves_adapters_only(tmp_path, trained):
    flags = ("--model", trained, "--lora-rank", 2, "--lr", 0.01, "--steps", 3, *TINY[2:])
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
    succeed(
        "train", "--out", tmp_path / "next", "--model", tmp_path / "lora", "--steps", 1, *TINY[2:]
    )
    start, end = (
        column(tmp_path / "next", "initial_eval_loss"),
        column(tmp_path / "lora", "eval_loss"),
    )
    assert start == pytest.approx(end, 1e-5)


def test_from_scratch_takes_no_weights_and_eval_data_replaces_the_split(
    tmp_path, trained, documents
):
    flags = ("--model", trained, "--from-scratch", "--data", documents, "--eval-data", documents)
    out = succeed("train", "--out", tmp_path, *flags, "--steps", 1, *TINY[2:])
    assert column(tmp_path, "loss")[0] > 5
    tokens = out.split("Data:  ")[1].split()[0]
    assert f"and {tokens} held out" in out


def test_help_loads_nothing_heavy():
    program = (
        "import atexit, sys; from ruda_np.cli import main; "
        "atexit.register(lambda: print('loaded:', *sys.modules)); main(['train', '--help'])"
    )
    out = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    text, loaded = out.stdout.split("loaded:")
    assert "--tensor-parallel N" in text
    assert not {"numba", "scipy", "mpi4py", "matplotlib", "ruda_np.models"} & set(loaded.split())
    assert succeed("--version") == f"ruda-np {rn.__version__}\n"
