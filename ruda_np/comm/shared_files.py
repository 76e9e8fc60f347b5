"""Whether all ranks see one folder, or equal copies of some files."""

import hashlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeAlias

from ruda_np.comm.communicator import Communicator
from ruda_np.comm.sameness import name_rank, node_names

Digests: TypeAlias = Callable[[Path], Mapping[str, str]]
"""A digest for each of the files in a folder that matter, by name."""

_PROBE_PREFIX = ".ruda-np-probe-"
_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 1.0

# These clients may answer from a cache, and NFS's does so for up to a minute (acdirmax).
_CACHING_SYSTEMS = ("nfs", "cifs", "smb", "fuse", "beegfs", "9p", "virtiofs")
_CACHED_SECONDS = 65.0
_MOUNTS = Path("/proc/self/mountinfo")


def require_shared(
    folder: Path, comm: Communicator, error: type[Exception] = ValueError, name: str = "the folder"
) -> None:
    """Raise on all ranks unless they can all write in the one folder, which need not exist yet.

    Rank 0 makes a hidden folder in it, or as near as there is, and each other rank a file in that.
    """
    if comm.size == 1:
        return
    own, nodes = Path(os.path.realpath(folder)), node_names(comm)
    with ExitStack() as stack:

        def make_probe() -> tuple[str, int, str]:
            height = next(n for n, path in enumerate((own, *own.parents)) if os.path.lexists(path))
            probe = (own, *own.parents)[height] / f"{_PROBE_PREFIX}{uuid.uuid4().hex}"
            try:
                probe.mkdir()
            except OSError as failure:
                raise error(_unwritable(0, nodes, probe.parent, failure)) from None
            stack.callback(shutil.rmtree, probe, ignore_errors=True)
            return str(own), height, probe.name

        found, height, probe_name = comm.run_on_root(make_probe)
        roots = Path(found)
        probe = Path(*own.parts[: len(own.parts) - height], probe_name)
        is_alike = own.parts[::-1][:height] == roots.parts[::-1][:height]
        with comm.shared_errors():
            if not (is_alike and _soon(probe.exists, probe.parent, is_likely=own == roots)):
                raise error(_unshared(name, folder, roots, own, name_rank(comm.rank, nodes)))
            try:
                (probe / str(comm.rank)).touch()
            except OSError as failure:
                raise error(_unwritable(comm.rank, nodes, probe.parent, failure)) from None
        with comm.shared_errors():
            # A container's overlay shows the host's files, and keeps its own writes to itself.
            for rank in range(comm.size) if comm.rank == 0 else ():
                if not _soon((probe / str(rank)).exists, probe, is_likely=True):
                    raise error(_unshared(name, folder, roots, roots, name_rank(rank, nodes)))
    comm.barrier()


def require_same_files(
    folder: Path, digests: Digests, comm: Communicator, error: type[Exception] = ValueError
) -> None:
    """Raise on all ranks unless each finds in the folder what rank 0 does. Copies will do."""
    if comm.size == 1:
        return
    own, nodes = os.path.realpath(folder), node_names(comm)
    roots, expected = comm.run_on_root(lambda: (own, digests(folder)))
    differing: dict[str, str | None] = {}

    def is_same() -> bool:
        found = digests(folder)
        differing.clear()
        differing.update(
            (name, found.get(name))
            for name in {**expected, **found}
            if found.get(name) != expected.get(name)
        )
        return not differing

    with comm.shared_errors():
        if comm.rank and not _soon(is_same, Path(own), is_likely=own == roots):
            (name, digest), rank = next(iter(differing.items())), name_rank(comm.rank, nodes)
            ours, theirs = Path(own, name), Path(roots, name)
            finding = f"{ours} on {rank} differs from {theirs} on rank 0"
            if digest is None:
                finding = f"{rank} has no {ours}, though rank 0 has {theirs}"
            elif name not in expected:
                finding = f"rank 0 has no {theirs}, though {rank} has {ours}"
            raise error(
                f"{finding}, so the ranks do not share this folder; name it by its full path, on a "
                "file system that all nodes share, or give each node the same copy"
            )


def digests_of(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Of the small files that match. Whoever reads one is left to say what is wrong with it."""
    found = {}
    for pattern in patterns:
        for path in sorted(folder.glob(pattern)) if "*" in pattern else [folder / pattern]:
            with suppress(OSError):
                found[str(path.relative_to(folder))] = hashlib.sha256(path.read_bytes()).hexdigest()
    return found


def _soon(holds: Callable[[], bool], folder: Path, *, is_likely: bool) -> bool:
    """Whether it holds, or comes to while a file system may still be showing the past."""
    started, patience = time.monotonic(), None
    while True:
        with suppress(PermissionError):
            if holds():
                return True
        patience = patience or (
            _CACHED_SECONDS if is_likely and _may_be_cached(folder) else _PATIENCE_SECONDS
        )
        if (waited := time.monotonic() - started) > patience:
            return False
        time.sleep(max(_POLL_SECONDS, waited / 8))
        # Opening a folder makes NFS ask the server whether it has changed (close-to-open).
        for path in (*reversed(folder.parents), folder):
            with suppress(OSError):
                os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))


def _may_be_cached(folder: Path) -> bool:
    with suppress(OSError):
        device = next(filter(os.path.exists, (folder, *folder.parents))).stat().st_dev
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            if line.split(" ")[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
                return line.partition(" - ")[2].startswith(_CACHING_SYSTEMS)
    return False


def _unshared(name: str, folder: Path, roots: Path, own: Path, rank: str) -> str:
    if own == roots:
        return (
            f"{name} is {roots}, but {rank} and rank 0 do not see each other's files there, as on "
            "a disk that each node has for itself; choose a file system that all nodes share"
        )
    cause = "" if folder.is_absolute() else ", as they have different working folders"
    return (
        f"{name} is {roots} on rank 0 and {own} on {rank}{cause}; name one folder by its full "
        "path, on a file system that all nodes share"
    )


def _unwritable(rank: int, nodes: list[str], folder: Path, failure: OSError) -> str:
    return (
        f"{name_rank(rank, nodes)} cannot write in {folder} ({failure.strerror}), and each rank "
        "saves its own part; choose a folder that all can write in"
    )
