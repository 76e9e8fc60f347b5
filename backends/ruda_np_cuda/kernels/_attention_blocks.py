"""Launches the kernels on attention_blocks.cuh, which use the tensor cores."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from ruda_np.backend import FLOAT32, Array, DType, is_half
from ruda_np.backend.portable.attention import Pattern
from ruda_np_cuda.kernels._attention_common import Shape, band_of
from ruda_np_cuda.kernels._tiles import PIECE, TILE, TILE_BYTES, stages_that_fit
from ruda_np_cuda.kernels.dropout import Dropout
from ruda_np_cuda.launch import WARP_SIZE, ceil_div, launcher
from ruda_np_cuda.operands import device_attribute, with_dense_rows

SCRATCH_BYTES = 2**30
"""The most that backward takes for the gradients of scores."""

_STATISTICS_FLOATS = 5 * TILE + 4
_STATISTICS_THREADS = 4 * TILE
_SMALLEST_SCALE = 1e-30  # scores are compared before they are scaled


class _Tiling(NamedTuple):
    """The constants of attention_blocks.cuh, with the warps in place of the threads."""

    warps: int
    own: int
    strips: int
    blocks: int
    chunk: int = TILE
    holds: bool = False

    @property
    def relay_bytes(self) -> int:
        is_paired = self.warps * self.strips * 16 > self.own
        return 4 * self.own * self.chunk if is_paired else 16


class _Kernel(NamedTuple):
    file: str
    name: str
    shared_bytes: Callable[[_Tiling, int], tuple[int, int]]
    """Of a stage and of all else, given those of a token."""
    tilings: dict[int, list[_Tiling]]
    """For each width, the fastest on an H100 first, and then any that need less memory."""


_FORWARD = _Kernel(
    "attention_forward.cu",
    "attention_forward",
    lambda tiling, token: (2 * TILE * token, tiling.own * token),
    {
        64: [_Tiling(4, 64, 1, 2)],
        128: [_Tiling(4, 128, 2, 2, chunk=32)],
        256: [_Tiling(8, 128, 1, 1), _Tiling(4, 64, 1, 1)],
    },
)
_KEYS = _Kernel(
    "attention_keys.cu",
    "attention_key_gradients",
    lambda tiling, token: (
        2 * TILE * token + 4 * _STATISTICS_FLOATS,
        2 * tiling.own * token + tiling.relay_bytes,
    ),
    {
        64: [_Tiling(4, 64, 1, 2)],
        128: [_Tiling(4, 64, 1, 2, chunk=32)],
        256: [_Tiling(8, 64, 1, 1)],
    },
)
_QUERIES = _Kernel(
    "attention_queries.cu",
    "attention_query_gradient",
    lambda tiling, token: (TILE * token + tiling.own // TILE * TILE_BYTES, 0),
    {64: [_Tiling(4, 128, 2, 3)], 128: [_Tiling(4, 128, 2, 2)], 256: [_Tiling(8, 128, 1, 1)]},
)
_REPLAY = _Kernel(
    "attention_replay.cu",
    "attention_replay",
    lambda tiling, token: (2 * TILE * token, 2 * tiling.own * token),
    {
        64: [_Tiling(4, 64, 1, 2, holds=True)],
        128: [_Tiling(4, 64, 1, 2)],
        256: [_Tiling(4, 64, 1, 1, chunk=32)],
    },
)


def _fitted(kernel: _Kernel, width: int) -> tuple[_Tiling, int, int] | None:
    """The first tiling that fits the card, its stages and its shared memory."""
    for tiling in kernel.tilings[width]:
        stage, besides = kernel.shared_bytes(tiling, 2 * (width + PIECE))
        if stages := stages_that_fit(stage, besides=besides):
            return tiling, stages, besides + stages * stage
    return None


def covers(dtype: DType, shape: Shape, scale: float, *, backward: bool) -> bool:
    kernel = _KEYS if backward else _FORWARD  # of backward's kernels it needs the most memory
    return is_half(dtype) and scale > _SMALLEST_SCALE and _fitted(kernel, shape.width) is not None


class Problem:
    """The arrays must be aligned."""

    def __init__(
        self, q: Array, k: Array, v: Array, scale: float, pattern: Pattern, shape: Shape
    ) -> None:
        self.dtype, self.shape, self.pattern = q.dtype, shape, pattern
        self.heads, self.key_heads = len(q) * shape.heads, len(k) * k.shape[1]
        self.dropout = Dropout.of(pattern.dropout, pattern.seed, pattern.first_token)
        self.runs = None if band_of(pattern) else _table(pattern, shape.keys)
        self.for_all = {"k": k, "runs": self.runs, "shape": shape, "scale": scale}
        mask = with_dense_rows(pattern.key_mask)
        self.for_scores = {"q": q, "v": v, "key_mask": mask, "dropout": self.dropout}

    def forward(self, y: Array, lse: Array) -> None:
        more = {"first_head": self.pattern.first_head, "y": y, "lse": lse}
        self._launch(_FORWARD, self.heads, self.shape.queries, **self.for_scores, **more)

    def backward(
        self, grad: Array, y: Array, lse: Array, dq: Array, dk: Array, dv: Array, scratch_bytes: int
    ) -> None:
        """Five products where the scores' gradients fit the scratch memory, and otherwise seven."""
        group, queries, keys = self.shape.group, self.shape.queries, self.shape.keys
        inputs = {**self.for_scores, "grad": grad, "statistics": self._statistics(grad, y, lse)}
        pitch = self._most_key_tiles()
        size = group * ceil_div(queries, TILE) * pitch * TILE * TILE  # of a key head
        at_once = self._heads_at_once(scratch_bytes // (2 * size))
        if not at_once:
            unsaved = {"saved": (0, 0), "score_grads": None}
            self._launch(_KEYS, self.key_heads, keys, **inputs, **unsaved, dk=dk, dv=dv)
            self._launch(_REPLAY, self.heads, queries, **inputs, dq=dq)
            return
        scratch = cupy.empty((at_once, size), self.dtype)
        for first in range(0, self.key_heads, at_once):
            count = min(at_once, self.key_heads - first)
            saved = {"saved": (first, pitch), "score_grads": scratch}
            self._launch(_KEYS, count, keys, **inputs, **saved, dk=dk, dv=dv)
            self._launch(_QUERIES, count * group, queries, **saved, dq=dq)

    def _most_key_tiles(self) -> int:
        """That a tile of queries is paired with; 1 at the least."""
        first, stop = self.pattern.first[::TILE], self.pattern.stop[TILE - 1 :: TILE]
        stop = np.append(stop, self.pattern.stop[-1])[: len(first)]
        return max(1, int(((stop + (TILE - 1)) // TILE - first // TILE).max()))

    def _heads_at_once(self, most: int) -> int:
        """Key heads in each of the fewest equal rounds; 0 if those would leave the card idle."""
        if most >= self.key_heads:
            return self.key_heads
        count = most and ceil_div(self.key_heads, ceil_div(self.key_heads, most))
        blocks = count * ceil_div(self.shape.keys, TILE)
        return count if blocks >= 2 * device_attribute("MultiProcessorCount") else 0

    def _statistics(self, grad: Array, y: Array, lse: Array) -> Array:
        tiles = self.heads * ceil_div(self.shape.queries, TILE)
        statistics = cupy.empty((tiles, _STATISTICS_FLOATS), FLOAT32)
        launcher("attention_statistics.cu", "attention_statistics", Half=self.dtype)(
            tiles,
            _STATISTICS_THREADS,
            grad=grad,
            y=y,
            lse=lse,
            runs=self.runs,
            shape=self.shape,
            dropout=self.dropout,
            first_head=self.pattern.first_head,
            statistics=statistics,
        )
        return statistics

    def _launch(self, kernel: _Kernel, heads: int, tokens: int, **arguments: Any) -> None:
        fitted = _fitted(kernel, self.shape.width)
        assert fitted is not None
        tiling, stages, shared_bytes = fitted
        threads = WARP_SIZE * tiling.warps
        launcher(
            kernel.file,
            kernel.name,
            shared_bytes=shared_bytes,
            Half=self.dtype,
            WIDTH=self.shape.width,
            THREADS=threads,
            BLOCKS=tiling.blocks,
            OWN=tiling.own,
            STRIPS=tiling.strips,
            CHUNK=tiling.chunk,
            HOLDS=int(tiling.holds),
            STAGES=stages,
            DROPS=int(self.pattern.dropout > 0 and "dropout" in arguments),
        )(heads * ceil_div(tokens, tiling.own), threads, **self.for_all, **arguments)


def _table(pattern: Pattern, keys: int) -> Array:
    stream = cupy.cuda.get_current_stream().ptr  # no other stream waits for the upload
    return _uploaded(np.array([pattern.first, pattern.stop], np.int32).tobytes(), keys, stream)


@functools.lru_cache(maxsize=32)  # every layer of a model asks for the same table
def _uploaded(ends: bytes, keys: int, _stream: int) -> Array:
    """The run of each query, and then of each key."""
    first, stop = of_queries = np.frombuffer(ends, np.int32).reshape(2, -1)
    of_keys = [np.searchsorted(end, np.arange(keys), "right") for end in (stop, first)]
    return cupy.asarray(np.hstack([of_queries, of_keys]).T.astype(np.int32, order="C"))
