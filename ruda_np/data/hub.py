"""Data sets on the Hugging Face Hub: which of their files are meant, and fetching those."""

import fnmatch
import logging
import re
from pathlib import Path

from ruda_np.common.checks import listing
from ruda_np.common.extras import import_extra
from ruda_np.common.hub import HubName, fetching
from ruda_np.data.formats import format_of
from ruda_np.data.splits import holds_data, is_bookkeeping, other_splits

_PREFIX = "hf://datasets/"
_NAME = re.compile(r"([\w.-]+/[\w.-]+(?:@(?:refs/(?:pr|convert)/)?[\w.+%-]+)?)(?:/(.*))?", re.ASCII)
_logger = logging.getLogger("ruda_np")


def is_data_set(pattern: str) -> bool:
    """A bare `owner/name` is one unless it could be a slip in a path."""
    if pattern.startswith(_PREFIX):
        return True
    found, path = _NAME.fullmatch(pattern), Path(pattern)
    return bool(found) and len(path.parts) == 2 and not (path.parent.exists() or holds_data(path))


def download(pattern: str, *, for_evaluation: bool) -> tuple[str, list[Path]]:
    """The name with its commit, and the files of the wanted split, in the hub's cache."""
    found = _NAME.fullmatch(pattern.removeprefix(_PREFIX))
    name = HubName.parse(found[1].replace("%2F", "/")) if found else None
    if not found or not name:
        raise ValueError(f"{pattern} is not spelled as {_PREFIX}owner/name[@revision][/path]")
    hub, part = import_extra("huggingface_hub", "hf"), (found[2] or "").rstrip("/")
    with fetching(pattern, instead_of="file or folder"):
        commit, names = _listing(name)
    chosen, files = _chosen(pattern, names, part, for_evaluation), []
    # One file goes by the revision's own name, so that the cache knows it when offline.
    for file, revision in [(chosen[0], name.revision), *((each, commit) for each in chosen)]:
        with fetching(pattern, file, instead_of="file or folder"):
            options = {"repo_type": "dataset", "revision": revision}
            files.append(Path(hub.hf_hub_download(name.repository, file, **options)))
    return f"{_PREFIX}{name.repository}@{commit}/{part}".rstrip("/"), files[1:]


def _listing(name: HubName) -> tuple[str, list[str]]:
    """The commit and its files. If the hub lists none, those in the cache serve, as for a model."""
    hub = import_extra("huggingface_hub", "hf")
    try:
        info = hub.dataset_info(name.repository, revision=name.revision)
    except Exception as error:  # The client's errors and its HTTP library's share no other base.
        options = {"revision": name.revision, "allow_patterns": "", "local_files_only": True}
        try:
            folder = Path(hub.snapshot_download(name.repository, repo_type="dataset", **options))
        except FileNotFoundError:
            raise error from None
        _logger.warning("the hub does not list %s, so only its files in the cache are read", name)
        files = filter(Path.is_file, folder.rglob("*"))
        return folder.name, [file.relative_to(folder).as_posix() for file in files]
    return info.sha, [file.rfilename for file in info.siblings]


def _chosen(pattern: str, names: list[str], part: str, for_evaluation: bool) -> list[str]:
    """A file or a glob is taken at its word. Of a folder, one split of one subset is taken."""
    is_folder = not part or any(name.startswith(f"{part}/") for name in names)
    globs = {part, part.replace("**/", ""), f"{part}/*"}
    matches = [
        name for name in names if name == part or any(fnmatch.fnmatchcase(name, x) for x in globs)
    ]
    if matches and not is_folder:
        return sorted(matches)
    paths = [
        path for path in map(Path, sorted(names)) if holds_data(path) and not is_bookkeeping(path)
    ]
    within = [path.relative_to(part) for path in paths if path.is_relative_to(part)]
    where = _PREFIX + pattern.removeprefix(_PREFIX).rstrip("/")
    others = other_splits(where, within, for_evaluation=for_evaluation)
    chosen = [path for path in within if path not in others]
    if any(format_of(path) != "text" for path in chosen):  # then a text is such as requirements.txt
        chosen = [path for path in chosen if format_of(path) != "text"]
    if not chosen:
        raise ValueError(f"{pattern} names no file of data; the data set has {listing(names)}")
    subsets = sorted({path.parts[0] if len(path.parts) > 1 else "" for path in chosen} - {""})
    if len(subsets) > 1 and not part:
        raise ValueError(
            f"{pattern} has the folders {listing(subsets, 12)}; choose one, as in "
            f"{where}/{subsets[0]}, or all with /*/*"
        )
    return [Path(part, path).as_posix() for path in chosen]
