"""Ending an Open MPI launcher that would wait for a lost host until TCP gives up, in 15 minutes.

The launcher kills its ranks before it starts to wait, so this file runs as a process of its own.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_PROGRAMS = {"orterun", "orted", "prterun", "prte", "prted"}
"""Open MPI 4's and 5's mpirun, and the daemons that stand in for it on other hosts."""

_PATIENCE_SECONDS = 3.0


def end_launcher_after_exit() -> None:
    """Kill this rank's launcher on this host, if it outlives the rank for long. Linux only."""
    with suppress(OSError, AttributeError):  # some builds of Python have no pidfd_open
        process = Path("/proc/self")
        while (process / "exe").readlink().name not in _PROGRAMS:
            _state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            process = Path("/proc", parent.decode())
        # Unlike an id, a descriptor cannot come to mean another process.
        handles = [os.pidfd_open(os.getpid()), os.pidfd_open(int(process.name))]
        command = [sys.executable, "-IS", __file__, *map(str, handles)]
        quiet = subprocess.DEVNULL
        subprocess.Popen(
            command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=handles, process_group=0
        )


def _reap(rank: int, launcher: int) -> None:
    select.select([rank], [], [])
    if not select.select([launcher], [], [], _PATIENCE_SECONDS)[0]:
        # In that state the daemons ignore SIGTERM, and mpirun 4.1 crashes on it.
        signal.pidfd_send_signal(launcher, signal.SIGKILL)


if __name__ == "__main__":
    _reap(*map(int, sys.argv[1:]))
