"""Launches attention.cu, for half precision without dropout. The rest takes the portable forms."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from ruda_np.backend import FLOAT32, Array, Backend, HostArray, is_half
from ruda_np.backend.portable import attention as portable
from ruda_np.backend.portable.attention import Pattern
from ruda_np_cuda.kernels._tiles import PIECE, THREADS, TILE, TILE_BYTES, stages_that_fit
from ruda_np_cuda.launch import ceil_div, launcher
from ruda_np_cuda.operands import aligned, empty_heads, with_dense_rows
from ruda_np_cuda.self_check import Draw, Family

_LARGEST_HEAD = 256
_SHARE = 2  # as in the source
_STATISTICS_BYTES = 2 * TILE * 4


def _example(backend: Backend, draw: Draw) -> list[Array]:
    q, grad, k, v = draw(1, 2, 70, 128), draw(1, 2, 70, 16), draw(1, 1, 70, 128), draw(1, 1, 70, 16)
    causal = Pattern(np.zeros(70, np.int64), np.arange(1, 71))
    y, lse = portable.flash_forward(backend, q, k, v, 0.5, causal)
    return [y, lse, *portable.flash_backward(backend, grad, q, k, v, y, lse, 0.5, causal)]


family = Family(_example)


class _Shape(NamedTuple):
    """As the kernels' struct."""

    heads: int
    group: int
    queries: int
    keys: int
    key_size: int
    value_size: int


class _Problem:
    def __init__(self, q: Array, k: Array, v: Array, scale: float, pattern: Pattern) -> None:
        self.q, self.k, self.v, self.scale, self.pattern = q, k, v, scale, pattern
        (_, heads, queries, key_size), (_, key_heads, keys, value_size) = q.shape, v.shape
        self.shape = _Shape(heads, heads // key_heads, queries, keys, key_size, value_size)
        self.slices = 1 << (ceil_div(max(key_size, value_size), TILE) - 1).bit_length()
        self.tokens_bytes = self.slices * TILE_BYTES
        self.stage_bytes = 2 * self.tokens_bytes + _STATISTICS_BYTES
        self.stages = stages_that_fit(self.stage_bytes, besides=2 * self.tokens_bytes)

    def is_covered(self) -> bool:
        *_, key_size, value_size = self.shape
        return (
            is_half(self.q.dtype)
            and not self.pattern.dropout
            and key_size % PIECE == value_size % PIECE == 0
            and max(key_size, value_size) <= _LARGEST_HEAD
            and min(self.stages, self.q.size, self.v.size) > 0
        )

    def launch_on_queries(self, name: str, own_arrays: int, **arguments: Any) -> None:
        runs = self.pattern.first, self.pattern.stop
        self._launch(name, self.q, 1, own_arrays, runs, arguments)

    def launch_on_keys(self, name: str, **arguments: Any) -> None:
        keys, pattern = np.arange(self.shape.keys), self.pattern
        first, stop = (np.searchsorted(end, keys, "right") for end in (pattern.stop, pattern.first))
        self._launch(name, self.k, ceil_div(self.slices, _SHARE), 2, (first, stop), arguments)

    def _launch(
        self,
        name: str,
        owned: Array,
        shares: int,
        own_arrays: int,
        runs: tuple[HostArray, HostArray],
        arguments: dict[str, Any],
    ) -> None:
        launch = launcher(
            "attention.cu",
            name,
            shared_bytes=own_arrays * self.tokens_bytes + self.stages * self.stage_bytes,
            Half=self.q.dtype,
            SLICES=self.slices,
            STAGES=self.stages,
        )
        batch, heads, tokens, _ = owned.shape
        launch(
            (batch * heads * ceil_div(tokens, TILE), shares),
            THREADS,
            q=aligned(self.q, PIECE),
            k=aligned(self.k, PIECE),
            v=aligned(self.v, PIECE),
            runs=cupy.asarray(np.stack(runs, axis=1).astype(np.int32)),
            key_mask=with_dense_rows(self.pattern.key_mask),
            shape=self.shape,
            scale=self.scale,
            **arguments,
        )


@family.replaces(portable.flash_forward)
def flash_forward(
    backend: Backend, q: Array, k: Array, v: Array, scale: float, pattern: Pattern
) -> tuple[Array, Array]:
    problem = _Problem(q, k, v, scale, pattern)
    if not problem.is_covered():
        return portable.flash_forward.portable(backend, q, k, v, scale, pattern)
    y, lse = empty_heads(q, q.dtype, (*q.shape[:3], v.shape[3])), cupy.empty(q.shape[:3], FLOAT32)
    problem.launch_on_queries("attention_forward", 1, y=y, lse=lse)
    return y, lse


@family.replaces(portable.flash_backward)
def flash_backward(
    backend: Backend,
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
    lse: Array,
    scale: float,
    pattern: Pattern,
) -> tuple[Array, Array, Array]:
    problem = _Problem(q, k, v, scale, pattern)
    if not problem.is_covered():
        return portable.flash_backward.portable(backend, grad, q, k, v, y, lse, scale, pattern)
    dq, dk, dv = (empty_heads(x, x.dtype) for x in (q, k, v))
    statistics = cupy.empty((*q.shape[:2], ceil_div(q.shape[2], TILE), 2, TILE), FLOAT32)
    both = {"grad": aligned(grad, PIECE), "statistics": statistics}
    problem.launch_on_queries(
        "attention_query_gradient", 2, y=aligned(y, PIECE), lse=lse, dq=dq, **both
    )
    problem.launch_on_keys("attention_key_gradients", dk=dk, dv=dv, **both)
    return dq, dk, dv
