"""How many threads this process should compute on."""

import functools
import os

from ruda_np.backend import Backend
from ruda_np.common import cpus
from ruda_np.common.cpus import THREADS_VARIABLE as THREADS_VARIABLE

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
    return max(1, cpus.share(cpus.neighbours()))


def planned_threads(backend: Backend) -> int:
    """How many threads to cut a sum for. Exact mode must not look at how many there are."""
    return _EXACT_PLAN if backend.is_exact else thread_count()
