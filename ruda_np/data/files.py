"""From the paths, folders, globs and hub names that a user gives, to files."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from ruda_np.data import hub
from ruda_np.data.splits import is_bookkeeping, other_splits

CACHE_SUFFIX = ".ruda-tokens"

Source: TypeAlias = Literal["name", "glob", "folder"]

_SYSTEM_LITTER = ("__macosx", "__pycache__", "desktop.ini", "thumbs.db")


class DataFile(NamedTuple):
    path: Path
    source: Source
    """A file that the user has named is never passed over, whatever it holds."""


class Found(NamedTuple):
    files: list[DataFile]
    passed_over: list[str]
    """A line for each file that is left out, with the reason."""
    pinned: list[str]
    """The patterns, with its commit on each hub name."""
    is_all_held_out: bool = False
    """Then the files are kept, as no others are left."""


def find_files(
    patterns: Sequence[str],
    *,
    outside: Sequence[Path] = (),
    held_out: Iterable[Path] = (),
    for_evaluation: bool = False,
) -> Found:
    """Each file once, in the same order everywhere, and none of those that are `held_out`.

    Folders and globs pass over hidden files, token caches and anything in `outside`. A folder that
    is divided into splits gives the one for training, or the one `for_evaluation`.
    """
    found: dict[str, DataFile] = {}
    left: dict[str, str] = {}
    pinned = []
    source: Source
    for pattern in patterns:
        reasons, source = {}, "name"
        if hub.is_data_set(pattern):
            (pattern, paths), source = hub.download(pattern, for_evaluation=for_evaluation), "glob"
        else:
            paths = matching(pattern, outside)
            if Path(pattern).is_dir():
                paths = [path for path in paths if not is_bookkeeping(path)] or paths
                reasons, source = _not_meant(Path(pattern), paths, for_evaluation), "folder"
            elif not Path(pattern).is_file():
                source = "glob"
        for path in paths:
            real = os.path.realpath(path)
            if path in reasons:
                left[real] = f"{path} {reasons[path]}"
            elif source == "name" or real not in found:
                found[real] = DataFile(path, source)
        pinned.append(pattern)
    others = set(map(os.path.realpath, held_out))
    is_all_held_out = bool(found) and others.issuperset(found)
    for real in () if is_all_held_out else sorted(others.intersection(found)):
        left[real] = f"{found.pop(real).path} is held out for evaluation"
    passed_over = [line for real, line in left.items() if real not in found]
    return Found(list(found.values()), passed_over, pinned, is_all_held_out)


def matching(pattern: str, outside: Sequence[Path], *, follow_loops: bool = False) -> list[Path]:
    """The files that a path, a folder or a glob stands for."""
    named, excluded = Path(pattern), [folder.resolve() for folder in outside]
    if named.is_file():
        return [named]
    if named.is_dir():
        matches = [pattern]
    elif named.exists():
        raise ValueError(f"{pattern} is a pipe or a device; save its text to a file first")
    elif follow_loops:
        matches = sorted(glob.glob(str(named), recursive=True))  # noqa: PTH207
    else:
        matches = sorted(_glob(named.parts))
    if not matches:
        raise FileNotFoundError(f"no file, folder or glob match is named {pattern!r}")
    seen: set[Path] = set()
    paths = [path for match in matches for path in _walk(Path(match), excluded, seen)]
    if files := [path for path in paths if not path.is_dir()]:
        return files
    raise ValueError(f"{pattern} holds no files; expected text or records")


def _glob(parts: tuple[str, ...]) -> Iterator[str]:
    """`glob.glob`, whose ** would go round every loop of links in every order."""
    if "**" not in parts:
        yield from glob.iglob(str(Path(*parts)))  # noqa: PTH207
        return
    at = parts.index("**")
    seen: set[Path] = set()
    for top in _glob(parts[:at]):
        for folder in filter(Path.is_dir, _walk(Path(top), [], seen)):
            yield from _glob((glob.escape(str(folder)), *parts[at + 1 :]))


def _walk(path: Path, excluded: list[Path], seen: set[Path]) -> Iterator[Path]:
    """The path and all below it, each once."""
    real = Path(os.path.realpath(path))
    is_litter = path.name.lower() in _SYSTEM_LITTER or CACHE_SUFFIX in (
        path.suffix,
        path.parent.suffix,
    )
    if is_litter or real in seen or any(map(real.is_relative_to, excluded)):
        return
    seen.add(real)
    if path.is_dir() or path.is_file() or not path.exists():  # a broken link is reported when read
        yield path
    for child in sorted(path.iterdir()) if path.is_dir() else ():
        if not child.name.startswith("."):
            yield from _walk(child, excluded, seen)


def _not_meant(folder: Path, paths: list[Path], for_evaluation: bool) -> dict[Path, str]:
    """The files that their names show to be no part of this data."""
    names = [path.relative_to(folder) for path in paths]
    others = other_splits(str(folder), names, for_evaluation=for_evaluation)
    return {folder / name: reason for name, reason in others.items()}
