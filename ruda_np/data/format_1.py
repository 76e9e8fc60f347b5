"""The tokens and batches of a run of format 1, which it keeps when it is resumed."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.data import files
from ruda_np.data.batches import TextBatch, Windows
from ruda_np.data.documents import Item, Reading, text_pieces
from ruda_np.data.formats import read_records
from ruda_np.data.records import Fields, text_of
from ruda_np.data.shuffling import permute, stable_hash
from ruda_np.models import Tokenizer
from ruda_np.models.framing import Framing


def find_files(patterns: Sequence[str], outside: Sequence[Path]) -> files.Found:
    """No file is passed over for what it holds, or for being held out."""
    found: dict[str, files.DataFile] = {}
    for pattern in patterns:
        for path in files.matching(pattern, outside, follow_loops=True):
            found.setdefault(os.path.realpath(path), files.DataFile(path, "name"))
    return files.Found(list(found.values()), [], list(patterns))


def read(path: Path, reading: Reading, tokenizer: Tokenizer) -> Iterator[Item | None]:
    """Three suffixes stand for JSON Lines of text, and any other file is text as it is."""
    if not path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        return iter([text_pieces(path)])
    texts = (
        text_of(Fields(each), reading.text_field) for each in read_records(path, "jsonl", None, ())
    )
    return (iter([text]) for text in texts if text.strip())


class AlwaysFraming(Framing):
    """A text that spells the start or the end token gets another."""

    def started(self, ids: HostArray) -> HostArray:
        return ids if self.start is None else np.concatenate([[self.start], ids])

    def ended(self, ids: HostArray) -> HostArray:
        return ids if self.end is None else np.concatenate([ids, [self.end]])


class FullWindows(Windows):
    """An epoch takes whole windows from a random offset, and leaves out what lies round them."""

    def training_batch(self, seed: int, step: int, batch_size: int, rows: range) -> TextBatch:
        inputs = len(self.stretch) - 1
        count = max(1, (inputs + 1) // self.length - 1)
        starts = []
        for epoch, index in (divmod(step * batch_size + row, count) for row in rows):
            offset = stable_hash(seed, epoch) % (inputs - count * self.length + 1)
            starts.append(offset + permute(index, count, (seed, epoch)) * self.length)
        return self._batch([np.arange(start, start + self.length) for start in starts])
