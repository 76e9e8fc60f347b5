"""The folder of a run. docs/training.md defines what it holds."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self


class RunFolder:
    """Rank 0 alone changes it, apart from the checkpoint's shards. Other files are left alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_file = path / "settings.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.architecture = path / "model"
        self.checkpoint = path / "checkpoint"
        self.manifest_file = self.checkpoint / "manifest.json"
        self.contents = (self.checkpoint, self.architecture, self.metrics_file, self.settings_file)
        self._lock: int | None = None

    @classmethod
    def find(cls, name: str | Path) -> Self | None:
        """The run that a path names, by its folder or by one of the two in it.

        A run that has saved comes before a Hugging Face model in the same folder.
        """
        path = Path(name)
        own, outer = cls(path), cls(path.parent)
        if own._has_started() and (own.has_checkpoint or not (path / "config.json").exists()):
            return own
        is_architecture = path == outer.architecture and not _has_weights(path)
        is_part = is_architecture or path == outer.checkpoint
        return outer if is_part and outer._has_started() else None

    @property
    def has_checkpoint(self) -> bool:
        """False also if the first save was cut short."""
        return self.manifest_file.exists()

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
        run = self.find(self.path)
        if run and run.path != self.path:
            raise ValueError(f"{self.path} is part of the run in {run.path}; choose another --out")
        if resume:
            self._require_resumable()
        else:
            self._require_replaceable(overwrite=overwrite)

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

    def _require_resumable(self) -> None:
        has_settings = self.settings_file.is_file()
        if not self.has_checkpoint:
            way_out = "start again with --overwrite" if has_settings else "leave --resume out"
            raise ValueError(f"{self.path} has no checkpoint to resume from; {way_out}")
        if not has_settings:
            raise ValueError(f"{self.settings_file} is missing; restore it from a copy of the run")

    def _require_replaceable(self, *, overwrite: bool) -> None:
        found = [path for path in self.contents if os.path.lexists(path)]
        if _has_weights(self.architecture):
            raise ValueError(f"{self.architecture} holds a model's weights; choose another --out")
        if found and not self._settings_are_ours():
            raise ValueError(f"{found[0]} exists, and is not part of a run; choose another --out")
        if found and not overwrite:
            choices = "--resume to go on with it or " if self.has_checkpoint else ""
            raise ValueError(
                f"{self.path} holds a run already; add {choices}--overwrite to replace it, or "
                "choose another --out"
            )

    def _has_started(self) -> bool:
        return self.settings_file.is_file() and self.architecture.is_dir()

    def _settings_are_ours(self) -> bool:
        return self.settings_file.is_file() and (
            self.metrics_file.exists() or self.settings_file.read_bytes().startswith(b"# ruda-np")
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


def _has_weights(folder: Path) -> bool:
    """A run's own `model/` never has any, so such a folder is the user's."""
    return any(path.suffix in (".safetensors", ".bin") for path in folder.rglob("*"))
