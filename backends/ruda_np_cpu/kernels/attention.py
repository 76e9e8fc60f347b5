"""FlashAttention-2 (Dao, arXiv 2307.08691) on tiles of keys × queries.

Queries lie along the vectors, so the softmax needs no sums across lanes, and keys and values are
never transposed. The columns of a tile run over the queries of all the heads that share a key
head, which keeps the lanes busy when decoding too.

A matrix unit takes the weights and the scores' gradients rounded to bfloat16, as tensor cores do.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import FLOAT32, Array, Backend, replaces
from ruda_np.backend.portable import attention as portable
from ruda_np.backend.portable.attention import Pattern, empty_heads
from ruda_np.backend.portable.dropout import key_of, threshold_of
from ruda_np_cpu.kernels._spans import TUNED_DTYPES, forward_is_tuned, put, take
from ruda_np_cpu.kernels.dropout import random_bits
from ruda_np_cpu.runtime import (
    Rows,
    add_product,
    exp,
    fetch,
    fma,
    inline,
    lanes,
    like,
    log,
    new_total,
    parallel,
    read,
    routine,
    row_of,
    scratch,
    select,
    splat,
    transpose,
    vload,
    vstore,
    vsum,
    write,
)
from ruda_np_cpu.threads import thread_count
from ruda_np_cpu.units import Unit, operand_tile, product_on, unit_for

_COLUMNS = 64
_KEYS = 64
_MIN_UNIT_COLUMNS = 16
_MAX_SUM_BYTES = 2**24
_MIN_ITEMS = 16  # for backward, which divides a key head's work if there are fewer
_MIN_BLOCKS_PER_PART = 8
_NO_MASK = np.ones((0, 0), bool)

# The rows of the table that describes a tile's columns.
_ROW, _FIRST, _STOP, _STREAM = range(4)


class _Plan(NamedTuple):
    heads: int
    groups: int
    queries: int
    keys: int
    blocks: int
    """Of columns, for one key head."""

    key: int
    threshold: int
    """These two are uint64 bits, held signed so that all fields have one type."""

    first_token: int
    first_head: int


@routine
def _describe(
    plan: _Plan, seen: Array, key_head: int, block: int, columns: Array, ends: Array
) -> tuple[int, int]:
    """Fills in a block's columns. Gives their number, and that number padded to whole vectors.

    `ends` holds each column's first and stop as floats, counted from the block's first key.
    """
    per_group, (batch, group) = plan.heads // plan.groups, divmod(key_head, plan.groups)
    count = min(_COLUMNS, plan.queries * per_group - block * _COLUMNS)
    for c in range(_COLUMNS):
        query, member = divmod(block * _COLUMNS + min(c, count - 1), per_group)
        head = group * per_group + member
        columns[_ROW, c] = (batch * plan.heads + head) * plan.queries + query
        columns[_FIRST, c], columns[_STOP, c] = seen[0, query], seen[1, query]
        if plan.threshold:
            token = np.uint64(plan.first_token + batch * plan.queries + query)
            stream = random_bits(np.uint64(plan.key), token)
            columns[_STREAM, c] = random_bits(stream, np.uint64(plan.first_head + head))
        ends[0, c] = seen[0, query] - columns[_FIRST, 0]
        ends[1, c] = seen[1, query] - columns[_FIRST, 0]
    return count, -(-count // lanes(ends)) * lanes(ends)


@inline
def _column_tiles(x: Rows) -> tuple[Array, Array]:
    """Room for the row of each column, and for the transpose of those."""
    return scratch((_COLUMNS, x.width), x.dtype), scratch((x.width, _COLUMNS), x.dtype)


@routine
def _fetch_columns(x: Rows, columns: Array, count: int, rows: Array, transposed: Array) -> None:
    """The row of each column, zeros for the padding, and the transpose of both."""
    for c in range(len(rows)):
        row = row_of(rows, c)
        if c < count:
            fetch(x, columns[_ROW, c], row)
        else:
            for j in range(0, x.width, lanes(row)):
                put(row, j, splat(like(0, x)))
    transpose(transposed[:, : len(rows)], rows)


@routine
def _write_columns(out: Rows, columns: Array, rows: Array, transposed: Array) -> None:
    transpose(rows, transposed[:, : len(rows)])
    for c in range(len(rows)):
        write(out, columns[_ROW, c], row_of(rows, c))


@routine
def _place_keys(key_mask: Array, batch: int, first: int, origin: int, places: Array) -> None:
    """Each key's position as `ends` counts them, or −1 if it is masked."""
    for n in range(len(places)):
        is_masked = key_mask.size > 0 and not key_mask[batch, first + n]
        places[n] = -1 if is_masked else first + n - origin


