"""Telling whether a corpus's files are still as they were written."""

import zlib
from pathlib import Path

from ruda_np.common.files import atomic_write

PARTS = ("tokens", "starts", "ignored", "summary")
CHECKSUMS = "checksums"

_BLOCK_BYTES = 1 << 20


def write_checksums(folder: Path) -> None:
    with atomic_write(folder / CHECKSUMS) as file:
        file.writelines(_line(folder / part) for part in PARTS)


def damage_of(folder: Path) -> str | None:
    """What is wrong with the files, if anything is. It reads them all."""
    try:
        recorded = (folder / CHECKSUMS).read_bytes().splitlines()
        for part in PARTS:
            if _line(folder / part).rstrip() not in recorded:
                return f"its file {part!r} does not match {CHECKSUMS!r}"
    except OSError as error:
        return f"its file {Path(error.filename or folder).name!r} cannot be read: {error.strerror}"
    return None


def stamp_of(folder: Path) -> str | None:
    """Equal on nodes that share these very files, and not for a copy of them or after a write."""
    try:
        found = [(folder / part).stat() for part in (*PARTS, CHECKSUMS)]
    except OSError:
        return None
    return repr([(folder.name, each.st_ino, each.st_size, each.st_ctime_ns) for each in found])


def _line(path: Path) -> bytes:
    """CRC-32 is for accidents, which is all that a cache needs, and it keeps up with a disk."""
    size = checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return f"{path.name} {size} {checksum:08x}\n".encode()
