"""A corpus: documents as tokens, in files that are written once and then memory-mapped."""

import hashlib
import itertools
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.common.files import atomic_write
from ruda_np.data.records import Tokens

_OFFSET = np.dtype("<i8")


@dataclass(frozen=True)
class Corpus:
    """Documents end to end."""

    name: str
    """What messages call it."""
    tokens: HostArray
    document_starts: HostArray
    digest: str
    """Equal for equal tokens and documents, wherever the files are and however they were saved."""
    ignored: HostArray | None = None
    """If there are examples: the tokens that are no target, as an example's first always is."""
    has_pairs: bool = False
    """Whether documents are a chosen and a rejected conversation by turns."""
    has_conversations: bool = False
    opener: int | None = None
    """That of its tokenizer's `Framing`."""
    run_format: int = 2
    sources: tuple[str, ...] = ()
    """What names its files, with the commit on a hub name."""
    is_all_held_out: bool = False
    """Whether each of its files is also one to evaluate on."""
    notes: tuple[str, ...] = ()
    """What was passed over."""
    stamp: str | None = None
    """That of its files in the cache, which have been checked."""


@dataclass
class Tally:
    """What reading has met, which a cached corpus has to tell again."""

    passed_over: list[str] = field(default_factory=list)
    empty_records: int = 0
    read_fields: list[str] = field(default_factory=list)
    """Of the conversations, if there are any."""
    unread_fields: list[str] = field(default_factory=list)


def write_corpus(folder: Path, pieces: Iterable[Tokens], vocab_size: int, tally: Tally) -> None:
    """The summary comes last: a corpus without it does not exist. `pieces` fill in `tally`."""
    folder.mkdir(parents=True, exist_ok=True)
    dtype = np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")
    count = documents = examples = 0
    hashes = token_hash, start_hash, mask_hash = [hashlib.sha256() for _ in range(3)]
    try:
        with (
            atomic_write(folder / "tokens") as tokens,
            atomic_write(folder / "starts") as starts,
            atomic_write(folder / "ignored") as masks,
        ):
            for ids, starts_document, ignored in pieces:
                offset = count.to_bytes(_OFFSET.itemsize, "little")
                if starts_document:
                    starts.write(offset)
                    start_hash.update(offset)
                    documents += 1
                if ignored is not None:
                    if masks.tell() != count:  # the hole that plain text leaves reads as zeros
                        masks.seek(count)
                    masks.write(ignored.tobytes())
                    mask_hash.update(offset + ignored.tobytes())
                    examples += 1
                encoded = ids.astype(dtype).tobytes()
                tokens.write(encoded)
                token_hash.update(encoded)
                count += len(ids)
            masks.truncate(count if examples else 0)
        digest = hashlib.sha256(b"".join(each.digest() for each in hashes[: 3 if examples else 2]))
        summary = [dtype.str, count, documents, examples, digest.hexdigest(), vars(tally)]
        with atomic_write(folder / "summary") as file:
            file.write(json.dumps(summary).encode())
    finally:
        with suppress(OSError):
            folder.rmdir()  # only if bad input left it empty


def map_corpus(folder: Path, name: str) -> tuple[Corpus, Tally]:
    dtype, count, documents, examples, digest, tally = json.loads((folder / "summary").read_bytes())
    if not count:
        raise ValueError(f"{name} has no tokens; expected text")

    def mapped(file: str, kind: object, length: int) -> HostArray:
        return np.asarray(np.memmap(folder / file, kind, "r", shape=(length,)))  # type: ignore[call-overload]

    tokens, starts = mapped("tokens", dtype, count), mapped("starts", _OFFSET, documents)
    ignored = mapped("ignored", bool, count) if examples else None
    return Corpus(name, tokens, starts, digest, ignored), Tally(**tally)


def matches_digest(corpus: Corpus) -> bool:
    """Hashes it again as `write_corpus` did, which vouches for files that have no checksums."""
    starts, ignored = corpus.document_starts, corpus.ignored
    hashes = [hashlib.sha256(corpus.tokens.data), hashlib.sha256(starts.data)]
    if ignored is not None:
        hashes.append(hashlib.sha256())
        for start, stop in itertools.pairwise(itertools.chain(starts, [len(ignored)])):
            if (mask := ignored[start:stop]).any():
                hashes[2].update(np.array(start, _OFFSET).tobytes() + mask.tobytes())
    return hashlib.sha256(b"".join(each.digest() for each in hashes)).hexdigest() == corpus.digest
