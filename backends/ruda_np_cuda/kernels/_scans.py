"""Launches the walks of chunk_scan.cu, for the gated delta rule, KDA and Mamba-3.

chunks.cuh names the terms, and chunk_stretches.cuh says how a long sequence is cut.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import cupy
import numpy as np

from ruda_np.backend import FLOAT32, Array, DType, HostArray, is_half
from ruda_np_cuda.kernels._tiles import PIECE, THREADS, TILE, TILE_BYTES, stages_that_fit
from ruda_np_cuda.launch import VECTOR_BYTES, ceil_div, launcher
from ruda_np_cuda.operands import device_attribute, empty_heads, spans

MAX_KEY_SIZE = 256

# As in the sources.
CHUNK = SLICE = TILE
_GATES, _TRIANGLE = 8 * CHUNK, 10 * 16 * 16
GATES_BYTES, TRIANGLE_BYTES = 4 * _GATES, 2 * _TRIANGLE
_FOLD_COLUMNS = 8
_FORWARD, _BACKWARD = 1, -1

# A cut sequence is walked a little more than twice, by three launches in the place of one.
_WALKS_WHEN_CUT = 2.5
_CHUNKS_OF_OVERHEAD = 12
_fixed_stretch = ContextVar[int | None]("fixed_stretch", default=None)


class Sizes(NamedTuple):
    """As the kernels' struct."""

    value_heads: int
    group: int
    key_size: int
    value_size: int


class Prepared(NamedTuple):
    """For each chunk and value head, what does not depend on the state. Mamba has no inverses."""

    gates: Array
    attentions: Array
    inverses: Array | None


class Decayed(NamedTuple):
    """What KDA's walks take in the place of queries and keys: a ⊙ Q, a ⊙ K, z ⊙ K and a_C."""

    reading: Array
    probing: Array
    writing: Array
    totals: Array


class Kept(NamedTuple):
    """What forward leaves for backward: each chunk's Sᵀ and Nᵀ, and the stretches with their T."""

    states: Array | None
    updates: Array | None
    stretches: Array
    transitions: Array | None


def fits(dtype: DType, key_size: int, value_size: int, *, by_channel: bool = False) -> bool:
    return (
        is_half(dtype)
        and key_size % PIECE == value_size % PIECE == 0
        and key_size <= MAX_KEY_SIZE
        and stages_that_fit(_stage_bytes(ceil_div(key_size, SLICE), by_channel, reads=True)) > 0
    )


def _stage_bytes(key_slices: int, by_channel: bool, *, reads: bool) -> int:
    """A stage that reads the state has queries and A, besides the keys and M."""
    keys = key_slices * TILE_BYTES
    channels = keys + 4 * key_slices * SLICE if by_channel else VECTOR_BYTES
    return (1 + reads) * (keys + TRIANGLE_BYTES) + TILE_BYTES + GATES_BYTES + channels


