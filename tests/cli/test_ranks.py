"""The commands under a real mpirun. A launch runs many of them, in the ranks' own processes."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest

from ruda_np import distributed as dist
from ruda_np.cli import _errors, main
from ruda_np.training import Trainer
from tests.cli.support import BRIEF, TINY, column, run_cli, succeed
from tests.support.mpi import mpirun, run_on_ranks
from tests.training import rank_checks


def jobs(documents, teacher):
    """Each job's arguments, and how closely all rank counts must agree on it."""
    new = ("train", *BRIEF, "--model", teacher, "--from-scratch", "--data", documents)
    exact, one_by_one = ("--dtype", "float64"), ("--micro-batch-size", 1)
    tuning = (*BRIEF, *exact, "--steps", 3, "--lr", 0.01)
    return {
        "float32": ((*new, "--steps", 8, "--batch-size", 5), 1e-4),
        "float64": (
            (*new, *exact, "--steps", 8, "--batch-size", 5, "--micro-batch-size", 2),
            1e-10,
        ),
        "one row": ((*new, *exact, "--steps", 3, "--batch-size", 1, "--sample-tokens", 4), 1e-10),
        "lora": (
            ("train", *tuning, "--model", teacher, "--lora-rank", 2, "--lora-dropout", 0.2),
            1e-10,
        ),
        "experts": (
            ("train", *tuning, "--hidden-size", 32, "--layers", 1, "--experts", 4, *one_by_one),
            1e-10,
        ),
        "distill": (("distill", *tuning, "--teacher", teacher, "--recompute"), 1e-10),
    }


@pytest.fixture(scope="module")
def alone(tmp_path_factory, documents, trained):
    folder = tmp_path_factory.mktemp("alone")
    for name, (arguments, _) in jobs(documents, trained).items():
        succeed(*arguments, "--out", folder / name)
    return folder


def assert_same_losses(folder, alone, documents, trained):
    for name, (_, tolerance) in jobs(documents, trained).items():
        for key in ("step", "loss", "eval_loss", "balance_loss"):
            expected = pytest.approx(column(alone / name, key), rel=tolerance)
            assert column(folder / name, key) == expected, (name, key)


@pytest.mark.parametrize(("ranks", "tensor"), [(2, 1), (3, 1), (4, 2)])
def test_any_ranks_give_the_losses_of_one(tmp_path, alone, documents, trained, ranks, tensor):
    run_on_ranks(ranks, run_commands, tmp_path, documents, trained, tensor)
    assert_same_losses(tmp_path, alone, documents, trained)

    assert column(tmp_path / "stopped", "step") == [1, 2, 3]
    succeed("train", "--out", tmp_path / "stopped", "--resume")
    expected = pytest.approx(column(alone / "float64", "loss"), rel=1e-10)
    assert column(tmp_path / "stopped", "loss") == expected
    rank_checks.check_resume_alone(tmp_path)


@pytest.mark.parametrize(("ranks", "context", "replicas"), [(3, 3, 1), (4, 2, 2)])
def test_context_ranks_give_the_losses_of_one(
    tmp_path, alone, documents, trained, ranks, context, replicas
):
    run_on_ranks(ranks, run_over_a_context, tmp_path, documents, trained, context, replicas)
    assert_same_losses(tmp_path, alone, documents, trained)
    succeed("train", "--out", tmp_path / "stopped", "--resume")
    expected = pytest.approx(column(alone / "float64", "loss"), rel=1e-10)
    assert column(tmp_path / "stopped", "loss") == expected


def run_over_a_context(folder, documents, teacher, context, replicas):
    comm, folder = dist.world(), Path(folder)
    mesh = ("--context-parallel", context, "--replicas", replicas)
    for name, (arguments, _) in jobs(documents, teacher).items():
        out = succeed(*arguments, *mesh, "--out", folder / name)
        assert comm.rank or f" x {context} context)" in out
    arguments = jobs(documents, teacher)["float64"][0]
    succeed(*arguments, *mesh, "--stop-after", 3, "--out", folder / "stopped")

    scoring = ("eval", "--model", folder / "lora", "--eval-rows", 5, "--dtype", "float64", "--json")
    found, expected = succeed(*scoring, *mesh[:2]), succeed(*scoring)
    if comm.rank == 0:
        assert json.loads(found) == pytest.approx(json.loads(expected), 1e-10)
    refused = run_cli(*arguments, "--context-parallel", 2, "--replicas", 3, "--out", folder / "no")
    assert comm.rank or "--replicas is 3, whose product does not divide the" in refused.err


