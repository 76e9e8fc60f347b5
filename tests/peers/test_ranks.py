"""`on_ranks`, in two processes that talk over gloo on the loopback interface."""

import json
import subprocess
import sys

import pytest

from ruda_np.reference.ranks import on_ranks
from tests.peers.rank_kernels import NUMERICAL_FAULTS, cross_entropy
from tests.support.mpi import ROOT, environment

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LAUNCH = {"cwd": ROOT, "env": environment(GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")}


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.peers.rank_kernels", folder]
    processes = [subprocess.Popen([*command, rank, "2"], **LAUNCH) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


def shared_report(by_rank, name):
    """Each rank saves a failure in a folder of its own, and all else is the same."""
    first, second = (json.loads(reports[name]) | {"script": None} for reports in by_rank)
    assert first == second
    return first


@pytest.mark.parametrize(
    "name",
    ["even", "bfloat16", "uneven", "log_softmax", "ranks_of_padding", "kl", "pytorch", "subgroups"],
)
def test_an_honest_loss_passes_forward_and_backward(by_rank, name):
    report = shared_report(by_rank, name)
    assert report["passed"]
    for case in report["cases"]:
        assert any(tensor["key"].startswith("grad.") for tensor in case["tensors"]), case


def test_smoothing_is_not_run_where_a_kernel_cannot_know_its_padding(by_rank):
    plain, smoothed = shared_report(by_rank, "smoothing")["cases"]
    assert plain["tensors"]
    assert "needs vocabulary_size" in smoothed["not_run"]


@pytest.mark.parametrize("fault", NUMERICAL_FAULTS)
def test_a_wrong_collective_is_caught_in_bfloat16(by_rank, fault):
    plain = shared_report(by_rank, fault)["cases"][0]
    wrong = {tensor["key"].partition(".")[0] for tensor in plain["tensors"] if not tensor["passed"]}
    assert wrong == ({"out", "grad"} if fault in ("softmax_per_shard", "local_max") else {"grad"})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("one_rank_is_off", "the ranks' results differ: at [0], rank 1 gave"),
        ("raises_at_the_end", "rank 1 raised IndexError: planted"),
        ("changes_its_labels", "rank 1 raised ValueError: the kernel changed labels"),
        ("leaks_into_padding", "the gradient of logits is not 0 in its padding"),
        ("zeros_in_padding", "the result's padding is not −∞"),
        ("too_narrow", "widths(7) is [1, 1], expected 2 widths that add up to at least 7"),
    ],
)
def test_what_one_rank_does_wrong_fails_on_all(by_rank, name, message):
    report = shared_report(by_rank, name)
    assert not report["passed"]
    assert message in report["cases"][0]["failure"]


def test_ranks_that_are_left_in_a_collective_do_not_wait_for_ever(by_rank):
    waited, raised = (reports["left_waiting"] for reports in by_rank)
    assert "rank 1 raised IndexError('planted')" in raised
    assert "another rank has left" in waited


def test_it_asks_for_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        on_ranks(cross_entropy)


def test_the_example_passes():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_a_free_port = [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, *on_a_free_port, "examples/check_sharded_loss.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **LAUNCH)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("PASSED") == 1
