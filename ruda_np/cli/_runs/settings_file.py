"""Settings from flags and TOML files."""

import glob
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruda_np.cli._runs.setting_fields import flag
from ruda_np.cli._runs.settings import MESH, RunSettings
from ruda_np.data.documents import read_text
from ruda_np.data.hub import is_data_set
from ruda_np.models.chat_templates import BUILT_IN

_MODELS = ("model", "teacher", "student", "tokenizer", "chat_template")
_COMMIT = re.compile("@[0-9a-f]{40}")
_COMMAND_LINE_ONLY = ("out", "config", "resume", "resume_from", "overwrite", "stop_after")


def gather_settings(
    kind: type[RunSettings],
    flags: Mapping[str, Any],
    config: Path | None,
    saved: Path | None = None,
    ranks: int = 1,
) -> dict[str, Any]:
    """Flags that are not None, over the `config` file, over the `saved` settings of a resume.

    A saved axis of the mesh is kept only if it fits the present number of `ranks`.
    """
    earlier = kind.as_saved(read_settings(kind, saved)) if saved else {}
    in_file, on_line = read_settings(kind, config) if config else {}, kind.check_flags(flags)
    named = in_file | on_line
    used = math.prod(named.get(name, 1) for name in MESH)
    for name in (name for name in MESH if name in earlier and name not in named):
        if ranks % (used * earlier[name]):
            del earlier[name]
        used *= earlier.get(name, 1)
    given = _one_length(earlier, in_file)
    if on_line.keys() >= {"steps", "epochs"}:
        raise ValueError("--steps does not go with --epochs; leave one out")
    given = _with_absolute_paths(_one_length(_overruled(given, on_line), on_line))
    return kind.check(_with_commits(given, earlier))


def read_settings(kind: type[RunSettings], path: Path) -> dict[str, Any]:
    """The checked values of a TOML file."""
    values = _read_toml(path)
    for name in _COMMAND_LINE_ONLY:
        if name in values:
            raise ValueError(f"{path}: {name} is no setting; pass {flag(name)} on the command line")
    return kind.check(values, str(path))


def _overruled(values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags over a file's values. A setting goes with the optimizer or dtype that it followed."""
    stale = []
    if flags.get("optimizer", "muon") != "muon":
        stale = ["muon_dtype", "muon_coefficients"]
    elif "dtype" in flags and values.get("dtype") == values.get("muon_dtype") == "bfloat16":
        stale = ["muon_dtype"]
    if flags.get("dtype", "bfloat16") != "bfloat16":
        stale.append("weight_rounding")
    return {name: value for name, value in values.items() if name not in stale} | dict(flags)


def _one_length(values: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`later` over `values`. Epochs decide the steps, unless steps alone are named later."""
    stale = "epochs" if "steps" in later else None
    return {name: value for name, value in values.items() if name != stale} | dict(later)


def _with_commits(given: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A resume that repeats a hub name means the commit that the run has recorded for it."""

    def kept(name: str, recorded: Iterable[str]) -> str:
        same = (each for each in recorded if _COMMIT.search(each) and _bare(each) == _bare(name))
        return name if _COMMIT.search(name) else next(same, name)

    changed = dict(given)
    for key in given.keys() & earlier.keys():
        if key in _MODELS:
            changed[key] = kept(given[key], [earlier[key]])
        elif key in ("data", "eval_data"):
            changed[key] = [kept(name, earlier[key]) for name in given[key]]
    return changed


def _bare(name: str) -> str:
    return re.sub("^hf://datasets/|@[^/]+|/$", "", name)


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """The saved settings must serve from any working folder."""

    def absolute(name: str, *, or_glob: bool = False) -> str:
        if os.path.exists(name):  # noqa: PTH110
            return os.path.abspath(name)  # noqa: PTH100
        is_glob = or_glob and glob.escape(name) != name and not is_data_set(name)
        return str(Path(glob.escape(str(Path.cwd())), name)) if is_glob else name

    changed = dict(given)
    for name in given.keys() & {"data", "eval_data"}:
        changed[name] = [absolute(pattern, or_glob=True) for pattern in given[name]]
    for name in given.keys() & _MODELS:
        is_built_in = name == "chat_template" and given[name] in BUILT_IN
        changed[name] = given[name] if is_built_in else absolute(given[name])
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
