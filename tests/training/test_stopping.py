"""Whatever stops a run saves it first."""

import errno
import io
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from ruda_np import checkpoint, training
from ruda_np import distributed as dist
from ruda_np.common.files import Log
from ruda_np.training import saving
from tests.cli.support import snapshot
from tests.support import mpi
from tests.training.support import X, Y, errors
from tests.training.test_trainer import column, trainer

STOPPING = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR2", "SIGXCPU"]


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr(saving, "_FIRST_SECONDS", 1e9)
    monkeypatch.setattr(saving, "_LEAST_SECONDS", 1e9)


@contextmanager
def handled_by(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def doing(action, step, *, in_evaluation=False, **options):
    """A trainer whose last rank calls `action` once, in the loss of that step."""
    comm, pending = dist.world(), [action]

    def loss(model, batch):
        now = (run.step + model.training, not model.training, comm.rank)
        if pending and now == (step, in_evaluation, comm.size - 1):
            pending.pop()()
        return errors(model, batch)

    return (run := trainer(loss=loss, **options))


def sending(name):
    return lambda: signal.raise_signal(getattr(signal, name))


def saved_step(out):
    return checkpoint.read_extra(out / "checkpoint")["step"]


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("name", [*STOPPING, "SIGALRM"])
def test_a_signal_saves_its_step_and_stops(tmp_path, name, step):
    number = getattr(signal, name)
    with handled_by(number, signal.SIG_DFL):
        with pytest.raises(training.Interrupted) as stop:
            doing(sending(name), step, out=tmp_path).run()
        assert signal.getsignal(number) == signal.SIG_DFL
    assert (stop.value.code, saved_step(tmp_path)) == (128 + number, step)


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGCONT"])
def test_these_save_and_go_on(tmp_path, name):
    assert doing(sending(name), 2, out=tmp_path).run()["step"] == 4
    assert [path.name for path in tmp_path.glob("kept/*")] == ["step-2"]


def test_nohup_and_a_script_s_own_handlers_are_left_alone(tmp_path):
    with handled_by(signal.SIGHUP, signal.SIG_IGN):
        assert doing(sending("SIGHUP"), 2, out=tmp_path / "a").run()["step"] == 4
    with handled_by(signal.SIGUSR2, own := mock.Mock()):
        assert doing(sending("SIGUSR2"), 2, out=tmp_path / "b").run()["step"] == 4
    own.assert_called_once()


def test_a_signal_in_the_first_step_replaces_no_run(tmp_path):
    trainer(out=tmp_path).run()
    before = snapshot(tmp_path)
    with pytest.raises(training.Interrupted):
        doing(sending("SIGINT"), 1, out=tmp_path, overwrite=True).run()
    assert snapshot(tmp_path) == before


def check_evaluations_are_left_to_the_resume(folder):
    def halve(run, metrics):
        run.optimizer.param_groups[0]["lr"] /= 2
        metrics["seen"] = metrics.get("eval_loss", 0)

    options = {"eval_data": (X, Y), "eval_every": 2, "micro_batch_size": 1, "on_step": halve}
    trainer(out=folder / "whole", **options).run()
    for step, in_evaluation in [(2, False), (2, True), (4, True)]:
        out = folder / f"{step}{in_evaluation}"
        with pytest.raises(training.Interrupted):
            doing(sending("SIGTERM"), step, in_evaluation=in_evaluation, out=out, **options).run()
        assert (saved_step(out), column(out, "step")) == (step, list(range(1, step)))
        assert trainer(out=out, resume=True, **options).run()["step"] == 4
        for name in ("step", "loss", "lr", "eval_loss", "seen"):
            assert column(out, name) == column(folder / "whole", name)
        assert checkpoint.read_extra(out / "checkpoint")["is_finished"]


def test_a_signal_does_not_wait_for_an_evaluation(tmp_path):
    check_evaluations_are_left_to_the_resume(tmp_path)


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def gone_terminal():
    master, slave = pty.openpty()
    os.close(master)
    return slave


def full_file():
    if not Path("/dev/full").exists():
        pytest.skip("there is no /dev/full")
    return os.open("/dev/full", os.O_WRONLY)


@pytest.mark.parametrize("redirect", [redirect_stdout, redirect_stderr])
@pytest.mark.parametrize(
    ("broken", "kind", "message"),
    [
        (closed_pipe, training.Interrupted, str(128 + signal.SIGPIPE)),
        (gone_terminal, training.TrainingFailed, "cannot be written.*Input/output"),
        (full_file, training.TrainingFailed, "cannot be written.*No space"),
    ],
)
def test_lost_output_saves_and_stops(tmp_path, redirect, broken, kind, message):
    """It is the script's own print that meets it, in the middle of a step."""

    def speak():
        for stream in (sys.stdout, sys.stderr):
            print("text", file=stream, flush=True)

    # Closing the stream would fail if anything were left in its buffer.
    with os.fdopen(broken(), "w") as stream, redirect(stream), pytest.raises(kind, match=message):
        doing(speak, 2, out=tmp_path).run()
    assert saved_step(tmp_path) == 2


def check_a_full_log(folder, name="metrics.jsonl", **options):
    append = Log.append

    def append_half(log, data):
        if run.step == 2 and name in log.path.name:
            append(log, data[: len(data) // 2])
            raise OSError(errno.EFBIG, "File too large")
        append(log, data)

    trainer(out=folder / "whole").run()
    run = trainer(out=folder / "run", **options)
    with (
        mock.patch.object(Log, "append", append_half),
        pytest.raises(training.TrainingFailed, match=f"{name}.* cannot be written: File too"),
    ):
        run.run()
    assert saved_step(folder / "run") == 2
    trainer(out=folder / "run", resume=True, **options).run()
    assert column(folder / "run", "loss") == column(folder / "whole", "loss")


def test_a_log_that_cannot_be_written_saves_and_gets_its_line_later(tmp_path):
    check_a_full_log(tmp_path)


def test_saves_take_a_fiftieth_of_the_time_within_bounds(monkeypatch):
    monkeypatch.undo()

    def pauses(*costs):
        now, found = [0.0], []
        clock = saving.SaveClock(lambda: now[0])
        for cost in (*costs, 0):
            start = now[0]
            while not clock.is_due:
                now[0] += 0.5
            found.append(now[0] - start)
            clock.time(lambda cost=cost: now.__setitem__(0, now[0] + cost))
        return found

    assert pauses(1, 1, 30, 1, 4, 4) == [5, 49, 49, 49, 49, 196, 196]
    assert pauses(0) == [5, 2]
    assert pauses(100) == [5, 1800]


def test_the_clock_changes_no_bit_and_yields_to_save_every(tmp_path, monkeypatch):
    trainer(out=tmp_path / "never", exact=True).run()
    monkeypatch.setattr(saving.SaveClock, "is_due", True)
    trainer(out=tmp_path / "always", exact=True).run()
    trainer(out=tmp_path / "by steps", save_every=3).run()
    digests = [column(tmp_path / name, "weight_digest") for name in ("never", "always")]
    assert digests[0] == digests[1] != []
    found = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/kept/*"))
    assert found == ["always/kept/step-2", "always/kept/step-3", "by steps/kept/step-3"]


class Closed(io.StringIO):
    def write(self, text):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


def on_ranks(folder):
    """Only the last rank meets each cause. The launch ends with SIGTERM to the launcher."""
    folder, comm = Path(folder), dist.world()
    saving._FIRST_SECONDS = saving._LEAST_SECONDS = 1e9
    check_evaluations_are_left_to_the_resume(folder / "evaluations")
    check_a_full_log(folder / "log")
    with redirect_stdout(Closed()), pytest.raises(training.Interrupted):
        doing(lambda: print("text"), 2, out=folder / "pipe").run()
    assert saved_step(folder / "pipe") == 2

    options = {"out": folder / "clock", "eval_data": (X, Y), "keep_best": True}
    with mock.patch.object(saving.SaveClock, "is_due", comm.rank == comm.size - 1):
        expected = trainer(**options).run()["loss"]
    assert sorted(path.name for path in folder.glob("clock/kept/*")) == ["best", "step-2", "step-3"]
    assert trainer(resume_from=2, **options).run()["loss"] == expected

    def touch_if_there_is_room(path, touch=Path.touch):
        if comm.rank and len(list(folder.glob("full/kept/*"))) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        touch(path)

    # The first write of a save is the one that asks whether the ranks share the folder.
    with mock.patch.object(Path, "touch", touch_if_there_is_room):
        trainer(out=folder / "full", save_every=1).run()
    assert [path.name for path in folder.glob("full/kept/*")] == ["step-3"]

    def announce(run, _):
        if (run.step, comm.rank) == (3, 0):
            print("ready", flush=True)

    trainer(out=folder / "launcher", steps=10**6, on_step=announce).run()


def test_ranks_act_together_and_save_when_their_launcher_is_told_to_stop(tmp_path):
    script = f"from {__name__} import on_ranks; on_ranks({str(tmp_path)!r})"
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(mpi.command(2, "-c", script), env=mpi.environment(), **streams) as job:
        try:
            shown = []
            for text in job.stdout:
                shown.append(text)
                if b"ready" in text:
                    break
        finally:
            job.terminate()
        shown.append(job.communicate(timeout=200)[0])
    assert b"ready" in shown[-2], b"".join(shown).decode()
    assert saved_step(tmp_path / "launcher") >= 3


def test_a_run_that_starts_with_no_output_at_all_trains_and_saves(tmp_path):
    """Python has None for a stream that the shell has closed, as by `>&-`."""
    with redirect_stdout(None), redirect_stderr(None):
        trainer(out=tmp_path, steps=2, progress=True).run()
    assert checkpoint.read_extra(tmp_path / "checkpoint")["step"] == 2
