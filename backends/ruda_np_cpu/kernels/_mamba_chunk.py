"""One chunk of a Mamba-3 scan, for one head, in tiles that stay in the cache.

The formulas are those of the portable `_Chunk`. A chunk of n tokens has m = n·R rows, and the state
is kept transposed, [N, P].
"""

from typing import Any, NamedTuple

from ruda_np.backend import Array
from ruda_np_cpu.kernels._fetching import Wanted, fetching_product
from ruda_np_cpu.kernels._scan_tiles import (
    decay_gradient,
    fill_decays,
    row_dot,
    scale_rows,
    tile_dot,
)
from ruda_np_cpu.runtime import (
    add_product,
    fma,
    inline,
    lane_numbers,
    lanes,
    like,
    new_total,
    product,
    routine,
    select,
    sigmoid,
    splat,
    sqrt,
    transpose,
    vload,
    vstore,
    vsum,
)
from ruda_np_cpu.runtime.tiles import WIDE_HEIGHT

ADT, DT, GAMMA, KEY_SCALE = range(4)
"""The gates, for each token."""

MIMO_X, MIMO_Z, MIMO_O, NORM_WEIGHT, SKIP = range(5)
"""A head's scales, [5, R, P]. Those that it lacks are ones."""

# Numbers for each row of a chunk.
_LOG_DECAY, _CUMULATIVE, _KEY_SCALE, _KEPT, _REMAINING = range(5)
ROW_FACTORS = 5

# Products with a triangular matrix go by bands of this many rows, and skip the zeros beside each.
_BAND = 2 * WIDE_HEIGHT


class Chunk(NamedTuple):
    """What carries the state past a chunk. Backward makes it again."""

    state: Array  # [N, P], incoming
    k: Array  # [m, N]
    x: Array  # [n, P]
    v: Array  # [m, P]
    rate: Array  # [n, A]
    cos: Array
    sin: Array
    mask: Array  # [m, m]
    gates: Array  # [4, n]
    factors: Array  # [ROW_FACTORS, m]


class Reads(NamedTuple):
    """What the queries find. Forward saves it, since it takes a sixth of all the products."""

    o: Array  # [m, P], normalised if the head has a norm
    inverse_rms: Array  # [m]
    scores: Array  # [m, m]


class Spare(NamedTuple):
    """Room for what is not kept from one chunk to the next."""

    q: Array  # [m, N]
    z: Array  # [n, P]
    transposed: Array  # [max(N, P), m]; products read its padding, and ignore what that gives
    mixing: Array  # [m, m]; vectors wholly past a row's token stay zero
    values: Array  # [m, P]


class GradientTiles(NamedTuple):
    q: Array
    k: Array
    x: Array  # the gradient of y, and then of x
    z: Array
    v: Array
    o: Array
    rate: Array
    theta: Array  # [A]
    scores: Array
    log_weights: Array
    gates: Array
    factors: Array
    transposed: Array  # [N, m]


class Gate(NamedTuple):
    """How a head's reads become its output."""

    width: int
    gated: bool
    normed: bool
    eps: float


@inline
def _first_columns(tile: Array, count: int) -> Array:
    """Rounded up to whole vectors, since a masked store is slow on some processors."""
    return tile[:, : count + -count % lanes(tile)]


@routine
def _causal_scores(scores: Array, a: Array, b: Array, rank: int) -> None:
    """scores = a@b, but undefined where the column's token is later than the row's."""
    width = 2 * lanes(scores)
    for j in range(0, len(a), width):
        top, right = j - j % rank, min(j + width, b.shape[1])
        product(scores[top : len(a), j:right], a[top:], b[:, j:right], 1.0, 0.0)


@routine
def _add_from_earlier(out: Array, causal: Array, rows: Array, rank: int) -> None:
    """out += causal@rows, where `causal` is zero if the column's token is later than the row's."""
    for i in range(0, len(out), _BAND):
        stop = min(i + _BAND, len(out))
        reach = stop + -stop % rank
        product(out[i:stop], causal[i:stop, :reach], rows, 1.0, 1.0)


