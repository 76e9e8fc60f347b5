"""How much memory this process can have at most. Only Linux enforces or tells any of it."""

import math
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ruda_np.common import cgroups

_PROC = Path("/proc")
_PER_PROCESS = {
    resource.RLIMIT_AS: "its address space is limited (ulimit -v) to",
    resource.RLIMIT_DATA: "its data is limited (ulimit -d) to",
}


class MemoryLimit(NamedTuple):
    bytes: int
    words: str
    """What comes before the size in a message."""
    pool: str | None
    """Equal for the processes of one host that share it. None if each has as much for itself."""


def host_limits(proc: Path = _PROC) -> Iterator[MemoryLimit]:
    """Swap counts, since a run that swaps is slow and does not fail."""
    for kind, words in _PER_PROCESS.items() if sys.platform == "linux" else ():
        if (limit := resource.getrlimit(kind)[0]) > 0:
            yield MemoryLimit(limit, words, None)
    try:
        found = dict(re.findall(r"(\w+):\s*(\d+) kB", (proc / "meminfo").read_text()))
        memory, swap = (1024 * int(found[name]) for name in ("MemTotal", "SwapTotal"))
    except (OSError, KeyError):
        return
    yield MemoryLimit(memory + swap, f"the node's memory{' and swap are' if swap else ' is'}", "")
    for height, folder in enumerate(cgroups.folders("memory", proc / "self")):
        if height and _number(folder / "memory.use_hierarchy") == 0:
            break
        allowed = min(
            _number(folder / "memory.max") + min(_number(folder / "memory.swap.max"), swap),
            _number(folder / "memory.limit_in_bytes") + swap,
            _number(folder / "memory.memsw.limit_in_bytes"),
        )
        if allowed < memory + swap:
            # Containers show different cgroups under one path.
            yield MemoryLimit(
                int(allowed), f"the cgroup {folder} allows", str(folder.stat().st_ino)
            )


def _number(path: Path) -> float:
    """Infinite for "max", and for a file of the other version of cgroups."""
    with suppress(OSError, ValueError):
        return int(path.read_text())
    return math.inf
