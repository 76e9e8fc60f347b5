"""Earlier checkpoints: which are kept, going back to one, and kills and errors on the way."""

import errno
import itertools
import os
import shutil
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from ruda_np import checkpoint, optim, training
from ruda_np.checkpoint import saving as checkpoint_saving
from ruda_np.training import retention, saving
from tests.cli.support import snapshot
from tests.training.support import X, Y, line
from tests.training.test_trainer import column, trainer

SAME = {"batch_size": 7, "optimizer": lambda model: optim.SGD(model.parameters(), 1)}


def fit(out, steps, **options):
    """On all the rows at a small rate, so that the loss falls with every step."""
    options = {"save_every": 1, "schedule": lambda step: 0.01, **options}
    run = trainer(out=out, steps=steps, **SAME, **options)
    run.run()
    return run


def jumping_at(step):
    return lambda done: 50.0 if done + 1 == step else 0.01


def kept(out):
    """The step in each kept checkpoint, by its name."""
    return {path.name: checkpoint.read_extra(path)["step"] for path in (out / "kept").glob("*")}


def weight(folder):
    checkpoint.load(folder, model := line())
    return model.weight.data.tolist()


def contents(out):
    return {path.relative_to(out): data for path, data in snapshot(out).items()}


def refuse(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("has_links", [True, False])
def test_the_two_before_the_latest_are_kept_as_they_were(tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    fit(tmp_path / "long", 7, save_every=2)
    assert kept(tmp_path / "long") == {"step-4": 4, "step-6": 6}
    for step in (4, 6):
        fit(tmp_path / str(step), step, keep_checkpoints=0)
        assert not (tmp_path / str(step) / "kept").exists()
        assert weight(tmp_path / f"long/kept/step-{step}") == weight(
            tmp_path / f"{step}/checkpoint"
        )


@pytest.mark.parametrize(("count", "steps"), [(1, [4]), (2, [4, 11]), (3, [4, 10, 11])])
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(tmp_path, count, steps):
    options = {"schedule": jumping_at(5), "keep_checkpoints": count, "resume": True}
    for length in (9, 12):  # the second job has only the files to go by
        fit(tmp_path, length, **options)
    losses = column(tmp_path, "loss")
    assert min(losses[5:]) > 100 * losses[4]
    assert sorted(kept(tmp_path).values()) == steps


def test_a_run_that_recovers_lets_it_go(tmp_path):
    fit(tmp_path, 60, schedule=lambda done: 9.0 if done == 4 else 0.2)
    losses = column(tmp_path, "loss")
    assert losses[5] > 1.2 * losses[0] > losses[-1]
    assert sorted(kept(tmp_path).values()) == [58, 59]


@pytest.mark.parametrize(("seconds", "steps"), [(1800, [33, 37]), (0, [38, 39])])
def test_those_of_the_clock_are_kept_further_apart(tmp_path, monkeypatch, seconds, steps):
    """1 to 11, 13, 15, 17, 19, 21, 24, 27, 30, 33, 37: each is a tenth beyond the last."""
    monkeypatch.setattr(saving.SaveClock, "is_due", True)
    monkeypatch.setattr(retention, "_SPACING_SECONDS", seconds)
    fit(tmp_path, 40, save_every=0)
    assert sorted(kept(tmp_path).values()) == steps
    fit(tmp_path, 41, save_every=0, resume=True)
    assert sorted(kept(tmp_path).values()) == [steps[1], 40]


def test_the_best_is_kept_between_saves_and_over_resumes(tmp_path):
    options = {"eval_data": (X, Y), "eval_every": 1, "keep_best": True, "save_every": 100}
    for steps in (6, 8):
        fit(tmp_path / "run", steps, schedule=jumping_at(4), resume=True, **options)
    assert (
        np.argmin(column(tmp_path / "run", "eval_loss")) + 1 == 3 == kept(tmp_path / "run")["best"]
    )
    fit(tmp_path / "short", 3)
    assert weight(tmp_path / "run/kept/best") == weight(tmp_path / "short/checkpoint")
    assert trainer(out=tmp_path / "run", resume_from="best", **SAME).step == 3


def test_going_back_gives_the_unbroken_run_and_loses_nothing(tmp_path):
    out, options = tmp_path / "run", {"eval_data": (X, Y), "eval_every": 1, "keep_best": True}
    fit(tmp_path / "whole", 7, **options)
    fit(out, 6, schedule=lambda done: 0.01 if done < 4 else 0.02, **options)
    before = contents(out)
    for choice, message in [(2, "only these checkpoints: 4, 5, 6, best"), (0, 'a step or "best"')]:
        with pytest.raises(ValueError, match=message):
            fit(out, 7, resume_from=choice)
    with pytest.raises(ValueError, match="is not what the run was trained on"):
        fit(out, 7, resume_from=4, data=(X, -Y))
    assert contents(out) == before

    fit(out, 7, resume_from=4, **options)
    for name in ("step", "loss", "eval_loss"):
        assert column(out, name) == column(tmp_path / "whole", name)
    assert weight(out / "checkpoint") == weight(tmp_path / "whole/checkpoint")
    assert kept(out) == {"step-5": 5, "step-6": 6, "best": 7}
    later = {path: data for path, data in before.items() if "step-4" not in path.parts}
    assert contents(out / "abandoned-1") == later
    assert fit(out / "abandoned-1", 7, resume=True).step == 7

    fit(out, 8, resume_from=7)
    assert not (out / "abandoned-2").exists()


def test_a_lost_manifest_is_no_reason_to_start_again(tmp_path):
    fit(tmp_path, 4)
    (tmp_path / "checkpoint/manifest.json").unlink()
    with pytest.raises(ValueError, match="is missing; restore it, resume with `resume_from=3`"):
        fit(tmp_path, 4, resume=True)
    fit(tmp_path, 5, resume_from=3)
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5]


def test_overwrite_removes_the_kept_ones_and_nothing_of_the_user_s(tmp_path):
    fit(tmp_path, 4, eval_data=(X, Y), keep_best=True)
    shutil.copytree(tmp_path / "kept/step-2", tmp_path / "kept/mine")
    fit(tmp_path, 1, overwrite=True)
    assert kept(tmp_path) == {"mine": 2}


def test_a_job_that_the_lock_did_not_keep_out_is_noticed(tmp_path):
    def intrude(run, _):
        if run.step == 3:
            shutil.copytree(
                tmp_path / "other/checkpoint", tmp_path / "run/checkpoint", dirs_exist_ok=True
            )

    fit(tmp_path / "other", 9)
    with pytest.raises(training.TrainingFailed, match="another job has trained"):
        fit(tmp_path / "run", 4, on_step=intrude)


@pytest.mark.parametrize(("room", "steps"), [(3, [4, 5]), (2, [5]), (1, [])])
def test_a_full_disk_costs_the_oldest_kept_ones_first(tmp_path, monkeypatch, caplog, room, steps):
    write = checkpoint_saving.write_shard

    def write_if_there_is_room(path, arrays):
        if len({each.stat().st_ino for each in tmp_path.rglob("shard-*")}) >= room:
            refuse(errno.ENOSPC)()
        return write(path, arrays)

    monkeypatch.setattr(checkpoint_saving, "write_shard", write_if_there_is_room)
    if steps:
        fit(tmp_path, 6, keep_checkpoints=4)
        assert sorted(kept(tmp_path).values()) == steps
        assert caplog.text.count("the disk is full, so the checkpoint of step 1 is removed") == 1
    else:
        with pytest.raises(training.TrainingFailed, match=r"step 2 cannot be saved.*No space"):
            fit(tmp_path, 6)
        assert checkpoint.read_extra(tmp_path / "checkpoint")["step"] == 1


CHANGES = ("mkdir", "link", "replace", "rename", "unlink", "rmdir", "fsync")
BEST = {"eval_data": (X, Y), "eval_every": 1, "keep_best": True}
# From a run of 3 steps: a save with a rotation and a new best, and a return to step 1.
JOBS = {"on": {"steps": 4, "resume": True}, "back": {"steps": 2, "resume_from": 1}}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A run of 3 steps, and the weights after each of 5."""
    folder = tmp_path_factory.mktemp("reference")
    fit(folder / "start", 3, **BEST)
    fit(folder / "whole", 6, keep_checkpoints=5)
    return folder, {step: weight(folder / f"whole/kept/step-{step}") for step in range(1, 6)}


def check_it_resumes(out, reference):
    """Gives the step that it had saved."""
    folder, weights = reference
    found = [path.parent for path in out.glob("kept/*/manifest.json")]
    assert out / "kept/best" in found or (out / "abandoned-1/kept/best").exists()
    for path in (out / "checkpoint", *found):
        assert weight(path) == weights[checkpoint.read_extra(path)["step"]]
    step = checkpoint.read_extra(out / "checkpoint")["step"]
    assert step >= 3 or weight(out / "abandoned-1/checkpoint") == weights[3]
    fit(out, 5, resume=True, **BEST)
    assert column(out, "loss") == column(folder / "whole", "loss")[:5]
    assert (weight(out / "checkpoint"), kept(out)["best"]) == (weights[5], 5)
    assert len(kept(out)) <= 3
    return step


@contextmanager
def copies_of_every_state(out, copies):
    """What a kill would leave before each call to the file system, unflushed buffers left out."""

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in (*CHANGES, "open", "write", "truncate"):
            now = contents(out), sorted(out.rglob("*"))
            if now != seen[-1]:
                seen.append(now)
                copies.append(shutil.copytree(out, out.with_name(str(len(copies)))))

    seen = [None]
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(("job", "saved"), [("on", [3, 4]), ("back", [3, 1, 2])])
def test_a_kill_at_any_point_leaves_a_run_that_resumes(tmp_path, reference, job, saved):
    out, copies = shutil.copytree(reference[0] / "start", tmp_path / "run"), []
    with copies_of_every_state(out, copies):
        fit(out, **JOBS[job], **BEST)
    steps = [check_it_resumes(copy, reference) for copy in copies]
    assert [step for step, _ in itertools.groupby(steps)] == saved
    assert len(steps) > 25


@pytest.mark.parametrize("job", JOBS)
def test_so_does_an_error_in_any_call(tmp_path, reference, job):
    def failing_once(real):
        return lambda *a, **k: (refuse(errno.EIO) if next(calls) == number else real)(*a, **k)

    for number in itertools.count():
        out = shutil.copytree(reference[0] / "start", tmp_path / str(number))
        calls = itertools.count()
        with pytest.MonkeyPatch.context() as patch, suppress(training.TrainingFailed):
            for name in CHANGES:
                patch.setattr(os, name, failing_once(getattr(os, name)))
            fit(out, **JOBS[job], **BEST)
        check_it_resumes(out, reference)
        if next(calls) <= number:
            break
    assert number > 30


def test_a_run_needs_no_sync_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", refuse(errno.EINVAL))
    fit(tmp_path, 3, **BEST)
    fit(tmp_path, 3, resume_from=1, **BEST)
    assert kept(tmp_path) == {"step-1": 1, "step-2": 2, "best": 3}


@pytest.mark.parametrize("how", [{"resume": True}, {"overwrite": True}, {"resume_from": 1}])
def test_removing_a_kept_one_spares_the_users_files_and_a_links_target(tmp_path, how):
    out, archive = tmp_path / "run", tmp_path / "archive"
    fit(out, 4, keep_checkpoints=3)
    (out / "kept/step-2").rename(archive)
    (out / "kept/step-2").symlink_to(archive)
    (out / "kept/step-3/export").mkdir()
    (out / "kept/step-3/export/model.safetensors").write_text("mine")
    before = contents(archive)
    fit(out, 8, save_every=2, keep_checkpoints=1, **how)
    assert contents(archive) == before
    assert sorted(path.name for path in (out / "kept").iterdir()) == ["step-3", "step-6"]
    assert list(contents(out / "kept/step-3").values()) == [b"mine"]
