"""The formats of data files: which one a name stands for, and how its records are read."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from ruda_np.common.extras import import_extra
from ruda_np.data import streams
from ruda_np.data.streams import NotData

Format: TypeAlias = Literal[
    "text",
    "jsonl",
    "json",
    "csv",
    "semicolon-csv",
    "tsv",
    "unquoted-tsv",
    "parquet",
    "arrow",
    "npy",
    "bin",
    "uint16",
    "uint32",
]

_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys(("jsonl", "jsonlines", "jl", "ndjson", "ldjson"), "jsonl"),
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "npy": "npy",
    "bin": "bin",
}
# What compressing, rotating, splitting and backing up add to a name.
_AFTER_SUFFIX = re.compile(r"(\.(gz|gzip|zst|zstd|xz|bz2|bak|old|orig)|[.-]\d+(-of-\d+)?|~)+$")

_DIALECTS: dict[Format, dict[str, Any]] = {
    "csv": {"delimiter": ","},
    "semicolon-csv": {"delimiter": ";"},
    "tsv": {"delimiter": "\t"},
    "unquoted-tsv": {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
}
_ROWS_AT_ONCE = 128
_BUFFER_BYTES = 1 << 20
_MAX_CELL_CHARACTERS = 1 << 28
_JSON = json.JSONDecoder(strict=False)
_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')
_JSON_SPACE = re.compile(r"[\s\ufeff]*")


class Record(NamedTuple):
    place: str
    """The file and the line or row, for messages."""
    value: Any


def format_of(path: Path) -> Format:
    return _BY_SUFFIX.get(suffix_of(path), "text")


def suffix_of(path: Path) -> str:
    return Path(_AFTER_SUFFIX.sub("", path.name.lower())).suffix[1:]


def read_records(
    path: Path, form: Format, encoding: str | None, fields: Collection[str]
) -> Iterator[Record]:
    """Of a columnar file only the `fields` are read, and the other columns hold None."""
    if form in ("parquet", "arrow"):
        return _columnar(path, form, fields)
    if form in _DIALECTS:
        return _table(path, encoding, fields, _DIALECTS[form])
    return (_json_lines if form == "jsonl" else _json_values)(path, encoding)


def is_table(form: Format) -> bool:
    """Then the first record is the header, with None for each column."""
    return form in _DIALECTS


def _json_lines(path: Path, encoding: str | None) -> Iterator[Record]:
    for number, line in enumerate(streams.lines(path, encoding), 1):
        if line := line.strip():
            place = f"{path}, line {number}"
            try:
                yield Record(place, _JSON.decode(line))
            except (ValueError, RecursionError) as error:
                kind = ValueError if format_of(path) == "jsonl" else NotData
                raise kind(
                    f"{place}: {_json_fault(error)} in {line:.40}; expected one object on each "
                    "line, or another `data_format`, such as json for an array"
                ) from None


def _json_values(path: Path, encoding: str | None) -> Iterator[Record]:
    """The items of an array, or values that follow each other. Only one is in memory at a time."""
    text, is_in_array, follows_item = _JsonText(path, encoding), False, False
    while sign := text.peek():
        if sign == ("]" if is_in_array else "["):
            is_in_array, follows_item = not is_in_array, False
            text.skip()
        elif follows_item:
            if sign != ",":
                raise ValueError(f"{text.place}: not valid JSON; expected a comma before {sign!r}")
            follows_item = False
            text.skip()
        else:
            yield Record(text.place, text.value(is_item=is_in_array))
            follows_item = is_in_array
    if is_in_array:
        raise ValueError(f"{text.place}: the array has no closing ]; is the file cut short?")


class _JsonText:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._pieces = path, streams.pieces(path, encoding, checked=True)
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is no space, or none at the end."""
        while True:
            self._advance(_JSON_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self, *, is_item: bool) -> Any:
        """A whole file that is no JSON may be settings with comments. Other faults are damage."""
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                is_cut = False
                if isinstance(error, json.JSONDecodeError):
                    is_cut = error.pos == len(self._text) or error.msg.startswith("Unterminated")
                    is_near_end = error.pos > len(self._text) - len(r"\ud83d\ude42")
                    if (is_cut or is_near_end) and self._read_more():
                        continue
                    self._advance(error.pos)
                raise (ValueError if is_item or is_cut else NotData)(
                    f"{self.place}: {_json_fault(error)}; expected an array of objects, or "
                    "another `data_format`"
                ) from None
            self._advance(end)
            return value

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """Doubling keeps the time for a long value linear."""
        parts, wanted = [self._text[self._at :]], len(self._text) - self._at
        for piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')})"
    return "too deep or too long a value for JSON"


