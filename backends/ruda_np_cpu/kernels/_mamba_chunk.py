"""One chunk of a Mamba-3 scan, for one head, in tiles that stay in the cache.

The formulas are those of the portable `_Chunk`. A chunk of n tokens has m = n·R rows, and the state
is kept transposed, [N, P].
"""

from typing import NamedTuple

from ruda_np.backend import Array
from ruda_np_cpu.kernels._scan_tiles import (
    clear,
    decay_gradient,
    fill_decays,
    row_dot,
    scale_rows,
    tile_dot,
)
from ruda_np_cpu.runtime import (
    inline,
    lane_numbers,
    lanes,
    like,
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

ADT, DT, OWN, LASTING = range(4)
"""The gates, for each token."""

MIMO_X, MIMO_Z, MIMO_O, NORM_WEIGHT, SKIP = range(5)
"""A head's scales, [5, R, P]. Those that it lacks are ones."""

# Numbers for each row of a chunk.
_LOG_DECAY, _SO_FAR, _LASTING, _KEPT, _TO_END, _INVERSE_RMS = range(6)
ROW_FACTORS = 6

# Products with a triangular matrix go by bands of this many rows, and skip the zeros beside each.
_BAND = 2 * WIDE_HEIGHT


class Chunk(NamedTuple):
    """What backward needs of a chunk."""

    state: Array  # [N, P], incoming
    q: Array  # [m, N]
    k: Array
    x: Array  # [n, P]
    z: Array
    v: Array  # [m, P]
    o: Array  # [m, P], normalised if the head has a norm
    rate: Array  # [n, A]
    cos: Array
    sin: Array
    scores: Array  # [m, m]
    weights: Array  # [n, m]
    between: Array  # [m, m]
    gates: Array  # [4, n]
    factors: Array  # [ROW_FACTORS, m]


class Spare(NamedTuple):
    """Room for what is not kept from one chunk to the next."""

    turned: Array  # [max(N, P), m]; products read its padding, and ignore what that gives
    mixing: Array  # [m, m]
    values: Array  # [m, P]


class Gradients(NamedTuple):
    q: Array
    k: Array
    x: Array  # the gradient of y, and then of x
    z: Array
    v: Array
    o: Array
    rate: Array
    scores: Array
    gates: Array
    factors: Array
    turned: Array  # [N, m]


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
def attend(chunk: Chunk, spare: Spare, scales: Array, n: int) -> None:
    """o = a·QS + (QKᵀ ⊙ weights + d·I)·V. Leaves Kᵀ in `spare.turned`."""
    rank, step = scales.shape[1], lanes(scales)
    m, factors, v = n * rank, chunk.factors, chunk.v
    q, o = chunk.q[:m], chunk.o[:m]
    for t in range(n):
        for r in range(rank):
            i = t * rank + r
            factors[_LOG_DECAY, i] = 0 if r else chunk.gates[ADT, t]
            factors[_LASTING, i] = chunk.gates[LASTING, t]
            for j in range(0, v.shape[1], step):
                vstore(v, (i, j), vload(chunk.x, (t, j)) * vload(scales, (MIMO_X, r, j)))
    fill_decays(chunk.between[:m], factors[_SO_FAR], factors[_LOG_DECAY])
    keys_turned = _first_columns(spare.turned[: q.shape[1]], m)
    transpose(keys_turned[:, :m], chunk.k[:m])
    _causal_scores(chunk.scores, q, keys_turned, rank)
    for j in range(0, m, step):
        columns, lasting = lane_numbers(v) + j, vload(factors, (_LASTING, j), m - j)
        vstore(factors, (_KEPT, j), vload(chunk.between, (m - 1, j), m - j) * lasting)
        for t in range(n):
            first, last = t * rank, (t + 1) * rank
            earlier = vload(chunk.between, (first, j), first - j) * lasting
            own = select(columns < last, chunk.gates[OWN, t], like(0, v))
            weights = select(columns < first, earlier, own)
            vstore(chunk.weights, (t, j), weights)
            for i in range(first, last):
                vstore(spare.mixing, (i, j), vload(chunk.scores, (i, j), last - j) * weights)
    _add_to_diagonal(spare.mixing[:m], scales[SKIP, 0, 0])
    product(o, q, chunk.state, 1.0, 0.0)
    scale_rows(o, o, factors[_SO_FAR], 1.0)
    _add_from_earlier(o, spare.mixing, v, rank)


@routine
def normalise(chunk: Chunk, m: int, gate: Gate) -> None:
    if gate.normed:
        o, factors = chunk.o[:m], chunk.factors[_INVERSE_RMS]
        for i in range(m):
            factors[i] = 1 / sqrt(row_dot(o, o, i) / gate.width + gate.eps)
        scale_rows(o, o, factors, 1.0)


@routine
def advance(state: Array, chunk: Chunk, spare: Spare, m: int) -> None:
    """Carry a copy of the incoming state, or that state itself, past the chunk."""
    scale_rows(spare.values, chunk.v[:m], chunk.factors[_KEPT], 1.0)
    product(state, spare.turned[: len(state), :m], spare.values, 1.0, chunk.factors[_SO_FAR, m - 1])


@inline
def _add(array: Array, index: tuple[int, ...], term: Array) -> None:
    vstore(array, index, vload(array, index) + term)


@routine
def read_out(y: Array, chunk: Chunk, scales: Array, gate: Gate) -> None:
    rank = scales.shape[1]
    clear(y)
    for r in range(rank):
        for j in range(0, y.shape[1], lanes(y)):
            scale = vload(scales, (MIMO_O, r, j)) * vload(scales, (NORM_WEIGHT, r, j))
            z_scale = vload(scales, (MIMO_Z, r, j))
            for t in range(len(y)):
                term = vload(chunk.o, (t * rank + r, j)) * scale
                if gate.gated:
                    u = vload(chunk.z, (t, j)) * z_scale
                    term *= u * sigmoid(u)
                _add(y, (t, j), term)


@routine
def read_out_backward(
    grads: Gradients, d_scales: Array, chunk: Chunk, scales: Array, n: int, gate: Gate
) -> None:
    """From the gradient of y to those of z and o."""
    rank, step, width = scales.shape[1], lanes(scales), scales.shape[2]
    clear(grads.z[:n])
    for r in range(rank):
        for j in range(0, width, step):
            out_scale, weight = vload(scales, (MIMO_O, r, j)), vload(scales, (NORM_WEIGHT, r, j))
            scale, z_scale = out_scale * weight, vload(scales, (MIMO_Z, r, j))
            d_scale = d_z_scale = splat(like(0, scales))
            for t in range(n):
                dy, o = vload(grads.x, (t, j)), vload(chunk.o, (t * rank + r, j))
                if gate.gated:
                    z = vload(chunk.z, (t, j))
                    u = z * z_scale
                    opening = sigmoid(u)
                    du = dy * o * scale * opening * (1 + u * (1 - opening))
                    _add(grads.z, (t, j), du * z_scale)
                    d_z_scale += du * z
                    dy *= u * opening
                d_scale += dy * o
                vstore(grads.o, (t * rank + r, j), dy * scale)
            _add(d_scales, (MIMO_Z, r, j), d_z_scale)
            _add(d_scales, (MIMO_O, r, j), d_scale * weight)
            _add(d_scales, (NORM_WEIGHT, r, j), d_scale * out_scale)
    if gate.normed:
        for i in range(n * rank):
            along = row_dot(grads.o, chunk.o, i) / gate.width
            for j in range(0, width, step):
                across = vload(grads.o, (i, j)) - vload(chunk.o, (i, j)) * along
                vstore(grads.o, (i, j), across * chunk.factors[_INVERSE_RMS, i])


@routine
def _weights_backward(grads: Gradients, chunk: Chunk, spare: Spare, n: int, rank: int) -> None:
    """`grads.scores` holds the gradient of the mixing, and `grads.factors[_KEPT]` that of `kept`.

    Leaves the gradient of the scores there, the mixing in `spare.mixing`, and the gradient of the
    logarithm of the weights in `chunk.scores`.
    """
    m, step, zero = n * rank, lanes(chunk.v), like(0, chunk.v)
    d_factors = grads.factors
    for t in range(n):
        grads.gates[OWN, t] = 0
    for j in range(0, m, step):
        columns, d_kept = lane_numbers(chunk.v) + j, vload(d_factors, (_KEPT, j), m - j)
        d_lasting = d_kept * vload(chunk.between, (m - 1, j), m - j)
        vstore(d_factors, (_TO_END, j), d_kept * vload(chunk.factors, (_KEPT, j)))
        for t in range(n):
            first, last = t * rank, (t + 1) * rank
            weights, d_weights = vload(chunk.weights, (t, j)), splat(zero)
            for i in range(first, last):
                scores = vload(chunk.scores, (i, j), last - j)
                d_mixing = vload(grads.scores, (i, j), last - j)
                d_weights += d_mixing * scores
                vstore(spare.mixing, (i, j), scores * weights)
                vstore(grads.scores, (i, j), d_mixing * weights)
                vstore(chunk.scores, (i, j), d_mixing * scores * weights)
            decays = vload(chunk.between, (first, j), first - j)
            d_lasting += select(columns < first, d_weights * decays, zero)
            grads.gates[OWN, t] += vsum(select(columns < first, zero, d_weights))
        vstore(d_factors, (_LASTING, j), d_lasting)


@routine
def attend_backward(
    d_state: Array,
    grads: Gradients,
    d_scales: Array,
    chunk: Chunk,
    spare: Spare,
    scales: Array,
    n: int,
) -> None:
    """From the gradient of o to those of q, k, x and the gates. Overwrites `chunk.scores`."""
    rank, step = scales.shape[1], lanes(scales)
    m, factors, d_factors = n * rank, chunk.factors, grads.factors
    q, k, v, do = chunk.q[:m], chunk.k[:m], chunk.v[:m], grads.o[:m]
    dq, dk, dv, values = grads.q[:m], grads.k[:m], grads.v[:m], spare.values[:m]
    whole = factors[_SO_FAR, m - 1]

    # Writing the outgoing state, and reading the incoming one. The gradients of k and q come out
    # transposed, which costs less to undo than transposing the states would.
    values_turned = _first_columns(spare.turned[: v.shape[1]], m)
    keys_turned = _first_columns(grads.turned, m)
    transpose(values_turned[:, :m], v)
    _causal_scores(grads.scores, do, values_turned, rank)
    product(keys_turned, d_state, values_turned, 1.0, 0.0)
    transpose(dk, keys_turned[:, :m])
    scale_rows(dk, dk, factors[_KEPT], 1.0)
    product(dv, k, d_state, 1.0, 0.0)
    scale_rows(values, do, factors[_SO_FAR], 1.0)
    transpose(values_turned[:, :m], values)
    product(keys_turned, chunk.state, values_turned, 1.0, 0.0)
    transpose(dq, keys_turned[:, :m])
    d_whole = whole * tile_dot(d_state, chunk.state)
    product(d_state, q.T, values, 1.0, whole)
    for i in range(m):
        d_factors[_KEPT, i], d_factors[_SO_FAR, i] = row_dot(dv, v, i), row_dot(dq, q, i)
    scale_rows(dv, dv, factors[_KEPT], 1.0)

    # Attention within the chunk.
    d_skip = like(0, v)
    for i in range(m):
        d_skip += grads.scores[i, i]
    d_scales[SKIP, 0, 0] += d_skip
    _weights_backward(grads, chunk, spare, n, rank)
    _add_to_diagonal(spare.mixing[:m], scales[SKIP, 0, 0])
    _add_from_earlier(dq, grads.scores, k, rank)
    _add_from_later(dk, grads.scores, q, rank)
    _add_from_later(dv, spare.mixing, do, rank)
    decay_gradient(
        d_factors[_LOG_DECAY], chunk.scores[:m], d_factors[_SO_FAR], d_factors[_TO_END], d_whole
    )

    for t in range(n):
        grads.gates[ADT, t], grads.gates[LASTING, t] = d_factors[_LOG_DECAY, t * rank], 0
        for r in range(rank):
            grads.gates[LASTING, t] += d_factors[_LASTING, t * rank + r]
    clear(grads.x[:n])
    for r in range(rank):
        for j in range(0, v.shape[1], step):
            scale, d_scale = vload(scales, (MIMO_X, r, j)), splat(like(0, v))
            for t in range(n):
                term = vload(dv, (t * rank + r, j))
                d_scale += term * vload(chunk.x, (t, j))
                _add(grads.x, (t, j), term * scale)
            _add(d_scales, (MIMO_X, r, j), d_scale)
