"""The compiled loops over blocks of the grid. Images, features and weights are flat."""

from ruda_np.backend import Array
from ruda_np.backend.portable.windows import Pair
from ruda_np_cpu.kernels._scan_tiles import clear
from ruda_np_cpu.kernels._spans import take
from ruda_np_cpu.kernels.convolution.grid import Side, copy_in, copy_out, find_runs
from ruda_np_cpu.kernels.convolution.plans import CACHE_BYTES, Plan
from ruda_np_cpu.kernels.convolution.tiles import (
    DOT_ROWS,
    DOT_TERMS,
    FEW_FILTER_ROWS,
    FILTER_ROWS,
    FILTER_VECTORS,
    SINGLE_DOT_TERMS,
    SINGLE_FILTER_VECTORS,
    dot_tile,
    few_filter_tile,
    filter_tile,
    single_dot_tile,
    single_filter_tile,
)
from ruda_np_cpu.runtime import (
    block_range,
    inline,
    lanes,
    new_total,
    parallel,
    routine,
    row_of,
    scratch,
    vsum,
)


@inline
def _buffer(side: Side, channels: int, model: Array) -> Array:
    return scratch((channels, len(side.phases) * side.pitch), model.dtype)


@inline
def _units_of(part: int, start: int, stop: int, units: int) -> range:
    return range(max(start - part * units, 0), min(stop - part * units, units))


@inline
def _tile_height(rows: int) -> int:
    if rows >= FILTER_ROWS:
        return FILTER_ROWS
    return FEW_FILTER_ROWS if rows >= FEW_FILTER_ROWS else 1


@inline
def _filter_rows(
    out: Array,
    pixels: Array,
    weight: Array,
    terms: Array,
    column: int,
    cells: int,
    filters: Pair,
    rows: int,
) -> None:
    """`filters` is the place of the first row's weights, and the distance to the next row's."""
    first, step = filters
    vectors = SINGLE_FILTER_VECTORS if rows == 1 else FILTER_VECTORS
    for cell in range(0, cells, vectors * lanes(pixels)):
        if rows == FILTER_ROWS:
            filter_tile(out, pixels, weight, terms, column + cell, cell, first, step)
        elif rows == FEW_FILTER_ROWS:
            few_filter_tile(out, pixels, weight, terms, column + cell, cell, first, step)
        else:
            single_filter_tile(out, pixels, weight, terms, column + cell, cell, first, step)


@parallel
def apply_filters(
    start: int,
    stop: int,
    plan: Plan,
    phase_terms: Array,
    steps: Pair,
    x: Array,
    weight: Array,
    bias: Array,
    y: Array,
) -> None:
    source, target, units = plan.source, plan.target, plan.groups * plan.slabs
    inputs, outputs = source.shape[1] // plan.groups, target.shape[1] // plan.groups
    pixels, sums = _buffer(source, inputs, x), _buffer(target, FILTER_ROWS, x)
    for part in range(start // units, (stop - 1) // units + 1):
        first, last = part * plan.block, min((part + 1) * plan.block, plan.cells)
        reads, writes = find_runs(source, first, last), find_runs(target, first, last)
        clear(pixels)
        for unit in _units_of(part, start, stop, units):
            group = unit // plan.slabs
            copy_in(pixels, x, source, reads, group * inputs, inputs)
            top, bottom = block_range(unit % plan.slabs, plan.slabs, -(-outputs // FILTER_ROWS))
            row, end = top * FILTER_ROWS, min(bottom * FILTER_ROWS, outputs)
            while row < end:
                rows = _tile_height(end - row)
                filters = group * steps[0] + row * steps[1], steps[1]
                for phase in range(len(target.phases)):
                    terms = plan.terms[phase_terms[phase] : phase_terms[phase + 1]]
                    column = phase * target.pitch
                    _filter_rows(sums, pixels, weight, terms, column, last - first, filters, rows)
                copy_out(sums, y, target, writes, group * outputs + row, rows, bias)
                row += rows


@routine
def _add_dots(
    sums: Array, pixels: Array, values: Array, terms: Array, cells: int, first: int
) -> None:
    """sums[o, first + k] += values[o]·(the pixels of term k)."""
    tile = scratch(DOT_ROWS * DOT_TERMS + lanes(pixels), pixels.dtype)
    tiled = len(values) - len(values) % DOT_ROWS
    for row in range(0, tiled, DOT_ROWS):
        for term in range(0, len(terms), DOT_TERMS):
            dot_tile(tile, pixels, values, terms, row, term, cells)
            for i in range(DOT_ROWS):
                for k in range(min(DOT_TERMS, len(terms) - term)):
                    sums[row + i, first + term + k] += tile[i * DOT_TERMS + k]
    for row in range(tiled, len(values)):
        for term in range(0, len(terms), SINGLE_DOT_TERMS):
            single_dot_tile(tile, pixels, values, terms, row, term, cells)
            for k in range(min(SINGLE_DOT_TERMS, len(terms) - term)):
                sums[row, first + term + k] += tile[k]


@parallel
def add_correlations(
    start: int, stop: int, plan: Plan, image: Array, features: Array, sums: Array
) -> None:
    """Adds each part's share of the weight's gradient to sums [parts, O, I/groups·taps]."""
    source, target, units = plan.source, plan.target, plan.groups * plan.slabs
    inputs, outputs = source.shape[1] // plan.groups, target.shape[1] // plan.groups
    taps = len(plan.terms) // inputs
    batch = min(max(CACHE_BYTES // (len(source.phases) * source.pitch * image.itemsize), 1), inputs)
    pixels, values = _buffer(source, batch, image), _buffer(target, outputs, image)
    for part in range(start // units, (stop - 1) // units + 1):
        begin, end = block_range(part, plan.parts, -(-plan.cells // plan.block))
        for block in range(begin, end):
            first, last = block * plan.block, min((block + 1) * plan.block, plan.cells)
            image_runs = find_runs(source, first, last)
            feature_runs = find_runs(target, first, last)
            clear(pixels)
            clear(values)
            for unit in _units_of(part, start, stop, units):
                group = unit // plan.slabs
                copy_in(values, features, target, feature_runs, group * outputs, outputs)
                own = sums[part][group * outputs : (group + 1) * outputs]
                low, high = block_range(unit % plan.slabs, plan.slabs, inputs)
                for channel in range(low, high, batch):
                    count = min(batch, high - channel)
                    copy_in(pixels, image, source, image_runs, group * inputs + channel, count)
                    terms = plan.terms[: count * taps]
                    _add_dots(own, pixels, values, terms, last - first, channel * taps)


@parallel
def sum_planes(start: int, stop: int, planes: Array, sums: Array) -> None:
    for i in range(start, stop):
        plane, total = row_of(planes, i), new_total(planes)
        for j in range(0, len(plane), lanes(plane)):
            total += take(plane, j)
        sums[i] = vsum(total)
