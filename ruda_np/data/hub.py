"""Data sets on the Hugging Face Hub: which of their files are meant, and fetching those."""

import fnmatch
import logging
import re
from pathlib import Path

from ruda_np.common.checks import listing
from ruda_np.common.extras import import_extra
from ruda_np.common.hub import HubName, fetching, without_progress_bars
from ruda_np.data.splits import holds_data, other_splits, split_of

_PREFIX = "hf://datasets/"
_NAME = re.compile(r"([\w.-]+/[\w.-]+(?:@[\w.+%-]+)?)(?:/(.*))?", re.ASCII)
_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|requirements\.txt")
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
    files = []
    for file in _chosen(pattern, names, part, for_evaluation):
        with fetching(pattern, file, instead_of="file or folder"):
            options = {"repo_type": "dataset", "revision": commit}
            files.append(Path(hub.hf_hub_download(name.repository, file, **options)))
    return f"{_PREFIX}{name.repository}@{commit}/{part}".rstrip("/"), files


def _listing(name: HubName) -> tuple[str, list[str]]:
    hub = import_extra("huggingface_hub", "hf")
    if not import_extra("huggingface_hub.constants", "hf").HF_HUB_OFFLINE:
        info = hub.dataset_info(name.repository, revision=name.revision)
        return info.sha, [file.rfilename for file in info.siblings]
    with without_progress_bars():
        found = hub.snapshot_download(
            name.repository, repo_type="dataset", revision=name.revision, allow_patterns=[]
        )
    folder = Path(found)
    _logger.warning("offline, so only the files of %s that are in the cache are read", name)
    files = filter(Path.is_file, folder.rglob("*"))
    return folder.name, [file.relative_to(folder).as_posix() for file in files]


def _chosen(pattern: str, names: list[str], part: str, for_evaluation: bool) -> list[str]:
    """A file or a glob is taken at its word. Of a folder, one split of one subset is taken."""
    is_folder = not part or any(name.startswith(f"{part}/") for name in names)
    if not is_folder and (matches := [part] if part in names else fnmatch.filter(names, part)):
        return sorted(matches)
    paths = [Path(name) for name in sorted(names) if not _METADATA.fullmatch(Path(name).name)]
    paths = [path for path in paths if holds_data(path)]
    within = [path.relative_to(part) for path in paths if path.is_relative_to(part)]
    others = other_splits(within, for_evaluation=for_evaluation)
    chosen = [path for path in within if path not in others]
    if any(map(split_of, chosen)):
        chosen = list(filter(split_of, chosen))
    if not chosen:
        raise ValueError(f"{pattern} names no file of data; the data set has {listing(names)}")
    subsets = sorted({path.parts[0] if len(path.parts) > 1 else "" for path in chosen} - {""})
    if len(subsets) > 1 and not part:
        raise ValueError(
            f"{pattern} has the folders {listing(subsets, 12)}; choose one, as in "
            f"{_PREFIX}{pattern.removeprefix(_PREFIX).rstrip('/')}/{subsets[0]}, or all with /*/*"
        )
    return [Path(part, path).as_posix() for path in chosen]
