"""One chunk of the gated delta rule, for one head, in tiles that stay in the cache.

The formulas are those of the portable `WYForm`. Queries and keys are stacked, as are the matrices
that go with them, so that each pair of products is one product of twice the height.

A matrix unit rounds the operands of its products to bfloat16. The state, the decays and the
triangular solve stay in float32. So do the products that weigh a chunk's updates against each
other: when keys are alike, their terms nearly cancel.
"""

from typing import NamedTuple

import numpy as np

from ruda_np.backend import Array
from ruda_np.backend.portable.gated_delta import L2NORM_EPS
from ruda_np_cpu.kernels._scan_tiles import (
    decay_gradient,
    fill_decays,
    row_dot,
    row_dots,
    scale_rows,
    tile_dot,
)
from ruda_np_cpu.runtime import (
    fma,
    inline,
    lanes,
    like,
    new_total,
    product,
    routine,
    sqrt,
    vload,
    vstore,
    vsum,
)
from ruda_np_cpu.units import Unit, product_on, product_with_rows


class Chunk(NamedTuple):
    """What backward needs of a chunk of n tokens. Tiles may have more rows than are in use."""

    state: Array  # [K, V], incoming
    qk: Array  # [2n, K]: normalised and scaled queries, then normalised keys
    scores: Array  # [2n, n]: qk·Kᵀ
    mixing: Array  # [2n, n]: the attention, then L
    decays: Array  # [n, n]: the decay mask. For KDA [n + 1, K]: each token's decays, then the total
    decayed: Array  # for KDA [3n, K]: a·Q, a·K and z·K
    errors: Array  # [n, V]: the values, and after `solve` V − a·KS
    updates: Array  # [n, V]
    gates: Array  # rows named below


BETA, LOG_DECAY, CUMULATIVE, QUERY_FACTOR, KEY_FACTOR = range(5)
GATE_ROWS = 5


class Spare(NamedTuple):
    """The unit that multiplies, and room for what is not kept from one chunk to the next."""

    unit: Unit | None
    transposed: Array  # [max(K, V), n]
    reads: Array  # [2n, V]


class GradientTiles(NamedTuple):
    qk: Array  # [2n, K]
    stacked: Array  # [2n, V]: the output's gradient, then minus that of the system's right side
    value: Array  # [n, V]
    gates: Array  # rows BETA and LOG_DECAY, and room for two more
    scores: Array  # [2n, n]
    decays: Array  # [n, n]: of the logarithm of the mask. For KDA [n, K]: of the log decays
    decayed: Array  # [3n, K]; only that of z·K with one decay for a head
    transposed_state: Array  # [V, K]


@routine
def normalise(rows: Array, factors: Array, scale: float, l2norm: bool) -> None:
    """Scale the rows in place, and note the factor of each."""
    count = len(rows)
    if l2norm:
        row_dots(factors, rows, rows)
        for j in range(0, count, lanes(factors)):
            vstore(factors, j, 1 / sqrt(vload(factors, j, count - j) + L2NORM_EPS))
        scale_rows(rows, rows, factors, scale)
    elif scale != 1:
        for i in range(count):
            factors[i] = 1
        scale_rows(rows, rows, factors, scale)


@routine
def normalise_backward(
    grad: Array, rows: Array, factors: Array, scale: float, l2norm: bool
) -> None:
    """In place. `rows` and `factors` are what `normalise` left."""
    if l2norm and scale:
        unscale = like(1 / scale, rows)
        for i in range(len(rows)):
            along = row_dot(grad, rows, i) * unscale
            stretch = like(scale, rows)
            for j in range(0, rows.shape[1], lanes(rows)):
                across = fma(vload(rows, (i, j)), -along, vload(grad, (i, j)) * stretch)
                vstore(grad, (i, j), across * factors[i])
    elif scale != 1:
        scale_rows(grad, grad, factors, scale)


