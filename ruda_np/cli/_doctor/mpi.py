"""The MPI library, the launcher, and whether they belong together."""

import os
import re
import shutil
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from ruda_np.backend.findings import Finding
from ruda_np.cli._doctor.programs import ProgramResult, run_program
from ruda_np.comm import CommunicationError, Communicator, world
from ruda_np.common.extras import install_command
from ruda_np.common.launcher import is_launched

# These run in other processes: a library that cannot start ends the process that asks it to.
_NAME_LIBRARY = """
import mpi4py
mpi4py.rc.initialize = False
try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise SystemExit(str(error))
name, version = MPI.get_vendor()
print(name, ".".join(map(str, version)))
"""
_COUNT_RANKS = "from mpi4py import MPI; print(f'size={MPI.COMM_WORLD.allreduce(1)};')"

_ALLOW_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
_ALLOW_SHARED_CORES = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def join_job() -> tuple[Communicator, Finding | None]:
    """All the ranks, or else this process alone and the reason."""
    try:
        return world(), None
    except (CommunicationError, ValueError) as error:
        problem, remedy = re.split(r"\. (?=[A-Z])|$", str(error), maxsplit=1)
        return _alone(), Finding("this job", problem, "broken", remedy)


def _alone() -> Communicator:
    # A bad time limit may be the very fault, and one process needs none.
    os.environ.pop("RUDA_NP_COLLECTIVE_TIMEOUT", None)
    return Communicator()


def examine(comm: Communicator, failure: Finding | None) -> Iterator[Finding]:
    library = run_program(sys.executable, "-c", _NAME_LIBRARY)
    if library.error:
        remedy = f"for several ranks, install Open MPI or MPICH, or run: {install_command('mpich')}"
        yield Finding("library", f"{library.error}; one process needs none", "absent", remedy)
    else:
        yield Finding("library", library.lines[-1])

    if failure:
        yield failure
    elif comm.size > 1 or is_launched():
        nodes = len(set(comm.all_gather_values(socket.gethostname())))
        ranks = f"{comm.size} rank{'s' * (comm.size > 1)}"
        yield Finding("this job", f"{ranks} on {nodes} node{'s' * (nodes > 1)}")
    else:
        yield from _launcher(library)


def _launcher(library: ProgramResult) -> Iterator[Finding]:
    """Outside a job, try the mpirun that the user's shell would find."""
    on_path = shutil.which("mpirun")
    own = shutil.which("mpirun", path=str(Path(sys.executable).parent))
    launcher = on_path or own
    if launcher is None:
        remedy = "" if library.error else "put the library's own mpirun on the PATH"
        yield Finding("launcher", "there is no mpirun on the PATH", "absent", remedy)
        return

    version = " ".join(run_program(launcher, "--version").lines)
    is_open_mpi = "Open MPI" in version or "OpenRTE" in version
    family = "Open MPI" if is_open_mpi else "Hydra" if "HYDRA" in version else "unknown kind"
    number = re.search(r" \d+(\.\d+)+", version)
    named = f"{launcher} ({family}{number[0] if number else ''})"
    if library.error:
        remedy = "point MPI4PY_LIBMPI at this launcher's libmpi, or install that library"
        yield Finding("launcher", f"{named} has no library that Python can load", "broken", remedy)
        return

    trial = (launcher, "-n", "2", sys.executable, "-c", _COUNT_RANKS)
    result = run_program(*trial, environment=_ALLOW_ROOT | _ALLOW_SHARED_CORES)
    if "".join(result.lines).count("size=2;") != 2:
        reason = result.error or "each rank believes that it is alone"
        text = f"{named} cannot start a job on {library.lines[-1]}: {reason}"
        remedy = "use the library's own mpirun, or point MPI4PY_LIBMPI at this launcher's libmpi"
        if own and own != launcher:
            remedy = f"use {own}, or uninstall the MPI wheel that brought it"
        yield Finding("launcher", text, "broken", remedy)
        return

    yield Finding("launcher", f"{named} matches the library: it started 2 ranks")
    if not on_path:
        yield Finding("launcher", "is not on the PATH", "warning", "activate this environment")
    if is_open_mpi and os.geteuid() == 0 and not _ALLOW_ROOT.items() <= os.environ.items():
        remedy = "start it with `mpirun --allow-run-as-root`"
        yield Finding("launcher", "refuses to run as root", "warning", remedy)
    remedy = "run: mpirun --bind-to none -n 2 ruda-np doctor"
    yield Finding("across ranks", "not checked", "absent", remedy)
