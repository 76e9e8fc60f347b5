"""The folder of a run: its settings, metrics, architecture and checkpoint."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self


class RunFolder:
    """Rank 0 alone changes it, apart from the checkpoint's shards. Other files are left alone."""

    def __init__(self, path: Path) -> None:
        self.path = path = Path(os.path.expanduser(path))  # noqa: PTH111
        self.settings_file = path / "settings.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.architecture = path / "model"
        self.checkpoint = path / "checkpoint"
        self.contents = (self.checkpoint, self.architecture, self.metrics_file, self.settings_file)
        self._lock: int | None = None

    @classmethod
    def find(cls, name: str) -> Self | None:
        """The run that a path names, by its folder or by its checkpoint's.

        A run that has saved comes before a Hugging Face model in the same folder.
        """
        path = cls(Path(name)).path
        for folder in (cls(path), cls(path.parent)):
            is_model = (path / "config.json").exists() and not folder.checkpoint.is_dir()
            named = path in (folder.path, folder.checkpoint) and not is_model
            if name and named and folder.settings_file.is_file() and folder.architecture.is_dir():
                return folder
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def claim(self, *, resume: bool, overwrite: bool) -> None:
        """Check that a run may start or go on here. Nothing is created."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise ValueError(f"{nearest} is a file; --out needs a folder")
        if not os.access(nearest, os.W_OK):
            raise ValueError(f"{nearest} is read-only; choose another --out")
        if nearest == self.path:
            self._take_lock()
        found = [path for path in self.contents if os.path.lexists(path)]
        is_run = self.settings_file in found
        if resume and not (is_run and self.checkpoint.is_dir()):
            way_out = "start again with --overwrite" if is_run else "leave --resume out"
            raise ValueError(f"{self.path} has no checkpoint to resume from; {way_out}")
        if found and not (is_run and self._settings_are_ours()) and not resume:
            raise ValueError(f"{found[0]} exists, and is not part of a run; choose another --out")
        if found and not resume and not overwrite:
            raise ValueError(
                f"{self.path} holds a run already; add --resume to go on with it or --overwrite "
                "to replace it, or choose another --out"
            )

    def start(self, *, overwrite: bool) -> None:
        """Create the folder, or empty it of the run before."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.claim(resume=False, overwrite=overwrite)
        for path in self.contents:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def write_settings(self, text: str) -> None:
        unfinished = self.settings_file.with_suffix(".partial")
        with unfinished.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self.settings_file)

    def _settings_are_ours(self) -> bool:
        return self.metrics_file.exists() or self.settings_file.read_bytes().startswith(
            b"# ruda-np"
        )

    def _take_lock(self) -> None:
        if self._lock is not None:
            return
        self._lock = os.open(self.path, os.O_RDONLY)
        # Some network file systems have no locks.
        with suppress(OSError):
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"another job is training in {self.path}; stop it, or choose another --out"
                ) from None
