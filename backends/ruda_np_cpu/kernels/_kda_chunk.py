"""`_delta_chunk` with a decay for each channel of the keys: KDA (Kimi Team, arXiv 2510.26692).

As in the portable `ChannelDecay`, the decay from token j to token i is split at an edge between
them, so that the scores across that edge are plain products. The edge before token e serves the s
tokens on each side of it, where s is the largest power of two that divides e. The state is read
across the edge before the chunk, and written across the one after it.

All decays are running products, so no gate is too steep, and none takes a slower path.

Decayed keys are not exact in bfloat16, and what sets them apart may be small. So on a matrix unit
the scores and the reads of the state's gradient stay in float32, and keys that write to a state or
to its gradient go in twice: rounded, and as their rounding errors.
"""

import numpy as np

from ruda_np.backend import Array
from ruda_np_cpu.kernels._delta_chunk import (
    BETA,
    Chunk,
    GradientTiles,
    Spare,
    substitute_backward,
    substitute_forward,
)
from ruda_np_cpu.kernels._scan_tiles import copy_tile, decay_further, row_dot, row_dots, scale_rows
from ruda_np_cpu.runtime import (
    add_product,
    exp,
    fma,
    inline,
    lanes,
    like,
    new_total,
    product,
    routine,
    splat,
    transpose,
    vload,
    vstore,
    vsum,
)
from ruda_np_cpu.runtime.memory import on_stack
from ruda_np_cpu.runtime.processor import VECTOR_BYTES
from ruda_np_cpu.units import Unit, product_on, product_with_rows

