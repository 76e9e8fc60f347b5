"""The checksums of a run's model/ folder, in the form that `sha256sum -c` reads."""

import hashlib
import re
from pathlib import Path

from ruda_np.checkpoint.errors import CheckpointError
from ruda_np.common.files import atomic_write

FILE_NAME = "SHA256SUMS"

_LINE = re.compile(r"([0-9a-fA-F]{64}) [ *](.+)")


def record(folder: Path) -> None:
    """List the folder's files as they are now, unless it has its list already."""
    if not (folder / FILE_NAME).exists():
        names = [
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
        ]
        # Hidden files are a file manager's, and what a kill left of this list is no one's.
        names = [name for name in sorted(names) if not name.startswith((".", FILE_NAME))]
        with atomic_write(folder / FILE_NAME) as file:
            file.write("".join(f"{_digest(folder / name)}  {name}\n" for name in names).encode())


def verify(folder: Path) -> None:
    """A folder without a list passes."""
    listed = folder / FILE_NAME
    if not listed.exists():
        return
    way_out = f"restore it from a copy of the run, or delete {listed} to take the files as they are"
    lines = filter(None, map(str.strip, listed.read_text("utf-8-sig", "replace").splitlines()))
    entries = list(map(_LINE.fullmatch, lines))
    if not entries or None in entries:
        raise CheckpointError(
            f"{listed} is damaged: expected a checksum and a file's name on each line; {way_out}"
        )
    for entry in filter(None, entries):
        path = folder / entry[2]
        if not path.is_file():
            raise CheckpointError(f"{path} is missing; {way_out}")
        if _digest(path) != entry[1].lower():
            raise CheckpointError(f"{path} is damaged or edited: it fails its checksum; {way_out}")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
