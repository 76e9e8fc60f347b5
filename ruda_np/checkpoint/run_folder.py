"""The folder of a run. docs/training.md defines what it holds."""

import itertools
import json
import os
import re
import shutil
import tomllib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from ruda_np.common.files import PARTIAL_SUFFIX, atomic_write, locked

EVENTS_SUFFIX = ".ruda-np"
ABANDONED = "abandoned"

_SCRIPT_HEADING = "# ruda-np: the record of a script's run"
_MANIFEST = "manifest.json"
_CHECKPOINT_FILES = (_MANIFEST, f"{_MANIFEST}.*{PARTIAL_SUFFIX}", "shard-*-*.safetensors")
_KEPT_NAME = re.compile("best|step-([1-9][0-9]{0,17})")


def kept_name(choice: int | str) -> str:
    """That of a step's checkpoint, or of the best."""
    return choice if isinstance(choice, str) else f"step-{choice}"


class RunFolder:
    """Rank 0 alone changes it, apart from the checkpoint's shards. Other files are left alone.

    `checkpoint` is the one to read: the latest, or the kept one that is `chosen` by its name.
    """

    def __init__(self, path: Path, chosen: str | None = None) -> None:
        self.path = path
        self.settings_file = path / "settings.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.architecture = path / "model"
        self.latest = path / "checkpoint"
        self.kept = path / "kept"
        self.stages = path / "distill-stages"
        self._parts = (self.latest, self.architecture, self.metrics_file, self.settings_file)
        self._lock: ExitStack | None = None
        self.choose(chosen)

    def choose(self, name: str | None) -> None:
        self.checkpoint = self.kept / name if name else self.latest
        self.manifest_file = self.checkpoint / _MANIFEST

    @classmethod
    def find(cls, name: str | Path) -> Self | None:
        """The run that a path names: by its folder, its model/ or one of its checkpoints.

        A run that has saved comes before a Hugging Face model in the same folder.
        """
        path = Path(name)
        found = cls._find_as_spelt(path)
        if not found and (path / _MANIFEST).is_file():  # through a link, or from inside the run
            return cls._find_as_spelt(path.resolve())
        return found

    @classmethod
    def _find_as_spelt(cls, path: Path) -> Self | None:
        own, outer = cls(path), cls(path.parent)
        if own._has_started() and (own.has_checkpoint or not (path / "config.json").exists()):
            return own
        if path.parent.name == own.kept.name and _KEPT_NAME.fullmatch(path.name):
            outer = cls(path.parent.parent, path.name)
        is_architecture = path == outer.architecture and not _has_weights(path)
        is_part = is_architecture or path == outer.checkpoint
        return outer if is_part and outer._has_started() else None

    @property
    def contents(self) -> tuple[Path, ...]:
        """What is the run's, and so is no data to train on."""
        left = (path.parent for path in self.path.glob(f"{ABANDONED}-*/{self.settings_file.name}"))
        return (*self._parts, *self.kept_folders(), self.stages, *left)

    @property
    def has_checkpoint(self) -> bool:
        """False also if the first save was cut short."""
        return self.manifest_file.exists()

    def kept_folders(self) -> list[Path]:
        """Also those without a manifest, which a kill has left."""
        return [path for path in self.kept.glob("*") if _KEPT_NAME.fullmatch(path.name)]

    def kept_steps(self) -> list[int]:
        """Those of the earlier checkpoints, in order."""
        names = (path.name for path in self.kept_folders() if (path / _MANIFEST).exists())
        return sorted(int(name.removeprefix("step-")) for name in names if name != "best")

    def has_saved(self) -> bool:
        """Whether there is any checkpoint, kept or not."""
        return any((path / _MANIFEST).exists() for path in (self.latest, *self.kept_folders()))

    def way_out(self) -> str | None:
        """What else there is to use, if the checkpoint is damaged or missing."""
        choices: list[int | str] = ["best", *self.kept_steps()]
        for choice in reversed(choices):
            other = RunFolder(self.path, kept_name(choice))
            is_same = self.has_checkpoint and _share_shards(other.checkpoint, self.checkpoint)
            if other.has_checkpoint and other.checkpoint != self.checkpoint and not is_same:
                return (
                    f"resume with `resume_from={choice}`, or name {other.checkpoint} as the model"
                )
        return None

    def remove_checkpoint(self, path: Path) -> None:
        """Whatever else the user has put there stays, and so does what a link points to."""
        if path.is_symlink():
            path.unlink()
            return
        for pattern in _CHECKPOINT_FILES:
            for file in list(path.glob(pattern)):
                file.unlink()
        with suppress(OSError):
            path.rmdir()

    def unused_place(self, stem: str) -> Path:
        places = (self.path / f"{stem}-{number}" for number in itertools.count(1))
        return next(path for path in places if not os.path.lexists(path))

    def event_files(self) -> list[Path]:
        """TensorBoard's, without any that the user's own code has written."""
        return list(self.path.glob(f"events.out.tfevents.*{EVENTS_SUFFIX}"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.close()

    def claim(self, *, resume: bool, overwrite: bool) -> None:
        """Check that a run may start or go on here, and keep other jobs out until the exit."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise ValueError(f"{nearest} is a file; `out` needs a folder")
        if not os.access(nearest, os.W_OK):
            raise ValueError(f"{nearest} is read-only; choose another `out`")
        run = self.find(self.path)
        if run and run.path != self.path:
            raise ValueError(f"{self.path} is part of the run in {run.path}; choose another `out`")
        if nearest == self.path and not self._lock:
            busy = ValueError(
                f"another job is training in {self.path}; stop it, or choose another `out`"
            )
            self._lock = ExitStack()
            self._lock.enter_context(locked(self.path, busy))
        if resume:
            self._require_resumable()
        else:
            self._require_replaceable(overwrite=overwrite)

    def start(self, *, overwrite: bool) -> None:
        """Create the folder, or empty it of the run before."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.claim(resume=False, overwrite=overwrite)
        for path in self.kept_folders():
            self.remove_checkpoint(path)
        with suppress(OSError):
            self.kept.rmdir()  # unless the user has files there
        for path in (*self._parts, *self.event_files()):
            _remove(path)

    def set_aside(self) -> Path | None:
        """Move a run whose checkpoint has files and no manifest to a new folder inside this one.

        Its first save was cut short, or its manifest is lost and may yet be found.
        """
        if self.has_checkpoint or not any(self.checkpoint.glob("*")):
            return None
        place = self.unused_place("incomplete")
        place.mkdir()
        for path in filter(os.path.lexists, (*self._parts, *self.event_files())):
            path.rename(place / path.name)
        return place

    def would_replace(self, name: str) -> bool:
        """Whether a new run here would delete the model of that name."""
        place = Path(name).resolve()
        replaced = (path.resolve() for path in (*self._parts, *self.kept_folders()))
        return place == self.path.resolve() or any(map(place.is_relative_to, replaced))

    def write_settings(self, command: str | None, settings: Mapping[str, Any]) -> None:
        with atomic_write(self.settings_file) as file:
            file.write(to_toml(command, settings).encode())

    def read_settings(self) -> dict[str, Any]:
        """The file as it is now, which an editor may have saved with a byte order mark."""
        data = self.settings_file.read_bytes()
        try:
            return tomllib.loads(data.decode(json.detect_encoding(data)))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.settings_file} is not valid TOML: {error}") from None

    def _require_resumable(self) -> None:
        has_settings = self.settings_file.is_file()
        if not self.has_checkpoint and (other := self.way_out()):
            raise ValueError(f"{self.manifest_file} is missing; restore it, {other}")
        if not self.has_checkpoint:
            way_out = "start again with `overwrite=True`" if has_settings else "leave `resume` out"
            raise ValueError(f"{self.path} has no checkpoint to resume from; {way_out}")
        if not has_settings:
            raise ValueError(f"{self.settings_file} is missing; restore it from a copy of the run")

    def _require_replaceable(self, *, overwrite: bool) -> None:
        found = [path for path in (*self._parts, *self.kept_folders()) if os.path.lexists(path)]
        if _has_weights(self.architecture):
            raise ValueError(f"{self.architecture} holds a model's weights; choose another `out`")
        if found and not self._settings_are_ours():
            raise ValueError(f"{found[0]} exists, and is not part of a run; choose another `out`")
        if found and not overwrite:
            choices = "`resume=True` to go on with it or " if self.has_saved() else ""
            raise ValueError(
                f"{self.path} holds a run already; add {choices}`overwrite=True` to replace it, or "
                "choose another `out`"
            )

    def _has_started(self) -> bool:
        return self.settings_file.is_file() and (
            self.architecture.is_dir() or self._settings_begin(_SCRIPT_HEADING)
        )

    def _settings_are_ours(self) -> bool:
        return self.settings_file.is_file() and (
            self.metrics_file.exists() or self._settings_begin("# ruda-np")
        )

    def _settings_begin(self, heading: str) -> bool:
        return self.settings_file.read_bytes().startswith(heading.encode())


def to_toml(command: str | None, settings: Mapping[str, Any]) -> str:
    """The text of settings.toml, from JSON data. A value of None is left out."""
    heading = f"# ruda-np {command} --config THIS_FILE --out DIR" if command else _SCRIPT_HEADING
    return "\n".join([heading, *_assignments(settings), ""])


def _assignments(table: Mapping[str, Any]) -> list[str]:
    return [
        f"{key if re.fullmatch('[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value)}"
        for key, value in table.items()
        if value is not None
    ]


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(_assignments(value))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    # JSON's finite numbers and strings are TOML's, but for a bare DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _share_shards(first: Path, second: Path) -> bool:
    """A file that is damaged is so under each of its names."""
    ours, theirs = ({p.stat().st_ino for p in each.glob("shard-*")} for each in (first, second))
    return bool(ours & theirs)


def _has_weights(folder: Path) -> bool:
    """A run's own `model/` never has any, so such a folder is the user's."""
    return any(path.suffix in (".safetensors", ".bin") for path in folder.rglob("*"))
