"""The fields of a record, and those that hold a text or token ids."""

from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.common.checks import listing
from ruda_np.data.formats import Record
from ruda_np.data.streams import NotData
from ruda_np.models.messages import checked_list, checked_string, shown

IGNORED = -100

_MASKS = ("completion_mask", "assistant_masks")
ID_FIELDS = ("input_ids", "labels", "attention_mask", *_MASKS)


class Tokens(NamedTuple):
    """A document's ids, or the next of them."""

    ids: HostArray
    starts_document: bool = True
    ignored: HostArray | None = None
    """The tokens that are no target. A document that has this is an example, and is never cut."""


class Fields:
    """A record, which notes the fields that are taken from it. A null one is as good as absent."""

    def __init__(self, record: Record) -> None:
        self.place, self.value = record
        if not isinstance(self.value, dict):
            raise NotData(
                f"{self.place}: found {shown(self.value)}; expected an object, such as "
                '{"text": "..."}, or another `data_format`, such as json for an array'
            )
        self.given = {name for name, value in self.value.items() if value is not None}
        self.taken: set[str] = set()

    def first(self, *names: str) -> str | None:
        return next((name for name in names if name in self.given), None)

    def take(self, *names: str) -> Any:
        """The first of these that the record has."""
        if not (name := self.first(*names)):
            return None
        self.taken.add(name)
        return self.value[name]

    def string(self, *names: str) -> str:
        """Empty if there is none. An answer may well be a number."""
        value = self.take(*names)
        value = "" if value is None else str(value) if type(value) in (int, float) else value
        return checked_string(value, f"{self.place}: the field {self.first(*names)!r}")


def text_of(fields: Fields, name: str, others: str = "") -> str:
    """Empty if it is null. `others` are the other fields that would have served."""
    if name not in fields.value:
        way = "rename them, or choose a text with `text_field`"
        for sign, form in ((";", "semicolon-csv"), ("\t", "tsv"), (",", "csv"), ("{", "jsonl")):
            if any(sign in each for each in fields.value):
                way = f"the file looks like {form}, so set `data_format` to that"
        raise NotData(
            f"{fields.place}: there is no field {name!r}{others}, only "
            f"{listing(fields.value, 12)}; {way}"
        )
    text = fields.value[name]
    return "" if text is None else checked_string(text, f"{fields.place}: the field {name!r}")


def has_ids(fields: Fields) -> bool:
    """Beside a text they may be another tokenizer's, so only their labels are worth more."""
    has = fields.given.intersection
    return bool(has(["input_ids"]) and (has(("labels", *_MASKS)) or not has(["text"])))


def require_known_ids(ids: HostArray, vocab_size: int, place: str) -> None:
    if (unknown := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise NotData(
            f"{place} holds the id {unknown[0]}, expected 0 to {vocab_size - 1}; was it made with "
            "another tokenizer, or are its numbers of another `data_format`?"
        )


def tokens_of(fields: Fields, vocab_size: int) -> Tokens | None:
    place, value = fields.place, fields.value

    def column(name: str, length: int | None = None) -> HostArray:
        items = checked_list(value[name], f"{place}: {name}")
        if not all(isinstance(item, int) and abs(item) < 1 << 63 for item in items):
            raise ValueError(f"{place}: {name} is {shown(items)}, expected a list of integers")
        if length not in (None, len(items)):
            raise ValueError(f"{place}: {name} has {len(items)} items, and input_ids {length}")
        return np.array(items, np.int64)

    ids, ignored = column("input_ids"), None
    # A single label is a class, of another task.
    if isinstance(value.get("labels"), list | str):
        labels = column("labels", len(ids))
        ignored = labels == IGNORED
        if (labels != ids)[~ignored].any():
            raise ValueError(
                f"{place}: labels differ from input_ids; expected each to be its own token or "
                f"{IGNORED}, not shifted"
            )
    for name in _MASKS:
        if value.get(name) is not None:
            ignored = (column(name, len(ids)) == 0) | (False if ignored is None else ignored)
    if value.get("attention_mask") is not None:
        real = column("attention_mask", len(ids)) != 0
        ids, ignored = ids[real], None if ignored is None else ignored[real]
    require_known_ids(ids, vocab_size, place)
    if ignored is not None and len(ignored):
        ignored[0] = True
    is_empty = not len(ids) or (ignored is not None and ignored.all())
    return None if is_empty else Tokens(ids, ignored=ignored)