@routine
def fold_key_norms(chunk: Chunk, n: int) -> None:
    """`normalise` for keys that must stay exact in bfloat16: what sets them apart may be small.

    The rule on (k/‖k‖, β, v) is the rule on (k, β/‖k‖², ‖k‖·v).
    """
    keys, values, norms = chunk.qk[n : 2 * n], chunk.errors[:n], chunk.gates[KEY_FACTOR]
    row_dots(norms, keys, keys)
    for i in range(n):
        square = norms[i] + like(L2NORM_EPS, keys)
        chunk.gates[BETA, i] /= square
        norms[i] = sqrt(square)
    scale_rows(values, values, norms, 1.0)


@routine
def fold_key_norms_backward(grads: GradientTiles, chunk: Chunk, n: int) -> None:
    keys, d_keys, norms = chunk.qk[n : 2 * n], grads.qk[n : 2 * n], chunk.gates[KEY_FACTOR]
    for i in range(n):
        square = norms[i] * norms[i]
        grads.gates[BETA, i] /= square
        along = row_dot(d_keys, keys, i) / square
        for j in range(0, keys.shape[1], lanes(keys)):
            vstore(d_keys, (i, j), fma(vload(keys, (i, j)), -along, vload(d_keys, (i, j))))
    scale_rows(grads.value[:n], grads.value[:n], norms, 1.0)


@inline
def _substitute(x: Array, matrix: Array, i: int, first: int, last: int) -> None:
    """x[i] −= Σ matrix[i, j]·x[j] over j in range(first, last)."""
    step, column = lanes(x), 0
    while column + 2 * step <= x.shape[1]:
        left, right = vload(x, (i, column)), vload(x, (i, column + step))
        for j in range(first, last):
            left = fma(vload(x, (j, column)), -matrix[i, j], left)
            right = fma(vload(x, (j, column + step)), -matrix[i, j], right)
        vstore(x, (i, column), left)
        vstore(x, (i, column + step), right)
        column += 2 * step
    if column < x.shape[1]:
        left = vload(x, (i, column))
        for j in range(first, last):
            left = fma(vload(x, (j, column)), -matrix[i, j], left)
        vstore(x, (i, column), left)


@routine
def substitute_forward(x: Array, lower: Array) -> None:
    """x = (I + L)⁻¹x, where L is the strictly lower part of `lower`."""
    for i in range(1, len(x)):
        _substitute(x, lower, i, 0, i)


@routine
def substitute_backward(x: Array, lower: Array) -> None:
    """x = (I + L)⁻ᵀx."""
    upper = lower.T
    for i in range(len(x) - 2, -1, -1):
        _substitute(x, upper, i, i + 1, len(x))


@routine
def solve(chunk: Chunk, spare: Spare, n: int, reads_queries: bool) -> None:
    """Find the updates. If asked, it leaves QS in `spare.reads`."""
    qk, scores, mixing, mask = chunk.qk[: 2 * n], chunk.scores, chunk.mixing, chunk.decays
    errors, updates, reads = chunk.errors, chunk.updates, spare.reads
    beta, cumulative, step = chunk.gates[BETA], chunk.gates[CUMULATIVE], lanes(qk)
    fill_decays(mask[:n], cumulative, chunk.gates[LOG_DECAY])
    product_with_rows(spare.unit, scores[: 2 * n, :n], qk, qk[n:], spare.transposed)
    first = 0 if reads_queries else n
    product_on(spare.unit, reads[first : 2 * n], qk[first:], chunk.state, 1.0, 0.0)
    for i in range(n):
        for j in range(0, n, step):
            decay = vload(mask, (i, j), i + 1 - j)
            vstore(mixing, (i, j), vload(scores, (i, j), i + 1 - j) * decay)
            vstore(mixing, (n + i, j), vload(scores, (n + i, j), i - j) * decay * beta[i])
        for j in range(0, errors.shape[1], step):
            error = fma(vload(reads, (n + i, j)), -cumulative[i], vload(errors, (i, j)))
            vstore(errors, (i, j), error)
            vstore(updates, (i, j), error * beta[i])
    substitute_forward(updates[:n], mixing[n:])


@routine
def read_out(chunk: Chunk, spare: Spare, n: int) -> None:
    """Turn QS, the first n rows of `spare.reads`, into the output."""
    output = spare.reads[:n]
    scale_rows(output, output, chunk.gates[CUMULATIVE], 1.0)
    product(output, chunk.mixing[:n, :n], chunk.updates, 1.0, 1.0)


