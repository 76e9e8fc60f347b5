"""Pick few points that between them meet every size, every pair of options and every hard kind.

This is a covering array, built greedily a case at a time (Cohen et al., "The AETG System", 1997).
A case begins with the first goal that is still open, and takes on the others that fit its cost.
A kernel may refuse an optional form, a hard case has a wide budget, and a single row or token shows
little, so none of these counts towards the goals of ordinary cases. Random points follow, for
the remainders and the triples that nobody thought of.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ruda_np.reference.samples import generator_for
from ruda_np.reference.sweeps import limits as limit
from ruda_np.reference.sweeps.space import HARD, STRIDED, Space, Values
from ruda_np.reference.sweeps.spec import Factor, Option, Size

Goal: TypeAlias = Mapping[str, Sequence[Any]]
"""Met by a point that has one of these values for each of these factors."""

# The options in one case, where goals ask for them and where none does. With more, one that a
# kernel declines would take many goals with it, and one such as a window would hide a length.
_MOST_OPTIONS, _MOST_SPARE_OPTIONS = 3, 1
# Past what 16 and 8 bits can count, as a grid or an index may have to; where it costs no more.
_VERY_LONG, _VERY_MANY, _EXTREME_COST = 65_600, 260, 2_000_000


def planned(space: Space, seed: int, *, hard: bool, empty: bool) -> list[Values]:
    """The points, cheapest first. With `empty`, one has no rows."""
    points = _Planner(space, seed).points(hard)
    if hard and empty:
        nothing = ({size.name: 0} for size in space.sizes() if size.empty)
        points += [values for values in nothing if space.cost(values) is not None][:1]
    return sorted(points, key=lambda values: space.cost(values) or 0)


class _Planner:
    def __init__(self, space: Space, seed: int) -> None:
        self.space, self.rng = space, generator_for(seed, "sweep")
        self.used: Counter[tuple[str, Any]] = Counter()
        self.factors = dict(space.factors)
        least = self._begin({})
        self.cap = max(space.sweep.cap, 2 * (space.cost(least or {}) or 0))
        for size in space.sizes():
            kept = {self._affordable(size.name, value) for value in size.values}
            self.factors[size.name] = replace(size, values=sorted(kept))
        self.sizes = [factor for factor in self.factors.values() if isinstance(factor, Size)]

    def _affordable(self, name: str, value: int) -> int:
        """Halves a size that costs too much, unless the user has listed it."""
        allowed, ceiling = self.space.limits.get(name), max(self.space.sweep.ceiling, self.cap)
        while not isinstance(allowed, list) and (self.space.cost({name: value}) or 0) > ceiling:
            if not 0 < (half := limit.at_most(allowed, (value + 1) // 2)) < value:
                break
            value = half
        return value

    def points(self, hard: bool) -> list[Values]:
        goals = [*self._size_goals(), *self._option_goals(), *(self._hard_goals() if hard else ())]
        starts = [(goal, start) for goal in goals if (start := self._begin(goal)) is not None]
        # The costly come first, since no other case has room for them.
        starts.sort(key=lambda pair: -max(self.space.cost(pair[1]) or 0, self.cap))
        pending = [(goal, self._group(start)) for goal, start in starts]
        points = []
        while pending:
            goal, group = pending[0]
            values = self._begin(goal) or {}
            cap = max(self.cap, 1.2 * (self.space.cost(values) or 0))
            group = self._group(values)
            for other, its_group in pending[1:]:
                if its_group == group:
                    values = self._joined(values, other, group, cap, _MOST_OPTIONS) or values
            point = self.space.usual | self._filled(values, group, cap)
            points.append(point)
            self.used.update((name, point[name]) for name in self._varied())
            pending = [(g, its) for g, its in pending[1:] if its != group or not _meets(point, g)]
        points += (self.space.usual | values for values in self._extreme_points())
        count = self.space.sweep.random_points if points else 0
        points += (self.space.usual | self._random_point() for _ in range(count))
        return list({self.space.name(point): point for point in points}.values())

    def _extreme_points(self) -> Iterator[Values]:
        for size in self.sizes:
            values = {size.name: _VERY_LONG if size.blocked else _VERY_MANY}
            is_new = (size.blocked or size.counted) and self.space.forms(values)
            if is_new and (self.space.cost(values) or math.inf) <= min(
                _EXTREME_COST, self.space.sweep.ceiling
            ):
                yield values

    def _random_point(self) -> Values:
        """Sizes of any remainder, as far as the cost allows, and about a third of the options."""
        values = self._begin({}) or {}
        names = [name for name in self._varied() if name != STRIDED]
        shuffled = [self.factors[name] for name in self.rng.permutation(names).tolist()]
        may_be_refused = self.rng.random() < 0.25
        for factor in sorted(shuffled, key=lambda f: isinstance(f, Size)):
            for value in self._random_values(factor, may_be_refused):
                cost = self.space.cost(values | {factor.name: value})
                if cost is not None and cost <= self.cap / 2:
                    values = values | {factor.name: value}
                    break
        return values

    def _random_values(self, factor: Factor, may_be_refused: bool) -> Iterator[Any]:
        """To be tried in turn."""
        listed = [*factor.values, *(factor.optional if may_be_refused else ())]
        if not isinstance(factor, Size) or factor.follows:
            if listed and self.rng.random() < 1 / 3:
                yield listed[self.rng.integers(len(listed))]
        elif factor.optional or not (factor.blocked or factor.counted):
            yield from self.rng.permutation([factor.usual, *listed]).tolist()[:3]
        else:
            size = factor.usual * (max(listed) / factor.usual) ** self.rng.random()
            while size > factor.usual:
                yield limit.nearest(self.space.limits.get(factor.name), math.ceil(size))
                size /= 2

    def _plain(self) -> Goal:
        return {f.name: (f.usual,) for f in self.factors.values() if isinstance(f, Option)}

    def _size_goals(self) -> Iterator[Goal]:
        plain = self._plain()
        for size in self.sizes:
            if size.values and size.values[-1] >= size.large:
                yield {**plain, size.name: size.values[-1:]}
        for wanted in self.space.sweep.also:
            yield {name: (self._closest(name, value),) for name, value in wanted.items()}
        for size in self.sizes:
            yield from ({size.name: (value,)} for value in size.values)
            yield from (self._at_length({size.name: (value,)}, 4) for value in size.optional)
        yield {}

    def _closest(self, name: str, value: Any) -> Any:
        factor = self.factors[name]
        if isinstance(factor, Size):
            return self._affordable(name, limit.nearest(self.space.limits.get(name), value))
        return value if self.space.may_have(name, value) else factor.usual

    def _option_goals(self) -> Iterator[Goal]:
        choices = [f for f in self.factors.values() if not isinstance(f, Size) or f.follows]
        choices = [f for f in choices if f.name in self._varied()]
        not_tiny = {self.sizes[0].name: _from(self.sizes[0], self.sizes[0].usual + 1)}
        for factor in choices:
            for value in dict.fromkeys((*factor.values, *factor.optional)):
                yield self._at_length({factor.name: (value,)})
                # Alone too, since another option may switch its code off.
                if isinstance(factor, Option):
                    yield self._at_length({**self._plain(), factor.name: (value,)})
            for level, size in itertools.product(_levels(factor), self.sizes):
                if size.large < float("inf") and not size.follows:
                    yield {**not_tiny, factor.name: level, size.name: _from(size, size.large)}
        pairs = [
            {first.name: one, second.name: other}
            for first, second in itertools.combinations([f for f in choices if f.paired], 2)
            for one, other in itertools.product(_levels(first), _levels(second))
        ]
        yield from (self._at_length(pairs[place]) for place in self.rng.permutation(len(pairs)))

    def _hard_goals(self) -> Iterator[Goal]:
        """As long as the cost allows, so that hard values fill whole blocks along each axis."""
        for size in (s for s in self.sizes if s.blocked or s is self.sizes[0]):
            room = (2.5 if size is self.sizes[0] else 0.25) * self.cap
            costs = {value: self.space.cost({size.name: value}) for value in size.values}
            longest = max((n for n, cost in costs.items() if cost and cost <= room), default=0)
            for kind in self.space.sweep.hard if longest or size is self.sizes[0] else ():
                if all(self.space.may_have(name, value) for name, value in kind.when.items()):
                    when = {name: (value,) for name, value in kind.when.items()}
                    yield {size.name: (longest or size.usual,), HARD: (kind.name,), **when}

    def _at_length(self, goal: Goal, share: int = 2) -> Goal:
        """Options cannot show what they do together on a token or two."""
        first = self.sizes[0]
        return {first.name: _from(first, first.large / share), **goal}

    def _varied(self) -> list[str]:
        return [name for name, f in self.factors.items() if f.values or f.optional]

    def _group(self, values: Values) -> tuple[Any, ...]:
        """Goals share a case only within a group. All that join optional forms are in one."""
        forms = self.space.forms(values)
        tiny = [s.name for s in self.sizes if _is_tiny(s, values.get(s.name))]
        return values.get(HARD), forms if len(forms) < 2 else None, *tiny

    def _ways(self, values: Values, goal: Goal) -> Iterator[Values]:
        """The ways to add a goal to some values, those of the least used values first."""
        if any(name in values and values[name] not in wanted for name, wanted in goal.items()):
            return
        free = {name: wanted for name, wanted in goal.items() if name not in values}
        ranked = (self._rarest(name, wanted) for name, wanted in free.items())
        for picks in itertools.product(*ranked):
            yield values | dict(zip(free, picks, strict=True))

    def _rarest(self, name: str, values: Sequence[Any]) -> Sequence[Any]:
        return sorted(values, key=lambda v: self.used[name, v]) if len(values) > 1 else values

    def _begin(self, goal: Goal) -> Values | None:
        """The goal alone, or with the one other value that it needs to be valid."""
        needs = [
            {name: value}
            for name in self._varied()
            if name not in goal and name != STRIDED
            for value in (*self.factors[name].values, *self.factors[name].optional)
        ]
        for need in ({}, *needs):
            ways = [(self.space.cost(way), way) for way in self._ways(need, goal)]
            if valid := [(cost, way) for cost, way in ways if cost is not None]:
                return min(valid, key=lambda pair: max(pair[0], self.space.sweep.cap))[1]
        return None

    def _joined(
        self, values: Values, goal: Goal, group: tuple[Any, ...], cap: float, most: int
    ) -> Values | None:
        most = max(most, self._options_in(values))
        for way in self._ways(values, goal):
            if self._options_in(way) <= most and self._group(way) == group:
                cost = self.space.cost(way)
                if cost is not None and cost <= cap:
                    return way
        return None

    def _options_in(self, values: Values) -> int:
        return sum(
            isinstance(self.factors.get(name), Option) and value != self.space.usual[name]
            for name, value in values.items()
        )

    def _filled(self, values: Values, group: tuple[Any, ...], cap: float) -> Values:
        """What no goal has set takes a value that has been seen little."""
        for name in self.rng.permutation(self._varied()).tolist():
            factor = self.factors[name]
            if values.get(HARD) and type(factor) is Option:
                continue  # Hard values are made for the defaults: a large eps would undo tiny ones.
            goal = {name: list(dict.fromkeys((*factor.values, factor.usual)))}
            values = self._joined(values, goal, group, cap, _MOST_SPARE_OPTIONS) or values
        return values


def _is_tiny(size: Size, value: int | None) -> bool:
    """One token, row or step. One head in place of two is not."""
    return value is not None and not size.follows and size.usual > max(value, 2)


def _meets(point: Values, goal: Goal) -> bool:
    return all(point[name] in wanted for name, wanted in goal.items())


def _from(size: Size, least: float) -> Sequence[int]:
    """The values from `least` on, or the largest that the limits allow."""
    values = sorted({size.usual, *size.values})
    return [value for value in values if value >= least] or values[-1:]


def _levels(factor: Factor) -> list[Sequence[Any]]:
    """The classes of values that pairs tell apart: each word, but all other numbers as one."""
    others = [value for value in factor.values if value != factor.usual]
    words = [(value,) for value in others if isinstance(value, str)]
    numbers = [value for value in others if not isinstance(value, str)]
    return [level for level in ((factor.usual,), *words, numbers, factor.optional) if level]
