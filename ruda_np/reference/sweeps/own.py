"""Cases at a user's shapes: the ordinary one, each kind of hard values, and smaller ones."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ruda_np.backend import HostArray, Shape, use_backend
from ruda_np.reference.records import Case, OpRecord
from ruda_np.reference.samples import Sample
from ruda_np.reference.sweeps import limits as limit
from ruda_np.reference.sweeps.shrinking import BOLD_CUTS, FINE_CUTS, Moves, shrinkable
from ruda_np.reference.sweeps.space import STRIDED
from ruda_np.reference.sweeps.spec import HARD_LEEWAY, Array, Dims, Hard, Point, Size, Sweep

OWN = "own"
# Where no size has a name, this many elements in an array make a case a real one.
_LARGE = 2**14


class Variant(NamedTuple):
    shapes: Mapping[str, Shape]
    kind: str = ""
    """A kind of hard values, or "strided"."""


@dataclass(frozen=True)
class OwnCases:
    record: OpRecord
    sweep: Sweep | None
    shapes: Mapping[str, Shape]
    limits: Mapping[str, limit.Allowed]
    arguments_at: Callable[[Mapping[str, Shape]], dict[str, Any]]
    """All arguments at some shapes, with `Dims` for the arrays that the sweep is to draw."""

    def hard_kinds(self) -> dict[str, Hard]:
        """Those that have an array to change, and the options that they need."""
        arguments = self.arguments_at(self.shapes)
        point = vars(self._point(arguments))
        return {
            kind.name: kind
            for kind in (self.sweep.hard if self.sweep else ())
            if any(isinstance(arguments.get(name), Dims) for name in kind.changes)
            and all(point[name] == value for name, value in kind.when.items())
        }

    def case(self, kind: str = "") -> Case:
        return self._shrinkable(Variant(self.shapes, kind))

    def named(self, name: str) -> Case | None:
        """Such as "own,x=4x64,weight=64,large_offset"."""
        first, *words = name.split(",")
        kind = words.pop() if words and words[-1] in (STRIDED, *self.hard_kinds()) else ""
        shapes = dict(self.shapes)
        for word in words:
            array, _, text = word.partition("=")
            if array not in shapes or not re.fullmatch(r"\d{1,10}(x\d{1,10})*", text):
                return None
            shapes[array] = tuple(map(int, text.split("x")))
            if math.prod(shapes[array]) > math.prod(self.shapes[array]):
                return None
        return self._shrinkable(Variant(shapes, kind)) if first == OWN else None

    def _shrinkable(self, variant: Variant) -> Case:
        return shrinkable(variant, self._case_at, self._moves, self._is_valid)

    def _point(self, arguments: Mapping[str, Any]) -> Point:
        if self.sweep is None:
            return Point()
        point = dict(arguments)
        for factor in self.sweep.factors:
            value = arguments.get(factor.name, None if isinstance(factor, Array) else factor.usual)
            point[factor.name] = value is not None if isinstance(factor, Array) else value
        return Point(**point | self.sweep.sizes_in(arguments))

    def _case_at(self, variant: Variant) -> Case:
        arguments = self.arguments_at(variant.shapes)
        point, kind = self._point(arguments), self.hard_kinds().get(variant.kind)
        for name, value in arguments.items():
            if isinstance(value, Dims):
                arguments[name] = self._sample(name, value.shape, point, kind)
        changed = {k: shape for k, shape in variant.shapes.items() if shape != self.shapes[k]}
        words = [f"{name}={'x'.join(map(str, shape))}" for name, shape in changed.items()]
        sizes = [f for f in self.sweep.factors if isinstance(f, Size)] if self.sweep else []
        return Case(
            ",".join(filter(None, [OWN, *words, variant.kind])),
            arguments,
            hard=kind is not None,
            leeway=HARD_LEEWAY if kind else 1,
            optional=variant.kind == STRIDED,
            strided=variant.kind == STRIDED,
            large=any((getattr(point, size.name) or 0) >= size.large for size in sizes)
            or any(math.prod(shape) >= _LARGE for shape in variant.shapes.values()),
        )

    def _sample(self, name: str, shape: Shape, point: Point, kind: Hard | None) -> Sample:
        assert self.sweep is not None
        sample = self.sweep.sample(name, shape, point, kind)

        def recipe(rng: np.random.Generator) -> HostArray:
            try:
                return sample.recipe(rng)
            except (IndexError, ValueError) as error:
                raise ValueError(
                    f"shapes gives {name} the shape {list(shape)}, expected one like those that "
                    f"`ruda-np ref list --op {self.record.name}` shows"
                ) from error

        return Sample(recipe)

    def _moves(self, variant: Variant) -> Moves[Variant]:
        """Axes of one length are cut together: all of them, or those in one place."""
        tied: dict[Hashable, list[tuple[str, int]]] = defaultdict(list)
        for name, shape in variant.shapes.items():
            for place, size in enumerate(shape):
                for key in ((size,), (size, place), (size, place - len(shape))):
                    tied[key].append((name, place))
        groups = {tuple(axes): variant.shapes[axes[0][0]][axes[0][1]] for axes in tied.values()}
        if variant.kind:
            yield "ordinary", Variant(variant.shapes)
        for cuts in (BOLD_CUTS, FINE_CUTS):
            for axes, cut in itertools.product(sorted(groups, key=lambda g: -groups[g]), cuts):
                if shapes := self._cut(variant.shapes, axes, groups[axes], cut(groups[axes])):
                    yield (axes, cut), Variant(shapes, variant.kind)

    def _cut(
        self, shapes: Mapping[str, Shape], axes: tuple[tuple[str, int], ...], old: int, new: int
    ) -> dict[str, Shape] | None:
        """The shapes with these axes cut to `new`, or to the closest that the limits allow."""
        whole = new - new % math.gcd(old, 128)
        for size in (
            new,
            whole,
            *(limit.at_most(allowed, new) for allowed in self.limits.values()),
        ):
            smaller = {
                name: tuple(size if (name, place) in axes else n for place, n in enumerate(shape))
                for name, shape in shapes.items()
            }
            sizes = self.sweep.sizes_in(self.arguments_at(smaller)) if self.sweep else {}
            is_taken = bool(self.limits) or limit.may_cut(old, size, self.shapes.values())
            if 0 < size < old and is_taken and limit.within(sizes, self.limits):
                return smaller
        return None

    def _is_valid(self, case: Case) -> bool:
        """Only the op knows which of its axes belong together."""
        try:
            with use_backend("portable"), np.errstate(all="ignore"):
                self.record.function(**self.record.arguments(case))
        except Exception:  # A user's formula may refuse shapes in any way.
            return False
        return True
