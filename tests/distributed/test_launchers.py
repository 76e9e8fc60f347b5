"""The world and the threads that real launchers and wrappers give."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from ruda_np import distributed as dist
from ruda_np import models
from ruda_np.common import cpus
from ruda_np.training.progress import banner
from ruda_np_cpu.threads import thread_count
from tests.support.mpi import environment, launcher

OWN_CPUS = sorted(os.sched_getaffinity(0))
needs_two_cores = pytest.mark.skipif(
    cpus.usable(cpus.neighbours()) < 2 or len(cpus._siblings(OWN_CPUS[:1])) == len(OWN_CPUS),
    reason="one core can be neither divided nor left idle",
)
WRAPPER = ("sh", "-c", '"$@"; exit $?', "wrapper")


def output(*command, **variables):
    variables = environment(RUDA_NP_NUM_THREADS="", **variables)
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def call(function):
    return sys.executable, "-c", f"from {__name__} import {function.__name__} as f; f()"


def show_world():
    print(f"<{dist.world().size}>", flush=True)


def as_a_rank_with_a_child():
    comm = dist.world()
    from mpi4py import MPI

    assert comm.size == 2
    assert MPI.Query_thread() == MPI.THREAD_FUNNELED
    if comm.rank:
        subprocess.run(call(show_world), check=True, timeout=100)
    comm.barrier()


def test_a_child_runs_alone_and_the_thread_level_is_the_users():
    command = launcher(), "-n", "2", *WRAPPER, *call(as_a_rank_with_a_child)
    assert "<1>" in output(*command, MPI4PY_RC_THREAD_LEVEL="funneled")


def test_a_launcher_that_does_not_give_the_size():
    if "HYDRA" in output(launcher(), "--version"):
        start = "-pmi-port", "-n", "2"
    else:  # what prterun leaves a rank, inside a Slurm step of one task
        start = "-n", "2", "env", "-u", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS=1"
    assert output(launcher(), *start, *call(show_world)).count("<2>") == 2


def with_sets_that_overlap():
    os.sched_setaffinity(0, OWN_CPUS[:2])
    dist.world()
    print(f"<{thread_count()}>", flush=True)


@needs_two_cores
def test_ranks_that_a_wrapper_puts_on_the_same_cpus_divide_them():
    found = output(launcher(), "-n", "2", *WRAPPER, *call(with_sets_that_overlap))
    assert found.count("<1>") == 2


def show_banners():
    model = models.Decoder(models.DecoderConfig(hidden_size=32))
    rest = dist.Mesh(dist.world()), None, mock.Mock(row_tokens=8), None, 1, 0, 1
    print(banner(model, *rest))
    with mock.patch.object(type(next(model.parameters())), "device", "cuda"):
        assert "idle" not in banner(model, *rest)


@needs_two_cores
@pytest.mark.parametrize(("binding", "warns"), [("core", True), ("none", False)])
def test_the_banner_warns_of_idle_cores(binding, warns):
    unset = [name for name in environment() if name.endswith("binding_policy")]
    command = launcher(), "--bind-to", binding, "-n", "1", *WRAPPER, *call(show_banners)
    found = output("env", *(f"--unset={name}" for name in unset), *command)
    assert ("so the rest are idle; start it with `mpirun --bind-to none`" in found) == warns
