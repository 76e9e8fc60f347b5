"""The Mamba-3 scans as range kernels. An item is a team of heads of one group, in one sequence.

Forward saves the state and θ once a segment, which is a few chunks. Backward replays a segment
into scratch tiles and then walks it in reverse. The heads take turns segment by segment, so the b
and c that they share stay in the cache.
"""

from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import Array
from ruda_np_cpu.kernels._mamba_chunk import (
    DT,
    ROW_FACTORS,
    Chunk,
    Gate,
    Gradients,
    Spare,
    advance,
    attend,
    attend_backward,
    normalise,
    read_out,
    read_out_backward,
)
from ruda_np_cpu.kernels._rotary import advance_angles, rotate, rotate_backward
from ruda_np_cpu.kernels._scan_tiles import (
    Sequences,
    clear,
    copy_tile,
    load_padded,
    prefetch,
    row_dots,
    scale_rows,
)
from ruda_np_cpu.kernels._spans import put, take
from ruda_np_cpu.runtime import (
    Rows,
    inline,
    lanes,
    parallel,
    read_tile,
    routine,
    row_of,
    scratch,
    target_tile,
    transpose,
    vload,
    vstore,
    write_tile,
)


class Plan(NamedTuple):
    tokens: int
    heads: int
    groups: int
    teams: int
    rank: int
    chunk: int
    segment: int
    angle_heads: int
    pair_gap: int
    # The sizes of tiles, padded to whole vectors.
    row_width: int
    state_width: int
    value_width: int
    angle_width: int


class Arrays(NamedTuple):
    """What the scan reads, or its gradients. Rows run over batch, then head or group, then time.

    Python passes the fields one by one, because Numba is slow to find the type of such a tuple.
    """

    c: Rows
    b: Rows
    x: Rows
    z: Rows
    rate: Rows  # of θ
    gates: Array  # [4, B·H, L]
    biases: Array  # [H, 2, R, N], of c and b; their gradient has one for each sequence
    scales: Array  # [H, 5, R, P]; likewise


class States(NamedTuple):
    ssm: Array
    theta: Array  # float64


class _Place(NamedTuple):
    """One head of one sequence: its first rows in the arrays."""

    tokens: int
    time: int
    gate_row: int
    value_row: int
    key_row: int
    team_row: int
    angle_row: int
    saved: int


class _Head(NamedTuple):
    """All that a head reads."""

    inputs: Arrays
    plan: Plan
    gate: Gate
    place: _Place


@inline
def _team(item: int, plan: Plan) -> tuple[int, int, int]:
    """The item's sequence and its range of heads."""
    teams = plan.groups * plan.teams
    sequence, team = divmod(item, teams)
    return sequence, team * plan.heads // teams, (team + 1) * plan.heads // teams


@inline
def _segment_count(sequences: Sequences, sequence: int) -> int:
    return sequences.first_saved[sequence + 1] - sequences.first_saved[sequence]


