"""From a model's name to a folder that holds it."""

import os
import re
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

    hub = import_extra("huggingface_hub", "hf")
    try:
        return _download(name, weights)
    except (hub.errors.HfHubHTTPError, hub.errors.EntryNotFoundError, FileNotFoundError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is no folder here, and could not be fetched from the Hugging Face Hub: "
            f"{reason}"
        ) from None


def _download(name: str, weights: bool) -> Path:
    hub = import_extra("huggingface_hub", "hf")
    small_files = [CONFIG_FILE, INDEX_FILE, *TOKENIZER_FILES, *OTHER_FILES]
    bars_were_shown = not hub.utils.are_progress_bars_disabled()
    hub.utils.disable_progress_bars()
    try:
        folder = Path(hub.snapshot_download(name, allow_patterns=small_files))
    finally:
        if bars_were_shown:
            hub.utils.enable_progress_bars()
    if weights and (folder / CONFIG_FILE).is_file():
        # A model that would be refused is refused before its weights are fetched.
        architecture, settings = architecture_of(Settings.read(folder / CONFIG_FILE))
        architecture.read(settings)
        indexed = (folder / INDEX_FILE).is_file()
        files = read_index(folder / INDEX_FILE).values() if indexed else [SINGLE_FILE]
        for file_name in sorted(set(files)):
            hub.hf_hub_download(name, file_name, revision=folder.name)
    return folder
