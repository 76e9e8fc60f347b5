"""The scans and the short convolution over a context group, on device arrays."""

import ruda_np as rn
from ruda_np import distributed as dist
from tests.cuda import support
from tests.distributed.scan_checks import MAIN, NormedMimo, compare, even_cuts
from tests.support.mpi import run_on_ranks


def against_the_host():
    support.prepare()
    comm = dist.world()
    for kind in (*MAIN, NormedMimo):
        rows, packed = kind(2, 12, has_state=True), kind(1, 12, [0, 1, 1, 10, 12])
        for problem, cuts in (rows, even_cuts(comm, 12)), (packed, [0, 5, 5, 12]):
            compare(problem, comm, cuts, 1e-5, dtype="float32", to="cuda")
            problem.arrays = {
                name: x.astype(rn.bfloat16).astype("float64") for name, x in problem.arrays.items()
            }
            compare(problem, comm, cuts, 2.0**-6, dtype=rn.bfloat16, to="cuda")


def test_three_ranks_give_what_one_process_does_in_float64():
    run_on_ranks(3, against_the_host)