@routine
def _locate(item: int, head: int, plan: Plan, sequences: Sequences) -> _Place:
    first_token, first_saved = sequences
    teams, length = plan.groups * plan.teams, plan.tokens
    sequence, team = divmod(item, teams)
    batch, time = divmod(first_token[sequence], length)
    angle_head = head * plan.angle_heads // plan.heads
    return _Place(
        tokens=first_token[sequence + 1] - first_token[sequence],
        time=time,
        gate_row=batch * plan.heads + head,
        value_row=(batch * plan.heads + head) * length + time,
        key_row=((batch * plan.groups + team // plan.teams) * length + time) * plan.rank,
        team_row=((batch * teams + team) * length + time) * plan.rank,
        angle_row=(batch * plan.angle_heads + angle_head) * length + time,
        saved=first_saved[sequence] * plan.heads + head * _segment_count(sequences, sequence),
    )


@inline
def _of_head(arrays: Arrays, index: Any) -> Arrays:
    """With the biases and scales of one head only."""
    c, b, x, z, rate, gates, biases, scales = arrays
    return Arrays(c, b, x, z, rate, gates, biases[index], scales[index])


@routine
def _chunk_stack(count: int, plan: Plan, model: Array) -> Chunk:
    """`count` chunks' tiles, stacked, in the dtype of `model`."""
    n, m, dtype = plan.chunk, plan.chunk * plan.rank, model.dtype
    return Chunk(
        state=scratch((count, plan.state_width, plan.value_width), dtype),
        q=scratch((count, m, plan.state_width), dtype),
        k=scratch((count, m, plan.state_width), dtype),
        x=scratch((count, n, plan.value_width), dtype),
        z=scratch((count, n, plan.value_width), dtype),
        v=scratch((count, m, plan.value_width), dtype),
        o=scratch((count, m, plan.value_width), dtype),
        rate=scratch((count, n, plan.angle_width), dtype),
        cos=scratch((count, n, plan.angle_width), dtype),
        sin=scratch((count, n, plan.angle_width), dtype),
        scores=scratch((count, m, plan.row_width), dtype),
        weights=scratch((count, n, plan.row_width), dtype),
        between=scratch((count, m, plan.row_width), dtype),
        gates=scratch((count, 4, plan.row_width), dtype),
        factors=scratch((count, ROW_FACTORS, plan.row_width), dtype),
    )


@inline
def _pick(stack: Chunk, i: int) -> Chunk:
    state, q, k, x, z, v, o, rate, cos, sin, scores, weights, between, gates, factors = stack
    operands = state[i], q[i], k[i], x[i], z[i], v[i], o[i]
    angles = rate[i], cos[i], sin[i]
    return Chunk(*operands, *angles, scores[i], weights[i], between[i], gates[i], factors[i])


@routine
def _gradient_tiles(plan: Plan, model: Array) -> Gradients:
    n, m, dtype = plan.chunk, plan.chunk * plan.rank, model.dtype
    return Gradients(
        q=scratch((m, plan.state_width), dtype),
        k=scratch((m, plan.state_width), dtype),
        x=scratch((n, plan.value_width), dtype),
        z=scratch((n, plan.value_width), dtype),
        v=scratch((m, plan.value_width), dtype),
        o=scratch((m, plan.value_width), dtype),
        rate=scratch((n, plan.angle_width), dtype),
        scores=scratch((m, plan.row_width), dtype),
        gates=scratch((4, n), dtype),
        factors=scratch((ROW_FACTORS, plan.row_width), dtype),
        turned=scratch((plan.state_width, plan.row_width), dtype),
    )


@inline
def _spare(plan: Plan, dtype: Any) -> Spare:
    m, height = plan.chunk * plan.rank, max(plan.state_width, plan.value_width)
    turned = scratch((height, plan.row_width), dtype)
    clear(turned)  # leftover bits may be subnormal numbers, which are slow
    return Spare(turned, scratch((m, plan.row_width), dtype), scratch((m, plan.value_width), dtype))


@routine
def _load_keys(tile: Array, source: Rows, row: int, bias: Array) -> None:
    keys = read_tile(source, row, tile[:, : source.width], 0)
    for first in range(0, len(tile), len(bias)):
        for r in range(len(bias)):
            key = row_of(keys, first + r)
            for j in range(0, tile.shape[1], lanes(tile)):
                vstore(tile, (first + r, j), take(key, j) + vload(bias, (r, j)))


@routine
def _scan_chunk(chunk: Chunk, theta: Array, spare: Spare, head: _Head, t: int, n: int) -> None:
    """Load n tokens from t on, move θ past them, and find their reads."""
    (c, b, x, z, rate, gates, biases, scales), plan, gate, place = head
    m = n * plan.rank
    for kind in range(len(gates)):
        for i in range(0, n, lanes(gates)):
            given = vload(gates, (kind, place.gate_row, place.time + t + i), n - i)
            vstore(chunk.gates, (kind, i), given)
    load_padded(chunk.x[:n], x, place.value_row + t, 0, x.width)
    if gate.gated:
        load_padded(chunk.z[:n], z, place.value_row + t, 0, z.width)
    load_padded(chunk.rate[:n], rate, place.angle_row + t, 0, rate.width)
    advance_angles(theta, chunk.cos, chunk.sin, chunk.rate[:n], chunk.gates[DT])
    _load_keys(chunk.q[:m], c, place.key_row + t * plan.rank, biases[0])
    _load_keys(chunk.k[:m], b, place.key_row + t * plan.rank, biases[1])
    rotate(chunk.q[:m], chunk.cos, chunk.sin, plan.rank, rate.width, plan.pair_gap)
    rotate(chunk.k[:m], chunk.cos, chunk.sin, plan.rank, rate.width, plan.pair_gap)
    # After a segment's last chunk comes the next head's first.
    following = t + n if (t + n) % plan.segment else plan.tokens + t + n - plan.segment
    prefetch(x, place.value_row + following, n)
    attend(chunk, spare, scales, n)
    prefetch(z, place.value_row + following, n)
    normalise(chunk, m, gate)


@inline
def _team_states(plan: Plan, dtype: Any) -> Array:
    """Room to keep each head's state transposed between its turns, if it has more than one."""
    count = -(-plan.heads // (plan.groups * plan.teams)) if plan.tokens > plan.segment else 1
    return scratch((count, plan.state_width, plan.value_width), dtype)


@inline
def _load_state(state: Array, given: Array) -> None:
    clear(state)
    transpose(state[: given.shape[1], : given.shape[0]], given)


@inline
def _store_state(out: Array, state: Array) -> None:
    transpose(out, state[: out.shape[1], : out.shape[0]])


@inline
def _copy_angles(out: Array, theta: Array) -> None:
    for j in range(len(theta)):
        out[j] = theta[j]


@routine
def _scan(y: Rows, chunk: Chunk, theta: Array, spare: Spare, head: _Head, first: int) -> None:
    """The segment that starts at token `first`."""
    plan, place = head.plan, head.place
    for t in range(first, min(first + plan.segment, place.tokens), plan.chunk):
        n = min(plan.chunk, place.tokens - t)
        prefetch(y, place.value_row + t, n)
        _scan_chunk(chunk, theta, spare, head, t, n)
        read_out(chunk.x[:n], chunk, head.inputs.scales, head.gate)
        write_tile(y, place.value_row + t, chunk.x[:n, : y.width], 0)
        advance(chunk.state, chunk, spare, n * plan.rank)


@parallel
def forward(
    start: int,
    stop: int,
    plan: Plan,
    gate: Gate,
    sequences: Sequences,
    c: Rows,
    b: Rows,
    x: Rows,
    z: Rows,
    rate: Rows,
    gates: Array,
    biases: Array,
    scales: Array,
    saved: States,
    states: States,
    y: Rows,
) -> None:
    """`states` go from the initial ones to the final ones. An empty `saved` keeps nothing."""
    inputs = Arrays(c, b, x, z, rate, gates, biases, scales)
    tiles, spare = _pick(_chunk_stack(1, plan, gates), 0), _spare(plan, y.dtype)
    team_states = _team_states(plan, y.dtype)
    for item in range(start, stop):
        sequence, first_head, last_head = _team(item, plan)
        segments = _segment_count(sequences, sequence)
        for segment in range(segments):
            for h in range(first_head, last_head):
                head = _Head(_of_head(inputs, h), plan, gate, _locate(item, h, plan, sequences))
                ssm, theta = states.ssm[sequence, h], states.theta[sequence, h]
                chunk = Chunk(team_states[h % len(team_states)], *tiles[1:])
                if segment == 0:
                    _load_state(chunk.state, ssm)
                if len(saved.ssm):
                    copy_tile(saved.ssm[head.place.saved + segment], chunk.state)
                    _copy_angles(saved.theta[head.place.saved + segment], theta)
                _scan(y, chunk, theta, spare, head, segment * plan.segment)
                if segment == segments - 1:
                    _store_state(ssm, chunk.state)


@routine
def _store_key_gradient(out: Rows, d_bias: Array, grad: Array, row: int, adds: bool) -> None:
    """A team's first head writes its gradient, and the others add theirs."""
    totals = target_tile(out, row, grad[:, : out.width], 0)  # a view: `out` has the work dtype
    for first in range(0, len(grad), len(d_bias)):
        for r in range(len(d_bias)):
            total = row_of(totals, first + r)
            for j in range(0, grad.shape[1], lanes(grad)):
                term = vload(grad, (first + r, j))
                vstore(d_bias, (r, j), vload(d_bias, (r, j)) + term)
                put(total, j, take(total, j) + term if adds else term)


@routine
def _angles_backward(
    d_theta: Array, grads: Gradients, chunk: Chunk, plan: Plan, angles: int, n: int
) -> None:
    """Turn the gradients of q and k back, and carry that of θ to the rates and dt."""
    m, d_rate = n * plan.rank, grads.rate[:n]
    clear(d_rate)
    for grad, rotated in (grads.q[:m], chunk.q), (grads.k[:m], chunk.k):
        rotate_backward(
            grad, d_rate, rotated, chunk.cos, chunk.sin, plan.rank, angles, plan.pair_gap
        )
    for t in range(n - 1, -1, -1):
        row = d_rate[t]
        for j in range(len(d_theta)):
            d_theta[j] += row[j]
            row[j] = d_theta[j]
    row_dots(grads.gates[DT], d_rate, chunk.rate)
    scale_rows(d_rate, d_rate, chunk.gates[DT], 1.0)


@routine
def _replay(stack: Chunk, theta: Array, spare: Spare, head: _Head, dy: Rows, first: int) -> None:
    """Fill the stack with the segment that starts at token `first`."""
    plan, last = head.plan, min(first + head.plan.segment, head.place.tokens)
    for i, t in enumerate(range(first, last, plan.chunk)):
        chunk, n = _pick(stack, i), min(plan.chunk, last - t)
        _scan_chunk(chunk, theta, spare, head, t, n)
        prefetch(dy, head.place.value_row + t, n)
        if t + n < last:
            copy_tile(stack.state[i + 1], chunk.state)
            advance(stack.state[i + 1], chunk, spare, n * plan.rank)


@routine
def _store_gradients(
    out: Arrays, grads: Gradients, head: _Head, t: int, n: int, adds: bool
) -> None:
    """Those of n tokens from t on."""
    place, rank = head.place, head.plan.rank
    row, key_row = place.value_row + t, place.team_row + t * rank
    _store_key_gradient(out.c, out.biases[0], grads.q[: n * rank], key_row, adds)
    _store_key_gradient(out.b, out.biases[1], grads.k[: n * rank], key_row, adds)
    write_tile(out.x, row, grads.x[:n, : out.x.width], 0)
    if head.gate.gated:
        write_tile(out.z, row, grads.z[:n, : out.z.width], 0)
    write_tile(out.rate, row, grads.rate[:n, : out.rate.width], 0)
    for kind in range(len(out.gates)):
        for i in range(n):
            out.gates[kind, place.gate_row, place.time + t + i] = grads.gates[kind, i]


@routine
def _unwind(
    out: Arrays,
    adds: bool,
    d_states: States,
    grads: Gradients,
    stack: Chunk,
    spare: Spare,
    head: _Head,
    dy: Rows,
    first: int,
) -> None:
    """Go backward through the segment in the stack."""
    plan, scales = head.plan, head.inputs.scales
    last = min(first + plan.segment, head.place.tokens)
    for i in range((last - first - 1) // plan.chunk, -1, -1):
        chunk, t = _pick(stack, i), first + i * plan.chunk
        n, row = min(plan.chunk, last - t), head.place.value_row + t
        load_padded(grads.x[:n], dy, row, 0, dy.width)
        prefetch(out.x, row, n)
        prefetch(out.z, row, n)
        read_out_backward(grads, out.scales, chunk, scales, n, head.gate)
        attend_backward(d_states.ssm, grads, out.scales, chunk, spare, scales, n)
        _angles_backward(d_states.theta, grads, chunk, plan, out.rate.width, n)
        _store_gradients(out, grads, head, t, n, adds)


@parallel
def backward(
    start: int,
    stop: int,
    plan: Plan,
    gate: Gate,
    sequences: Sequences,
    c: Rows,
    b: Rows,
    x: Rows,
    z: Rows,
    rate: Rows,
    gates: Array,
    biases: Array,
    scales: Array,
    saved: States,
    d_states: States,
    dy: Rows,
    dc: Rows,
    db: Rows,
    dx: Rows,
    dz: Rows,
    d_rate: Rows,
    d_gates: Array,
    d_biases: Array,
    d_scales: Array,
) -> None:
    """`d_states` go from the final states' gradients to the initial ones'."""
    inputs = Arrays(c, b, x, z, rate, gates, biases, scales)
    gradients = Arrays(dc, db, dx, dz, d_rate, d_gates, d_biases, d_scales)
    stack = _chunk_stack(plan.segment // plan.chunk, plan, gates)
    grads, spare = _gradient_tiles(plan, gates), _spare(plan, dy.dtype)
    team_states = _team_states(plan, dy.dtype)
    theta = scratch(plan.angle_width, np.float64)
    for item in range(start, stop):
        sequence, first_head, last_head = _team(item, plan)
        segments = _segment_count(sequences, sequence)
        for segment in range(segments - 1, -1, -1):
            first = segment * plan.segment
            for h in range(first_head, last_head):
                head = _Head(_of_head(inputs, h), plan, gate, _locate(item, h, plan, sequences))
                copy_tile(stack.state[0], saved.ssm[head.place.saved + segment])
                _copy_angles(theta, saved.theta[head.place.saved + segment])
                _replay(stack, theta, spare, head, dy, first)

                d_state = team_states[h % len(team_states)]
                if segment == segments - 1:
                    _load_state(d_state, d_states.ssm[sequence, h])
                carried = States(d_state, d_states.theta[sequence, h])
                out = _of_head(gradients, (sequence, h))
                _unwind(out, h > first_head, carried, grads, stack, spare, head, dy, first)
                if segment == 0:
                    _store_state(d_states.ssm[sequence, h], d_state)
