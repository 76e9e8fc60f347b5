"""Rows of a corpus, and for plain text, the windows that it is cut into."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.data.corpus import Corpus
from ruda_np.data.datasets import Dataset
from ruda_np.data.records import IGNORED as IGNORED
from ruda_np.data.shuffling import permute, stable_hash


class TextBatch(NamedTuple):
    """Rows of text, in which documents lie end to end."""

    tokens: HostArray
    """[rows, length]"""
    labels: HostArray
    """The token after each one, or −100 where that is no target."""
    cu_seqlens: HostArray | None
    """Where rows and documents start in the flattened tokens. None if every row is one piece."""

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORED))

    @classmethod
    def blank(cls, rows: int, length: int) -> "TextBatch":
        tokens = np.zeros((rows, length), np.int64)
        return cls(tokens, np.full_like(tokens, IGNORED), None)

    def cut_at(self, places: Sequence[HostArray]) -> "TextBatch":
        """With documents that start at these places of each row."""
        rows, length = self.tokens.shape
        inside = [row * length + starts for row, starts in enumerate(places)]
        offsets = np.unique(np.concatenate([np.arange(rows + 1) * length, *inside]))
        return self._replace(cu_seqlens=offsets if len(offsets) > rows + 1 else None)


class Rows(Dataset):
    """Rows of at most `length` tokens, from a part of a corpus."""

    in_format_1: Callable[[], Any] | None = None

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self.length = corpus, length
        self.name, self.digest, self.row_tokens = corpus.name, corpus.digest, length

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-len(self) // batch_size)

    def _as_in_format_1(self) -> Dataset:
        return self.in_format_1() if self.in_format_1 else self

    def _drawn(
        self, seed: int, step: int, batch_size: int, rows: range
    ) -> tuple[int, list[int | None]]:
        """The step's epoch, and which of the epoch's rows these are.

        An epoch takes whole steps and has each row once. None is a blank row that fills it up;
        those are spread over its steps, so that none is left with a row or two.
        """
        count, steps = len(self), self.steps_per_epoch(batch_size)
        epoch, at = divmod(step, steps)
        places = range(at * count // steps, (at + 1) * count // steps)
        key = seed, epoch
        return epoch, [permute(places[r], count, key) if r < len(places) else None for r in rows]


class Windows(Rows):
    """The text is cut every `length` tokens, wherever that falls."""

    def __init__(self, corpus: Corpus, stretch: range, length: int) -> None:
        super().__init__(corpus, length)
        self.stretch = stretch

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.stretch), self.length

    def __len__(self) -> int:
        return len(range(0, len(self.stretch) - 1, self.length))

    def take(self, indices: Sequence[int]) -> TextBatch:
        return self._batch([self._window(index) for index in indices])

    def training_batch(self, seed: int, step: int, batch_size: int, rows: range) -> TextBatch:
        """Each epoch cuts from another offset, and so goes on from the text's end to its start."""
        epoch, indices = self._drawn(seed, step, batch_size, rows)
        offset = stable_hash(seed, epoch) % self.length
        windows = [self._window(len(self) if index is None else index) for index in indices]
        ring = len(self.stretch) - 1
        return self._batch([(window + offset) % ring for window in windows], (seed, epoch))

    def describe(self) -> str:
        return f"{len(self.stretch):,} tokens of {self.name}"

    def _window(self, index: int) -> HostArray:
        return np.arange(index * self.length, min((index + 1) * self.length, len(self.stretch) - 1))

    def _batch(self, rows: Sequence[HostArray], key: object = None) -> TextBatch:
        """The tokens at these places in the stretch. A `key` gives half the documents an opener."""
        batch, cuts = TextBatch.blank(len(rows), self.length), []
        tokens, documents = self.corpus.tokens, self.corpus.document_starts
        for row, within in enumerate(rows):
            places = within + self.stretch.start
            batch.tokens[row, : len(places)] = tokens[places]
            batch.labels[row, : len(places)] = tokens[places + 1]
            following = documents[
                np.searchsorted(documents, places + 1).clip(max=len(documents) - 1)
            ]
            starts = (np.flatnonzero(np.diff(places) < 0) + 1).tolist()
            for last in np.flatnonzero(following == places + 1).tolist():
                is_opener = key is not None and batch.tokens[row, last] == self.corpus.opener
                if is_opener and stable_hash(key, int(places[last])) % 2:
                    starts.append(last)
                else:
                    batch.labels[row, last] = IGNORED
                    starts.append(last + 1)
            cuts.append(np.array(starts, np.int64))
        return batch.cut_at(cuts)
