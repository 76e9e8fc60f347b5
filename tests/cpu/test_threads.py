import os

import pytest

from ruda_np_cpu import threads


@pytest.fixture
def count_with(monkeypatch, tmp_path):
    def count(own, launcher, quota="max 100000", **variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(threads, "allowed_cpus", lambda process: launcher if process else own)
        monkeypatch.setattr(threads, "_CPU_QUOTA", tmp_path / "cpu.max")
        (tmp_path / "cpu.max").write_text(quota)
        try:
            return threads.thread_count.__wrapped__()
        finally:
            monkeypatch.undo()

    return count


@pytest.mark.parametrize(
    ("own", "launcher", "variables", "expected"),
    [
        (8, 8, {}, 8),
        (3, 8, {}, 3),
        (8, 8, {"MPI_LOCALNRANKS": "2"}, 4),
        (1, 8, {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 1),
        (16, 32, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 8),
        (4, 16, {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 4),
        (2, 2, {"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 1),
        (2, 2, {"RUDA_NP_NUM_THREADS": "5", "MPI_LOCALNRANKS": "2"}, 5),
        (2, 2, {"RUDA_NP_NUM_THREADS": ""}, 2),
    ],
)
def test_ranks_share_the_cpus_of_their_node(count_with, own, launcher, variables, expected):
    assert count_with(own, launcher, **variables) == expected


def test_a_container_quota_limits_the_threads(count_with):
    assert count_with(64, 64, quota="250000 100000") == 3


@pytest.mark.parametrize("value", ["0", "-1", "many", "1.5"])
def test_a_bad_count_is_named(count_with, value):
    with pytest.raises(ValueError, match=f"RUDA_NP_NUM_THREADS is '{value}', expected a whole"):
        count_with(2, 2, RUDA_NP_NUM_THREADS=value)
