"""Every check in this folder, on one process and under mpirun."""

import pytest

import ruda_np as rn
from ruda_np import distributed as dist
from tests.distributed import collective_checks, sharding_checks, tensor_checks, training_checks
from tests.distributed.harness import Checks
from tests.support.mpi import run_on_ranks

EVERY_CHECK = Checks(
    check
    for module in (collective_checks, sharding_checks, tensor_checks, training_checks)
    for check in module.CHECKS
)

# MPICH ignores these, and so repeats a run over shared memory.
TCP_ON_LOOPBACK = {
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
}


def run_checks(backend, names):
    with rn.use_backend(backend):
        Checks(check for check in EVERY_CHECK if not names or check.__name__ in names).run()


def launch(ranks, backend, names=(), **environment):
    done = run_on_ranks(ranks, run_checks, backend, names, **environment)
    assert f"{len(names or EVERY_CHECK)} checks passed on {ranks} ranks" in done.stdout


@pytest.mark.parametrize("check", EVERY_CHECK, ids=lambda check: check.__name__)
def test_without_a_launcher(check):
    check(dist.world())


def test_every_check_on_the_tuned_backend_with_collectives_compared():
    launch(2, "cpu", RUDA_NP_DEBUG_COLLECTIVES="1")


@pytest.mark.parametrize("ranks", [3, 4])
def test_every_check(ranks):
    launch(ranks, "reference")


@pytest.mark.parametrize("ranks", [1, 8])
def test_training(ranks):
    names = ["a_gated_delta_model_with_muon", "ranks_take_different_paths"]
    launch(ranks, "reference", names)


def test_over_tcp():
    names = ["arrays_of_every_dtype", "uneven_exchange", "a_gated_delta_model_with_muon"]
    launch(2, "reference", names, **TCP_ON_LOOPBACK)
