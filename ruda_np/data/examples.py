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


class _Whole(Rows):
    """The stretch counts documents. An example of more than `length` inputs is left out."""

    too_long: int

    @abstractmethod
    def take(self, indices: Sequence[int | None]) -> Any:
        """None is a blank row."""

    def training_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Any:
        return self.take(self._drawn(seed, step, batch_size, rows)[1])

    def _spans(self) -> tuple[HostArray, HostArray]:
        """Each document's start and its inputs. Its last token is only a target."""
        edges = np.append(self.corpus.document_starts, len(self.corpus.tokens))
        edges = edges[self.stretch.start : self.stretch.stop + 1]
        return edges[:-1], np.diff(edges) - 1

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


class Examples(_Whole):
    """As many whole examples to a row as fit. Plain text among them is cut to fit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.corpus.ignored is not None
        starts, sizes = self._spans()
        pieces = -(-sizes // self.length)
        left_out = (pieces > 1) & self.corpus.ignored[starts]
        pieces[left_out] = 0
        self.too_long = int(left_out.sum())
        skipped = (
            np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        ) * self.length
        self._starts = np.repeat(starts, pieces) + skipped
        self._sizes = np.minimum(np.repeat(sizes, pieces) - skipped, self.length)

    @functools.cached_property
    def _packing(self) -> tuple[HostArray, HostArray]:
        return pack(self._sizes, self.length)

    def __len__(self) -> int:
        return len(self._packing[1]) - 1

    def take(self, indices: Sequence[int | None]) -> TextBatch:
        order, edges = self._packing
        rows = [order[:0] if row is None else order[edges[row] : edges[row + 1]] for row in indices]
        spans = [list(zip(self._starts[row], self._sizes[row], strict=True)) for row in rows]
        return self._laid_out(spans, self.length)

    def describe(self) -> str:
        count = len(self.stretch) - self.too_long
        return f"{count:,} examples of {self.name} in {len(self):,} rows"


class Pairs(_Whole):
    """A row is a pair, of two documents that each have at most `length` inputs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        spans = np.stack(self._spans(), axis=1).reshape(-1, 2, 2)
        self._pairs = spans[spans[..., 1].max(axis=1) <= self.length]
        self.too_long, self.row_tokens = len(spans) - len(self._pairs), None

    def __len__(self) -> int:
        return len(self._pairs)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.stretch) // 2, self.length

    def take(self, indices: Sequence[int | None]) -> PairBatch:
        taken = {row: self._pairs[index] for row, index in enumerate(indices) if index is not None}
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


def fitting_length(corpora: Sequence[Corpus]) -> int:
    """The inputs of the longest example, but for outliers of over twice the 99th percentile."""
    sizes = np.concatenate(
        [
            np.diff(each.document_starts, append=len(each.tokens))[
                each.ignored[each.document_starts]
            ]
            - 1
            for each in corpora
            if each.ignored is not None
        ]
    )
    return int(sizes[sizes <= 2 * np.percentile(sizes, 99, method="higher")].max())
