"""From the names of files to their corpus, which is tokenised once and kept in a cache."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path

from ruda_np.data import format_1
from ruda_np.data.corpus import Corpus, Tally, map_corpus, write_corpus
from ruda_np.data.documents import Item, Reading, builtin_text, read_file
from ruda_np.data.files import CACHE_SUFFIX, DataFile, find_files
from ruda_np.data.records import Conversation, Pair
from ruda_np.data.streams import NotData
from ruda_np.data.tokenization import tokenize
from ruda_np.models import Tokenizer
from ruda_np.models.chat_templates import own_sources
from ruda_np.models.framing import Framing

_CACHE_VERSION = 2
"""Raise it whenever the same files would give other tokens."""

_LARGE_BYTES = 1 << 23
_MAX_LISTED = 20
_logger = logging.getLogger("ruda_np")


def open_corpus(
    patterns: Sequence[str],
    tokenizer: Tokenizer,
    reading: Reading | None = None,
    *,
    cache_dir: str | None = None,
    outside: Sequence[Path] = (),
    held_out: Sequence[str] = (),
    for_evaluation: bool = False,
) -> Corpus:
    """The corpus of these files, folders, globs and hub names, or with none, of Python's manual.

    It has none of the files that `held_out` names, unless that is all of them.
    """
    reading, name = reading or Reading(), ", ".join(patterns) or "the built-in text"
    if reading.run_format == 1:
        found = format_1.find_files(patterns, outside)
        tokenizer = tokenizer._as_in_format_1() if isinstance(tokenizer, Tokenizer) else tokenizer
    else:
        others = find_files(held_out, outside=outside, for_evaluation=True).files
        paths = [file.path for file in others]
        found = find_files(patterns, outside=outside, held_out=paths, for_evaluation=for_evaluation)
    corpus, tally = _cached(found.files, name, tokenizer, reading, cache_dir)
    return replace(
        corpus,
        has_pairs=reading.pairs,
        has_conversations=bool(tally.conversations),
        opener=Framing.of(tokenizer).opener,
        run_format=reading.run_format,
        sources=tuple(found.pinned),
        is_all_held_out=found.is_all_held_out,
        notes=tuple(_notes(name, found.passed_over + tally.passed_over, tally.empty_records)),
    )


def _cached(
    files: list[DataFile], name: str, tokenizer: Tokenizer, reading: Reading, cache_dir: str | None
) -> tuple[Corpus, Tally]:
    cache, tally = Path(cache_dir) if cache_dir else _user_cache(), Tally([])
    items = _items(files, name, tokenizer, reading, tally) if files else [iter([builtin_text()])]
    framing = (format_1.AlwaysFraming if reading.run_format == 1 else Framing).of(tokenizer)
    pieces = tokenize(items, tokenizer, framing, reading)
    if not files or not (cache_dir or _can_write(cache)):
        # A mapping outlives its file.
        with tempfile.TemporaryDirectory() as scratch:
            write_corpus(Path(scratch, "corpus"), pieces, tokenizer.vocab_size, tally)
            return map_corpus(Path(scratch, "corpus"), name)

    stamps = [_stamp(file.path) for file in files]
    # A link's own name decides how its file is read.
    names = [(file.path.name, file.is_named) for file in files]
    how = [tokenizer.fingerprint, own_sources(tokenizer), astuple(reading)]
    key = json.dumps([_CACHE_VERSION, stamps, names, how])
    entry = cache / (hashlib.sha256(key.encode()).hexdigest()[:32] + CACHE_SUFFIX)
    with suppress(OSError, ValueError):
        return map_corpus(entry, name)
    if (size := sum(size for _, size, *_ in stamps)) > _LARGE_BYTES:
        _logger.info("Tokenising %.0f MB of data into %s", size / 1e6, entry)
    try:
        write_corpus(entry, pieces, tokenizer.vocab_size, tally)
    except OSError as error:
        raise ValueError(
            f"the token cache cannot be written in {cache}: {error.strerror}; choose another "
            "folder with `cache_dir`"
        ) from None
    return map_corpus(entry, name)


def _items(
    files: list[DataFile], name: str, tokenizer: Tokenizer, reading: Reading, tally: Tally
) -> Iterator[Item]:
    """A file that the user has not named is passed over if its start shows it to be no data."""
    read, has_fields = format_1.read if reading.run_format == 1 else read_file, False
    for path, is_named in files:
        count = empty = 0
        try:
            for item in read(path, reading, tokenizer):
                if item is None:
                    empty += 1
                    continue
                count += 1
                tally.conversations += isinstance(item, Conversation | Pair)
                yield item
        except NotData as error:
            if is_named or count:
                raise
            tally.passed_over.append(str(error))
        else:
            tally.empty_records += empty
            has_fields |= reading.has_records(path)
    if len(tally.passed_over) == len(files):
        raise ValueError(f"no file of {name} holds data: {_listed(tally.passed_over)}")
    if reading.text_field != "text" and not has_fields and reading.run_format > 1:
        raise ValueError(
            f"`text_field` is {reading.text_field!r}, but no file of {name} is read as records; "
            "say what they are with `data_format`, such as csv or jsonl, or leave it out"
            + (f". Passed over:{_listed(tally.passed_over)}" if tally.passed_over else "")
        )


def _notes(name: str, passed_over: list[str], empty_records: int) -> Iterator[str]:
    if passed_over:
        yield f"passed over {len(passed_over):,} file(s) of {name}:{_listed(passed_over)}"
    if empty_records:
        yield f"passed over {empty_records:,} record(s) of {name} with no text or no answer"


def _listed(lines: Iterable[str]) -> str:
    shown = list(lines)
    if len(shown) > _MAX_LISTED:
        shown[_MAX_LISTED:] = [f"and {len(shown) - _MAX_LISTED:,} more"]
    return "".join(f"\n  {line}" for line in shown)


def _user_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "ruda_np", "tokens")


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def _stamp(file: Path) -> tuple[str, int, int, int]:
    try:
        status = file.stat()
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror}") from None
    return str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