@routine
def _dropout_factors(plan: _Plan, columns: Array, first: int, gain: float, factors: Array) -> None:
    streams, starts = row_of(columns, _STREAM), row_of(columns, _FIRST)
    threshold, kept, dropped = np.uint64(plan.threshold), like(gain, factors), like(0, factors)
    for n in range(len(factors)):
        row = row_of(factors, n)
        for c in range(_COLUMNS):
            bits = random_bits(np.uint64(streams[c]), np.uint64(first + n - starts[c]))
            row[c] = kept if bits >= threshold else dropped


@inline
def _masked(score: Any, place: Any, first: Any, stop: Any) -> Any:
    return select(first <= place, select(stop > place, score, -math.inf), -math.inf)


@parallel
def _forward(
    start: int,
    stop: int,
    unit: Unit | None,
    q: Rows,
    k: Rows,
    v: Rows,
    plan: _Plan,
    seen: Array,
    key_mask: Array,
    scale: float,
    gain: float,
    y: Rows,
    lse: Array,
) -> None:
    """An item is a block of columns. Online softmax: Milakov and Gimelshein, arXiv 1805.02867."""
    columns, ends = scratch((4, _COLUMNS), np.int64), scratch((2, _COLUMNS), q.dtype)
    q_rows, q_transposed = _column_tiles(q)
    y_rows, y_transposed = _column_tiles(v)
    k_buffer, v_buffer = scratch((_KEYS, k.width), q.dtype), scratch((_KEYS, v.width), q.dtype)
    scores, factors = scratch((_KEYS, _COLUMNS), q.dtype), scratch((_KEYS, _COLUMNS), q.dtype)
    peaks, totals = scratch(_COLUMNS, q.dtype), scratch(_COLUMNS, q.dtype)
    places, zero, step = scratch(_KEYS, q.dtype), splat(like(0, q)), lanes(scores)
    for item in range(start, stop):
        key_head, block = divmod(item, plan.blocks)
        count, width = _describe(plan, seen, key_head, block, columns, ends)
        _fetch_columns(q, columns, count, q_rows[:width], q_transposed)
        for j in range(0, width, step):
            vstore(peaks, j, zero - math.inf)
            vstore(totals, j, zero)
            for e in range(v.width):
                vstore(y_transposed, (e, j), zero)

        origin, limit = columns[_FIRST, 0], columns[_STOP, count - 1]
        begin = origin  # Rows that are padded on the left spend no time on their padding.
        while key_mask.size and begin < limit and not key_mask[key_head // plan.groups, begin]:
            begin += 1
        for first in range(begin, limit, _KEYS):
            size = min(_KEYS, limit - first)
            keys = operand_tile(unit, k, key_head * plan.keys + first, k_buffer[:size])
            values = operand_tile(unit, v, key_head * plan.keys + first, v_buffer[:size])
            _place_keys(key_mask, key_head // plan.groups, first, origin, places[:size])
            if plan.threshold:
                _dropout_factors(plan, columns, first, gain, factors[:size])
            product_on(unit, scores[:size, :width], keys, q_transposed[:, :width], scale, 0.0)
            for j in range(0, width, step):
                low, high = vload(ends, (0, j)), vload(ends, (1, j))
                peak = old_peak = vload(peaks, j)
                for n in range(size):
                    score = _masked(vload(scores, (n, j)), places[n], low, high)
                    vstore(scores, (n, j), score)
                    peak = select(score > peak, score, peak)
                vstore(peaks, j, peak)
                peak = select(peak == -math.inf, zero, peak)
                rescale, total = exp(old_peak - peak), zero
                for n in range(size):
                    weight = exp(vload(scores, (n, j)) - peak)
                    total += weight
                    kept = weight * vload(factors, (n, j)) if plan.threshold else weight
                    vstore(scores, (n, j), kept)
                vstore(totals, j, vload(totals, j) * rescale + total)
                for e in range(v.width):
                    vstore(y_transposed, (e, j), vload(y_transposed, (e, j)) * rescale)
            product_on(unit, y_transposed[:, :width], values.T, scores[:size, :width], 1.0, 1.0)

        for j in range(0, width, step):
            total = vload(totals, j)
            vstore(peaks, j, select(total == 0, zero, vload(peaks, j) + log(total)))
            share = select(total == 0, zero, 1 / total)
            for e in range(v.width):
                vstore(y_transposed, (e, j), vload(y_transposed, (e, j)) * share)
        for c in range(count):
            lse[columns[_ROW, c]] = peaks[c]
        _write_columns(y, columns, y_rows[:count], y_transposed)


@parallel
def _backward(
    start: int,
    stop: int,
    unit: Unit | None,
    q: Rows,
    k: Rows,
    v: Rows,
    plan: _Plan,
    seen: Array,
    key_mask: Array,
    scale: float,
    gain: float,
    y: Rows,
    lse: Array,
    grad: Rows,
    dq: Rows,
    dk: Array,
    dv: Array,
    first_part: int,
    parts: int,
) -> None:
    """An item is a part of a key head's blocks of columns, with its own sums dk and dv.

    A part has one block in every `parts`, and this call takes some parts from `first_part` on.
    """
    columns, ends = scratch((4, _COLUMNS), np.int64), scratch((2, _COLUMNS), q.dtype)
    q_rows, q_transposed = _column_tiles(q)
    g_rows, g_transposed = _column_tiles(v)
    k_buffer, v_buffer = scratch((_KEYS, k.width), q.dtype), scratch((_KEYS, v.width), q.dtype)
    scores, dscores = scratch((_KEYS, _COLUMNS), q.dtype), scratch((_KEYS, _COLUMNS), q.dtype)
    factors, dq_transposed = (
        scratch((_KEYS, _COLUMNS), q.dtype),
        scratch((q.width, _COLUMNS), q.dtype),
    )
    logsumexps, deltas = scratch(_COLUMNS, q.dtype), scratch(_COLUMNS, q.dtype)
    places, zero, step = scratch(_KEYS, q.dtype), splat(like(0, q)), lanes(scores)
    taken = len(dk) // (k.count // plan.keys)
    for item in range(start, stop):
        key_head, part = divmod(item, taken)
        dkeys, dvalues = dk[item], dv[item]
        for block in range(first_part + part, plan.blocks, parts):
            count, width = _describe(plan, seen, key_head, block, columns, ends)
            _fetch_columns(q, columns, count, q_rows[:width], q_transposed)
            _fetch_columns(grad, columns, count, g_rows[:width], g_transposed)
            for c in range(width):
                output, along = read(y, columns[_ROW, c], row_of(v_buffer, 0)), new_total(y)
                for j in range(0, v.width, step):
                    along = add_product(along, take(output, j), take(row_of(g_rows, c), j))
                logsumexps[c], deltas[c] = lse[columns[_ROW, c]], vsum(along)
            for d in range(q.width):
                for j in range(0, width, step):
                    vstore(dq_transposed, (d, j), zero)

            origin, limit = columns[_FIRST, 0], columns[_STOP, count - 1]
            for first in range(origin, limit, _KEYS):
                size = min(_KEYS, limit - first)
                keys = operand_tile(unit, k, key_head * plan.keys + first, k_buffer[:size])
                values = operand_tile(unit, v, key_head * plan.keys + first, v_buffer[:size])
                _place_keys(key_mask, key_head // plan.groups, first, origin, places[:size])
                if plan.threshold:
                    _dropout_factors(plan, columns, first, gain, factors[:size])
                product_on(unit, scores[:size, :width], keys, q_transposed[:, :width], scale, 0.0)
                product_on(unit, dscores[:size, :width], values, g_transposed[:, :width], 1.0, 0.0)
                for j in range(0, width, step):
                    low, high = vload(ends, (0, j)), vload(ends, (1, j))
                    shift, delta = vload(logsumexps, j), vload(deltas, j)
                    for n in range(size):
                        weight = exp(_masked(vload(scores, (n, j)) - shift, places[n], low, high))
                        factor = vload(factors, (n, j)) if plan.threshold else zero + 1
                        vstore(scores, (n, j), weight * factor)
                        vstore(
                            dscores, (n, j), weight * fma(vload(dscores, (n, j)), factor, -delta)
                        )
                last = first + size
                product_on(
                    unit, dvalues[first:last], scores[:size, :count], g_rows[:count], 1.0, 1.0
                )
                product_on(
                    unit, dkeys[first:last], dscores[:size, :count], q_rows[:count], scale, 1.0
                )
                product_on(
                    unit, dq_transposed[:, :width], keys.T, dscores[:size, :width], scale, 1.0
                )
            _write_columns(dq, columns, q_rows[:count], dq_transposed)


@parallel
def _sum_parts(start: int, stop: int, parts: Array, out: Rows) -> None:
    """parts [key heads, n, Sk, D] → out. An item is a row."""
    total = scratch(out.width, out.dtype)
    for i in range(start, stop):
        key_head, key = divmod(i, parts.shape[2])
        for j in range(0, out.width, lanes(total)):
            value = splat(like(0, out))
            for part in range(parts.shape[1]):
                value += vload(parts, (key_head, part, key, j), out.width - j)
            put(total, j, value)
        write(out, i, total)


def _arguments(
    q: Array, k: Array, v: Array, scale: float, pattern: Pattern
) -> tuple[_Plan, int, tuple[Any, ...]]:
    """The plan, the cost of one block of columns, and what both kernels take first."""
    (_, heads, queries, _), (_, groups, keys, _) = q.shape, k.shape
    key = threshold = 0
    if pattern.dropout:
        bits = key_of(pattern.seed), threshold_of(pattern.dropout)
        key, threshold = np.array(bits, np.uint64).view(np.int64).tolist()
    blocks = -(-queries * (heads // groups) // _COLUMNS)
    plan = _Plan(
        heads,
        groups,
        queries,
        keys,
        blocks,
        key,
        threshold,
        pattern.first_token,
        pattern.first_head,
    )
    seen = np.array([pattern.first, pattern.stop], np.int64)
    key_mask = _NO_MASK if pattern.key_mask is None else pattern.key_mask.copy()
    cost = keys * (q.shape[3] + v.shape[3]) * -(-min(_COLUMNS, queries * heads // groups) // 16)
    gain = 1 / (1 - pattern.dropout)
    # Decoding has too few columns to fill a unit's block.
    unit = (
        unit_for(q.dtype, k.dtype, v.dtype)
        if queries * heads >= _MIN_UNIT_COLUMNS * groups
        else None
    )
    return plan, cost, (unit, Rows(q), Rows(k), Rows(v), plan, seen, key_mask, float(scale), gain)


@replaces(portable.flash_forward, when=forward_is_tuned)
def flash_forward(
    backend: Backend, q: Array, k: Array, v: Array, scale: float, pattern: Pattern
) -> tuple[Array, Array]:
    y, lse = empty_heads(backend, q, v.shape[3], q.dtype), backend.empty(q.shape[:3], FLOAT32)
    plan, cost, arguments = _arguments(q, k, v, scale, pattern)
    _forward.run(len(k) * plan.groups * plan.blocks, cost, *arguments, Rows(y), lse.reshape(-1))
    return y, lse


@replaces(
    portable.flash_backward, when=lambda _, grad, q, *rest: q.dtype in TUNED_DTYPES and len(q)
)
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
    dq, dk, dv = (empty_heads(backend, x, x.shape[3], x.dtype) for x in (q, k, v))
    plan, cost, arguments = _arguments(q, k, v, scale, pattern)
    key_heads = len(k) * plan.groups
    parts = max(1, min(_MIN_ITEMS // key_heads, plan.blocks // _MIN_BLOCKS_PER_PART))
    at_once = _parts_at_once(parts, key_heads, (k.size + v.size) * FLOAT32.itemsize)
    totals: list[Array] = []
    for first in range(0, parts, at_once):
        taken = min(at_once, parts - first)
        sums = [backend.zeros((key_heads, taken, *x.shape[2:]), FLOAT32) for x in (k, v)]
        outputs = Rows(dq), *(x.reshape(key_heads * taken, *x.shape[2:]) for x in sums)
        inputs = *arguments, Rows(y), lse.reshape(-1), Rows(grad)
        work = 2 * cost * plan.blocks // parts
        _backward.run(key_heads * taken, work, *inputs, *outputs, first, parts)
        totals = sums if at_once == parts else _carried(backend, totals, sums)
        del sums, outputs
    for by_part, total in zip(totals, (dk, dv), strict=True):
        _sum_parts.run(key_heads * plan.keys, by_part[0, :, 0].size, by_part, Rows(total))
    return dq, dk, dv


def _parts_at_once(parts: int, key_heads: int, bytes_a_part: int) -> int:
    """Each has sums as large as all keys and values, so long ones come in turns of the threads."""
    if parts * bytes_a_part <= _MAX_SUM_BYTES:
        return parts
    return min(parts, thread_count() // math.gcd(thread_count(), key_heads))


def _carried(backend: Backend, totals: list[Array], sums: list[Array]) -> list[Array]:
    """In `_sum_parts`' order, so that the bits do not depend on the turns."""
    totals = totals or [backend.zeros(x[:, :1].shape, FLOAT32) for x in sums]
    for total, by_part in zip(totals, sums, strict=True):
        for part in range(by_part.shape[1]):
            total[:, 0] += by_part[:, part]
    return totals
