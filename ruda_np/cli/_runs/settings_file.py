"""Settings from flags and TOML files."""

import glob
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ruda_np.cli._runs.setting_fields import flag
from ruda_np.cli._runs.settings import RunSettings
from ruda_np.data.documents import read_text

_Kind = TypeVar("_Kind", bound=RunSettings)

_COMMAND_LINE_ONLY = ("out", "config", "resume", "overwrite", "stop_after")


def gather_settings(
    kind: type[_Kind],
    flags: Mapping[str, Any],
    config: Path | None,
    saved: Path | None = None,
    ranks: int = 1,
) -> _Kind:
    """Flags that are not None, over the `config` file, over the `saved` settings of a resume.

    A saved mesh is kept only if it fits the present number of `ranks`.
    """
    given: dict[str, Any] = {}
    if saved:
        given = kind.as_saved(read_settings(kind, saved))
        if ranks % given.get("tensor_parallel", 1):
            del given["tensor_parallel"]
    if config:
        given |= read_settings(kind, config)
    given = _overruled(given, kind.check_flags(flags))
    return kind.resolve(kind.check(_with_absolute_paths(given)))


def read_settings(kind: type[RunSettings], path: Path) -> dict[str, Any]:
    """The checked values of a TOML file."""
    values = _read_toml(path)
    for name in _COMMAND_LINE_ONLY:
        if name in values:
            raise ValueError(f"{path}: {name} is no setting; pass {flag(name)} on the command line")
    return kind.check(values, str(path))


def _overruled(values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags over a file's values. Muon's settings go with the optimizer or dtype they followed."""
    stale = []
    if flags.get("optimizer", "muon") != "muon":
        stale = ["muon_dtype", "muon_coefficients"]
    elif "dtype" in flags and values.get("dtype") == values.get("muon_dtype") == "bfloat16":
        stale = ["muon_dtype"]
    return {name: value for name, value in values.items() if name not in stale} | dict(flags)


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """The saved settings must serve from any working folder."""

    def absolute(name: str, *, or_glob: bool = False) -> str:
        if os.path.exists(name):  # noqa: PTH110
            return os.path.abspath(name)  # noqa: PTH100
        is_glob = or_glob and glob.escape(name) != name
        return str(Path(glob.escape(str(Path.cwd())), name)) if is_glob else name

    changed = dict(given)
    for name in given.keys() & {"data", "eval_data"}:
        changed[name] = [absolute(pattern, or_glob=True) for pattern in given[name]]
    for name in given.keys() & {"model", "teacher", "student"}:
        changed[name] = absolute(given[name])
    if "cache_dir" in given:
        changed["cache_dir"] = str(Path(given["cache_dir"]).absolute())
    return changed


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}; expected lines such as steps = 100"
        ) from None
