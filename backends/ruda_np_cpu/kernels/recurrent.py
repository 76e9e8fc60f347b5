"""The time loops of the RNN, GRU and LSTM. Each thread takes its own rows of the batch."""

from ruda_np.backend import Array, Backend, replaces
from ruda_np.backend.portable import recurrent as portable
from ruda_np_cpu.runtime import (
    block_range,
    inline,
    like,
    parallel,
    product,
    routine,
    scratch,
    sigmoid,
    tanh,
)
from ruda_np_cpu.runtime.launch import RangeKernel
from ruda_np_cpu.runtime.processor import VECTOR_BYTES
from ruda_np_cpu.runtime.tiles import WIDE_VECTORS
from ruda_np_cpu.threads import thread_count

_MIN_STEPS = 2  # a single step does not repay the rearranging of the weight


def _panels(backend: Backend, matrix: Array) -> Array:
    """[K, N] → [panels, K, width], so that the columns of a register tile lie together."""
    width = WIDE_VECTORS * VECTOR_BYTES // matrix.itemsize
    panels = backend.empty((-(-matrix.shape[1] // width), len(matrix), width), matrix.dtype)
    for index, panel in enumerate(panels):
        columns = matrix[:, index * width : (index + 1) * width]
        panel[:, : columns.shape[1]] = columns
    return panels


@routine
def _multiply(out: Array, rows: Array, panels: Array, keep: float) -> None:
    """out = rows·matrix + keep·out."""
    width = panels.shape[2]
    for index in range(len(panels)):
        columns = out[:, index * width : (index + 1) * width]
        product(columns, rows, panels[index][:, : columns.shape[1]], 1.0, keep)


@parallel
def _rnn_states(
    start: int,
    stop: int,
    blocks: int,
    gates: Array,
    panels: Array,
    bias: Array,
    first_state: Array,
    states: Array,
) -> None:
    for block in range(start, stop):
        first, last = block_range(block, blocks, len(gates))
        h, a = first_state[first:last], scratch((last - first, len(bias)), gates.dtype)
        for t in range(gates.shape[1]):
            _multiply(a, h, panels, 0.0)
            for b in range(last - first):
                for j in range(len(bias)):
                    h[b, j] = tanh(gates[first + b, t, j] + a[b, j] + bias[j])
                _copy(states[first + b, t], h[b])


@parallel
def _rnn_gradients(
    start: int,
    stop: int,
    blocks: int,
    states: Array,
    panels: Array,
    grad: Array,
    dgates: Array,
    dfirst: Array,
) -> None:
    one = like(1, states)
    for block in range(start, stop):
        first, last = block_range(block, blocks, len(states))
        dh, da = dfirst[first:last], scratch((last - first, states.shape[2]), states.dtype)
        for t in range(states.shape[1] - 1, -1, -1):
            for b in range(last - first):
                h, g = states[first + b, t], grad[first + b, t]
                for j in range(len(h)):
                    da[b, j] = (dh[b, j] + g[j]) * (one - h[j] * h[j])
                _copy(dgates[first + b, t], da[b])
            _multiply(dh, da, panels, 0.0)


@routine
def _gru_gates(out: Array, gates: Array, a: Array) -> None:
    """The reset gate, the update gate and the candidate of one row, side by side."""
    gated = len(a) // 3 * 2
    for j in range(gated):
        out[j] = sigmoid(gates[j] + a[j])
    candidate, i_candidate, a_candidate = out[gated:], gates[gated:], a[gated:]
    for j in range(len(candidate)):
        candidate[j] = tanh(i_candidate[j] + out[j] * a_candidate[j])


@parallel
def _gru_states(
    start: int,
    stop: int,
    blocks: int,
    gates: Array,
    panels: Array,
    bias: Array,
    first_state: Array,
    states: Array,
) -> None:
    size, values = states.shape[2], scratch(len(bias), gates.dtype)
    _, update, candidate = _thirds(values)
    for block in range(start, stop):
        first, last = block_range(block, blocks, len(gates))
        h, a = first_state[first:last], scratch((last - first, len(bias)), gates.dtype)
        for t in range(gates.shape[1]):
            for b in range(last - first):
                _copy(a[b], bias)
            _multiply(a, h, panels, 1.0)
            for b in range(last - first):
                _gru_gates(values, gates[first + b, t], a[b])
                for j in range(size):
                    h[b, j] = candidate[j] + update[j] * (h[b, j] - candidate[j])
                _copy(states[first + b, t], h[b])


@parallel
def _gru_gradients(
    start: int,
    stop: int,
    blocks: int,
    gates: Array,
    previous: Array,
    panels: Array,
    grad: Array,
    a: Array,
    dgates: Array,
    dfirst: Array,
) -> None:
    one, values = like(1, gates), scratch(gates.shape[2], gates.dtype)
    reset, update, candidate = _thirds(values)
    for block in range(start, stop):
        first, last = block_range(block, blocks, len(gates))
        dh, da = dfirst[first:last], scratch((last - first, len(values)), gates.dtype)
        for t in range(gates.shape[1] - 1, -1, -1):
            for b in range(last - first):
                h, g, own_a = previous[first + b, t], grad[first + b, t], a[first + b, t]
                _gru_gates(values, gates[first + b, t], own_a)
                a_candidate, (dreset, dupdate, dcandidate) = _thirds(own_a)[2], _thirds(da[b])
                # Two loops, because one with so many arrays is not vectorised.
                for j in range(len(h)):
                    total = dh[b, j] + g[j]
                    dh[b, j], kept = total * update[j], total * (one - update[j])
                    dcandidate[j] = kept * (one - candidate[j] * candidate[j])
                    dupdate[j] = kept * update[j] * (h[j] - candidate[j])
                for j in range(len(h)):
                    dreset[j] = dcandidate[j] * a_candidate[j] * reset[j] * (one - reset[j])
                _copy(dgates[first + b, t], da[b])
                for j in range(len(h)):
                    dcandidate[j] *= reset[j]
                _copy(own_a, da[b])
            _multiply(dh, da, panels, 1.0)


@parallel
def _lstm_states(
    start: int,
    stop: int,
    blocks: int,
    gates: Array,
    panels: Array,
    bias: Array,
    states: Array,
    cells: Array,
    opened: Array,
) -> None:
    size = states.shape[2]
    for block in range(start, stop):
        first, last = block_range(block, blocks, len(gates))
        h = scratch((last - first, size), gates.dtype)
        a = scratch((last - first, len(bias)), gates.dtype)
        for b in range(last - first):
            _copy(h[b], states[first + b, 0])
        for t in range(gates.shape[1]):
            _multiply(a, h, panels, 0.0)
            for b in range(last - first):
                total, row = a[b], opened[first + b, t]
                for j in range(len(bias)):
                    total[j] += gates[first + b, t, j] + bias[j]
                    row[j] = sigmoid(total[j])
                (i, f, g, o), candidate = _quarters(row), _quarters(total)[2]
                before, c = cells[first + b, t], cells[first + b, t + 1]
                for j in range(size):
                    g[j] = tanh(candidate[j])
                for j in range(size):
                    c[j] = f[j] * before[j] + i[j] * g[j]
                for j in range(size):
                    h[b, j] = o[j] * tanh(c[j])
                _copy(states[first + b, t + 1], h[b])


@parallel
def _lstm_gradients(
    start: int,
    stop: int,
    blocks: int,
    opened: Array,
    cells: Array,
    panels: Array,
    grad: Array,
    dgates: Array,
    dfirst: Array,
    dcell: Array,
) -> None:
    one, size = like(1, opened), grad.shape[2]
    squashed = scratch(size, opened.dtype)
    for block in range(start, stop):
        first, last = block_range(block, blocks, len(opened))
        dh, da = dfirst[first:last], scratch((last - first, 4 * size), opened.dtype)
        for t in range(opened.shape[1] - 1, -1, -1):
            for b in range(last - first):
                (i, f, g, o), (di, df, dg, do) = _quarters(opened[first + b, t]), _quarters(da[b])
                before, c, dc = cells[first + b, t], cells[first + b, t + 1], dcell[first + b]
                # Several loops, because one with so many arrays is not vectorised.
                for j in range(size):
                    squashed[j] = tanh(c[j])
                for j in range(size):
                    through = (dh[b, j] + grad[first + b, t, j]) * o[j]
                    do[j] = through * squashed[j] * (one - o[j])
                    dc[j] += through * (one - squashed[j] * squashed[j])
                for j in range(size):
                    di[j] = dc[j] * g[j] * i[j] * (one - i[j])
                    dg[j] = dc[j] * i[j] * (one - g[j] * g[j])
                for j in range(size):
                    dc[j] *= f[j]
                    df[j] = dc[j] * before[j] * (one - f[j])
                _copy(dgates[first + b, t], da[b])
            _multiply(dh, da, panels, 0.0)


@inline
def _copy(out: Array, row: Array) -> None:
    for j in range(len(row)):
        out[j] = row[j]


@inline
def _thirds(row: Array) -> tuple[Array, Array, Array]:
    size = len(row) // 3
    return row[:size], row[size : 2 * size], row[2 * size :]


@inline
def _quarters(row: Array) -> tuple[Array, Array, Array, Array]:
    size = len(row) // 4
    return row[:size], row[size : 2 * size], row[2 * size : 3 * size], row[3 * size :]


def _run(backend: Backend, kernel: RangeKernel, weight: Array, *arrays: Array) -> None:
    """As few blocks as threads: each reads the whole weight at every step."""
    batch, steps = arrays[0].shape[:2]
    blocks = min(batch, thread_count())
    cost = batch * steps * weight.size // 16 // max(blocks, 1)
    kernel.run(blocks, cost, blocks, *map(backend.contiguous, arrays))


def _states(
    backend: Backend, kernel: RangeKernel, gates: Array, weight: Array, bias: Array, h: Array
) -> Array:
    states = backend.empty((*gates.shape[:2], h.shape[1]), gates.dtype)
    _run(backend, kernel, weight, gates, _panels(backend, weight.T), bias, backend.copy(h), states)
    return states


def _has_enough_steps(_backend: Backend, sequences: Array, *_: Array) -> bool:
    return sequences.shape[1] >= _MIN_STEPS


@replaces(portable.rnn_states, when=_has_enough_steps)
def rnn_states(backend: Backend, gates: Array, weight: Array, bias: Array, h: Array) -> Array:
    return _states(backend, _rnn_states, gates, weight, bias, h)


@replaces(portable.gru_states, when=_has_enough_steps)
def gru_states(backend: Backend, gates: Array, weight: Array, bias: Array, h: Array) -> Array:
    return _states(backend, _gru_states, gates, weight, bias, h)


@replaces(portable.rnn_gradients, when=_has_enough_steps)
def rnn_gradients(
    backend: Backend, states: Array, weight: Array, grad: Array
) -> tuple[Array, Array]:
    results = backend.empty(grad.shape, grad.dtype), backend.zeros(grad[:, 0].shape, grad.dtype)
    _run(backend, _rnn_gradients, weight, states, _panels(backend, weight), grad, *results)
    return results


@replaces(portable.gru_gradients, when=_has_enough_steps)
def gru_gradients(
    backend: Backend, gates: Array, previous: Array, weight: Array, grad: Array, a: Array
) -> tuple[Array, Array]:
    results = backend.empty(gates.shape, grad.dtype), backend.zeros(grad[:, 0].shape, grad.dtype)
    panels = _panels(backend, weight)
    _run(backend, _gru_gradients, weight, gates, previous, panels, grad, a, *results)
    return results


@replaces(portable.lstm_states, when=_has_enough_steps)
def lstm_states(
    backend: Backend, gates: Array, weight: Array, bias: Array, states: Array, cells: Array
) -> Array:
    opened, panels = backend.empty(gates.shape, gates.dtype), _panels(backend, weight.T)
    _run(backend, _lstm_states, weight, gates, panels, bias, states, cells, opened)
    return opened


@replaces(portable.lstm_gradients, when=_has_enough_steps)
def lstm_gradients(
    backend: Backend, opened: Array, cells: Array, weight: Array, grad: Array, dc: Array
) -> tuple[Array, Array, Array]:
    dgates, dh = backend.empty(opened.shape, grad.dtype), backend.zeros(dc.shape, grad.dtype)
    results, panels = (dgates, dh, backend.copy(dc)), _panels(backend, weight)
    _run(backend, _lstm_gradients, weight, opened, cells, panels, grad, *results)
    return results