@routine
def _add_from_later(out: Array, causal: Array, rows: Array, rank: int) -> None:
    """out += causalᵀ@rows."""
    for i in range(0, len(out), _BAND):
        top, stop = i - i % rank, min(i + _BAND, len(out))
        product(out[i:stop], causal[top : len(out), i:stop].T, rows[top:], 1.0, 1.0)


@inline
def _add_to_diagonal(square: Array, term: float) -> None:
    for i in range(len(square)):
        square[i, i] += term


@routine
def prepare(chunk: Chunk, scales: Array, n: int) -> None:
    """From x and the gates to v and the decays."""
    rank, step = scales.shape[1], lanes(scales)
    m, factors, v = n * rank, chunk.factors, chunk.v
    for t in range(n):
        for r in range(rank):
            i = t * rank + r
            factors[_LOG_DECAY, i] = 0 if r else chunk.gates[ADT, t]
            factors[_KEY_SCALE, i] = chunk.gates[KEY_SCALE, t]
            for j in range(0, v.shape[1], step):
                vstore(v, (i, j), vload(chunk.x, (t, j)) * vload(scales, (MIMO_X, r, j)))
    fill_decays(chunk.mask[:m], factors[_CUMULATIVE], factors[_LOG_DECAY])
    for j in range(0, m, step):
        key_scale = vload(factors, (_KEY_SCALE, j), m - j)
        vstore(factors, (_KEPT, j), vload(chunk.mask, (m - 1, j), m - j) * key_scale)


@inline
def _weights(chunk: Chunk, t: int, rank: int, j: int) -> Any:
    """How much token t sees of a vector of rows from j on."""
    first, columns = t * rank, lane_numbers(chunk.v) + j
    earlier = vload(chunk.mask, (first, j)) * vload(chunk.factors, (_KEY_SCALE, j), first - j)
    gamma = select(columns < first + rank, chunk.gates[GAMMA, t], like(0, chunk.v))
    return select(columns < first, earlier, gamma)


