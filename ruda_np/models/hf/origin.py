"""A model folder's small files, which a loaded model keeps so that saving can pass them on."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ruda_np.common.hub import HubName
from ruda_np.common.json_files import JsonObject

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"

TOKENIZER_FILES = (
    TOKENIZER_FILE,
    TOKENIZER_SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
OTHER_FILES = (
    GENERATION_FILE,
    # The pooling of sentence-transformers.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)


@dataclass(frozen=True)
class Origin:
    name: str | None
    """The hub name or the folder, if the model's weights came from there."""

    settings: JsonObject
    tokenizer_files: Mapping[str, bytes]
    other_files: Mapping[str, bytes]
    commit: str | None = None
    """What a hub name stood for when it was loaded."""

    @property
    def pinned_name(self) -> str | None:
        """`owner/name@commit`, which gives these weights for good. None for a folder."""
        name = HubName.parse(self.name)
        return str(name._replace(revision=self.commit)) if name and self.commit else None


def as_path(name: str | os.PathLike[str]) -> Path:
    # Path.expanduser raises for a name such as "~draft", which is no user's.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def has_file(path: Path) -> bool:
    """A link to nothing is an error: a copy of the hub's cache without its blobs is all links."""
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(
            f"{path} is a link to {path.readlink()}, which is missing; copy a folder of the "
            "Hugging Face cache with the files that it links to (cp -rL)"
        )
    return path.is_file()


def read_files(folder: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """Those that exist. JSON becomes UTF-8 without a BOM, the only form that transformers reads."""
    paths = [
        path
        for name in names
        for path in (sorted(folder.glob(name)) if "*" in name else [folder / name])
    ]
    files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths if has_file(p)}
    for name, data in files.items():
        if name.endswith(".json"):
            # A damaged file is reported by whoever parses it.
            with contextlib.suppress(UnicodeError):
                files[name] = data.decode(json.detect_encoding(data)).encode()
    return files
