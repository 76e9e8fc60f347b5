"""`--exact` under a real mpirun: the bits of one process, on any ranks and threads."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ruda_np import distributed as dist
from ruda_np import models
from ruda_np.distributed.fsdp.buckets import Bucket
from ruda_np.training import Trainer
from tests.cli.support import run_cli, succeed
from tests.exact import pinned
from tests.support.mpi import run_on_ranks

FAULTY_STEP = 3


def jobs(inputs, out):
    """Five rows in three micro-batches, unless a job says otherwise."""
    found = pinned.jobs(inputs, out)
    experts, distill = found["experts"], found["forward_kl"][:-2]  # without its layers
    return found | {
        "float64": (*experts, "--dtype", "float64", "--recompute", "--balance-weight", 0),
        "one row": (*found["gpt2"], "--batch-size", 1),
        "chosen": (*distill, "--mixer", "mamba2", "--cross-entropy", 0.5, "--dtype", "bfloat16"),
        # Large enough for every kernel to share its work among threads.
        "wide": (
            *("train", "--exact", "--steps", 2, "--eval-rows", 2, "--sample-tokens", 0),
            *("--layer-types", "linear_attention,kda,mamba3,full_attention", "--batch-size", 2),
            *("--data", inputs / "text.jsonl", "--cache-dir", inputs / "tokens", "--seq-len", 256),
        ),
    }


def hunted(inputs):
    return (*pinned.jobs(inputs, inputs)["gpt2"], "--steps", 5, "--micro-batch-size", 1)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """With the runs of this process, in the folder "alone"."""
    folder = tmp_path_factory.mktemp("exact")
    pinned.prepare(folder)
    for name, arguments in jobs(folder, folder / "alone").items():
        succeed(*arguments, "--out", folder / "alone" / name)
    return folder


def run_jobs(inputs, out, replicas):
    inputs, out, mesh = Path(inputs), Path(out), ("--replicas", replicas)
    for name, arguments in jobs(inputs, out).items():
        succeed(*arguments, *mesh, "--out", out / name)
    succeed(*jobs(inputs, out)["bfloat16"], *mesh, "--out", out / "stopped", "--stop-after", 2)


def weights(run):
    return {name: x.tobytes() for name, x in models.load(run).state_dict().items()}


def assert_same(run, expected):
    assert pinned.numbers(run) == pinned.numbers(expected), run.name
    assert weights(run) == weights(expected), run.name
    assert "arrays of the checkpoints" in succeed("diff", run, expected)  # the optimizer's too


@pytest.mark.parametrize(
    ("ranks", "threads", "replicas"), [(1, 8, 1), (2, 3, 1), (3, 1, 1), (8, 1, 2)]
)
def test_any_ranks_and_threads_give_the_same_bits(tmp_path, inputs, ranks, threads, replicas):
    run_on_ranks(ranks, run_jobs, inputs, tmp_path, replicas, RUDA_NP_NUM_THREADS=str(threads))
    for name in jobs(inputs, tmp_path):
        assert_same(tmp_path / name, inputs / "alone" / name)

    assert "resuming after step 2" in succeed("train", "--out", tmp_path / "stopped", "--resume")
    assert_same(tmp_path / "stopped", inputs / "alone" / "bfloat16")


def run_split(inputs, out, flag):
    arguments = jobs(Path(inputs), Path(out))["wide"]
    arguments = (*arguments, "--batch-size", 3, "--seq-len", 40, flag, 2)
    succeed(*arguments, "--out", out)
    if dist.world().size == 4:
        succeed(*arguments, "--replicas", 2, "--out", f"{out}-replicas")
    distill = pinned.jobs(Path(inputs), Path(inputs, "alone"))["forward_kl"][:-2]
    succeed(*distill, flag, 2, "--out", f"{out}-student")


@pytest.mark.parametrize("flag", ["--tensor-parallel", "--context-parallel"])
def test_the_size_of_a_split_is_part_of_the_run(tmp_path, inputs, flag):
    for ranks in (2, 4):
        run_on_ranks(ranks, run_split, inputs, tmp_path / str(ranks), flag)
    assert_same(tmp_path / "4", tmp_path / "2")
    assert_same(tmp_path / "4-replicas", tmp_path / "2")
    assert_same(tmp_path / "4-student", tmp_path / "2-student")
    outcome = run_cli("train", "--out", tmp_path / "2", "--resume", "--steps", 4)
    assert f"{flag} is 1, but the exact run to resume has 2" in outcome.err


def run_with_a_flipped_bit(inputs, out):
    """Rank 1 flips one bit, in the middle of one number of one micro-batch's gradient."""
    reduce, train_step, due = Bucket.reduce_in_rank_order, Trainer._train_step, []

    def step(trainer):
        due.extend([True] * (trainer.step + 1 == FAULTY_STEP and dist.world().rank == 1))
        return train_step(trainer)

    def faulty(bucket, is_ready):
        for weight in bucket.weights:
            if due and weight.name.endswith("down_proj.weight"):
                weight.unreduced.view(np.uint32)[2, 5] ^= due.pop() << 14
        reduce(bucket, is_ready=is_ready)

    with (
        mock.patch.object(Bucket, "reduce_in_rank_order", faulty),
        mock.patch.object(Trainer, "_train_step", step),
    ):
        stopped = Path(out, "stopped")
        succeed(*hunted(Path(inputs)), "--out", stopped, "--stop-after", FAULTY_STEP)
        dist.world().run_on_root(lambda: str(shutil.copytree(stopped, Path(out, "whole"))))
        succeed("train", "--out", Path(out, "whole"), "--resume")


def test_another_rank_count_finds_the_step_of_a_flipped_bit(tmp_path, inputs):
    run_on_ranks(2, run_with_a_flipped_bit, inputs, tmp_path)
    succeed(*hunted(inputs), "--out", tmp_path / "again")
    outcome = run_cli("diff", tmp_path / "whole", tmp_path / "again")
    assert outcome.code == 1
    assert outcome.out.startswith(f"Step {FAULTY_STEP} is the first that differs.")
    assert "weight_digest" in outcome.out
    assert f"--stop-after {FAULTY_STEP}" in outcome.out

    succeed(
        *hunted(inputs), "--out", tmp_path / "again", "--overwrite", "--stop-after", FAULTY_STEP
    )
    lines = run_cli("diff", tmp_path / "stopped", tmp_path / "again").out.splitlines()
    tensors = [line for line in lines if "elements" in line]
    assert len(tensors) == 3  # the weight and its two moments
    assert all("down_proj.weight" in x and "1 of" in x and "[2, 5]" in x for x in tensors)