def run_commands(folder, documents, teacher, tensor):
    comm, folder, mesh = dist.world(), Path(folder), ("--tensor-parallel", tensor)
    for name, (arguments, _) in jobs(documents, teacher).items():
        out = succeed(*arguments, *mesh, "--out", folder / name)
        assert bool(out) == (comm.rank == 0)

    flags = ("--eval-rows", 5, "--dtype", "float64", "--json")
    out = succeed("eval", "--model", folder / "lora", *flags, *mesh)
    if comm.rank == 0:
        expected = pytest.approx(column(folder / "lora", "eval_loss")[-1], 1e-10)
        assert json.loads(out)["loss"] == expected

    stop_by_one_rank(comm, *jobs(documents, teacher)["float64"][0], *mesh, out=folder / "stopped")
    rank_checks.check_scripts(folder, tensor)
    if comm.size == 2:
        refuse_once(comm, folder)
        write_once(comm, folder)


def stop_by_one_rank(comm, *arguments, out):
    def signal_the_last_rank(trainer):
        if (trainer.step, comm.rank) == (2, comm.size - 1):
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(trainer)

    train_step = Trainer._train_step
    with mock.patch.object(Trainer, "_train_step", signal_the_last_rank):
        stopped = run_cli(*arguments, "--out", out)
    assert stopped.code == 128 + signal.SIGTERM
    resuming = f"mpirun --bind-to none -n {comm.size} ruda-np train --out {out} --resume\n"
    assert stopped.out.endswith(resuming) == (comm.rank == 0)


def refuse_once(comm, folder):
    damaged, bad = folder / "damaged", ("train", "--out", folder / "bad")
    if comm.rank == 0:
        shutil.copytree(folder / "float32", damaged)
        next(damaged.glob("checkpoint/*00001.safetensors")).unlink()
    comm.barrier()
    for *arguments, message in [
        (*bad, "--steps", "x", "--steps"),
        (*bad, "--data", folder / "none", "--data: no file"),
        (*bad, "--config", folder / "none", "cannot be read"),
        ("train", "--out", folder / "lora", "holds a run already"),
        ("train", "--out", damaged, "--resume", "00001.safetensors is missing"),
        ("generate", "--model", damaged, "00001.safetensors is missing"),
        ("export", "--model", folder / "lora", "--out", damaged, "belongs to a run"),
        ("plot", folder / "none", "--out", folder / "bad.png", "is missing"),
    ]:
        code, _, err = run_cli(*arguments)
        assert (code, err.count("error: "), message in err) == (2, comm.rank == 0, comm.rank == 0)


def write_once(comm, folder):
    """Were each rank to write, all but the first would find the files there."""
    succeed("export", "--model", folder / "lora", "--out", folder / "exported")
    out = succeed("generate", "--model", folder / "exported", "--max-new-tokens", 2)
    assert bool(out) == (comm.rank == 0)
    vectors = folder / "vectors"
    succeed("ref", "export", "--op", "linear", "--out", vectors)
    succeed("ref", "compare", vectors, vectors, "--report", folder / "new/report.json")
    assert (folder / "new/report.json").is_file()


def fail_on_rank_1(folder, is_bug):
    def fail(*_, **__):
        if dist.world().rank == 1:
            raise ZeroDivisionError("a bug") if is_bug else MemoryError
        dist.world().barrier()

    _errors._PATIENCE_SECONDS, Trainer._train_step = 0.1, fail
    main(["train", "--out", folder, *map(str, TINY), "--layers", "1"])


@pytest.mark.parametrize(
    ("is_bug", "message"),
    [(True, "ZeroDivisionError: a bug"), (False, "rank 1: error: out of memory")],
)
def test_a_failure_on_one_rank_ends_the_job(tmp_path, is_bug, message):
    program = f"from {__name__} import fail_on_rank_1; fail_on_rank_1({str(tmp_path)!r}, {is_bug})"
    job = mpirun(2, "-c", program, check=False, TERM="xterm")
    assert job.returncode != 0
    assert message in job.stderr
    assert "Model: " in job.stdout
    assert "\x1b" not in job.stdout
    assert ("Traceback" in job.stderr) == is_bug
