"""Reading many files as one: passing over the strays among them, and telling what was left out."""

import re
from collections.abc import Iterator
from pathlib import Path

from ruda_np.common.checks import listing
from ruda_np.data import conversations, format_1
from ruda_np.data.conversations import Conversation, Pair
from ruda_np.data.corpus import Tally
from ruda_np.data.documents import Item, Reading, read_file
from ruda_np.data.files import DataFile
from ruda_np.data.formats import format_of, suffix_of
from ruda_np.data.splits import holds_data
from ruda_np.data.streams import NotData, NotText
from ruda_np.models import Tokenizer

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|requirements|\w*sums?)\.\w+", re.I
)
_MAX_LISTED = 20


def items_of(
    files: list[DataFile], name: str, tokenizer: Tokenizer, reading: Reading, tally: Tally
) -> Iterator[Item]:
    """A file that the user has not named is passed over if its start shows it to be no data."""
    read, has_records = format_1.read if reading.run_format == 1 else read_file, False
    is_data_set = _is_data_set(files, tokenizer, reading)
    for path, source in files:
        count = empty = 0
        try:
            if is_data_set and source == "folder" and not _goes_with_records(path):
                raise NotData(f"{path} lies beside the data; to train on it too, name it")
            for item in read(path, reading, tokenizer):
                if item is None:
                    empty += 1
                    continue
                count += 1
                _note_fields(item, tally)
                yield item
        except NotData as error:
            is_damaged = isinstance(error, NotText) and format_of(path) not in ("text", "bin")
            if source == "name" or count or is_damaged:
                raise
            tally.passed_over.append(str(error))
        else:
            tally.empty_records += empty
            has_records |= reading.has_records(path)
    if len(tally.passed_over) == len(files):
        raise ValueError(f"no file of {name} holds data:{_listed(tally.passed_over)}")
    if reading.text_field != "text" and not has_records and reading.run_format > 1:
        raise ValueError(
            f"`text_field` is {reading.text_field!r}, but no file of {name} is read as records; "
            "say what they are with `data_format`, such as csv or jsonl, or leave it out"
            + (f". Passed over:{_listed(tally.passed_over)}" if tally.passed_over else "")
        )


def notes_on(name: str, tally: Tally) -> Iterator[str]:
    if passed_over := tally.passed_over:
        yield f"passed over {len(passed_over):,} file(s) of {name}:{_listed(passed_over)}"
    if tally.empty_records:
        yield f"passed over {tally.empty_records:,} record(s) of {name} with no text or no answer"
    if unread := [field for field in tally.unread_fields if field not in tally.read_fields]:
        way = "; --no-chat, or chat=False, reads the text alone" if "text" in unread else ""
        yield (
            f"the conversations of {name} are made of {listing(tally.read_fields)}, and not of "
            f"{listing(unread, 12)}{way}"
        )


def _is_data_set(files: list[DataFile], tokenizer: Tokenizer, reading: Reading) -> bool:
    """Whether a folder has records or ids, as opposed to notes or code with the odd JSON file."""
    for path, source in files:
        if source == "folder" and format_of(path) != "text" and not reading.data_format:
            try:
                next(read_file(path, reading, tokenizer))
            except NotData:
                if format_of(path) not in ("jsonl", "parquet", "arrow"):
                    continue
            return True
    return False


def _goes_with_records(path: Path) -> bool:
    if format_of(path) != "text":
        return True
    return (holds_data(path) or suffix_of(path) == "md") and not _ABOUT_THE_DATA.fullmatch(
        path.name
    )


def _note_fields(item: Item, tally: Tally) -> None:
    if isinstance(item, Conversation | Pair):
        fields = (item.chosen if isinstance(item, Pair) else item).fields
        # A columnar file has None for the columns that were not read.
        present = [n for n in fields.value if n in fields.given or n not in conversations.FIELDS]
        for name in present:
            names = tally.read_fields if name in fields.taken else tally.unread_fields
            if name not in names and len(names) < _MAX_LISTED:
                names.append(name)


def _listed(lines: list[str]) -> str:
    rest = [f"and {len(lines) - _MAX_LISTED:,} more"] if len(lines) > _MAX_LISTED else []
    return "".join(f"\n  {line}" for line in lines[:_MAX_LISTED] + rest)
