"""Every check in this folder, on one process and under mpirun: one launch for each rank count."""

import importlib
from pathlib import Path

import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from tests.distributed.checkpoint_checks import on_four_ranks
from tests.distributed.harness import Checks
from tests.distributed.path_checks import ranks_take_different_paths
from tests.distributed.training_checks import a_gated_delta_model_with_muon
from tests.support.mpi import run_on_ranks

EVERY_CHECK = [
    check
    for path in sorted(Path(__file__).parent.glob("*_checks.py"))
    for check in importlib.import_module(f"tests.distributed.{path.stem}").CHECKS
]

# MPICH ignores these, and so runs over shared memory.
TCP_ON_LOOPBACK = {
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
}


def run_checks(backend, names):
    known = {check.__name__: check for check in (*EVERY_CHECK, on_four_ranks)}
    with rn.use_backend(backend):
        Checks(known[name] for name in names).run()


def launch(ranks, backend, checks, **environment):
    names = [check.__name__ for check in checks]
    assert len(set(names)) == len(names)
    done = run_on_ranks(ranks, run_checks, backend, names, **environment)
    assert f"{len(names)} checks passed on {ranks} ranks" in done.stdout


@pytest.mark.parametrize("check", EVERY_CHECK, ids=lambda check: check.__name__)
def test_without_a_launcher(check):
    check(dist.world())


def test_two_ranks_on_the_tuned_backend_with_collectives_compared():
    launch(2, "cpu", EVERY_CHECK, RUDA_NP_DEBUG_COLLECTIVES="1")


def test_three_ranks_over_tcp():
    launch(3, "reference", EVERY_CHECK, **TCP_ON_LOOPBACK)


def test_four_ranks():
    launch(4, "reference", [*EVERY_CHECK, on_four_ranks])


@pytest.mark.parametrize("ranks", [1, 8])
def test_training(ranks):
    launch(ranks, "reference", [a_gated_delta_model_with_muon, ranks_take_different_paths])