_MIN_PRODUCT = 8  # smaller blocks of scores would not fill the register tiles of `product`
_new_vector = on_stack(VECTOR_BYTES // 4)


@inline
def _decay_later(decayed: Array, qk: Array, decays: Array, n: int, edge: int, stop: int) -> None:
    """Decay the queries and keys from the edge on, each up to its own token."""
    for c in range(0, qk.shape[1], lanes(qk)):
        factor = splat(like(1, qk))
        for i in range(edge, stop):
            factor = decay_further(factor, vload(decays, (i, c)))
            vstore(decayed, (i, c), vload(qk, (i, c)) * factor)
            vstore(decayed, (n + i, c), vload(qk, (n + i, c)) * factor)


@inline
def _decay_earlier(decayed: Array, qk: Array, decays: Array, n: int, start: int, edge: int) -> None:
    """Decay the keys before the edge, each from its own token up to the edge."""
    for c in range(0, qk.shape[1], lanes(qk)):
        factor = splat(like(1, qk))
        for j in range(edge - 1, start - 1, -1):
            vstore(decayed, (2 * n + j, c), vload(qk, (n + j, c)) * factor)
            factor = decay_further(factor, vload(decays, (j, c)))


@inline
def _decay_later_backward(grads: GradientTiles, chunk: Chunk, n: int, edge: int, stop: int) -> None:
    qk, d_qk, d_decayed, dg = chunk.qk, grads.qk, grads.decayed, grads.decays
    for c in range(0, qk.shape[1], lanes(qk)):
        factor, spanning = splat(like(1, qk)), splat(like(0, qk))
        for i in range(edge, stop):
            factor = decay_further(factor, vload(chunk.decays, (i, c)))
            vstore(d_qk, (i, c), fma(vload(d_decayed, (i, c)), factor, vload(d_qk, (i, c))))
            dk = fma(vload(d_decayed, (n + i, c)), factor, vload(d_qk, (n + i, c)))
            vstore(d_qk, (n + i, c), dk)
        for i in range(stop - 1, edge - 1, -1):
            through_query = vload(d_decayed, (i, c)) * vload(chunk.decayed, (i, c))
            spanning += fma(
                vload(d_decayed, (n + i, c)), vload(chunk.decayed, (n + i, c)), through_query
            )
            vstore(dg, (i, c), vload(dg, (i, c)) + spanning)


@inline
def _decay_earlier_backward(
    grads: GradientTiles, chunk: Chunk, n: int, start: int, edge: int
) -> None:
    qk, d_qk, d_decayed, dg = chunk.qk, grads.qk, grads.decayed, grads.decays
    for c in range(0, qk.shape[1], lanes(qk)):
        factor, spanning = splat(like(1, qk)), splat(like(0, qk))
        for j in range(edge - 1, start - 1, -1):
            dk = fma(vload(d_decayed, (2 * n + j, c)), factor, vload(d_qk, (n + j, c)))
            vstore(d_qk, (n + j, c), dk)
            factor = decay_further(factor, vload(chunk.decays, (j, c)))
        for j in range(start, edge - 1):
            key = 2 * n + j, c
            spanning = fma(vload(d_decayed, key), vload(chunk.decayed, key), spanning)
            vstore(dg, (j + 1, c), vload(dg, (j + 1, c)) + spanning)


@inline
def _around(edge: int, n: int) -> tuple[int, int]:
    """The start and stop of the tokens that an edge serves."""
    size = edge & -edge
    return edge - size, min(edge + size, n)


@routine
def _find_scores(chunk: Chunk, room: Array, n: int) -> None:
    """Those of the queries up to the diagonal, and those of the keys below it."""
    qk, decayed, scores, step = chunk.qk, chunk.decayed, chunk.scores, lanes(chunk.qk)
    for i in range(n):
        scores[i, i] = row_dot(qk, qk[n:], i)
    for edge in range(1, n):
        start, stop = _around(edge, n)
        _decay_later(decayed, qk, chunk.decays, n, edge, stop)
        _decay_earlier(decayed, qk, chunk.decays, n, start, edge)
        if edge - start >= _MIN_PRODUCT:
            keys = room[: qk.shape[1], : edge - start]
            transpose(keys, decayed[2 * n + start : 2 * n + edge])
            for top in range(0, 2 * n, n):
                rows = slice(top + edge, top + stop)
                product(scores[rows, start:edge], decayed[rows], keys, 1.0, 0.0)
            continue
        for i in range(edge, stop):
            for j in range(start, edge):
                of_query = of_key = new_total(qk)
                for c in range(0, qk.shape[1], step):
                    key = vload(decayed, (2 * n + j, c))
                    of_query = add_product(of_query, vload(decayed, (i, c)), key)
                    of_key = add_product(of_key, vload(decayed, (n + i, c)), key)
                scores[i, j], scores[n + i, j] = vsum(of_query), vsum(of_key)


@inline
def _small_block_backward(
    d_decayed: Array, decayed: Array, d_scores: Array, n: int, start: int, edge: int, stop: int
) -> None:
    for c in range(0, decayed.shape[1], lanes(decayed)):
        for i in range(edge, stop):
            dq = dk = splat(like(0, decayed))
            for j in range(start, edge):
                key = vload(decayed, (2 * n + j, c))
                dq, dk = fma(key, d_scores[i, j], dq), fma(key, d_scores[n + i, j], dk)
            vstore(d_decayed, (i, c), dq)
            vstore(d_decayed, (n + i, c), dk)
        for j in range(start, edge):
            dk = splat(like(0, decayed))
            for i in range(edge, stop):
                through_query = vload(decayed, (i, c)) * d_scores[i, j]
                dk += fma(vload(decayed, (n + i, c)), d_scores[n + i, j], through_query)
            vstore(d_decayed, (2 * n + j, c), dk)


@routine
def _scores_backward(grads: GradientTiles, chunk: Chunk, n: int) -> None:
    """Add what the scores below the diagonal give. `chunk.decayed` is overwritten."""
    decayed, d_decayed, d_scores = chunk.decayed, grads.decayed, grads.scores
    for edge in range(1, n):
        start, stop = _around(edge, n)
        _decay_later(decayed, chunk.qk, chunk.decays, n, edge, stop)
        _decay_earlier(decayed, chunk.qk, chunk.decays, n, start, edge)
        if edge - start >= _MIN_PRODUCT:
            keys = slice(2 * n + start, 2 * n + edge)
            for top in range(0, 2 * n, n):
                rows = slice(top + edge, top + stop)
                block = d_scores[rows, start:edge]
                product(d_decayed[rows], block, decayed[keys], 1.0, 0.0)
                product(d_decayed[keys], block.T, decayed[rows], 1.0, 1.0 if top else 0.0)
        else:
            _small_block_backward(d_decayed, decayed, d_scores, n, start, edge, stop)
        _decay_later_backward(grads, chunk, n, edge, stop)
        _decay_earlier_backward(grads, chunk, n, start, edge)


@routine
def _find_decays(decays: Array, n: int) -> None:
    """From log decays to decays, and their product in row n."""
    step = lanes(decays)
    for i in range(n):
        for c in range(0, decays.shape[1], step):
            vstore(decays, (i, c), exp(vload(decays, (i, c))))
    for c in range(0, decays.shape[1], step):
        total = splat(like(1, decays))
        for i in range(n):
            total = decay_further(total, vload(decays, (i, c)))
        vstore(decays, (n, c), total)


@routine
def _with_rounding_errors(unit: Unit | None, keys: Array, n: int) -> int:
    """How many rows of `keys` to multiply. The last n are room, which only a unit uses.

    For a unit they get what rounding to bfloat16 takes from the n rows before them.
    """
    if unit is not None:
        rounded = _new_vector(np.uint16)
        for i in range(len(keys) - n, len(keys)):
            for c in range(0, keys.shape[1], lanes(keys)):
                vstore(rounded, 0, vload(keys, (i - n, c)))
                vstore(keys, (i, c), vload(keys, (i - n, c)) - vload(rounded, 0))
    return len(keys) - n if unit is None else len(keys)


@routine
def _update_state(unit: Unit | None, state: Array, keys: Array, values: Array, n: int) -> None:
    """state += keysᵀ·values. The last n rows of each are room."""
    rows, given = _with_rounding_errors(unit, keys, n), len(keys) - n
    copy_tile(values[given:], values[given - n : rows - n])
    product_on(unit, state, keys[:rows].T, values[:rows], 1.0, 1.0)


@routine
def solve(chunk: Chunk, spare: Spare, n: int, reads_queries: bool) -> None:
    """Find the updates. If asked, it leaves (a·Q)S in `spare.reads`."""
    scores, mixing, decayed, reads = chunk.scores, chunk.mixing, chunk.decayed, spare.reads
    beta, step = chunk.gates[BETA], lanes(scores)
    _find_decays(chunk.decays, n)
    _find_scores(chunk, spare.transposed, n)
    _decay_later(decayed, chunk.qk, chunk.decays, n, 0, n)
    _decay_earlier(decayed, chunk.qk, chunk.decays, n, 0, n)
    rows = slice(0 if reads_queries else n, 2 * n)
    product_on(spare.unit, reads[rows], decayed[rows], chunk.state, 1.0, 0.0)
    for i in range(n):
        for j in range(0, n, step):
            vstore(mixing, (i, j), vload(scores, (i, j), i + 1 - j))
            vstore(mixing, (n + i, j), vload(scores, (n + i, j), i - j) * beta[i])
        for j in range(0, reads.shape[1], step):
            error = vload(chunk.errors, (i, j)) - vload(reads, (n + i, j))
            vstore(chunk.errors, (i, j), error)
            vstore(chunk.updates, (i, j), error * beta[i])
    substitute_forward(chunk.updates[:n], mixing[n:])


@routine
def read_out(chunk: Chunk, spare: Spare, n: int) -> None:
    """Turn the first n rows of `spare.reads` into the output."""
    product(spare.reads[:n], chunk.mixing[:n, :n], chunk.updates, 1.0, 1.0)


@routine
def advance(state: Array, chunk: Chunk, spare: Spare, n: int) -> None:
    """Write the outgoing state, which may take the incoming one's place."""
    scale_rows(state, chunk.state, chunk.decays[n], 1.0)
    _update_state(spare.unit, state, chunk.decayed[2 * n : 4 * n], chunk.updates, n)


@routine
def chunk_backward(
    d_state: Array, grads: GradientTiles, chunk: Chunk, spare: Spare, n: int
) -> None:
    """From the output's gradient in `grads.stacked[:n]`. `d_state` moves to the chunk's start."""
    qk, d_qk, stacked, d_scores = chunk.qk, grads.qk, grads.stacked[: 2 * n], grads.scores[: 2 * n]
    d_output, minus_e, updates, step = stacked[:n], stacked[n:], chunk.updates[:n], lanes(qk)
    beta, d_beta, total, dg = chunk.gates[BETA], grads.gates[BETA], chunk.decays[n], grads.decays
    reading, writing = slice(0, 2 * n), slice(2 * n, 3 * n)

    # Back through the triangular system.
    product(minus_e, chunk.decayed[writing], d_state, -1.0, 0.0)
    product(minus_e, chunk.mixing[:n, :n].T, d_output, -1.0, 1.0)
    substitute_backward(minus_e, chunk.mixing[n:])
    scale_rows(grads.value, minus_e, beta, -1.0)
    row_dots(d_beta, minus_e, chunk.errors)
    product_with_rows(None, d_scores[:, :n], stacked, updates, spare.transposed)
    for i in range(n):
        through_beta = new_total(qk)
        for j in range(0, i, step):
            lower = vload(d_scores, (n + i, j), i - j)
            through_beta = add_product(through_beta, lower, vload(chunk.scores, (n + i, j), i - j))
            vstore(d_scores, (n + i, j), lower * beta[i])
        d_beta[i] = vsum(through_beta) - d_beta[i]

    # Reading the incoming state, and writing the outgoing one.
    scale_rows(minus_e, minus_e, beta, 1.0)
    room = grads.transposed_state
    product_with_rows(spare.unit, grads.decayed[reading], stacked, chunk.state, room)
    product_with_rows(spare.unit, grads.decayed[writing], updates, d_state, room)
    for c in range(len(d_state)):
        dg[0, c] = total[c] * row_dot(d_state, chunk.state, c)

    # The total decay spans every token, and the scores on the diagonal span none.
    for i in range(n):
        for c in range(0, qk.shape[1], step):
            vstore(dg, (i, c), vload(dg, (0, c)))
            vstore(d_qk, (i, c), vload(qk, (n + i, c)) * d_scores[i, i])
            vstore(d_qk, (n + i, c), vload(qk, (i, c)) * d_scores[i, i])
    _decay_later_backward(grads, chunk, n, 0, n)
    _decay_earlier_backward(grads, chunk, n, 0, n)
    scale_rows(d_state, d_state, total, 1.0)
    _update_state(spare.unit, d_state, chunk.decayed[: 3 * n], grads.stacked, n)
    _scores_backward(grads, chunk, n)
