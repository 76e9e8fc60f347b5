"""Rows of whole examples: conversations packed together, and pairs of answers."""

import bisect
import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.data.batches import IGNORED, Rows, TextBatch
from ruda_np.data.corpus import Corpus

_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio


class PairBatch(NamedTuple):
    """Pairs of a chosen and a rejected conversation, end to end in one row with no padding."""

    text: TextBatch
    signs: HostArray
    """[pairs, tokens]: 1 on a pair's chosen tokens, −1 on its rejected ones, and 0 elsewhere."""

    @property
    def target_count(self) -> int:
        return int(self.signs.any(axis=1).sum())


class WholeRows(Rows):
    """`spans` are a start and a count of inputs: [examples, 2], or for pairs [pairs, 2, 2].

    An example of more than `length` inputs is left out.
    """

    def __init__(self, corpus: Corpus, spans: HostArray, length: int) -> None:
        super().__init__(corpus, length)
        spans = in_pieces(corpus, spans, length)
        self._spans = spans[sizes_of(spans) <= length]
        self.too_long = len(spans) - len(self._spans)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._spans), self.length

    @abstractmethod
    def take(self, indices: Sequence[int | None]) -> Any:
        """None is a blank row."""

    def training_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Any:
        return self.take(self._drawn(seed, step, batch_size, rows)[1])

    def _laid_out(self, rows: Sequence[Sequence[tuple[int, int]]], length: int) -> TextBatch:
        batch, cuts, corpus = TextBatch.blank(len(rows), length), [], self.corpus
        assert corpus.ignored is not None
        for row, spans in enumerate(rows):
            ends = np.cumsum([size for _, size in spans], dtype=np.int64)
            for (start, size), end in zip(spans, ends, strict=True):
                targets = slice(start + 1, start + size + 1)
                batch.tokens[row, end - size : end] = corpus.tokens[start : start + size]
                labels = batch.labels[row, end - size : end]
                labels[:] = corpus.tokens[targets]
                labels[corpus.ignored[targets]] = IGNORED
            cuts.append(ends)
        return batch.cut_at(cuts)


class Examples(WholeRows):
    """As many whole examples to a row as fit."""

    @functools.cached_property
    def _packing(self) -> tuple[HostArray, HostArray]:
        return pack(self._spans[:, 1], self.length)

    def __len__(self) -> int:
        return len(self._packing[1]) - 1

    def take(self, indices: Sequence[int | None]) -> TextBatch:
        order, edges = self._packing
        rows = [order[:0] if row is None else order[edges[row] : edges[row + 1]] for row in indices]
        return self._laid_out([self._spans[row].tolist() for row in rows], self.length)

    def describe(self) -> str:
        is_whole = is_example(self.corpus, self._spans)
        text = "" if is_whole.all() else f" and {self._spans[~is_whole, 1].sum():,} tokens of text"
        return f"{is_whole.sum():,} examples{text} of {self.name} in {len(self):,} rows"


class Pairs(WholeRows):
    """A row is a pair, of two documents that each have at most `length` inputs."""

    def __init__(self, corpus: Corpus, spans: HostArray, length: int) -> None:
        super().__init__(corpus, spans, length)
        self.row_tokens = None

    def __len__(self) -> int:
        return len(self._spans)

    def take(self, indices: Sequence[int | None]) -> PairBatch:
        taken = {row: self._spans[index] for row, index in enumerate(indices) if index is not None}
        spans = [tuple(span) for pair in taken.values() for span in pair.tolist()]
        # Dropout divides the tokens evenly among the rows.
        length = max(-(-sum(size for _, size in spans) // len(indices)), 1) * len(indices)
        signs, end = np.zeros((len(indices), length), np.int8), 0
        for row, pair in taken.items():
            for sign, size in zip((1, -1), pair[:, 1], strict=True):
                signs[row, end : end + size] = sign
                end += size
        return PairBatch(self._laid_out([spans], length), signs)

    def describe(self) -> str:
        return f"{len(self):,} pairs of {self.name}"


def spans_of(corpus: Corpus) -> HostArray:
    """Each document's start and its inputs. Its last token is only a target."""
    starts = corpus.document_starts
    spans = np.stack([starts, np.diff(starts, append=len(corpus.tokens)) - 1], axis=1)
    return spans.reshape(-1, 2, 2) if corpus.has_pairs else spans


def is_example(corpus: Corpus, spans: HostArray) -> HostArray:
    """As opposed to plain text, whose tokens are all targets."""
    assert corpus.ignored is not None
    return corpus.ignored[spans[:, 0, 0] if corpus.has_pairs else spans[:, 0]]


def in_pieces(corpus: Corpus, spans: HostArray, length: int) -> HostArray:
    """With the plain text among them cut to fit."""
    if (is_whole := is_example(corpus, spans)).all():
        return spans
    counts = np.where(is_whole, 1, -(-spans[:, 1] // length))
    skipped = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * length
    starts, sizes = np.repeat(spans, counts, axis=0).T
    sizes = np.where(np.repeat(is_whole, counts), sizes, np.minimum(sizes - skipped, length))
    return np.stack([starts + skipped, sizes], axis=1)


def sizes_of(spans: HostArray) -> HostArray:
    """The inputs of each example, or of each pair's longer side."""
    return spans[:, 1] if spans.ndim == 2 else spans[..., 1].max(axis=1, initial=0)


def pack(sizes: HostArray, length: int) -> tuple[HostArray, HostArray]:
    """The items in the order of their rows, and where in that order the rows start and end.

    Each row takes the longest item that still fits until none does: first-fit decreasing (Johnson,
    1973), which needs at most 11/9 of the fewest rows, and one more. Items of one size are taken in
    a scrambled order, so that a row is not of neighbours in the file.
    """
    by_size = np.lexsort((np.arange(len(sizes), dtype=np.uint64) * _SCRAMBLE, sizes))
    distinct, firsts, counts = (
        each.tolist() for each in np.unique(sizes[by_size], return_index=True, return_counts=True)
    )
    order, edges, done = np.empty_like(by_size), [0], 0
    while distinct:
        room = length
        while (at := bisect.bisect_right(distinct, room) - 1) >= 0:
            count = min(counts[at], room // distinct[at])
            order[done : done + count] = by_size[firsts[at] : firsts[at] + count]
            room, done = room - count * distinct[at], done + count
            firsts[at], counts[at] = firsts[at] + count, counts[at] - count
            if not counts[at]:
                del distinct[at], firsts[at], counts[at]
        edges.append(done)
    return order, np.array(edges)
