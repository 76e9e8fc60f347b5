"""Writes that are seen whole or not at all, and locks, on local and network file systems alike."""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

LOCK_FILE = ".ruda-np.lock"
STAGE_PREFIX = ".saving-"
PARTIAL_SUFFIX = ".partial"


def sync(path: Path) -> None:
    """Put a file's data or a folder's entries on the disk, if the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Network file systems refuse a folder with all kinds of error numbers.
        if not path.is_dir() and error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


def link(source: str | Path, target: str | Path) -> None:
    """A second name for a file that never changes, or a copy where there are no hard links."""
    try:
        os.link(source, target)
    except OSError:  # file systems refuse it with all kinds of error numbers
        with Path(source).open("rb") as old, new_file(Path(target)) as new:
            shutil.copyfileobj(old, new, 1 << 20)


class Log:
    """A file that grows by unbuffered writes, so that an error belongs to the write that met it."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("a+b", buffering=0)

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def close(self) -> None:
        self._file.close()


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """A file that must not exist yet, and is on the disk when the block ends."""
    try:
        with path.open("xb") as file:
            yield file
        sync(path)
    except OSError as error:
        if error.errno:  # a failed write, unlike a failed open, does not say which file it was
            error.filename = error.filename or str(path)
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends well. The last writer wins."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    try:
        with new_file(partial) as file:
            yield file
        sync(path.parent)  # the neighbours that it refers to must not be lost without it
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    sync(path.parent)


@contextmanager
def staged(folder: Path, index: str, outdated: Sequence[str] = ()) -> Iterator[Path]:
    """An empty folder, whose files move to `folder` once all are on the disk.

    A new folder appears in one rename. In an existing one, files that match `outdated` go and all
    others stay. There the `index` file, which readers open first, leaves first and arrives last, so
    that a mixture of old and new files never opens. An error or an interrupt restores the old ones.
    """
    exists = folder.is_dir()
    scratch = (folder if exists else folder.parent) / f"{STAGE_PREFIX}{uuid.uuid4().hex}"
    new, old = scratch / "new", scratch / "old"
    moves: list[tuple[Path, Path]] = []
    try:
        new.mkdir(parents=True)
        yield new
        for path in (*new.rglob("*"), new):
            sync(path)
        plan = _swap(folder, new, old, index, outdated) if exists else [(new, folder)]
        for source, target in plan:
            target.parent.mkdir(parents=True, exist_ok=True)
            moves.append((source, target))
            source.rename(target)
    except BaseException:
        # If this fails too, the scratch folder stays, with every file that is not in its place.
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.rename(source)
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    for inner in {source.parent for source, _ in moves if source.parent.parent == folder}:
        with suppress(OSError):
            inner.rmdir()  # only if its last file has just left
    sync(scratch.parent)
    shutil.rmtree(scratch, ignore_errors=True)


def _swap(
    folder: Path, new: Path, old: Path, index: str, outdated: Sequence[str]
) -> list[tuple[Path, Path]]:
    """The renames that take files from `folder` to `old`, and then from `new` to `folder`."""
    arriving = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
    arriving.sort(key=Path(index).__eq__)
    matches = [path for pattern in outdated for path in folder.glob(pattern)]
    leaving = dict.fromkeys([*(folder / name for name in reversed(arriving)), *matches])
    present = [path for path in leaving if path.is_file() or path.is_symlink()]
    moves_out = [(path, old / path.relative_to(folder)) for path in present]
    return moves_out + [(new / name, folder / name) for name in arriving]


@contextmanager
def locked(folder: Path, busy: Exception) -> Iterator[None]:
    """Keep other processes from locking `folder`, or raise `busy` if one has it.

    The lock is on a file that is open for writing, because NFS tells other nodes of no other kind.
    It ends with its process. Where the file system has no locks, everyone is let in.
    """
    path = folder / LOCK_FILE
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):  # POSIX allows either
                    raise busy from None
            else:
                if not _is_at(file, path):
                    continue  # its last holder removed it between our open and our lock
            try:
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise
