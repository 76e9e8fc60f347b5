"""From a model's name to the folders that hold it."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruda_np.common.extras import import_extra
from ruda_np.common.hub import HubName, fetching, without_progress_bars
from ruda_np.common.json_files import JsonObject
from ruda_np.models.hf.adapter_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_KEY,
    read_adapter_config,
)
from ruda_np.models.hf.architectures import architecture_of
from ruda_np.models.hf.origin import CONFIG_FILE, OTHER_FILES, TOKENIZER_FILES, as_path, has_file
from ruda_np.models.hf.weight_files import INDEX_FILE, SINGLE_FILE, read_index

_SMALL_FILES = [CONFIG_FILE, ADAPTER_CONFIG, INDEX_FILE, *TOKENIZER_FILES, *OTHER_FILES]


def find_folders(name: str | os.PathLike[str], *, weights: bool) -> list[Path]:
    """The model's folder. That of an adapter without a model of its own follows its base's."""
    folders = [_find_folder(name, weights)]
    while has_file(folders[0] / ADAPTER_CONFIG) and not has_file(folders[0] / CONFIG_FILE):
        settings = read_adapter_config(folders[0])
        base, expected = settings.get(BASE_KEY), "the folder or the hub name of its base model"
        if not (base and isinstance(base, str)):
            raise settings.refusal(BASE_KEY, expected)
        if (hub_name := on_the_hub(base)) and settings.get("revision"):
            base = f"{hub_name.repository}@{settings['revision']}"
        try:
            folder = _find_folder(base, weights)
        except (OSError, ValueError) as error:
            raise settings.refusal(BASE_KEY, f"{expected}: {error}") from None
        is_model = has_file(folder / CONFIG_FILE) or has_file(folder / ADAPTER_CONFIG)
        if not is_model or any(map(folder.samefile, folders)):
            raise settings.refusal(BASE_KEY, f"{expected}, with a {CONFIG_FILE}")
        folders.insert(0, folder)
    return folders


def _find_folder(name: str | os.PathLike[str], weights: bool) -> Path:
    """The folder itself, or else the model of that name in the Hugging Face cache."""
    path = as_path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file, expected a folder with {CONFIG_FILE} in it")
    if not (hub_name := HubName.parse(name)):
        raise FileNotFoundError(f"there is no folder {path}")
    return _download(hub_name, weights)


def on_the_hub(name: str | os.PathLike[str]) -> HubName | None:
    """A folder goes before a hub name that is spelled alike."""
    return None if as_path(name).exists() else HubName.parse(name)


def _download(name: HubName, weights: bool) -> Path:
    hub = import_extra("huggingface_hub", "hf")
    with fetching(name), without_progress_bars():
        folder = _small_files(hub, name)
    for file_name in _weight_files(folder) if weights else ():
        with fetching(name, file_name):
            hub.hf_hub_download(name.repository, file_name, revision=folder.name)
    return folder


def _small_files(hub: Any, name: HubName) -> Path:
    """The snapshot with all but the weights. Like transformers, this can do without a listing."""
    try:
        folder = Path(
            hub.snapshot_download(
                name.repository, revision=name.revision, allow_patterns=_SMALL_FILES
            )
        )
    except hub.errors.LocalEntryNotFoundError as error:
        # A hub that does not answer at all would be tried again for each file, for half a minute.
        answers = isinstance(error.__cause__, hub.errors.HfHubHTTPError)
        cached = None if answers else getattr(error, "snapshot_path", None)
        if found := cached or _one_by_one(hub, name):
            return Path(found)
        raise
    # When it gets no listing, the client hands back whatever the cache has.
    if not any(has_file(folder / file_name) for file_name in TOKENIZER_FILES):
        _one_by_one(hub, name._replace(revision=folder.name))
    return folder


def _one_by_one(hub: Any, name: HubName) -> Path | None:
    """The snapshot of those small files that the cache has or the hub gives, if there are any."""

    def fetch(file_name: str) -> Path | None:
        known = hub.try_to_load_from_cache(name.repository, file_name, revision=name.revision)
        if known is None or isinstance(known, str):  # otherwise it is known to be absent
            with suppress(hub.errors.EntryNotFoundError):
                path = hub.hf_hub_download(name.repository, file_name, revision=name.revision)
                return Path(path).parents[file_name.count("/")]
        return None

    plain = [file_name for file_name in _SMALL_FILES if "*" not in file_name]
    with ThreadPoolExecutor(len(plain)) as pool:
        return next(filter(None, list(pool.map(fetch, plain))), None)


def _weight_files(folder: Path) -> list[str]:
    """The files left to fetch. A model that would be refused is refused here, before they are."""
    files: set[str] = set()
    if has_file(folder / CONFIG_FILE):
        architecture, settings = architecture_of(JsonObject.read(folder / CONFIG_FILE))
        architecture.read(settings)
        indexed = has_file(folder / INDEX_FILE)
        files.update(read_index(folder / INDEX_FILE).values() if indexed else [SINGLE_FILE])
    if has_file(folder / ADAPTER_CONFIG):
        read_adapter_config(folder)
        files.add(ADAPTER_WEIGHTS)
    return sorted(files)
