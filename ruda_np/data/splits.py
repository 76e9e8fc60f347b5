"""The splits of a data set, which its files' names tell, as in `train-00001.parquet` or `test/`."""

import re
from collections.abc import Sequence
from pathlib import Path

from ruda_np.data.formats import format_of, suffix_of

_WORDS = {
    "test": ("test", "testing"),
    "validation": ("validation", "valid", "val", "dev", "eval", "evaluation"),
    "train": ("train", "training"),
}


def holds_data(name: Path) -> bool:
    """By its name. In a folder of source code, `train.py` and `test.py` are no splits."""
    return format_of(name) != "text" or suffix_of(name) in ("txt", "raw", "tokens")


def other_splits(names: Sequence[Path], *, for_evaluation: bool) -> dict[Path, str]:
    """The files that are not of the wanted split, with theirs. There are none if it is missing."""
    splits = {name: split for name in names if holds_data(name) and (split := split_of(name))}
    choices = ("validation", "test") if for_evaluation else ("train",)
    wanted = next((split for split in choices if split in splits.values()), None)
    return {name: split for name, split in splits.items() if wanted and split != wanted}


def split_of(name: Path) -> str | None:
    for part in reversed(name.parts):
        words = set(re.findall("[a-z]+", part.lower()))
        for split, spellings in _WORDS.items():
            if words.intersection(spellings):
                return split
    return None
