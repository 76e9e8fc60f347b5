"""A job whose ranks cannot go on ends, and says why."""

import socket
import subprocess
import sys

import pytest

from ruda_np import distributed as dist
from ruda_np.common.extras import install_command
from tests.support.mpi import environment, mpirun

START = "import sys, time; from ruda_np import distributed as dist; comm = dist.world()\n"
LAST_RANK = "if comm.rank == comm.size - 1: "


def failed_job(script, ranks=2, **variables):
    done = mpirun(ranks, "-c", START + script, check=False, timeout=120, **variables)
    assert done.returncode != 0
    assert "went on" not in done.stdout
    return done.stderr


def alone(script, **variables):
    command, variables = [sys.executable, "-c", script], environment(**variables)
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


def test_an_exception_on_one_rank_ends_the_job_with_its_traceback():
    script = (
        f"def spoil(): return 1 / 0\n{LAST_RANK}spoil()\ncomm.all_reduce(1.0); print('went on')"
    )
    stderr = failed_job(script)
    assert "rank 1 of 2 failed" in stderr
    assert "in spoil" in stderr
    assert "ZeroDivisionError" in stderr


def test_a_rank_that_exits_early_ends_the_job():
    stderr = failed_job(
        f"comm.barrier()\n{LAST_RANK}sys.exit()\ncomm.all_gather(1); print('went on')"
    )
    assert "waits in all_gather of int64[], but rank 1 of its group has exited" in stderr


def test_a_sharded_call_on_some_ranks_only_ends_the_job():
    stderr = failed_job(
        "import numpy; from ruda_np import nn; model = dist.fully_shard(nn.Linear(2, 2), comm)\n"
        f"{LAST_RANK}model(numpy.ones((1, 2), 'float32'))\n"
        "comm.all_reduce([1.0, 2.0]); print('went on')"
    )
    assert "out of step" in stderr
    assert "issued vote(on fully_shard's next block)" in stderr
    assert "issued all_reduce(sum) of float64[2]" in stderr


def test_an_exception_in_a_group_of_one_ends_the_job():
    script = (
        "from mpi4py import MPI; from ruda_np import distributed as dist\n"
        "dist.Communicator(MPI.COMM_SELF); 1 / MPI.COMM_WORLD.rank; MPI.COMM_WORLD.Barrier()"
    )
    assert "rank 0 of 2 failed" in mpirun(2, "-c", script, check=False, timeout=120).stderr


def test_ranks_may_finish_at_different_times():
    script = (
        "pair = comm.split(comm.rank // 2)\n"
        "if comm.rank == 1: time.sleep(1)\n"
        "if comm.rank < 2: print('sum', pair.all_reduce(21))"
    )
    assert mpirun(3, "-c", START + script).stdout.count("42") == 2


def test_a_long_wait_ends_the_job_and_names_the_collective():
    script = (
        f"comm.time_limit = 0.5\n{LAST_RANK}time.sleep(100)\ncomm.all_reduce([1.0, 2.0], 'max')"
    )
    stderr = failed_job(script)
    assert "rank 0 waited more than 0.5 s in all_reduce(max) of float64[2]" in stderr
    assert f"Slow or stuck outside any collective: rank 1 on {socket.gethostname()}" in stderr


def test_a_long_wait_names_the_frozen_rank_that_another_waits_for():
    stderr = failed_job(
        "import ctypes\n"
        "first, last = comm.split(comm.rank // 2), comm.split(min(comm.rank, 1))\n"
        f"first.time_limit = 0.5\n{LAST_RANK}ctypes.PyDLL(None).sleep(100)  # with the GIL\n"
        "last.barrier(); first.barrier(); print('went on')",
        ranks=3,
    )
    assert "rank 0 waited more than 0.5 s in barrier" in stderr
    assert f"no answer from rank 2 on {socket.gethostname()}. Other ranks there do" in stderr


def test_a_rank_ends_though_its_launcher_blocks_it():
    script = (
        "import ctypes\n"
        "class Blocked:\n"
        "    def write(self, _): ctypes.PyDLL(None).sleep(100)  # with the GIL, as Abort does\n"
        f"{LAST_RANK}sys.stderr = Blocked(); 1 / 0\n"
        "time.sleep(60); print('went on')"
    )
    failed_job(script)


def test_a_script_may_finalize_mpi_itself():
    script = "from mpi4py import MPI; comm.barrier(); MPI.Finalize(); time.sleep(1); print('done')"
    done = mpirun(2, "-c", START + script)
    assert (done.stdout.count("done"), done.stderr) == (2, "")


def test_a_launcher_of_another_mpi_is_refused():
    # What a rank sees under a foreign launcher: its variables, and a world of one.
    done = alone(START, PMI_SIZE="2")
    assert done.returncode != 0
    assert "the launcher started 2 ranks (PMI_SIZE), but the MPI library" in done.stderr


def test_open_mpis_launcher_is_refused_before_another_library_starts():
    script = (
        "import mpi4py; mpi4py.rc.initialize = False\n"
        "from mpi4py import MPI; MPI.get_vendor = lambda: ('MPICH', (5, 0, 0))\n"
    )
    done = alone(script + START, OMPI_COMM_WORLD_SIZE="2")
    assert "the launcher is Open MPI's, but the MPI library is MPICH" in done.stderr


def test_a_launcher_without_an_mpi_library_says_what_to_install(tmp_path):
    done = alone(START, PMI_SIZE="2", MPI4PY_LIBMPI=str(tmp_path / "libmpi.so"))
    assert install_command("mpich") in done.stderr


def test_one_process_needs_no_mpi():
    script = (
        "sys.modules['mpi4py'] = None\n"
        + START
        + (
            "from ruda_np import nn\n"
            "layer = dist.fully_shard(nn.Linear(2, 3), dist.Mesh(comm).data)\n"
            "print(comm.size, dist.full_state_dict(layer)['weight'].shape)"
        )
    )
    # A batch script's own shell has SLURM_NTASKS, though nothing launched it as a rank.
    assert alone("import sys\n" + script, SLURM_NTASKS="4").stdout == "1 (3, 2)\n"


def test_the_time_limit_comes_from_the_environment(monkeypatch):
    for text, seconds in (("2.5", 2.5), ("0", None), ("", 1800)):
        monkeypatch.setenv("RUDA_NP_COLLECTIVE_TIMEOUT", text)
        assert dist.Communicator().time_limit == seconds
    monkeypatch.setenv("RUDA_NP_COLLECTIVE_TIMEOUT", "5m")
    with pytest.raises(ValueError, match="is '5m', expected seconds"):
        dist.Communicator()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda comm: comm.all_reduce(1.0, "mean"), "op is 'mean'"),
        (lambda comm: comm.all_reduce([True]), "dtype bool"),
        (lambda comm: comm.all_gather("text"), "all_gather_values"),
        (lambda comm: comm.reduce_scatter(1.0), "expected a first axis"),
        (lambda comm: comm.broadcast(1.0, 1), "root is 1, expected an integer from 0 to 0"),
        (lambda comm: comm.all_to_all([1.0], [1, 0], [1]), "one count"),
        (lambda comm: comm.all_to_all([1.0], [2], [2]), r"flat has shape \[1\], expected \[2\]"),
        (dist.Communicator, "expected an mpi4py communicator"),
        (lambda comm: dist.Mesh(comm, data=2), "data is 2"),
        (lambda comm: dist.Mesh(comm, tensor=0), "tensor is 0"),
        (lambda comm: dist.fully_shard([], comm), "module is a list"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(dist.world())
