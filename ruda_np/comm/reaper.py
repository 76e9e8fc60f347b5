"""Ending an Open MPI launcher that would wait 15 minutes for a lost host, until TCP gives up."""

import os
import subprocess
import sys
from contextlib import suppress

from ruda_np.common import launcher, processes

_PROGRAMS = {"mpirun", "mpiexec", "orterun", "orted", "prterun", "prted"}
"""Open MPI 4's and 5's launcher, and the daemons that stand in for it on other hosts."""

# A process of its own, because the launcher kills its ranks before it starts to wait. In that
# state the daemons ignore SIGTERM, and mpirun 4.1 crashes on it.
_REAPER = """
import select, signal, sys
rank, launcher = map(int, sys.argv[1:])
select.select([rank], [], [])
if not select.select([launcher], [], [], 3)[0]:
    signal.pidfd_send_signal(launcher, signal.SIGKILL)
"""


def end_launcher_after_exit() -> None:
    """Kill this rank's launcher on this host, if it outlives the rank by 3 seconds. Linux only."""
    found = (p for p in processes.ancestors() if p.program().partition(".")[0] in _PROGRAMS)
    if not launcher.is_open_mpi() or not (nearest := next(found, None)):
        return
    with suppress(OSError, AttributeError):  # some builds of Python have no pidfd_open
        # Unlike an id, a descriptor cannot come to mean another process.
        handles = [os.pidfd_open(os.getpid()), os.pidfd_open(nearest.pid)]
        command = [sys.executable, "-ISc", _REAPER, *map(str, handles)]
        quiet = subprocess.DEVNULL
        subprocess.Popen(
            command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=handles, process_group=0
        )
