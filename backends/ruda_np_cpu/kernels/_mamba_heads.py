"""The Mamba-3 scans as range kernels. An item is a team of heads of one group, in one sequence.

Forward saves the state and θ once a segment, which is a few chunks. Backward replays a segment
into scratch tiles and then walks it in reverse. The heads take turns segment by segment, so the b
and c that they share stay in the cache.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import Array, HostArray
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
from ruda_np_cpu.kernels._scan_tiles import clear, copy_tile, load_padded, prefetch, row_dot
from ruda_np_cpu.runtime import (
    Rows,
    fetch_tile,
    inline,
    lanes,
    parallel,
    routine,
    scratch,
    tanh,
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
    bounded_angle: int
    pair_gap: int
    # The sizes of tiles, padded to whole vectors.
    row_width: int
    state_width: int
    value_width: int
    angle_width: int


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

    c: Rows
    b: Rows
    x: Rows
    z: Rows
    angle: Rows
    gates: Array
    biases: Array
    scales: Array
    plan: Plan
    gate: Gate
    place: _Place


@inline
def _team(item: int, plan: Plan) -> tuple[int, int, int]:
    """The item's sequence and its range of heads."""
    sequence, team = divmod(item, plan.groups * plan.teams)
    teams = plan.groups * plan.teams
    return sequence, team * plan.heads // teams, (team + 1) * plan.heads // teams


