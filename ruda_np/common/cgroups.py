"""The control groups that limit this process, as Slurm, Kubernetes and Docker set them up."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


def folders(controller: str, process: Path = _SELF) -> list[Path]:
    """This process's cgroup for "cpu" or "memory" and those above it, innermost first.

    A limit in any of them holds. Version 1 and version 2 name their files differently, so look
    for both. The list is empty where there are no cgroups, or none is mounted.
    """
    try:
        memberships, mounts = (_lines(process / name) for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    rows = [line.split(":", 2) for line in memberships]
    # Version 2 has the controllers that no hierarchy of version 1 has taken.
    in_v1 = [path for _, names, path in rows if controller in names.split(",")]
    for path in map(PurePosixPath, in_v1 or [path for number, _, path in rows if number == "0"]):
        for root, mounted in _mounts(mounts, controller if in_v1 else None):
            if path.is_relative_to(root) and ".." not in (inner := path.relative_to(root)).parts:
                return [Path(mounted, each) for each in (inner, *inner.parents)]
    return []


def _mounts(lines: list[str], controller: str | None) -> Iterator[tuple[str, str]]:
    """The cgroup that each mount shows, and where. Those of version 2 if `controller` is None."""
    for line in reversed(lines):  # a later mount may cover an earlier one
        place, _, system = (part.split(" ") for part in line.partition(" - "))
        has_controller = system[0] == "cgroup" and controller in system[-1].split(",")
        if has_controller or (system[0] == "cgroup2" and controller is None):
            yield _unescaped(place[3]), _unescaped(place[4])


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="surrogateescape").rstrip("\n").split("\n")


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)
