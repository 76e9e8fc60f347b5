"""From a file to what it holds, a piece at a time: texts, conversations, pairs or token ids."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ruda_np.data import conversations, formats, records, streams
from ruda_np.data.conversations import Conversation, Pair
from ruda_np.data.formats import Format
from ruda_np.data.records import Tokens
from ruda_np.data.streams import NotData
from ruda_np.data.token_files import read_tokens
from ruda_np.models import Tokenizer

Document: TypeAlias = Iterable[str]
"""Consecutive pieces of one text."""

Item: TypeAlias = Document | Conversation | Pair | Tokens

_OF_IDS = ("npy", "bin", "uint16", "uint32")
_NAME = r'"?(?:text|messages|conversations|prompt|instruction|input_ids)"?'
_RECORDS = {
    "json": re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:'),
    "csv": re.compile(rf'(?:"?\w*"?,)+{_NAME}(?:,"?\w*"?)*\n|{_NAME}(?:,"?\w+"?)+\n'),
    "tsv": re.compile(rf"(?:\w*\t)+{_NAME}(?:\t\w*)*\n|{_NAME}(?:\t\w+)+\n"),
}
"""How they begin. This serves only to refuse them where text is expected."""


@dataclass(frozen=True)
class Reading:
    """All that decides which tokens files give, but for the tokenizer. See `load_text`."""

    data_format: Format | None = None
    encoding: str | None = None
    text_field: str = "text"
    special_tokens: bool = False
    chat: bool = True
    chat_date: str | None = None
    pairs: bool = False
    run_format: int = 2

    def has_records(self, path: Path) -> bool:
        return (self.data_format or formats.format_of(path)) not in ("text", *_OF_IDS)


def read_file(path: Path, reading: Reading, tokenizer: Tokenizer) -> Iterator[Item | None]:
    """None stands for a record with nothing to learn. A file of only those is `NotData`."""
    form = reading.data_format or formats.format_of(path)
    items: Iterator[Item | None]
    if reading.pairs and not reading.has_records(path):
        raise NotData(f"{path} is read as {form}, expected records of prompt, chosen and rejected")
    if form == "text":
        items = iter([_text_document(path, reading)])
    elif form in _OF_IDS:
        items = read_tokens(path, form, tokenizer)
    else:
        items = _records(path, form, reading, tokenizer.vocab_size)
    is_empty = True
    for item in items:
        is_empty = is_empty and item is None
        yield item
    if is_empty:
        raise NotData(
            f"{path} is empty, or none of its records has a text, an answer to learn, or ids"
        )


def read_text(path: Path) -> str:
    """All of a small text file."""
    return "".join(text_pieces(path))


def builtin_text() -> str:
    """The language reference that ships with Python.

    Its topics quote each other, so each paragraph is kept once: held-out text must be unseen.
    """
    from pydoc_data.topics import topics

    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs))) + "\n"


def text_pieces(path: Path, encoding: str | None = None, *, checked: bool = False) -> Iterator[str]:
    """The text, which always ends its last line."""
    blank, ends_line = True, True
    for piece in streams.pieces(path, encoding, checked=checked):
        blank, ends_line = blank and piece.isspace(), piece.endswith("\n")
        yield piece
    if blank:
        raise NotData(f"{path} is empty; expected text")
    if not ends_line:
        yield "\n"


def _text_document(path: Path, reading: Reading) -> Document:
    """Its start is read now, so that a file which is no text gives no token."""
    pieces, start = text_pieces(path, reading.encoding, checked=not reading.data_format), ""
    while not start.strip():
        start += next(pieces)
    if not reading.data_format:
        for form, pattern in _RECORDS.items():
            if pattern.match(start):
                raise NotData(
                    f"{path} begins like {form.upper()}, but its name stands for plain text; set "
                    f"`data_format` to {form}, or to text for the file as it is"
                )
    return itertools.chain([start], pieces)


def _records(path: Path, form: Format, reading: Reading, vocab_size: int) -> Iterator[Item | None]:
    fields = {reading.text_field, *records.ID_FIELDS, *conversations.FIELDS}
    found = formats.read_records(path, form, reading.encoding, fields)
    items = (_item(record, reading, vocab_size) for record in found)
    return itertools.islice(items, 1, None) if formats.is_table(form) else items


def _item(record: formats.Record, reading: Reading, vocab_size: int) -> Item | None:
    fields, others = records.Fields(record), ""
    if reading.pairs:
        pair = conversations.pair_of(fields)
        return pair if pair and all(side.answers() for side in pair) else None
    if reading.text_field == "text":  # a field of the user's choice is all that is read
        if reading.chat and (conversation := conversations.conversation_of(fields)):
            return conversation if conversation.answers() else None
        if records.has_ids(fields):
            return records.tokens_of(fields, vocab_size)
        names = fields.value.keys()
        is_null = "input_ids" in names or (reading.chat and conversations.is_layout(names))
        if is_null and "text" not in names:
            return None
        others = ", messages, prompt and completion, or instruction and output" * reading.chat
    text = records.text_of(fields, reading.text_field, others)
    return iter([text]) if text.strip() else None
