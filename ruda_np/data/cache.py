"""From the names of files to their corpus, which is tokenised once and kept in a cache."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path

from ruda_np.common.checks import listing
from ruda_np.data import checksums, format_1
from ruda_np.data.collecting import items_of, notes_on
from ruda_np.data.corpus import Corpus, Tally, map_corpus, matches_digest, write_corpus
from ruda_np.data.documents import Reading, builtin_text
from ruda_np.data.files import CACHE_SUFFIX, DataFile, find_files
from ruda_np.data.splits import looks_held_out
from ruda_np.data.tokenization import tokenize
from ruda_np.models import Tokenizer
from ruda_np.models.chat_templates import ChatTemplate, own_sources
from ruda_np.models.framing import Framing

_CACHE_VERSION = 2
"""Raise it whenever the same files would give other tokens."""

_LARGE_BYTES = 1 << 23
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
    checked: Collection[str] = (),
    warn: Callable[[str], None] = _logger.warning,
) -> Corpus:
    """The corpus of these files, folders, globs and hub names, or with none, of Python's manual.

    It has none of the files that `held_out` names, unless that is all of them. The cache's
    files are checked, unless their stamp is among the `checked`, and `warn` is told of damage.
    """
    reading, name = reading or Reading(), ", ".join(patterns) or "the built-in text"
    if reading.run_format == 1:
        found = format_1.find_files(patterns, outside)
        tokenizer = tokenizer._as_in_format_1() if isinstance(tokenizer, Tokenizer) else tokenizer
    else:
        others = find_files(held_out, outside=outside, for_evaluation=True).files
        paths = [file.path for file in others]
        found = find_files(patterns, outside=outside, held_out=paths, for_evaluation=for_evaluation)
    corpus, tally = _cached(found.files, name, tokenizer, reading, cache_dir, checked, warn)
    notes = list(notes_on(name, replace(tally, passed_over=found.passed_over + tally.passed_over)))
    unnamed = [file.path for file in found.files if file.source != "name"]
    if not for_evaluation and (doubtful := [p.name for p in unnamed if looks_held_out(p)]):
        notes.append(
            f"training on {listing(doubtful)} too; to keep a file out, name it for evaluation"
        )
    if tally.read_fields and not ChatTemplate.of(tokenizer)._turn_end:
        notes.append(
            "the chat template ends an answer with none of the tokenizer's special tokens, so "
            "only a conversation's last answer learns to end; is it another model's template?"
        )
    return replace(
        corpus,
        has_pairs=reading.pairs,
        has_conversations=bool(tally.read_fields),
        opener=Framing.of(tokenizer).opener,
        run_format=reading.run_format,
        sources=tuple(found.pinned),
        is_all_held_out=found.is_all_held_out,
        notes=tuple(notes),
    )


def _cached(
    files: list[DataFile],
    name: str,
    tokenizer: Tokenizer,
    reading: Reading,
    cache_dir: str | None,
    checked: Collection[str],
    warn: Callable[[str], None],
) -> tuple[Corpus, Tally]:
    framing = (format_1.AlwaysFraming if reading.run_format == 1 else Framing).of(tokenizer)

    def write(folder: Path) -> None:
        tally = Tally()
        items = (
            items_of(files, name, tokenizer, reading, tally) if files else [iter([builtin_text()])]
        )
        pieces = tokenize(items, tokenizer, framing, reading)
        write_corpus(folder, pieces, tokenizer.vocab_size, tally)

    def uncached() -> tuple[Corpus, Tally]:
        with tempfile.TemporaryDirectory() as scratch:  # a mapping outlives its file
            write(Path(scratch, "corpus"))
            return map_corpus(Path(scratch, "corpus"), name)

    if not files:
        return uncached()
    cache = Path(cache_dir) if cache_dir else _user_cache()
    stamps = [_stamp(file.path) for file in files]
    # A link's own name decides how its file is read.
    names = [(file.path.name, file.source) for file in files]
    how = [tokenizer.fingerprint, own_sources(tokenizer), astuple(reading)]
    key = json.dumps([_CACHE_VERSION, stamps, names, how])
    entry = cache / (hashlib.sha256(key.encode()).hexdigest()[:32] + CACHE_SUFFIX)
    is_new, damage = not any(os.path.lexists(entry / part) for part in checksums.PARTS), None
    if not is_new and checksums.stamp_of(entry) not in checked:
        damage = _damage_of(entry)
    if damage:
        warn(f"the token cache {entry} is damaged, as {damage}; tokenising {name} again")
    elif is_new and not (cache_dir or _can_write(cache)):
        return uncached()
    elif is_new and (size := sum(size for _, size, *_ in stamps)) > _LARGE_BYTES:
        _logger.info("Tokenising %.0f MB of data into %s", size / 1e6, entry)
    try:
        if is_new or damage:
            write(entry)
            checksums.write_checksums(entry)
    except OSError as error:
        failure = f"the token cache cannot be written in {cache}: {error.strerror}"
        if is_new:
            raise ValueError(f"{failure}; choose another folder with `cache_dir`") from None
        warn(f"{failure}; these tokens are kept for this job only")
        return uncached()
    corpus, tally = map_corpus(entry, name)
    return replace(corpus, stamp=checksums.stamp_of(entry)), tally


def _damage_of(entry: Path) -> str | None:
    """An entry that was written without checksums is judged by its digest, and then gets them."""
    if os.path.lexists(entry / checksums.CHECKSUMS):
        return checksums.damage_of(entry)
    with suppress(OSError, ValueError, TypeError):
        if matches_digest(map_corpus(entry, entry.name)[0]):
            with suppress(OSError):
                checksums.write_checksums(entry)
            return None
    return "its files do not match their digest"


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
