"""What a loaded model keeps of its folder, so that saving can pass it on."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ruda_np.models._settings import Settings

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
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
    name: str
    """The hub name, or the folder."""

    settings: Settings
    tokenizer_files: Mapping[str, bytes]
    other_files: Mapping[str, bytes]


def read_files(folder: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