def stretch_chunks(longest: int, total: int, blocks_of_a_walk: int) -> int | None:
    """The chunks in a stretch, if the longest sequence alone would keep most of the card waiting.

    `longest` and `total` are chunks too. A multiprocessor runs one block of a walk at a time.
    """
    walks_at_once = device_attribute("MultiProcessorCount") // blocks_of_a_walk
    # The fold takes about a chunk's time for each stretch, so many short ones are no gain.
    count = min(walks_at_once * longest // total, math.isqrt(longest))
    length = ceil_div(longest, max(count, 1))
    return length if _WALKS_WHEN_CUT * length + _CHUNKS_OF_OVERHEAD < longest else None


@contextmanager
def stretches_of(chunks: int) -> Iterator[None]:
    """Cut sequences so whatever the card, so that a small check reaches every kernel."""
    token = _fixed_stretch.set(chunks)
    try:
        yield
    finally:
        _fixed_stretch.reset(token)


class Walks:
    """Queries and keys [B, H, T, K] with values [B, Hv, T, V], each batch row cut at `edges`."""

    def __init__(
        self, query: Array, key: Array, sizes: Sizes, edges: HostArray, *, corrects: bool
    ) -> None:
        self.query, self.key, self.sizes, self._corrects = query, key, sizes, corrects
        self._writing = self._totals = None
        self._edges = edges
        self.sequences, self.chunks = spans(len(key), edges, CHUNK)
        self.entries = len(self.chunks) * sizes.value_heads
        self.key_slices = ceil_div(sizes.key_size, SLICE)
        self._value_slices = ceil_div(sizes.value_size, SLICE)

    def empty_decayed(self) -> Decayed:
        shape = len(self.key), self.sizes.value_heads, *self.key.shape[2:]
        reading, probing, writing = (cupy.empty(shape, self.key.dtype) for _ in range(3))
        totals = cupy.empty((self.entries, self.key_slices * SLICE), FLOAT32)
        return Decayed(reading, probing, writing, totals)

    def on(self, decayed: Decayed | None) -> "Walks":
        """The same walks for KDA, where each value head has its own queries and keys."""
        if decayed is None:
            return self
        walks = copy.copy(self)
        walks.query, walks.key, walks._writing, walks._totals = decayed
        walks.sizes = self.sizes._replace(group=1)
        return walks

    def empty_gates(self) -> Array:
        return cupy.empty((self.entries, _GATES), FLOAT32)

    def empty_triangles(self, count: int = 1) -> Array:
        return cupy.empty((self.entries, count, _TRIANGLE), self.key.dtype)

    def forward(
        self, prepared: Prepared, value: Array, initial_state: Array | None, keep: bool
    ) -> tuple[Array, Array, Kept]:
        """The output, and the final state [N, Hv, K, V]."""
        shared = {"key": self.key, "value": value, "initial_state": initial_state}
        shared |= {"gates": prepared.gates, "inverses": prepared.inverses}
        stretches, carried, transitions = self._cut(), None, None
        if stretches is not self.sequences:
            carried, keys = self._empty_carried(stretches), self.key_slices * SLICE
            each = (2, keys, keys) if self._corrects else ()
            transitions = cupy.empty((*carried.shape[:2], *each), FLOAT32)
            self._walk(
                "chunk_summaries_forward",
                stretches,
                self._corrects * self.key_slices,
                reads=False,
                carried=carried,
                transitions=transitions,
                **shared,
            )
            self._fold(_FORWARD, stretches, transitions, carried)

        output, final_state = empty_heads(value, value.dtype), self._empty_state()
        states = self._empty_tiles(self.key_slices) if keep else None
        updates = self._empty_tiles(1) if keep and self._corrects else None
        self._walk(
            "chunk_scan_forward",
            stretches,
            query=self.query,
            attentions=prepared.attentions,
            carried=carried,
            output=output,
            final_state=final_state,
            states=states,
            updates=updates,
            **shared,
        )
        return output, final_state, Kept(states, updates, stretches, transitions)

    def backward(
        self, prepared: Prepared, kept: Kept, d_output: Array, d_state: Array | None, *, start: bool
    ) -> tuple[Array, Array | None, Array, Array | None]:
        """V̄, with `start` the initial state's gradient, and each chunk's Gᵀ and Eᵀ."""
        shared = {"query": self.query, "key": self.key, **prepared._asdict()}
        shared |= {"output_grad": d_output, "final_state_grad": d_state}
        stretches, carried = kept.stretches, None
        if kept.transitions is not None:
            carried = self._empty_carried(stretches)
            self._walk("chunk_summaries_backward", stretches, carried=carried, **shared)
            self._fold(_BACKWARD, stretches, kept.transitions, carried)

        d_value = empty_heads(d_output, d_output.dtype)
        d_initial = self._empty_state() if start else None
        state_grads = self._empty_tiles(self.key_slices)
        error_grads = self._empty_tiles(1) if self._corrects else None
        self._walk(
            "chunk_scan_backward",
            stretches,
            carried=carried,
            value_grad=d_value,
            initial_state_grad=d_initial,
            state_grads=state_grads,
            error_grads=error_grads,
            **shared,
        )
        return d_value, d_initial, state_grads, error_grads

    def _cut(self) -> Array:
        """The table of stretches."""
        edges, blocks = self._edges, self.sizes.value_heads * self._value_slices
        longest = ceil_div(int(edges[1] if len(edges) == 2 else np.diff(edges).max()), CHUNK)
        length = _fixed_stretch.get() or stretch_chunks(longest, len(self.chunks), blocks)
        if length is None:
            return self.sequences
        return spans(len(self.key), edges, length * CHUNK, fewest=1).pieces

    def _empty_tiles(self, count: int) -> Array:
        """So many for each slice of the values."""
        return cupy.empty((self.entries, count * self._value_slices, TILE, TILE), self.key.dtype)

    def _empty_state(self) -> Array:
        heads, _, *shape = self.sizes
        return cupy.empty((len(self.sequences), heads, *shape), FLOAT32)

    def _empty_carried(self, stretches: Array) -> Array:
        padded = self.key_slices * SLICE, self._value_slices * SLICE
        return cupy.empty((len(stretches), self.sizes.value_heads, *padded), FLOAT32)

    def _walk(
        self,
        name: str,
        stretches: Array,
        more_slices: int = 0,
        *,
        reads: bool = True,
        **arguments: Any,
    ) -> None:
        by_channel = self._totals is not None
        stages = stages_that_fit(_stage_bytes(self.key_slices, by_channel, reads=True))
        launch = launcher(
            "chunk_scan.cu",
            name,
            stages * _stage_bytes(self.key_slices, by_channel, reads=reads),
            Half=self.key.dtype,
            KEY_SLICES=self.key_slices,
            STAGES=stages,
            CORRECTS=int(self._corrects),
            BY_CHANNEL=int(by_channel),
        )
        launch(
            len(stretches) * self.sizes.value_heads * (self._value_slices + more_slices),
            THREADS,
            stretches=stretches,
            sequences=self.sequences,
            sizes=self.sizes,
            writing=self._writing,
            totals=self._totals,
            **arguments,
        )

    def _fold(self, direction: int, stretches: Array, transitions: Array, carried: Array) -> None:
        count, heads, keys, columns = carried.shape
        launch = launcher("chunk_fold.cu", "chunk_fold", KEYS=keys, CORRECTS=int(self._corrects))
        launch(
            (count * heads, columns // _FOLD_COLUMNS),
            keys,
            stretches=stretches,
            sequences=self.sequences,
            heads=heads,
            direction=direction,
            transitions=transitions,
            carried=carried,
        )