@routine
def attend(reads: Reads, chunk: Chunk, spare: Spare, scales: Array, n: int) -> None:
    """o = a·QS + (QKᵀ ⊙ weights + d·I)·V."""
    rank, step = scales.shape[1], lanes(scales)
    m, o = n * rank, reads.o
    q, keys_transposed = spare.q[:m], _first_columns(spare.transposed[: spare.q.shape[1]], m)
    transpose(keys_transposed[:, :m], chunk.k[:m])
    _causal_scores(reads.scores, q, keys_transposed, rank)
    for j in range(0, m, step):
        for t in range(j // rank, n):
            weights, last = _weights(chunk, t, rank, j), (t + 1) * rank
            for i in range(t * rank, last):
                vstore(spare.mixing, (i, j), vload(reads.scores, (i, j), last - j) * weights)
    _add_to_diagonal(spare.mixing[:m], scales[SKIP, 0, 0])
    product(o, q, chunk.state, 1.0, 0.0)
    scale_rows(o, o, chunk.factors[_CUMULATIVE], 1.0)
    _add_from_earlier(o, spare.mixing, chunk.v, rank)


@routine
def normalise(reads: Reads, gate: Gate) -> None:
    if gate.normed:
        o, factors, _ = reads
        for i in range(len(o)):
            factors[i] = 1 / sqrt(row_dot(o, o, i) / gate.width + gate.eps)
        scale_rows(o, o, factors, 1.0)


@routine
def advance(state: Array, chunk: Chunk, spare: Spare, m: int, wanted: Wanted) -> None:
    """Carry a copy of the incoming state, or that state itself, past the chunk."""
    scale_rows(spare.values, chunk.v[:m], chunk.factors[_KEPT], 1.0)
    fetching_product(state, chunk.k[:m].T, spare.values, chunk.factors[_CUMULATIVE, m - 1], wanted)


@inline
def _add(array: Array, index: tuple[int, ...], term: Array) -> None:
    vstore(array, index, vload(array, index) + term)


@inline
def _gather(array: Array, index: tuple[int, ...], term: Array, r: int) -> None:
    """Term r of a sum over the rank. The first needs no zeros under it."""
    vstore(array, index, vload(array, index) + term if r else term)


@routine
def read_out(y: Array, o: Array, z: Array, scales: Array, gate: Gate) -> None:
    rank = scales.shape[1]
    for r in range(rank):
        for j in range(0, y.shape[1], lanes(y)):
            scale = vload(scales, (MIMO_O, r, j)) * vload(scales, (NORM_WEIGHT, r, j))
            z_scale = vload(scales, (MIMO_Z, r, j))
            for t in range(len(y)):
                term = vload(o, (t * rank + r, j)) * scale
                if gate.gated:
                    u = vload(z, (t, j)) * z_scale
                    term *= u * sigmoid(u)
                _gather(y, (t, j), term, r)


@routine
def read_out_backward(
    grads: GradientTiles,
    d_scales: Array,
    reads: Reads,
    spare: Spare,
    scales: Array,
    n: int,
    gate: Gate,
) -> None:
    """From the gradient of y to those of z and o."""
    rank, step, width = scales.shape[1], lanes(scales), scales.shape[2]
    for r in range(rank):
        for j in range(0, width, step):
            out_scale, weight = vload(scales, (MIMO_O, r, j)), vload(scales, (NORM_WEIGHT, r, j))
            scale, z_scale = out_scale * weight, vload(scales, (MIMO_Z, r, j))
            d_scale = d_z_scale = splat(like(0, scales))
            for t in range(n):
                dy, o = vload(grads.x, (t, j)), vload(reads.o, (t * rank + r, j))
                if gate.gated:
                    z = vload(spare.z, (t, j))
                    u = z * z_scale
                    opening = sigmoid(u)
                    du = dy * o * scale * opening * fma(u, 1 - opening, 1)
                    _gather(grads.z, (t, j), du * z_scale, r)
                    d_z_scale = fma(du, z, d_z_scale)
                    dy *= u * opening
                d_scale = fma(dy, o, d_scale)
                vstore(grads.o, (t * rank + r, j), dy * scale)
            _add(d_scales, (MIMO_Z, r, j), d_z_scale)
            _add(d_scales, (MIMO_O, r, j), d_scale * weight)
            _add(d_scales, (NORM_WEIGHT, r, j), d_scale * out_scale)
    if gate.normed:
        for i in range(n * rank):
            along = row_dot(grads.o, reads.o, i) / gate.width
            for j in range(0, width, step):
                across = fma(vload(reads.o, (i, j)), -along, vload(grads.o, (i, j)))
                vstore(grads.o, (i, j), across * reads.inverse_rms[i])


@routine
def _weights_backward(
    grads: GradientTiles, chunk: Chunk, reads: Reads, spare: Spare, n: int, rank: int
) -> None:
    """`grads.scores` holds the gradient of the mixing, and `grads.factors[_KEPT]` that of `kept`.

    Leaves the gradient of the scores there, the mixing in `spare.mixing`, and the gradient of the
    logarithm of the weights in `grads.log_weights`.
    """
    m, step, zero = n * rank, lanes(chunk.v), like(0, chunk.v)
    d_factors = grads.factors
    for t in range(n):
        d_gamma = zero
        for i in range(t * rank, (t + 1) * rank):
            for j in range(t * rank, (t + 1) * rank):
                d_gamma = fma(grads.scores[i, j], reads.scores[i, j], d_gamma)
        grads.gates[GAMMA, t] = d_gamma
    for j in range(0, m, step):
        columns, d_kept = lane_numbers(chunk.v) + j, vload(d_factors, (_KEPT, j), m - j)
        d_key_scale = d_kept * vload(chunk.mask, (m - 1, j), m - j)
        vstore(d_factors, (_REMAINING, j), d_kept * vload(chunk.factors, (_KEPT, j)))
        for i in range(j - j % rank):
            vstore(grads.scores, (i, j), splat(zero))
        for t in range(j // rank, n):
            first, last = t * rank, (t + 1) * rank
            weights, d_weights = _weights(chunk, t, rank, j), splat(zero)
            for i in range(first, last):
                scores = vload(reads.scores, (i, j), last - j)
                d_mixing = vload(grads.scores, (i, j), last - j)
                d_weights = fma(d_mixing, scores, d_weights)
                vstore(spare.mixing, (i, j), scores * weights)
                vstore(grads.scores, (i, j), d_mixing * weights)
                vstore(grads.log_weights, (i, j), d_mixing * scores * weights)
            decays = vload(chunk.mask, (first, j), first - j)
            d_key_scale += select(columns < first, d_weights * decays, zero)
        vstore(d_factors, (_KEY_SCALE, j), d_key_scale)


@routine
def attend_backward(
    d_state: Array,
    grads: GradientTiles,
    d_scales: Array,
    chunk: Chunk,
    reads: Reads,
    spare: Spare,
    scales: Array,
    n: int,
    wanted: Wanted,
) -> None:
    """From the gradient of o to those of q, k, x and the gates.

    The three products with a state share the fetching of `wanted`.
    """
    rank, step = scales.shape[1], lanes(scales)
    m, factors, d_factors = n * rank, chunk.factors, grads.factors
    q, k, v, do = spare.q[:m], chunk.k[:m], chunk.v[:m], grads.o[:m]
    dq, dk, dv, values = grads.q[:m], grads.k[:m], grads.v[:m], spare.values[:m]
    total = factors[_CUMULATIVE, m - 1]

    # Writing the outgoing state, and reading the incoming one. The gradients of k and q come out
    # transposed, which costs less to undo than transposing the states would.
    values_transposed = _first_columns(spare.transposed[: v.shape[1]], m)
    keys_transposed = _first_columns(grads.transposed, m)
    transpose(values_transposed[:, :m], v)
    _causal_scores(grads.scores, do, values_transposed, rank)
    for j in range(0, m, step):
        all_kept = vload(factors, (_KEPT, j))
        for i in range(len(values_transposed)):
            vstore(spare.transposed, (i, j), vload(spare.transposed, (i, j)) * all_kept)
    fetching_product(keys_transposed, d_state, values_transposed, 0.0, wanted[:2])
    transpose(dk, keys_transposed[:, :m])
    product(dv, k, d_state, 1.0, 0.0)
    scale_rows(values, do, factors[_CUMULATIVE], 1.0)
    transpose(values_transposed[:, :m], values)
    fetching_product(keys_transposed, chunk.state, values_transposed, 0.0, wanted[2:4])
    transpose(dq, keys_transposed[:, :m])
    d_log_total = total * tile_dot(d_state, chunk.state)
    fetching_product(d_state, q.T, values, total, wanted[4:])
    for i in range(m):
        d_factors[_CUMULATIVE, i] = row_dot(dq, q, i)
        kept, d_kept = factors[_KEPT, i], new_total(v)
        for j in range(0, v.shape[1], step):
            term = vload(dv, (i, j))
            d_kept = add_product(d_kept, term, vload(v, (i, j)))
            vstore(dv, (i, j), term * kept)
        d_factors[_KEPT, i] = vsum(d_kept)

    # Attention within the chunk.
    d_skip = like(0, v)
    for i in range(m):
        d_skip += grads.scores[i, i]
    d_scales[SKIP, 0, 0] += d_skip
    _weights_backward(grads, chunk, reads, spare, n, rank)
    _add_to_diagonal(spare.mixing[:m], scales[SKIP, 0, 0])
    _add_from_earlier(dq, grads.scores, k, rank)
    _add_from_later(dk, grads.scores, q, rank)
    _add_from_later(dv, spare.mixing, do, rank)
    decay_gradient(
        d_factors[_LOG_DECAY],
        grads.log_weights[:m],
        d_factors[_CUMULATIVE],
        d_factors[_REMAINING],
        d_log_total,
    )

    for t in range(n):
        grads.gates[ADT, t], grads.gates[KEY_SCALE, t] = d_factors[_LOG_DECAY, t * rank], 0
        for r in range(rank):
            grads.gates[KEY_SCALE, t] += d_factors[_KEY_SCALE, t * rank + r]
    for r in range(rank):
        for j in range(0, v.shape[1], step):
            scale, d_scale = vload(scales, (MIMO_X, r, j)), splat(like(0, v))
            for t in range(n):
                term = vload(dv, (t * rank + r, j))
                d_scale = fma(term, vload(chunk.x, (t, j)), d_scale)
                _gather(grads.x, (t, j), term * scale, r)
            _add(d_scales, (MIMO_X, r, j), d_scale)
