"""What the names of a data set's files tell: which are about it, and which split each is of."""

import re
from collections.abc import Sequence
from pathlib import Path

from ruda_np.common.checks import listing
from ruda_np.data.formats import format_of, suffix_of

_SPLITS = {
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("train", "training"), "train"),
}
_OF_DATASETS = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow")
_NUMBERING = re.compile(r"[0-9a-f]{8,}|\d+")
_VARIANT = re.compile(rf"(?:^|/)((?:{'|'.join(_SPLITS)})_[a-z_]+)(?:-\d{{5}}-of-|/)")
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_HELD_OUT = re.compile(r"(test|testing|val|valid|validation|dev|eval)(set|data)?|h[eo]ldout")


def holds_data(name: Path) -> bool:
    """By its name. In a folder of source code, `train.py` and `test.py` are no splits."""
    return format_of(name) != "text" or suffix_of(name) in ("txt", "raw", "tokens")


def is_bookkeeping(name: Path) -> bool:
    """What the `datasets` library keeps beside the data, copies of it included."""
    return bool(_OF_DATASETS.fullmatch(name.name))


def other_splits(where: str, names: Sequence[Path], *, for_evaluation: bool) -> dict[Path, str]:
    """The files that are not of the split for training, or for evaluation, each with the reason."""
    found = {name: split for name in names if holds_data(name) and (split := _split_of(name))}
    trained = {rest for split, rest in found.values() if split == "train"}
    # A word in a title is no split. So a name must be nothing else, or go with one for training.
    splits = {
        name: split
        for name, (split, rest) in found.items()
        if rest == ("",)
        or (split != "train" and rest in trained)
        or (trained and not rest[0] and _SHARD.search(name.name))
        or (split == "train" and any(rest == other for s, other in found.values() if s != split))
    }
    choices = ("validation", "test") if for_evaluation else ("train",)
    wanted = next((split for split in choices if split in splits.values()), None)
    others = {name: f"is of the {split} split" for name, split in splits.items() if split != wanted}
    if for_evaluation:
        rest = [name for name in names if name not in splits]
        others = others | dict.fromkeys(rest, f"is not of the {wanted} split") if wanted else {}
    chosen = [name for name in names if holds_data(name) and name not in others]
    variants = sorted({each[1] for name in chosen if (each := _VARIANT.search(name.as_posix()))})
    if len(variants) > 1:
        raise ValueError(
            f"{where} has the splits {listing(variants)}; choose one with a glob, as in "
            f"'{where.rstrip('/')}/**/{variants[0]}*'"
        )
    return others if chosen else {}


def looks_held_out(name: Path) -> bool:
    """Though it may not be, as `corpus_valid.jsonl` and `unit_test_tasks.jsonl` look alike."""
    words = re.findall("[a-z]+", re.sub("([A-Z][a-z])", r" \1", name.name).lower())
    return holds_data(name) and any(map(_HELD_OUT.fullmatch, words))


def _split_of(name: Path) -> tuple[str, tuple[str, ...]] | None:
    """With the other words of that part of the path, in which the split is an empty one.

    A part that is nothing but a split goes before any other, and a folder before its files.
    """
    found = []
    for part in name.parts:
        stem = part.lower().rpartition(f".{suffix_of(Path(part))}")[0] or part.lower()
        words = [word for word in re.findall("[a-z]+", _NUMBERING.sub(" ", stem)) if word != "of"]
        if known := next((word for word in words if word in _SPLITS), None):
            found.append((_SPLITS[known], tuple("" if word == known else word for word in words)))
    return min(found, key=lambda each: each[1] != ("",), default=None)