@routine
def advance(state: Array, chunk: Chunk, spare: Spare, n: int) -> None:
    """Carry a copy of the incoming state, or that state itself, past the chunk."""
    decayed = spare.reads[n : 2 * n]
    scale_rows(decayed, chunk.updates[:n], chunk.decays[n - 1], 1.0)
    keys, total = chunk.qk[n : 2 * n], np.float64(chunk.gates[CUMULATIVE, n - 1])
    product_on(spare.unit, state, keys.T, decayed, 1.0, total)


@routine
def chunk_backward(
    d_state: Array, grads: GradientTiles, chunk: Chunk, spare: Spare, n: int
) -> None:
    """From the output's gradient in `grads.stacked[:n]`. `d_state` moves to the chunk's start."""
    qk, d_qk, stacked = chunk.qk[: 2 * n], grads.qk[: 2 * n], grads.stacked[: 2 * n]
    keys, d_keys, d_output, minus_e = qk[n:], d_qk[n:], stacked[:n], stacked[n:]
    beta, cumulative, remaining = chunk.gates[BETA], chunk.gates[CUMULATIVE], chunk.decays[n - 1]
    d_beta, d_cumulative, d_remaining = grads.gates[BETA], grads.gates[2], grads.gates[3]
    updates, step = chunk.updates[:n], lanes(qk)

    # Back through the triangular system.
    product_on(spare.unit, minus_e, keys, d_state, 1.0, 0.0)
    scale_rows(minus_e, minus_e, remaining, -1.0)
    product(minus_e, chunk.mixing[:n, :n].T, d_output, -1.0, 1.0)
    substitute_backward(minus_e, chunk.mixing[n:])
    scale_rows(grads.value, minus_e, beta, -1.0)
    row_dots(d_beta, minus_e, chunk.errors)

    # The gradients of the two matrices of scores.
    d_scores = grads.scores[: 2 * n]
    product_with_rows(None, d_scores[:, :n], stacked, updates, spare.transposed)
    for i in range(n):
        through_beta = new_total(qk)
        for j in range(0, n, step):
            decay = vload(chunk.decays, (i, j), i + 1 - j)
            upper = vload(d_scores, (i, j), i + 1 - j) * decay
            lower = vload(d_scores, (n + i, j), i - j) * decay
            overlap = lower * vload(chunk.scores, (n + i, j), i - j)
            through_beta += overlap
            vstore(d_scores, (i, j), upper)
            vstore(d_scores, (n + i, j), lower * beta[i])
            vstore(
                grads.decays, (i, j), upper * vload(chunk.scores, (i, j), i - j) + overlap * beta[i]
            )
        d_beta[i] = vsum(through_beta) - d_beta[i]

    # Reading the incoming state, and writing the outgoing one.
    d_reads, writing = spare.reads[: 2 * n], grads.decayed[:n]
    scale_rows(d_reads[:n], d_output, cumulative, 1.0)
    scale_rows(d_reads[n:], grads.value[:n], cumulative, -1.0)
    product_with_rows(spare.unit, d_qk, d_reads, chunk.state, grads.transposed_state)
    product_with_rows(spare.unit, writing, updates, d_state, grads.transposed_state)
    for i in range(n):
        d_cumulative[i] = row_dot(d_qk, qk, i) + row_dot(d_keys, keys, i)
        d_remaining[i] = row_dot(writing, keys, i) * remaining[i]
        for j in range(0, qk.shape[1], step):
            vstore(d_keys, (i, j), fma(vload(writing, (i, j)), remaining[i], vload(d_keys, (i, j))))
    total = cumulative[n - 1]
    decay_gradient(
        grads.gates[LOG_DECAY],
        grads.decays[:n],
        d_cumulative,
        d_remaining,
        total * tile_dot(d_state, chunk.state),
    )

    product_on(spare.unit, d_qk, d_scores[:, :n], keys, 1.0, 1.0)
    product_on(spare.unit, d_keys, d_scores[:, :n].T, qk, 1.0, 1.0)
    product_on(spare.unit, d_state, qk.T, d_reads, 1.0, np.float64(total))
