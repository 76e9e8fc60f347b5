"""The CPUs that each rank may run on, and its share of them."""

import math
import os
import socket
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from ruda_np.common import binding, cgroups, launcher
from ruda_np.common.processes import parse_cpus

THREADS_VARIABLE = "RUDA_NP_NUM_THREADS"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_CPU_FOLDER = Path("/sys/devices/system/cpu")


class Seat(NamedTuple):
    """Where one rank runs. It travels as JSON."""

    node: str
    """Containers on one machine have names of their own, but this is the same in all."""

    cpus: list[int]
    siblings: list[int]
    """Those CPUs, and the other hardware threads of their cores."""

    limits: dict[str, int]
    """Quotas in CPUs, by name. The ranks of a node that have the same name divide one."""

    offered: int
    """How many CPUs of the node the launcher had to give."""

    is_chosen: bool
    """Whether the user named these CPUs, or the number of threads."""


class Idleness(NamedTuple):
    problem: str
    remedy: str


_everyones: list[Seat] = []


def own_seat() -> Seat:
    try:
        cpus = sorted(os.sched_getaffinity(0))
    except AttributeError:  # macOS has no affinity
        cpus = list(range(os.cpu_count() or 1))
    limits, offered = dict(_quotas()), len(cpus)
    parent = launcher.lineage()[1] if launcher.kind() else None
    if parent:
        offered = max(offered, parent.cpu_count())
    if (text := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal() and int(text):
        # Slurm's daemon may run on any CPU, and some clusters do not hold a job to its own.
        offered = min(offered, int(text)) if parent else int(text)
        if int(text) < len(cpus):
            limits["Slurm"] = int(text)
    is_chosen = bool(os.environ.get(THREADS_VARIABLE, "").strip()) or binding.is_chosen(parent)
    node = _read(_BOOT_ID) or socket.gethostname()
    return Seat(node, cpus, _siblings(cpus), limits, offered, is_chosen)


def learn(seats: Iterable[Seat]) -> None:
    """Take note of all the job's ranks, with this one first."""
    _everyones[:] = seats


def neighbours() -> list[Seat]:
    """The ranks of this node, with this one first.

    Before MPI has started, the others are a guess: that the launcher deals out equal sets of CPUs.
    """
    if _everyones:
        return [seat for seat in _everyones if seat.node == _everyones[0].node]
    own = own_seat()
    sets, stride = max(1, own.offered // len(own.cpus)), own.siblings[-1] + 1

    def shifted(cpus: list[int], rank: int) -> list[int]:
        return [cpu + rank % sets * stride for cpu in cpus]

    return [
        own._replace(cpus=shifted(own.cpus, rank), siblings=shifted(own.siblings, rank))
        for rank in range(launcher.local_size())
    ]


def share(seats: Sequence[Seat]) -> int:
    """The first rank's whole CPUs, when each CPU and quota is divided by the ranks that have it."""
    users = Counter(cpu for seat in seats for cpu in seat.cpus)
    bound = Counter(name for seat in seats for name in seat.limits)
    quotas = [limit // bound[name] for name, limit in seats[0].limits.items()]
    return min([int(sum(Fraction(1, users[cpu]) for cpu in seats[0].cpus)), *quotas])


def usable(seats: Sequence[Seat]) -> int:
    """How many CPUs the ranks of a node could have between them, if none were bound."""
    used = len({cpu for seat in seats for cpu in seat.cpus})
    tightest = dict(min(s.limits.items(), key=lambda pair: pair[1]) for s in seats if s.limits)
    quota = sum(tightest.values()) if all(seat.limits for seat in seats) else math.inf
    return int(min(max(used, *(seat.offered for seat in seats)), quota))


def idleness() -> Idleness | None:
    """If the launcher's binding keeps the job off cores that it has, and could use."""
    nodes: dict[str, list[Seat]] = {}
    for seat in _everyones or neighbours():
        if seat.is_chosen:  # only the first node sees mpirun's command line
            return None
        nodes.setdefault(seat.node, []).append(seat)
    wasteful = []
    for seats in nodes.values():
        # A second hardware thread that is left out, as by `--hint=nomultithread`, is no idle core.
        used, each = {cpu for seat in seats for cpu in seat.siblings}, usable(seats) // len(seats)
        if each * len(seats) > len(used):
            wasteful.append((len(used), usable(seats), each))
    if not wasteful or not launcher.is_launched():
        return None
    used_cpus, all_cpus, each = wasteful[0]
    where = "this node" if len(nodes) == 1 else f"a node ({len(wasteful)} of {len(nodes)} nodes)"
    return Idleness(
        f"the launcher bound the job to {used_cpus} of the {all_cpus} CPUs that it has on {where}, "
        "so the rest are idle",
        binding.remedy(each),
    )


def _quotas() -> Iterator[tuple[str, int]]:
    for folder in cgroups.folders("cpu"):
        in_v1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        with suppress(OSError, ValueError, ZeroDivisionError):  # no limit is "max", or -1 in v1
            quota, period = map(int, _read(folder / "cpu.max").split() or in_v1)
            if quota > 0:
                # Each container calls its own cgroup "/", but the inodes differ.
                yield f"cgroup {folder.stat().st_ino}", math.ceil(quota / period)


def _siblings(cpus: list[int]) -> list[int]:
    cores = (_read(_CPU_FOLDER / f"cpu{cpu}/topology/thread_siblings_list") for cpu in cpus)
    return sorted({*cpus, *(cpu for core in cores for cpu in parse_cpus(core))})


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
