"""From a model's name to a folder that holds it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ruda_np.extras import import_extra
from ruda_np.models._origin import CONFIG_FILE, OTHER_FILES, TOKENIZER_FILES
from ruda_np.models._settings import Settings
from ruda_np.models._weight_files import INDEX_FILE, SINGLE_FILE, read_index
from ruda_np.models.architectures import architecture_of

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def find_folder(name: str | os.PathLike[str], *, weights: bool) -> Path:
    """The folder itself, or else the model of that name in the Hugging Face cache."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file, expected a folder with {CONFIG_FILE} in it")
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(f"there is no folder {path}")
    return _download(name, weights)


def _download(name: str, weights: bool) -> Path:
    hub = import_extra("huggingface_hub", "hf")
    small_files = [CONFIG_FILE, INDEX_FILE, *TOKENIZER_FILES, *OTHER_FILES]
    with _fetching(name), _without_progress_bars():
        folder = Path(hub.snapshot_download(name, allow_patterns=small_files))
    if weights and (folder / CONFIG_FILE).is_file():
        # A model that would be refused is refused before its weights are fetched.
        architecture, settings = architecture_of(Settings.read(folder / CONFIG_FILE))
        architecture.read(settings)
        indexed = (folder / INDEX_FILE).is_file()
        files = read_index(folder / INDEX_FILE).values() if indexed else [SINGLE_FILE]
        for file_name in sorted(set(files)):
            with _fetching(name, file_name):
                hub.hf_hub_download(name, file_name, revision=folder.name)
    return folder


@contextmanager
def _fetching(name: str, what: str = "it") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors and its HTTP library's share no other base.
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is no folder here, and {what} could not be fetched from the Hugging Face "
            f"Hub: {reason}"
        ) from None


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """The bar over a snapshot's files would show on every load, also from the cache."""
    utils = import_extra("huggingface_hub.utils", "hf")
    were_shown = not utils.are_progress_bars_disabled()
    if were_shown:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            utils.enable_progress_bars()
