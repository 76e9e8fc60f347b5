"""How many threads this process should compute on."""

import functools
import math
import os
from pathlib import Path

from ruda_np.backend import Backend
from ruda_np.common.launcher import local_size

THREADS_VARIABLE = "RUDA_NP_NUM_THREADS"
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_EXACT_PLAN = 8


@functools.cache
def thread_count() -> int:
    """`RUDA_NP_NUM_THREADS`, or else this rank's share of the CPUs that it may run on."""
    if requested := os.environ.get(THREADS_VARIABLE, "").strip():
        if not requested.isdecimal() or int(requested) < 1:
            raise ValueError(
                f"{THREADS_VARIABLE} is {requested!r}, expected a whole number of at least 1; "
                "unset it to use this process's share of the CPUs"
            )
        return int(requested)
    # A rank that its launcher has bound to some CPUs shares out the launcher's, not its own.
    return max(1, min(allowed_cpus(0), int(job_cpus() / local_size())))


def planned_threads(backend: Backend) -> int:
    """How many threads to cut a sum for. Exact mode must not look at how many there are."""
    return _EXACT_PLAN if backend.is_exact else thread_count()


def job_cpus() -> float:
    """The CPUs that all the ranks on this node may use between them."""
    return min(max(allowed_cpus(0), allowed_cpus(os.getppid())), _cpu_quota())


def allowed_cpus(process: int) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except AttributeError:  # macOS has no affinity
        return os.cpu_count() or 1
    except OSError:
        return 1


def _cpu_quota() -> float:
    """A container's limit, in CPUs."""
    try:
        quota, period = _CPU_QUOTA.read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):
        return math.inf
