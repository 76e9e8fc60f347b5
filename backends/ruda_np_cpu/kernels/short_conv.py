"""The short causal convolution. An item is a segment of one sequence, for a strip of channels."""

import functools
from typing import Any

import numpy as np

from ruda_np.backend import FLOAT32, Array, Backend, HostArray, replaces
from ruda_np.backend.portable import short_conv as portable
from ruda_np_cpu.kernels._spans import TUNED_DTYPES
from ruda_np_cpu.runtime import (
    Rows,
    fetch_tile,
    fma,
    inline,
    lanes,
    like,
    parallel,
    routine,
    scratch,
    sigmoid,
    splat,
    vload,
    vstore,
    write_tile,
)

_SEGMENT = 64
_STRIP = 128
_USUAL_TAPS = 4


@functools.lru_cache(maxsize=4)  # every layer of a model asks for the same ones, both ways
def _segments(int64_boundaries: bytes) -> HostArray:
    """Rows (sequence, its start, its end, the segment's start). An empty sequence has one too."""
    boundaries = np.frombuffer(int64_boundaries, np.int64)
    counts = np.maximum(-(-np.diff(boundaries) // _SEGMENT), 1)
    sequence = np.arange(len(counts)).repeat(counts)
    within = np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence]
    begin = boundaries[sequence]
    return np.array([sequence, begin, boundaries[sequence + 1], begin + within * _SEGMENT])


def _filters(weight: Array, bias: Array | None) -> Array:
    """[strips, K + 1, _STRIP]: the taps and then the bias, padded with zeros."""
    channels, taps = weight.shape
    table = np.zeros((-(-channels // _STRIP) * _STRIP, taps + 1), FLOAT32)
    table[:channels, :taps] = weight
    if bias is not None:
        table[:channels, taps] = bias
    return table.reshape(-1, _STRIP, taps + 1).swapaxes(1, 2).copy()


@routine
def _clear(tile: Array) -> None:
    for i in range(len(tile)):
        for j in range(0, _STRIP, lanes(tile)):
            vstore(tile, (i, j), splat(like(0, tile)))


@routine
def _fetch_inputs(
    x: Rows,
    state: Rows,
    sequence: int,
    begin: int,
    first: int,
    count: int,
    left: int,
    line: Array,
    history: int,
) -> None:
    """Fills `line` with the `history` inputs before row `first`, and `count` from there on."""
    size, from_state = min(_STRIP, x.width - left), max(history - (first - begin), 0)
    _clear(line[: history + count if size < _STRIP else from_state])
    if state.count:
        fetch_tile(state, (sequence + 1) * history - from_state, line[:from_state, :size], left)
    fetch_tile(x, first - history + from_state, line[from_state : history + count, :size], left)


@inline
def _filtered(total: Any, line: Array, t: int, direction: int, filters: Array, j: int) -> Any:
    """total + Σ line[t + direction·tap]·filters[tap], for the vector of channels at j."""
    if len(filters) == _USUAL_TAPS + 1:  # a constant count unrolls
        for tap in range(_USUAL_TAPS):
            total = fma(vload(line, (t + direction * tap, j)), vload(filters, (tap, j)), total)
        return total
    for tap in range(len(filters) - 1):
        total = fma(vload(line, (t + direction * tap, j)), vload(filters, (tap, j)), total)
    return total


@inline
def _convolved(line: Array, filters: Array, t: int, j: int) -> Any:
    return _filtered(vload(filters, (len(filters) - 1, j)), line, t, 1, filters, j)


@parallel
def _forward(
    start: int,
    stop: int,
    x: Rows,
    state: Rows,
    strips: Array,
    segments: Array,
    with_silu: bool,
    out: Rows,
    final: Rows,
) -> None:
    history = strips.shape[1] - 2
    line, y = scratch((_SEGMENT + history, _STRIP), x.dtype), scratch((_SEGMENT, _STRIP), x.dtype)
    for item in range(start, stop):
        segment, strip = divmod(item, len(strips))
        sequence, begin = segments[0, segment], segments[1, segment]
        end, first = segments[2, segment], segments[3, segment]
        filters, left, count = strips[strip], strip * _STRIP, min(_SEGMENT, end - first)
        size = min(_STRIP, x.width - left)
        _fetch_inputs(x, state, sequence, begin, first, count, left, line, history)
        for t in range(count):
            for j in range(0, size, lanes(line)):
                z = _convolved(line, filters, t, j)
                vstore(y, (t, j), z * sigmoid(z) if with_silu else z)
        write_tile(out, first, y[:count, :size], left)
        if history and first + count == end:
            write_tile(final, sequence * history, line[count : count + history, :size], left)


@parallel
def _backward(
    start: int,
    stop: int,
    x: Rows,
    state: Rows,
    strips: Array,
    segments: Array,
    with_silu: bool,
    grad: Rows,
    final_grad: Rows,
    dx: Rows,
    dstate: Rows,
    dfilters: Array,
) -> None:
    """An input feeds the next K outputs, so a segment also forms K − 1 gradients past its end."""
    taps = strips.shape[1] - 1
    history = taps - 1
    line = scratch((_SEGMENT + 2 * history, _STRIP), x.dtype)
    padded = scratch((_SEGMENT + 2 * history, _STRIP), x.dtype)
    dz, zero = padded[history:], splat(like(0, x))
    _clear(padded)
    for item in range(start, stop):
        segment, strip = divmod(item, len(strips))
        sequence, begin = segments[0, segment], segments[1, segment]
        end, first = segments[2, segment], segments[3, segment]
        filters, left, count = strips[strip], strip * _STRIP, min(_SEGMENT, end - first)
        size, reach = min(_STRIP, x.width - left), min(count + history, end - first)
        _fetch_inputs(x, state, sequence, begin, first, reach, left, line, history)
        fetch_tile(grad, first, dz[:reach, :size], left)
        _clear(dz[reach : count + history])
        if with_silu:
            for t in range(reach):
                for j in range(0, size, lanes(line)):
                    z = _convolved(line, filters, t, j)
                    s = sigmoid(z)
                    vstore(dz, (t, j), vload(dz, (t, j)) * (s * fma(z, 1 - s, 1)))

        for j in range(0, size, lanes(line)):
            for tap in range(0, taps, 2):  # two at a time, so that the sums overlap
                other = min(tap + 1, history)
                dtap = dother = dbias = zero
                for t in range(count):
                    g = vload(dz, (t, j))
                    dtap = fma(g, vload(line, (t + tap, j)), dtap)
                    dother = fma(g, vload(line, (t + other, j)), dother)
                    dbias += g
                vstore(dfilters, (item, tap, j), dtap)
                vstore(dfilters, (item, other, j), dother)
                vstore(dfilters, (item, taps, j), dbias)

        # `line` now takes the gradient of the inputs that it held.
        kept = end - first if final_grad.count else len(line)
        if kept < count + history:
            fetch_tile(final_grad, sequence * history, line[kept : count + history, :size], left)
        for t in range(count + history):
            for j in range(0, size, lanes(line)):
                total = vload(line, (t, j)) if t >= kept else zero
                vstore(line, (t, j), _filtered(total, padded, t + history, -1, filters, j))
        write_tile(dx, first, line[history : history + count, :size], left)
        if dstate.count and first == begin:
            write_tile(dstate, sequence * history, line[:history, :size], left)


def _optional(array: Array | None, x: Array) -> Rows:
    """No rows stand for None."""
    return Rows(x[:0] if array is None else array)


def _is_tuned(x: Array) -> bool:
    return x.dtype in TUNED_DTYPES and len(x) > 0


@replaces(portable.short_conv_forward, when=lambda _, x, *rest: _is_tuned(x))
def short_conv_forward(
    backend: Backend,
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array | None,
    boundaries: HostArray,
    with_silu: bool,
) -> tuple[Array, Array]:
    strips, segments = _filters(weight, bias), _segments(boundaries.astype(np.int64).tobytes())
    y = backend.empty(x.shape, x.dtype)
    final = backend.empty((len(boundaries) - 1, weight.shape[1] - 1, x.shape[1]), x.dtype)
    items = len(strips) * segments.shape[1]
    arguments = Rows(x), _optional(state, x), strips, segments, with_silu
    _forward.run(items, 3 * x.size // items, *arguments, Rows(y), Rows(final))
    return y, final


@replaces(portable.short_conv_backward, when=lambda _, grad, final_grad, x, *rest: _is_tuned(x))
def short_conv_backward(
    backend: Backend,
    grad: Array,
    final_grad: Array | None,
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array | None,
    boundaries: HostArray,
    with_silu: bool,
) -> tuple[Array, Array, Array, Array | None]:
    strips, segments = _filters(weight, bias), _segments(boundaries.astype(np.int64).tobytes())
    dx = backend.empty(x.shape, x.dtype)
    dstate = None if state is None else backend.empty(state.shape, x.dtype)
    items = len(strips) * segments.shape[1]
    partial = backend.zeros((items, *strips.shape[1:]), FLOAT32)
    arguments = Rows(x), _optional(state, x), strips, segments, with_silu
    gradients = Rows(grad), _optional(final_grad, x), Rows(dx), _optional(dstate, x), partial
    _backward.run(items, 6 * x.size // items, *arguments, *gradients)
    table = partial.reshape(segments.shape[1], *strips.shape).sum(axis=0)
    table = table.swapaxes(1, 2).reshape(-1, strips.shape[1])[: len(weight)]
    return dx, table[:, :-1].copy(), table[:, -1].copy(), dstate