@routine
def _locate(
    item: int, head: int, plan: Plan, first_token: HostArray, first_saved: HostArray
) -> _Place:
    teams, length = plan.groups * plan.teams, plan.tokens
    sequence, team = divmod(item, teams)
    batch, time = divmod(first_token[sequence], length)
    segments = first_saved[sequence + 1] - first_saved[sequence]
    return _Place(
        tokens=first_token[sequence + 1] - first_token[sequence],
        time=time,
        gate_row=batch * plan.heads + head,
        value_row=(batch * plan.heads + head) * length + time,
        key_row=((batch * plan.groups + team // plan.teams) * length + time) * plan.rank,
        team_row=((batch * teams + team) * length + time) * plan.rank,
        angle_row=(batch * plan.angle_heads + head * plan.angle_heads // plan.heads) * length
        + time,
        saved=first_saved[sequence] * plan.heads + head * segments,
    )


@routine
def _chunk_stack(count: int, plan: Plan, model: Array) -> Chunk:
    """`count` chunks' tiles, stacked, in the dtype of `model`."""
    n, m, dtype = plan.chunk, plan.chunk * plan.rank, model.dtype
    keys, values = (count, m, plan.state_width), (count, m, plan.value_width)
    tokens, angles = (count, n, plan.value_width), (count, n, plan.angle_width)
    square = count, m, plan.row_width
    return Chunk(
        scratch((count, plan.state_width, plan.value_width), dtype),
        scratch(keys, dtype), scratch(keys, dtype),
        scratch(tokens, dtype), scratch(tokens, dtype),
        scratch(values, dtype), scratch(values, dtype),
        scratch(angles, dtype), scratch(angles, dtype), scratch(angles, dtype),
        scratch(square, dtype), scratch(square, dtype), scratch(square, dtype),
        scratch((count, 4, n), dtype),
        scratch((count, ROW_FACTORS, plan.row_width), dtype),
    )  # fmt: skip


@inline
def _pick(s: Chunk, i: int) -> Chunk:
    return Chunk(
        s.state[i], s.q[i], s.k[i], s.x[i], s.z[i], s.v[i], s.o[i], s.rate[i], s.cos[i], s.sin[i],
        s.scores[i], s.weights[i], s.between[i], s.gates[i], s.factors[i],
    )  # fmt: skip


@inline
def _spare(plan: Plan, dtype: Any) -> Spare:
    m, height = plan.chunk * plan.rank, max(plan.state_width, plan.value_width)
    return Spare(
        scratch((height, plan.row_width), dtype),
        scratch((m, plan.row_width), dtype),
        scratch((m, plan.value_width), dtype),
    )


@routine
def _load_keys(tile: Array, source: Rows, row: int, bias: Array) -> None:
    load_padded(tile, source, row, 0, source.width)
    for first in range(0, len(tile), len(bias)):
        for r in range(len(bias)):
            for j in range(0, tile.shape[1], lanes(tile)):
                vstore(tile, (first + r, j), vload(tile, (first + r, j)) + vload(bias, (r, j)))


@routine
def _scan_chunk(chunk: Chunk, theta: Array, spare: Spare, head: _Head, t: int, n: int) -> None:
    """Load n tokens from t on, move θ past them, and find their reads."""
    c, b, x, z, angle, gates, biases, scales, plan, gate, place = head
    m, rate = n * plan.rank, chunk.rate[:n]
    for kind in range(len(gates)):
        for i in range(n):
            chunk.gates[kind, i] = gates[kind, place.gate_row, place.time + t + i]
    load_padded(chunk.x[:n], x, place.value_row + t, 0, x.width)
    if gate.gated:
        load_padded(chunk.z[:n], z, place.value_row + t, 0, z.width)
    load_padded(rate, angle, place.angle_row + t, 0, angle.width)
    if plan.bounded_angle:
        for i in range(n):
            for j in range(0, rate.shape[1], lanes(rate)):
                vstore(rate, (i, j), tanh(vload(rate, (i, j))) * math.pi)
    advance_angles(theta, chunk.cos, chunk.sin, rate, chunk.gates[DT])
    _load_keys(chunk.q[:m], c, place.key_row + t * plan.rank, biases[0])
    _load_keys(chunk.k[:m], b, place.key_row + t * plan.rank, biases[1])
    rotate(chunk.q[:m], chunk.cos, chunk.sin, plan.rank, angle.width, plan.pair_gap)
    rotate(chunk.k[:m], chunk.cos, chunk.sin, plan.rank, angle.width, plan.pair_gap)
    prefetch(x, place.value_row + t + n, n)
    prefetch(z, place.value_row + t + n, n)
    attend(chunk, spare, scales, n)
    normalise(chunk, m, gate)


@inline
def _load_state(state: Array, given: Array) -> None:
    clear(state)
    transpose(state[: given.shape[1], : given.shape[0]], given)


@routine
def _scan(y: Rows, chunk: Chunk, theta: Array, spare: Spare, head: _Head, first: int) -> None:
    """The segment that starts at token `first`."""
    plan, place = head.plan, head.place
    for t in range(first, min(first + plan.segment, place.tokens), plan.chunk):
        n = min(plan.chunk, place.tokens - t)
        prefetch(y, place.value_row + t, n)
        _scan_chunk(chunk, theta, spare, head, t, n)
        read_out(chunk.x[:n], chunk, head.scales, head.gate)
        write_tile(y, place.value_row + t, chunk.x[:n, : y.width], 0)
        advance(chunk.state, chunk, spare, n * plan.rank)


@parallel
def forward(
    start: int, stop: int, plan: Plan, gate: Gate, first_token: HostArray, first_saved: HostArray,
    c: Rows, b: Rows, x: Rows, z: Rows, angle: Rows, gates: Array, biases: Array, scales: Array,
    saved_states: Array, saved_thetas: Array, ssm: Array, thetas: Array, y: Rows,
) -> None:  # fmt: skip
    """`ssm` and `thetas` go from the initial states to the final ones."""
    chunk, spare = _pick(_chunk_stack(1, plan, gates), 0), _spare(plan, x.dtype)
    for item in range(start, stop):
        sequence, first_head, last_head = _team(item, plan)
        for segment in range(first_saved[sequence + 1] - first_saved[sequence]):
            for head in range(first_head, last_head):
                place = _locate(item, head, plan, first_token, first_saved)
                theta, slot = thetas[sequence, head], place.saved + segment
                _load_state(chunk.state, ssm[sequence, head])
                if len(saved_states):
                    copy_tile(saved_states[slot], chunk.state)
                    for j in range(len(theta)):
                        saved_thetas[slot, j] = theta[j]
                source = _Head(
                    c, b, x, z, angle, gates, biases[head], scales[head], plan, gate, place
                )
                _scan(y, chunk, theta, spare, source, segment * plan.segment)
                transpose(ssm[sequence, head], chunk.state[: c.width, : x.width])


@routine
def _store_key_gradient(
    out: Rows, d_bias: Array, grad: Array, row: int, adds: bool, buffer: Array
) -> None:
    """A team's first head writes its gradient, and the others add theirs."""
    if adds:
        fetch_tile(out, row, buffer[: len(grad), : out.width], 0)
    for first in range(0, len(grad), len(d_bias)):
        for r in range(len(d_bias)):
            for j in range(0, grad.shape[1], lanes(grad)):
                term = vload(grad, (first + r, j))
                vstore(d_bias, (r, j), vload(d_bias, (r, j)) + term)
                if adds:
                    vstore(grad, (first + r, j), term + vload(buffer, (first + r, j)))
    write_tile(out, row, grad[:, : out.width], 0)


@routine
def _angles_backward(
    d_theta: Array, grads: Gradients, chunk: Chunk, plan: Plan, angles: int, n: int
) -> None:
    """Turn the gradients of q and k back, and carry that of θ to the rates and dt."""
    m, d_rate = n * plan.rank, grads.rate[:n]
    clear(d_rate)
    rotate_backward(
        grads.q[:m], d_rate, chunk.q, chunk.cos, chunk.sin, plan.rank, angles, plan.pair_gap
    )
    rotate_backward(
        grads.k[:m], d_rate, chunk.k, chunk.cos, chunk.sin, plan.rank, angles, plan.pair_gap
    )
    for t in range(n - 1, -1, -1):
        row = d_rate[t]
        for j in range(len(d_theta)):
            d_theta[j] += row[j]
            row[j] = d_theta[j]
    for t in range(n):
        grads.gates[DT, t] = row_dot(d_rate, chunk.rate, t)
        for j in range(0, d_rate.shape[1], lanes(d_rate)):
            grad, rate = vload(d_rate, (t, j)) * chunk.gates[DT, t], vload(chunk.rate, (t, j))
            if plan.bounded_angle:
                grad *= math.pi - rate * rate * (1 / math.pi)
            vstore(d_rate, (t, j), grad)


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
def _unwind(
    outputs: Any, adds: bool, d_state: Array, d_theta: Array, grads: Gradients, stack: Chunk,
    spare: Spare, head: _Head, dy: Rows, first: int,
) -> None:  # fmt: skip
    """Go backward through the segment in the stack."""
    dc, db, dx, dz, d_angle, d_gates, d_biases, d_scales = outputs
    plan, place = head.plan, head.place
    last = min(first + plan.segment, place.tokens)
    for i in range((last - first - 1) // plan.chunk, -1, -1):
        chunk, t = _pick(stack, i), first + i * plan.chunk
        n, row = min(plan.chunk, last - t), place.value_row + t
        m, key_row = n * plan.rank, place.team_row + t * plan.rank
        load_padded(grads.x[:n], dy, row, 0, dy.width)
        prefetch(dx, row, n)
        prefetch(dz, row, n)
        read_out_backward(grads, d_scales, chunk, head.scales, n, head.gate)
        attend_backward(d_state, grads, d_scales, chunk, spare, head.scales, n)
        _angles_backward(d_theta, grads, chunk, plan, d_angle.width, n)

        _store_key_gradient(dc, d_biases[0], grads.q[:m], key_row, adds, chunk.q)
        _store_key_gradient(db, d_biases[1], grads.k[:m], key_row, adds, chunk.k)
        write_tile(dx, row, grads.x[:n, : dx.width], 0)
        if head.gate.gated:
            write_tile(dz, row, grads.z[:n, : dz.width], 0)
        write_tile(d_angle, row, grads.rate[:n, : d_angle.width], 0)
        for kind in range(len(d_gates)):
            for j in range(n):
                d_gates[kind, place.gate_row, place.time + t + j] = grads.gates[kind, j]


@parallel
def backward(
    start: int, stop: int, plan: Plan, gate: Gate, first_token: HostArray, first_saved: HostArray,
    c: Rows, b: Rows, x: Rows, z: Rows, angle: Rows, gates: Array, biases: Array, scales: Array,
    saved_states: Array, saved_thetas: Array, d_ssm: Array, d_thetas: Array, dy: Rows,
    dc: Rows, db: Rows, dx: Rows, dz: Rows, d_angle: Rows, d_gates: Array, d_biases: Array,
    d_scales: Array,
) -> None:  # fmt: skip
    """`d_ssm` and `d_thetas` go from the final states' gradients to the initial ones'."""
    size, spare = plan.chunk, _spare(plan, x.dtype)
    stack, g = (
        _chunk_stack(plan.segment // size, plan, gates),
        _pick(_chunk_stack(1, plan, gates), 0),
    )
    turned_state = scratch((plan.value_width, plan.state_width), x.dtype)
    grads = Gradients(
        g.q, g.k, g.x, g.z, g.v, g.o, g.rate, g.scores, g.gates, g.factors, turned_state
    )
    d_state, theta = g.state, scratch(plan.angle_width, np.float64)
    for item in range(start, stop):
        sequence, first_head, last_head = _team(item, plan)
        for segment in range(first_saved[sequence + 1] - first_saved[sequence] - 1, -1, -1):
            for head in range(first_head, last_head):
                place = _locate(item, head, plan, first_token, first_saved)
                source = _Head(
                    c, b, x, z, angle, gates, biases[head], scales[head], plan, gate, place
                )
                first, slot, at = segment * plan.segment, place.saved + segment, (sequence, head)
                copy_tile(stack.state[0], saved_states[slot])
                for j in range(len(theta)):
                    theta[j] = saved_thetas[slot, j]
                _replay(stack, theta, spare, source, dy, first)
                _load_state(d_state, d_ssm[at])
                outputs, adds = (
                    (dc, db, dx, dz, d_angle, d_gates, d_biases[at], d_scales[at]),
                    head > first_head,
                )
                _unwind(
                    outputs, adds, d_state, d_thetas[at], grads, stack, spare, source, dy, first
                )
                transpose(d_ssm[at], d_state[: c.width, : x.width])
