"""One token of the gated delta rule, for decoding. The work is to read and write the state once.

P = diag(exp g)·S      u = β(v − Pᵀk)      S ← P + k·uᵀ      o = s·Sᵀq
"""

from ruda_np.backend import Array
from ruda_np_cpu.kernels._delta_chunk import normalise
from ruda_np_cpu.kernels._scan_tiles import clear, load_padded
from ruda_np_cpu.kernels._spans import put, take
from ruda_np_cpu.runtime import (
    Rows,
    exp,
    fetch,
    fma,
    lanes,
    parallel,
    read_tile,
    routine,
    row_of,
    scratch,
    target_tile,
    vload,
    vstore,
    write,
)

# The rows of an item's two tiles.
_QUERY, _KEY, _DECAY, _FACTOR = range(4)
_OUTPUT, _UPDATE = range(2)


@routine
def _write_and_read(new: Array, state: Array, keys: Array, values: Array, beta: float) -> None:
    """`values` enter as zeros and v."""
    output, update = row_of(values, _OUTPUT), row_of(values, _UPDATE)
    for i in range(len(state)):
        row, probe = row_of(state, i), keys[_KEY, i] * keys[_DECAY, i]
        for j in range(0, len(row), lanes(row)):
            vstore(update, j, fma(take(row, j), -probe, vload(update, j)))
    for j in range(0, len(update), lanes(update)):
        vstore(update, j, vload(update, j) * beta)
    for i in range(len(state)):
        row, new_row = row_of(state, i), row_of(new, i)
        query, key, decay = keys[_QUERY, i], keys[_KEY, i], keys[_DECAY, i]
        for j in range(0, len(row), lanes(row)):
            entry = fma(take(row, j), decay, vload(update, j) * key)
            put(new_row, j, entry)
            vstore(output, j, fma(entry, query, vload(output, j)))


@parallel
def step(
    start: int,
    stop: int,
    group: int,
    scale: float,
    l2norm: bool,
    q: Rows,
    k: Rows,
    v: Rows,
    beta: Rows,
    g: Rows,
    state: Rows,
    output: Rows,
    new_state: Rows,
) -> None:
    """An item is one value head of one sequence. A row of g has one log decay, or K."""
    keys = scratch((4, k.width + -k.width % lanes(k)), k.dtype)
    values = scratch((2, v.width + -v.width % lanes(v)), v.dtype)
    widened, strength = scratch((k.width, v.width), v.dtype), scratch(1, v.dtype)
    query, key, decays = keys[_QUERY : _QUERY + 1], keys[_KEY : _KEY + 1], keys[_DECAY : _DECAY + 1]
    for item in range(start, stop):
        load_padded(query, q, item // group, 0, q.width)
        load_padded(key, k, item // group, 0, k.width)
        normalise(query, keys[_FACTOR], scale, l2norm)
        normalise(key, keys[_FACTOR], 1.0, l2norm)
        load_padded(decays, g, item, 0, g.width)
        for c in range(g.width, k.width):
            decays[0, c] = decays[0, 0]
        for c in range(0, k.width, lanes(keys)):
            vstore(decays, (0, c), exp(vload(decays, (0, c))))
        clear(values)
        fetch(v, item, values[_UPDATE, : v.width])
        fetch(beta, item, strength)
        old = read_tile(state, item * k.width, widened)
        new = target_tile(new_state, item * k.width, widened)  # a view: it has the work dtype
        _write_and_read(new, old, keys, values, strength[0])
        write(output, item, values[_OUTPUT, : v.width])
