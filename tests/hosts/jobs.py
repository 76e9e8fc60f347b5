"""One small training run, and what the ranks do to let a test strike at a chosen moment."""

import json
import os
import time
from pathlib import Path
from unittest import mock

import pytest

from bench.cluster import wait_until
from ruda_np import distributed as dist
from ruda_np.checkpoint import saving
from ruda_np.cli import main
from ruda_np.comm import roll_call
from ruda_np.training import Trainer
from tests.cli.support import TINY, column, succeed

TRAIN = ("train", *TINY, "--dtype", "float64", "--steps", 6, "--save-every", 2)


def call(function, *arguments):
    """Python's arguments for a call of a function of this module."""
    return (
        "-m",
        "tests.support.mpi",
        __name__,
        function.__name__,
        json.dumps(arguments, default=str),
    )


def assert_same_losses(run, alone):
    assert column(run, "step") == column(alone, "step")
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=1e-10)
    assert column(run, "eval_loss") == pytest.approx(column(alone, "eval_loss"), rel=1e-10)


def saved_step(run):
    return json.loads(Path(run, "checkpoint/manifest.json").read_text())["extra"]["step"]


def run_commands(*commands):
    for command in commands:
        succeed(*command)


def pause(folder):
    """Wait for the file `go`, in no collective."""
    Path(folder, f"paused-{dist.world().rank}").touch()
    wait_until(Path(folder, "go").exists)


def barriers_with_a_pause(folder):
    with mock.patch.object(roll_call, "_MAX_RANKS_ALL_NEIGHBOURS", 2):
        comm = dist.world()
    comm.barrier()
    pause(folder)
    comm.time_limit = 1
    comm.barrier()


def train_with_a_pause(folder, *flags):
    def pause_after_step_3(trainer):
        if trainer.step == 3:
            pause(folder)
        return train_step(trainer)

    train_step = Trainer._train_step
    with mock.patch.object(Trainer, "_train_step", pause_after_step_3):
        main(list(map(str, (*TRAIN, *flags, "--out", Path(folder, "run")))))


def train_until_half_saved(folder, rank):
    """In the second save, that rank gets no further than half of its file."""

    def write(path, *arguments):
        paths.append(path)
        shard = write_shard(path, *arguments)
        if len(paths) == 2:
            if dist.world().rank == rank:
                os.truncate(path, path.stat().st_size // 2)
            Path(folder, f"paused-{dist.world().rank}").touch()
            time.sleep(300 if dist.world().rank == rank else 0)
        return shard

    paths, write_shard = [], saving.write_shard
    with mock.patch.object(saving, "write_shard", write):
        main(list(map(str, (*TRAIN, "--out", Path(folder, "run")))))
