"""Attention over tokens that a context group holds in stretches.

Late queries see more keys than early ones, so the ranks deal the work anew. They trade tokens for
heads by an all-to-all, as in DeepSpeed-Ulysses (Jacobs et al., arXiv 2309.14509), and ranks that
have to share heads cut the queries where the costs come out even. If the stretches' own costs are
even already, as with short documents or a window, only the keys just before each one travel.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ruda_np.autograd import Node
from ruda_np.backend import Array, DType, Shape, work_dtype
from ruda_np.backend.portable.attention import Pattern, flash_backward, flash_forward
from ruda_np.ops.stretches import Stretch

_TOLERATED_EXCESS = 1.1
"""The costliest stretch over the mean, up to which a trade is not worth its traffic."""

_QUERY_COST = 64
"""In keys: what a query costs whatever it sees."""


class Box(NamedTuple):
    """The part of a [B, heads, tokens, ·] array that one rank works on."""

    heads: range
    tokens: range


def deal_work(
    pattern: Pattern, heads: int, key_heads: int, edges: Sequence[int]
) -> tuple[list[Box], list[Box]]:
    """Each rank's queries, and the keys that those see."""
    ranks, per_key = len(edges) - 1, heads // key_heads
    cost = np.append(0, np.cumsum(pattern.stop - pattern.first + _QUERY_COST))
    held, cuts = heads, list(edges)
    if np.diff(cost[cuts]).max() * ranks > _TOLERATED_EXCESS * cost[-1]:
        # A rank's heads must be whole groups of a key head's, or lie within one such group.
        held = min(
            count
            for count in (heads // parts for parts in _divisors(math.gcd(heads, ranks)))
            if not count % per_key or not per_key % count
        )
        parts = ranks * held // heads
        cuts = np.searchsorted(cost * parts, cost[-1] * np.arange(parts + 1)).tolist()
    queries, keys = [], []
    for start, stop in itertools.pairwise(cuts):
        seen = range(pattern.first[start], pattern.stop[stop - 1]) if start < stop else range(0)
        for first in range(0, heads, held):
            queries.append(Box(range(first, first + held), range(start, stop)))
            keys.append(Box(range(first // per_key, -(-(first + held) // per_key)), seen))
    return queries, keys


@dataclass
class AttentionOverRanks(Node):
    """Saves this rank's own q, k, v and y, which travel again for backward, and a logsumexp.

    What a rank works on may be far more than its share, and so is never kept. `pattern` is that
    of all the tokens.
    """

    scale: float
    pattern: Pattern
    stretch: Stretch

    always_runs = fresh_gradients = True

    def forward(self, q: Array, k: Array, v: Array) -> Array:
        self.queries, self.keys = deal_work(
            self.pattern, q.shape[1], k.shape[1], self.stretch.edges
        )
        y, lses = self._attend(*self._fetch_inputs(q, k, v))
        y = self._return(y, self.queries, q.shape[1])
        self.save(q, k, v, y, lses)
        return y

    def backward(self, grad: Array) -> tuple[Array, ...]:
        q, k, v, y, lses = self.saved
        dq, dk, dv = self._differentiate(
            self._fetch(grad, self.queries),
            *self._fetch_inputs(q, k, v),
            self._fetch(y, self.queries),
            lses,
        )
        dq = self._return(dq, self.queries, q.shape[1])
        dk = self._return(dk, self.keys, k.shape[1])
        return dq, dk, self._return(dv, self.keys, v.shape[1])

    def _fetch_inputs(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        return self._fetch(q, self.queries), self._fetch(k, self.keys), self._fetch(v, self.keys)

    def _attend(self, q: Array, k: Array, v: Array) -> tuple[Array, list[Array]]:
        results = [
            flash_forward(self.backend, q[rows], k[rows], v[rows], self.scale, pattern)
            for rows, pattern in self._calls(len(q))
        ]
        y = self._joined([y for y, _ in results], (*q.shape[:3], v.shape[3]), q.dtype)
        return y, [lse for _, lse in results]

    def _differentiate(
        self, grad: Array, q: Array, k: Array, v: Array, y: Array, lses: list[Array]
    ) -> list[Array]:
        results = [
            flash_backward(self.backend, grad[b], q[b], k[b], v[b], y[b], lse, self.scale, pattern)
            for (b, pattern), lse in zip(self._calls(len(q)), lses, strict=True)
        ]
        return [
            self._joined([result[i] for result in results], x.shape, x.dtype)
            for i, x in enumerate((q, k, v))
        ]

    def _calls(self, batch: int) -> Iterator[tuple[slice, Pattern]]:
        """The rows and the pattern of each kernel call on this rank's work."""
        whole, rank = self.pattern, self.stretch.context.rank
        (heads, queries), keys = self.queries[rank], self.keys[rank].tokens
        if not batch or not queries:
            return
        own, shift = slice(queries.start, queries.stop), queries.start - keys.start
        pattern = whole._replace(
            first=whole.first[own] - keys.start,
            stop=whole.stop[own] - keys.start,
            first_head=whole.first_head + heads.start,
            band=whole.band and (max(whole.band[0] + shift, -len(queries)), whole.band[1] + shift),
        )
        # A kernel numbers the dropout streams of its rows as if they had no other queries.
        step = 1 if whole.dropout and len(queries) < self.stretch.length else batch
        for row in range(0, batch, step):
            rows, mask = slice(row, row + step), whole.key_mask
            yield (
                rows,
                pattern._replace(
                    key_mask=None if mask is None else mask[rows, keys.start : keys.stop].copy(),
                    first_token=whole.first_token + row * self.stretch.length + queries.start,
                ),
            )

    def _joined(self, rows: list[Array], shape: Shape, dtype: DType) -> Array:
        if not rows:
            return self.backend.zeros(shape, dtype)
        return rows[0] if len(rows) == 1 else self.xp.concatenate(rows)

    def _fetch(self, x: Array, boxes: list[Box]) -> Array:
        """From each rank's stretch of all heads to its box. Tokens lead, so runs just join."""
        (batch, _, _, width), own = x.shape, boxes[self.stretch.context.rank]
        parts = [x.transpose(2, 0, 1, 3)[self._place_of(box)] for box in boxes]
        flat = self.backend.empty((sum(part.size for part in parts),), x.dtype)
        for run, part in zip(_runs(flat, parts), parts, strict=True):
            run[...] = part
        counts = self._counts(own, batch * width)
        found = self.stretch.context.all_to_all(flat, [part.size for part in parts], counts)
        return found.reshape(len(own.tokens), batch, len(own.heads), width).transpose(1, 2, 0, 3)

    def _return(self, x: Array, boxes: list[Box], heads: int) -> Array:
        """The way back. Where boxes overlap they are summed, in the ranks' order."""
        backend, stretch, (batch, _, _, width) = self.backend, self.stretch, x.shape
        places, shape = list(map(self._place_of, boxes)), (batch, len(stretch), heads, width)
        are_summed = boxes is self.keys
        out = (
            backend.zeros(shape, work_dtype(x.dtype))
            if are_summed
            else backend.empty(shape, x.dtype)
        )
        parts = [out.swapaxes(0, 1)[place] for place in places]
        flat = stretch.context.all_to_all(
            backend.contiguous(x.transpose(2, 0, 1, 3)).reshape(-1),
            self._counts(boxes[stretch.context.rank], batch * width),
            [part.size for part in parts],
        )
        for run, part in zip(_runs(flat, parts), parts, strict=True):
            if are_summed:
                part += backend.widen(run)
            else:
                part[...] = run
        return backend.cast(out, x.dtype).swapaxes(1, 2)

    def _place_of(self, box: Box) -> tuple[slice, ...]:
        """Its part of this rank's stretch, in [tokens, B, heads, ·]."""
        start, stop = (max(edge - self.stretch.start, 0) for edge in _ends(box.tokens))
        return slice(start, stop), slice(None), slice(*_ends(box.heads))

    def _counts(self, box: Box, each: int) -> list[int]:
        """How many of its elements lie in each rank's stretch."""
        tokens = np.diff(np.clip(self.stretch.edges, *_ends(box.tokens)))
        return (tokens * len(box.heads) * each).tolist()


def _runs(flat: Array, parts: Sequence[Array]) -> Iterator[Array]:
    """Consecutive views of `flat` in the shapes of the parts."""
    start = 0
    for part in parts:
        yield flat[start : start + part.size].reshape(part.shape)
        start += part.size


def _ends(span: range) -> tuple[int, int]:
    return span.start, span.stop


def _divisors(number: int) -> Iterator[int]:
    return (divisor for divisor in range(1, number + 1) if not number % divisor)
