"""How one convolution is cut into blocks of the grid, and where each term's operands lie."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ruda_np.backend import HostArray, Shape
from ruda_np.backend.portable.windows import Pair, Windows
from ruda_np_cpu.kernels.convolution.grid import Grid, Side, grid_of
from ruda_np_cpu.kernels.convolution.tiles import FILTER_ROWS, SINGLE_FILTER_VECTORS
from ruda_np_cpu.runtime.processor import VECTOR_BYTES

CACHE_BYTES = 384 << 10
"""What an operand may take, if it is to stay in a core's L2 cache."""

_MIN_FILTER_CELLS, _MAX_FILTER_CELLS = 192, 2048
_DOT_CELLS = 1536
_MAX_PARTS = 16


class Plan(NamedTuple):
    """Work items are (part, group, slab). A part is a run of blocks, a slab one of channels."""

    source: Side
    target: Side
    terms: HostArray
    groups: int
    cells: int
    block: int
    parts: int
    slabs: int

    @property
    def items(self) -> int:
        return self.parts * self.groups * self.slabs

    @property
    def item_cost(self) -> int:
        per_cell = (len(self.terms) // 16 + 2) * self.target.shape[1]
        return per_cell * self.cells // self.items


class FilterPlan(NamedTuple):
    plan: Plan
    phase_terms: HostArray
    """Target phase p sums terms `phase_terms[p]` to `phase_terms[p + 1]`."""

    weight_steps: Pair
    """The distances in the weight between groups, and between a group's target channels."""


@functools.lru_cache
def filter_plan(
    windows: Windows,
    batch: int,
    weight: Shape,
    groups: int,
    itemsize: int,
    threads: int,
    *,
    transposed: bool,
) -> FilterPlan:
    """From image to features, or back if `transposed`."""
    grid, (outputs, inputs) = grid_of(windows), (weight[0] // groups, weight[1])
    taps, cells = np.arange(len(grid.shifts)), batch * grid.height * grid.width
    if transposed:
        axes = (range(min(axis.stride, axis.pixels)) for axis in windows)
        phases = [(row, column) for row, column in itertools.product(*axes)]
        held = max(outputs, FILTER_ROWS * len(phases))
    else:
        phases = sorted(set(grid.phases))
        held = inputs * len(phases)
    wanted = min(max(CACHE_BYTES // (held * itemsize), _MIN_FILTER_CELLS), _MAX_FILTER_CELLS)
    block = _block_size(grid, cells, wanted, itemsize, threads)
    parts = -(-cells // block)
    image, features = _sides(windows, batch, weight, groups, phases, block, itemsize, transposed)

    if transposed:
        by_phase = [
            _terms(
                np.arange(outputs) * features.pitch + features.margins[0],
                np.arange(outputs) * inputs * len(taps),
                -np.array(grid.shifts)[own],
                own,
            )
            for own in (taps[[tap == phase for tap in grid.phases]] for phase in phases)
        ]
        source, target, channel_step = features, image, len(taps)
    else:
        by_phase = [_image_terms(grid, image, phases, inputs)]
        source, target, channel_step = image, features, inputs * len(taps)
    slabs = _slab_count(parts * groups, target.shape[1] // groups // FILTER_ROWS, threads)
    plan = Plan(source, target, np.concatenate(by_phase), groups, cells, block, parts, slabs)
    ends = np.cumsum([0, *map(len, by_phase)])
    return FilterPlan(plan, ends, (outputs * inputs * len(taps), channel_step))


@functools.lru_cache
def dot_plan(
    windows: Windows, batch: int, weight: Shape, groups: int, itemsize: int, threads: int
) -> Plan:
    """For the weight's gradient. Parts have their own sums, so the threads do not decide them."""
    grid = grid_of(windows)
    cells, phases = batch * grid.height * grid.width, sorted(set(grid.phases))
    block = _block_size(grid, cells, _DOT_CELLS, itemsize, 2)
    image, features = _sides(windows, batch, weight, groups, phases, block, itemsize, False)
    terms = _image_terms(grid, image, phases, weight[1])
    # All the partial sums together stay well below the size of the features.
    affordable = max(min(-(-cells // block), cells // (4 * len(terms)), _MAX_PARTS), 1)
    parts = 1 << (affordable.bit_length() - 1)
    slabs = _slab_count(parts * groups, weight[1], threads)
    return Plan(image, features, terms, groups, cells, block, parts, slabs)


def _block_size(grid: Grid, cells: int, wanted: int, itemsize: int, sharers: int) -> int:
    """Whole tiles, not much fewer than the margins, in a number that `sharers` can share."""
    tile = SINGLE_FILTER_VECTORS * VECTOR_BYTES // itemsize
    blocks = -(-cells // max(wanted, (max(grid.shifts) - min(grid.shifts)) // 2))
    if blocks > 1:
        blocks += -blocks % sharers
    return -(-cells // (blocks * tile)) * tile


def _slab_count(other_items: int, limit: int, threads: int) -> int:
    return max(min(-(-threads // other_items), limit), 1)


def _sides(
    windows: Windows,
    batch: int,
    weight: Shape,
    groups: int,
    phases: list[Pair],
    block: int,
    itemsize: int,
    transposed: bool,
) -> tuple[Side, Side]:
    """The image's and the features'. The one that the taps read has margins."""
    grid, line = grid_of(windows), 64 // itemsize
    behind, ahead = -min(*grid.shifts, 0), max(*grid.shifts, 0)

    def side(channels: int, size: Pair, stride: Pair, phases: list[Pair], margins: Pair) -> Side:
        # An odd number of cache lines spreads the channels over all the sets of the cache.
        pitch = ((sum(margins) + block) // line + 1 | 1) * line
        cells = grid.height, grid.width
        return Side((batch, channels, *size), stride, np.array(phases), cells, margins, pitch)

    stride = windows.rows.stride, windows.columns.stride
    margins = ((0, 0), (ahead, behind)) if transposed else ((behind, ahead), (0, 0))
    return (
        side(weight[1] * groups, windows.image_size, stride, phases, margins[0]),
        side(weight[0], windows.output_size, (1, 1), [(0, 0)], margins[1]),
    )


def _image_terms(grid: Grid, image: Side, phases: list[Pair], channels: int) -> HostArray:
    places = np.array([phases.index(phase) for phase in grid.phases]) * image.pitch
    return _terms(
        np.arange(channels) * len(phases) * image.pitch + image.margins[0],
        np.arange(channels) * len(places),
        places + grid.shifts,
        np.arange(len(places)),
    )


def _terms(
    channel_cells: HostArray,
    channel_weights: HostArray,
    tap_cells: HostArray,
    tap_weights: HostArray,
) -> HostArray:
    sums = np.add.outer(channel_cells, tap_cells), np.add.outer(channel_weights, tap_weights)
    return np.stack(sums, axis=-1).reshape(-1, 2)
