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
from ruda_np.training import passes
from tests.cli.support import TINY, column, run_cli, succeed
from tests.support.mpi import mpirun, run_on_ranks


def jobs(documents, teacher):
    """Each job's arguments, and how closely all rank counts must agree on it."""
    steps = (*TINY, "--steps", 8, "--hidden-size", 64, "--data", documents)
    exact = (*steps, "--dtype", "float64")
    tuning = (*TINY[2:], "--steps", 3, "--dtype", "float64", "--lr", 0.01)
    return {
        "float32": (("train", *steps, "--batch-size", 5), 1e-4),
        "float64": (("train", *exact, "--batch-size", 5, "--micro-batch-size", 2), 1e-10),
        "one row": (("train", *exact, "--batch-size", 1, "--sample-tokens", 4), 1e-10),
        "lora": (
            ("train", *tuning, "--model", teacher, "--lora-rank", 2, "--lora-dropout", 0.2),
            1e-10,
        ),
        "distill": (("distill", *tuning, "--teacher", teacher, "--recompute"), 1e-10),
    }


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    run = tmp_path_factory.mktemp("teacher")
    succeed("train", "--out", run, *TINY, "--hidden-size", 64, "--steps", 5)
    return run


@pytest.fixture(scope="module")
def alone(tmp_path_factory, documents, teacher):
    folder = tmp_path_factory.mktemp("alone")
    for name, (arguments, _) in jobs(documents, teacher).items():
        succeed(*arguments, "--out", folder / name)
    return folder


@pytest.mark.parametrize(("ranks", "tensor"), [(2, 1), (3, 1), (4, 2)])
def test_any_ranks_give_the_losses_of_one(tmp_path, alone, documents, teacher, ranks, tensor):
    run_on_ranks(ranks, run_jobs, tmp_path, documents, teacher, tensor)
    for name, (_, tolerance) in jobs(documents, teacher).items():
        for key in ("step", "loss", "eval_loss"):
            expected = pytest.approx(column(alone / name, key), rel=tolerance)
            assert column(tmp_path / name, key) == expected, (name, key)

    assert column(tmp_path / "stopped", "step") == [1, 2, 3]
    succeed("train", "--out", tmp_path / "stopped", "--resume")
    expected = pytest.approx(column(alone / "float64", "loss"), rel=1e-10)
    assert column(tmp_path / "stopped", "loss") == expected


def run_jobs(folder, documents, teacher, tensor):
    comm, folder, mesh = dist.world(), Path(folder), ("--tensor-parallel", tensor)
    for name, (arguments, _) in jobs(documents, teacher).items():
        out = succeed(*arguments, *mesh, "--out", folder / name)
        assert bool(out) == (comm.rank == 0)

    flags = ("--eval-rows", 5, "--dtype", "float64", "--json")
    out = succeed("eval", "--model", folder / "lora", *flags, *mesh)
    if comm.rank == 0:
        assert json.loads(out)["loss"] == pytest.approx(
            column(folder / "lora", "eval_loss")[-1], 1e-10
        )

    def signal_the_last_rank(*arguments, step, **options):
        if (step, comm.rank) == (2, comm.size - 1):
            os.kill(os.getpid(), signal.SIGTERM)
        return accumulate(*arguments, step=step, **options)

    accumulate = passes.accumulate_gradients
    with mock.patch.object(passes, "accumulate_gradients", signal_the_last_rank):
        stopped = run_cli(
            *jobs(documents, teacher)["float64"][0], *mesh, "--out", folder / "stopped"
        )
    assert stopped.code == 128 + signal.SIGTERM

    for flags in (("--steps", "x"), ("--data", folder / "none"), ("--out", folder / "lora")):
        outcome = run_cli("train", "--out", folder / "bad", *flags)
        assert (outcome.code, outcome.err.count("error: ")) == (2, int(comm.rank == 0))
    if comm.rank == 0:
        shutil.copytree(folder / "float32", folder / "damaged")
        next(folder.glob("damaged/checkpoint/*00001.safetensors")).unlink()
    comm.barrier()
    outcome = run_cli("train", "--out", folder / "damaged", "--resume")
    assert (outcome.code, outcome.err.count("00001.safetensors is missing")) == (
        2,
        int(comm.rank == 0),
    )


def fail_on_rank_1(folder, is_bug):
    def fail(*_, **__):
        raise ZeroDivisionError("a bug") if is_bug else MemoryError

    if dist.world().rank == 1:
        _errors._PATIENCE_SECONDS, passes.accumulate_gradients = 0.1, fail
    main(["train", "--out", folder, *map(str, TINY)])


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
