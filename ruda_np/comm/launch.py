"""Finding out whether a launcher started this process, and starting MPI if one did."""

import functools
import os
import sys
import warnings
from typing import Any

from ruda_np.comm.communicator import Communicator
from ruda_np.comm.faults import CommunicationError
from ruda_np.common import cpus, launcher
from ruda_np.common.extras import install_command


@functools.cache
def world() -> Communicator:
    """All the ranks of this job. Without a launcher it is a world of one, and needs no MPI.

    From here on, an uncaught exception on one rank ends them all.
    """
    if not launcher.is_launched():
        started = getattr(sys.modules.get("mpi4py.MPI"), "Is_initialized", bool)()
        return _seated(Communicator(_start_mpi().COMM_WORLD)) if started else Communicator()
    sizes = launcher.lookup("size")
    if list(sizes.values()) == ["1"]:
        return Communicator()
    mpi = _start_mpi()
    size = mpi.COMM_WORLD.Get_size()
    seen = f"but the MPI library, {mpi.get_vendor()[0]}, sees {size}"
    for variable, expected in sizes.items():
        if size != int(expected):
            raise _mismatch(f"the launcher started {expected} ranks ({variable}), {seen}")
    if size < (least := max(launcher.rank() + 1, launcher.local_size())):
        raise _mismatch(f"the launcher started at least {least} ranks, {seen}")
    return _seated(Communicator(mpi.COMM_WORLD))


def _seated(comm: Communicator) -> Communicator:
    """Only the ranks themselves can tell for sure which of them share CPUs."""
    seats = [cpus.Seat(*fields) for fields in comm.all_gather_values(cpus.own_seat())]
    cpus.learn([seats.pop(comm.rank), *seats])
    comm.traffic.clear()
    return comm


def _start_mpi() -> Any:
    # With more ranks than cores, a waiting rank must give way. Open MPI sees to that by itself.
    if not cpus.share(cpus.neighbours()):
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=mpi4py.rc.finalize is not False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CommunicationError(
            f"a launcher started this process, but no MPI library could be loaded ({error}). "
            "Point MPI4PY_LIBMPI at the launcher's libmpi, or run "
            f"`{install_command('mpich')}` and use the mpirun that it installs"
        ) from None
    if not MPI.Is_initialized():
        # This pair would die inside MPI_Init, with no word of the cause.
        if launcher.is_open_mpi() and (vendor := MPI.get_vendor()[0]) != "Open MPI":
            raise _mismatch(f"the launcher is Open MPI's, but the MPI library is {vendor}")
        with warnings.catch_warnings():
            # mpi4py only warns of the other mismatches, which `world` refuses.
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            # mpi4py has copied its MPI4PY_RC_* variables into `rc`, and warned of bad values.
            level = str(mpi4py.rc.thread_level).upper() if mpi4py.rc.threads else "SINGLE"
            MPI.Init_thread(getattr(MPI, f"THREAD_{level}", MPI.THREAD_MULTIPLE))
    return MPI


def _mismatch(finding: str) -> CommunicationError:
    return CommunicationError(
        f"{finding}: they come from different installations. Use that library's own mpirun, point "
        "MPI4PY_LIBMPI at the launcher's libmpi, or under Slurm choose the matching `srun --mpi=`"
    )
