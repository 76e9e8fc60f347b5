"""How far into a stretch a scan's summary must look: until each head has forgotten."""

from collections.abc import Iterator

import numpy as np

from ruda_np.backend import Array, Backend, DType

# Short blocks at first, since many heads forget soon. The cap bounds the memory, and how long a
# block can compute with subnormal numbers.
_SHORTEST, _LONGEST = 128, 1024


def negligible(dtype: DType) -> float:
    """A state that has shrunk by this factor is dropped: far less than one rounding of it."""
    return float(np.finfo(dtype).eps) / 256


class Reach:
    """Walks over `tokens` in blocks, from one end, for the heads that are still live.

    Arrays for those have one axis in place of the batch's and the heads'.
    """

    def __init__(
        self, backend: Backend, batch: int, heads: int, tokens: range, from_end: bool
    ) -> None:
        self._heads, self._tokens, self._from_end = heads, tokens, from_end
        self.live = backend.xp.arange(batch * heads)

    def __iter__(self) -> Iterator[slice]:
        tokens, done = self._tokens, 0
        while done < len(tokens) and len(self.live):
            size = min(max(done // 2, _SHORTEST), _LONGEST, len(tokens) - done)
            start = tokens.stop - done - size if self._from_end else tokens.start + done
            yield slice(start, start + size)
            done += size

    def take(self, array: Array, block: slice) -> Array:
        """[B, H, T, ...] → [live, block, ...]. H may be a number of groups of heads."""
        row, head = self.live // self._heads, self.live % self._heads
        return array[row, head // (self._heads // array.shape[1]), block]

    def of_heads(self, weight: Array) -> Array:
        """[H, ...] → [live, ...]."""
        return weight[self.live % self._heads]

    def drop(self, is_forgotten: Array) -> None:
        self.live = self.live[~is_forgotten]