def _table(
    path: Path, encoding: str | None, fields: Collection[str], dialect: dict[str, Any]
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    rows = csv.reader(streams.lines(path, encoding), strict=True, **dialect)
    names: list[str] = []
    line = 1
    try:
        for cells in rows:
            place, line = f"{path}, line {line}", rows.line_num + 1
            if not "".join(cells).strip():
                continue
            if not names:
                names = [cell.strip() for cell in cells]
                missing = {field.lower(): field for field in fields if field not in names}
                names = [missing.get(name.lower(), name) for name in names]
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise NotData(f"{place}: two columns are named {twice[0]!r:.40}; rename one")
                # A record with no text, so that the header is judged before any row is.
                yield Record(place, dict.fromkeys(names))
            elif any(cells[len(names) :]) or any(names[len(cells) :]):
                raise ValueError(
                    f"{place}: found {len(cells)} cells, expected the header's {len(names)}; a "
                    "text that holds the separator or a line break needs double quotes round it"
                )
            else:
                yield Record(place, dict(zip(names, map(_cell, cells), strict=False)))
    except csv.Error as error:
        other = "unquoted-tsv if quotes are plain text" if dialect["delimiter"] == "\t" else None
        raise (ValueError if names else NotData)(
            f"{path}, line {line}: bad quoting ({error}); double each quote within a quoted cell, "
            f"or set `data_format` to {other or 'what the file is, such as semicolon-csv'}"
        ) from None


def _cell(text: str) -> Any:
    """Messages are held as JSON."""
    with suppress(ValueError, RecursionError):
        return _JSON.decode(text) if _MESSAGES.match(text) else text
    return text


def _without_nulls(value: Any) -> Any:
    """A column gives each object all the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    has_objects = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return list(map(_without_nulls, value)) if has_objects else value


def _columnar(path: Path, form: Format, fields: Collection[str]) -> Iterator[Record]:
    arrow, row = import_extra("pyarrow", "data"), 0
    with streams.open_bytes(path) as stream:
        if not (start := stream.peek(32)):
            raise ValueError(f"{path} is empty, which no {form.title()} file is; copy it again")
        try:
            if form == "parquet":
                parquet = import_extra("pyarrow.parquet", "data")
                file = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                names = file.schema_arrow.names
                wanted = [name for name in names if name in fields] or names[:1]
                batches = file.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False)
            else:
                is_file = start.startswith(b"ARROW1")
                file = (arrow.ipc.open_file if is_file else arrow.ipc.open_stream)(stream)
                names = file.schema.names
                batches = map(file.get_batch, range(file.num_record_batches)) if is_file else file
            absent, wanted = dict.fromkeys(names), [name for name in names if name in fields]
            for batch in batches:
                for first in range(0, len(batch), _ROWS_AT_ONCE):
                    for values in batch.select(wanted).slice(first, _ROWS_AT_ONCE).to_pylist():
                        row += 1
                        yield Record(f"{path}, row {row}", absent | _without_nulls(values))
            stream.seek(0, io.SEEK_END)  # a compressed file ends with its checksum
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            if not start.startswith(b"PAR1" if form == "parquet" else (b"ARROW1", b"\xff" * 4)):
                streams.require_no_other_format(path, start, form.title())
            raise ValueError(
                f"{path} is not {form.title()}, or is damaged ({error}); it begins with "
                f"{start[:20]!r}. Copy it again, or say what it is with `data_format`"
            ) from None
