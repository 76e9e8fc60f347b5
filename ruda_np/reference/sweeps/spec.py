"""The words in which a family declares a sweep.

A sweep has factors: sizes, forms and options. A point gives each a value, and may add a kind of
hard values. The sweep's `layout` turns a point into the arrays' shapes, and its `draws` fill them.
Draws work at any shape, so they serve a user's shapes too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import HostArray, Shape
from ruda_np.reference.samples import Sample

Point: TypeAlias = SimpleNamespace
"""Each factor's value, as an attribute. A draw also finds `path`, the array that it is making.

For a size that follows another, `own_<name>` says whether it has a value of its own.
"""

Draw: TypeAlias = Callable[[np.random.Generator, Shape, Point], HostArray]
Change: TypeAlias = Callable[[np.random.Generator, HostArray, Point], HostArray]
Reader: TypeAlias = Callable[[Mapping[str, Any]], int]
"""Finds a size in a call's arguments by path, in which each array is replaced by its shape."""

# Three blocks of 16 to 256: one short, exactly and one over. Each is a multiple of its own block
# and of no larger one, so a kernel's blocks and sub-blocks both meet full and partial ends.
EDGES = (48, 49, 95, 96, 191, 192, 193, 383, 384, 385, 767, 768, 769)

# Honest kernels differ most on hard values, and among very many rows. Faults are gross there.
HARD_LEEWAY, EXTREME_LEEWAY = 2, 4


class Dims:
    """Stands for an array of this shape in a layout."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape


@dataclass(frozen=True)
class Factor:
    name: str
    usual: Any = None
    """The value wherever nothing asks for another. A case's name leaves it out."""

    values: Sequence[Any] = ()
    _: KW_ONLY
    optional: Sequence[Any] = ()
    """Further values, which a kernel may refuse."""

    paired: bool = True
    """Whether an option or a form is to meet each value of the others."""

    read: Reader | None = None


@dataclass(frozen=True, kw_only=True)
class Size(Factor):
    """A length, a width or a count. It is passed too, if the op has a parameter of its name."""

    large: float = math.inf
    """From here on the size is a real one, which every option is to meet."""

    blocked: bool = False
    """Whether kernels cut it into chunks or blocks, whose size a user may name."""

    counted: bool = False
    """Whether any value will do, though it is not cut into blocks, as for a number of heads."""

    follows: str = ""
    """A size that this one equals where it is None. Any other value is an optional form."""

    empty: bool = False
    """Whether the op takes 0."""


@dataclass(frozen=True)
class Form(Factor):
    """A choice that shows in the arrays alone, such as grouped heads."""


@dataclass(frozen=True)
class Option(Factor):
    """An argument of the op. None is not passed, and the layout may pass something in its place."""


@dataclass(frozen=True)
class Array(Option):
    """An optional array, which the layout always names and which is left out where False."""

    usual: bool = False
    values: Sequence[bool] = (False, True)


@dataclass(frozen=True)
class Hard:
    """A kind of hard values: changes to the ordinary draws, by argument or path."""

    name: str
    changes: Mapping[str, Change]
    when: Mapping[str, Any] = field(default_factory=dict)
    """The values of factors without which it means nothing. An option's need not be swept."""


@dataclass(frozen=True)
class Sweep:
    factors: Sequence[Factor]
    """The first is the size along which most can go wrong."""

    layout: Callable[[Point], dict[str, Any]]
    """The arguments that the factors do not give by themselves, with `Dims` for arrays."""

    draws: Mapping[str, Draw] = field(default_factory=dict)
    """By argument or path. Other arrays are standard normal."""

    hard: Sequence[Hard] = ()
    _: KW_ONLY
    valid: Callable[[Point], object] = lambda _: True
    also: Sequence[Mapping[str, Any]] = ()
    """Values that are to meet in one case, beyond the pairs."""

    work: Callable[[Point], float] = lambda _: 0
    """The cost beyond that of the arrays' elements, in the same unit: about 40 ns of a pass."""

    random_points: int = 16

    cap: float = 100_000
    """The cost up to which a case takes on more sizes than the one that it is there for."""

    ceiling: float = 40_000_000
    """The cost at which a size is cut down, where limits have made the others large."""

    def sample(self, path: str, shape: Shape, point: Point, kind: Hard | None) -> Sample:
        argument = path.partition(".")[0]
        draw = self.draws.get(path, self.draws.get(argument))
        change = kind and kind.changes.get(path, kind.changes.get(argument))
        point = Point(**vars(point) | {"path": path})

        def recipe(rng: np.random.Generator) -> HostArray:
            array = np.asarray(draw(rng, shape, point) if draw else rng.normal(size=shape))
            return change(rng, array, point) if change and array.size and shape else array

        return Sample(recipe, shape=shape)

    def limited(self) -> list[str]:
        """The names that `limits` may hold."""
        return [factor.name for factor in self.factors if factor.read or isinstance(factor, Size)]

    def sizes_in(self, arguments: Mapping[str, Any]) -> dict[str, int]:
        """The sizes and forms of a call, as far as its arguments show them."""
        leaves = trees.leaves(dict(arguments))
        shapes = {path: getattr(leaf, "shape", leaf) for path, leaf in leaves.items()}
        shapes = {path: shape for path, shape in shapes.items() if shape is not None}
        found = {}
        for factor in self.factors:
            try:
                if factor.read:
                    found[factor.name] = factor.read(shapes)
                elif isinstance(factor, Size):
                    found[factor.name] = shapes[factor.name]
            except (LookupError, ZeroDivisionError):  # This call lacks the array or the axis.
                continue
        return found


def axis(path: str, index: int) -> Reader:
    return lambda shapes: int(shapes[path][index])


def leading(path: str, kept: int = 1) -> Reader:
    """The product of all axes but the last `kept`."""
    return lambda shapes: math.prod(shapes[path][:-kept])


def length(read: Reader, *longer: int, name: str = "tokens") -> Size:
    """A sequence's length: tiny, round the edges of every usual block, and long."""
    return Size(name, 7, (1, 2, *EDGES, *longer), read=read, large=383, blocked=True)


def head_size(name: str, read: Reader | None) -> Size:
    return Size(name, 16, (32, 64, 128), optional=(80, 96, 256), read=read, large=64)


def batch(read: Reader) -> Size:
    return Size("batch", 1, (2, 3, 9), read=read, counted=True, empty=True)


def rows(read: Reader, *values: int, name: str = "rows", empty: bool = True) -> Size:
    """Rows that do not meet, but for the sums of a weight's gradient."""
    values = values or (1, 31, 64, 129, 2048, 4099)
    return Size(name, 4, values, read=read, large=1000, blocked=True, empty=empty)


def width(read: Reader, *values: int, name: str = "width") -> Size:
    """The hidden sizes of models, and odd ones just past a block."""
    values = values or (64, 127, 576, 896, 1025, 2048, 4096, 4097, 5120, 7168, 8192)
    return Size(name, 24, values, read=read, large=576, blocked=True)
