"""The ways in which another stack may lay out one of our tensors."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ruda_np.backend import HostArray, Shape

_MOST_AXES = 5
# Under a fault no layout fits well, and the plainest one should then be judged.
_CLEARLY_CLOSER = 0.5


class Layout(NamedTuple):
    split: Shape
    order: tuple[int, ...]

    def apply(self, array: HostArray, shape: Shape) -> HostArray:
        return array.reshape(self.split).transpose(self.order).reshape(shape)

    @property
    def keeps_order(self) -> bool:
        return list(self.order) == sorted(self.order)

    @property
    def keeps_rows(self) -> bool:
        return not self.order or self.order[-1] == len(self.order) - 1


def layouts(found: Shape, wanted: Shape) -> list[Layout]:
    """Those that reorder, merge or split the axes of `found` into `wanted`, the plainest first."""
    if math.prod(found) != math.prod(wanted):
        return []
    theirs, ours = (tuple(size for size in shape if size != 1) for shape in (found, wanted))
    ways = [Layout(theirs, order) for order in _orders(theirs, ours)]
    for order in _orders(ours, theirs):
        ways.append(Layout(tuple(ours[axis] for axis in order), tuple(np.argsort(order).tolist())))
    return sorted(dict.fromkeys(ways), key=lambda way: not way.keeps_order)


def _orders(fine: Shape, coarse: Shape) -> list[tuple[int, ...]]:
    """The orders of `fine`'s axes in which merging neighbours gives `coarse`."""
    axes = tuple(range(len(fine)))
    orders = itertools.permutations(axes) if len(axes) <= _MOST_AXES else [axes]
    return [order for order in orders if _edges([fine[axis] for axis in order]) >= _edges(coarse)]


def _edges(shape: Sequence[int]) -> set[int]:
    return set(itertools.accumulate(shape, operator.mul))


def closest(ways: Sequence[Layout], found: HostArray, ours: HostArray) -> Layout:
    if all(way.keeps_order for way in ways) or len(ways) == 1:
        return ways[0]
    with np.errstate(all="ignore"):
        distances = [np.nansum(np.abs(way.apply(found, ours.shape) - ours)) for way in ways]
    best = int(np.argmin(distances))
    return ways[best if distances[best] < _CLEARLY_CLOSER * distances[0] else 0]
