"""A sweep, narrowed to what one kernel takes and accepts: its points, their names and arguments."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from ruda_np.autograd import trees
from ruda_np.reference.records import Case, OpRecord
from ruda_np.reference.sweeps import limits as limit
from ruda_np.reference.sweeps.limits import CHUNK_SIZE, Allowed
from ruda_np.reference.sweeps.spec import (
    EXTREME_LEEWAY,
    HARD_LEEWAY,
    Array,
    Dims,
    Factor,
    Form,
    Option,
    Point,
    Size,
    Sweep,
)

Values: TypeAlias = dict[str, Any]
"""By the factor's name. Those left out have their usual values."""

HARD, STRIDED = "hard", "strided"
MOST_ELEMENTS = 2**28


class Space:
    def __init__(
        self,
        record: OpRecord,
        sweep: Sweep,
        limits: Mapping[str, Allowed],
        options: Mapping[str, Any],
        takes: Callable[[str], bool],
        needed: Collection[str] = (),
    ) -> None:
        self.needed = needed
        self.record, self.sweep, self.options = record, sweep, dict(options)
        parameters = inspect.signature(record.function).parameters
        self._required = {name for name, p in parameters.items() if p.default is p.empty}
        self._passed = [
            f.name for f in sweep.factors if isinstance(f, Option) or f.name in parameters
        ]
        self._costs: dict[tuple[Any, ...], float | None] = {}
        self.declared = {f.name: f for f in (*sweep.factors, Form(STRIDED, False, paired=False))}
        self.kinds = {kind.name: kind for kind in sweep.hard}

        sizes = [factor for factor in sweep.factors if isinstance(factor, Size)]
        self.stated = {s.name: limits[s.follows] for s in sizes if s.follows in limits}
        self.stated |= limits
        fixed = [size.name for size in sizes if isinstance(options.get(size.name), int)]
        self.limits = self.stated | {name: (options[name],) for name in fixed}
        self.factors: dict[str, Factor] = {}
        for factor in sweep.factors:
            self.factors[factor.name] = self._narrowed(factor, takes)
        self.factors[STRIDED] = replace(self.declared[STRIDED], optional=(True,))
        self.usual: Values = {name: f.usual for name, f in self.factors.items()} | {HARD: None}

    def _narrowed(self, factor: Factor, takes: Callable[[str], bool]) -> Factor:
        name, allowed = factor.name, self.limits.get(factor.name)
        if isinstance(factor, Size):
            if allowed is not None and not allowed[-1]:
                raise ValueError(f"limits[{name!r}] allows only 0, expected a size of 1 or more")
            return self._narrowed_size(factor, allowed)
        if isinstance(factor, Option):
            if name in self.options:
                value = self.options[name]
                return _fixed(factor, value is not None if isinstance(factor, Array) else value)
            if name in self.needed and isinstance(factor, Array):
                return _fixed(factor, True)
            if name not in self._required and not takes(name):
                return _fixed(factor, False if isinstance(factor, Array) else None)
            return replace(factor, values=limit.spread(allowed, 3)) if allowed else factor
        if allowed is None:
            return factor
        kept = [v for v in (factor.usual, *factor.values, *factor.optional) if v in allowed]
        return replace(factor, usual=[*kept, allowed[0]][0], values=kept, optional=())

    def _narrowed_size(self, size: Size, allowed: Allowed | None) -> Size:
        if size.follows:
            leader = self.factors[size.follows].usual
            others = sorted({limit.nearest(allowed, value) for value in size.optional})
            if allowed is None or leader in allowed:
                return replace(size, optional=others)
            return replace(_fixed(size, limit.nearest(allowed, leader)), values=others, follows="")
        values = list(size.values)
        if size.blocked and CHUNK_SIZE in self.limits:
            chunks = limit.spread(self.limits[CHUNK_SIZE][:64], 2)
            edges = [n * chunk + step for chunk in chunks for n in (1, 3) for step in (-1, 0, 1)]
            # The named chunk's edges take the place of some others, but not of the extremes.
            values = [*values[:-2:2], *values[-2:], *filter(None, edges), 11 * chunks[0] // 2]
            size = replace(size, large=max(size.large, 3 * chunks[0] - 1))
        if allowed is None:
            return replace(size, values=sorted(set(values)))
        # A kernel must take what its author says that it takes, so nothing here is optional.
        values += size.optional
        if isinstance(allowed, range):
            values += [
                end for end in (allowed[0], allowed[-1]) if end <= 2 * max(values, default=0)
            ]
        else:
            values += limit.spread(allowed, 12)
        values = sorted({limit.nearest(allowed, max(value, 1)) for value in values})
        return replace(size, usual=limit.nearest(allowed, size.usual), values=values, optional=())

    def fits_options(self) -> bool:
        """False if an option stands for an array, as a list of offsets does, and so fixes sizes."""
        arrays = [name for name, factor in self.factors.items() if isinstance(factor, Array)]
        return all(self.options.get(name) is None for name in (*arrays, *self.sweep.draws))

    def may_have(self, name: str, value: Any) -> bool:
        factor = self.factors[name]
        is_free = isinstance(factor, Option | Size) and bool(factor.values)
        return is_free or value in (factor.usual, *factor.values, *factor.optional)

    def sizes(self) -> list[Size]:
        return [factor for factor in self.factors.values() if isinstance(factor, Size)]

    def point(self, values: Values) -> Point:
        whole = self.options | self.usual | values
        for size in self.sizes():
            is_own = whole[f"own_{size.name}"] = whole[size.name] is not None
            if not is_own:
                whole[size.name] = whole[size.follows]
        return Point(**whole)

    def layout(self, values: Values) -> dict[str, Any]:
        """The arguments, with `Dims` for the arrays."""
        point = self.point(values)
        given = {name: getattr(point, name) for name in self._passed}
        arguments = given | self.sweep.layout(point)
        for name, factor in self.factors.items():
            if isinstance(factor, Array) and not given[name]:
                arguments[name] = None
        kept = {k: v for k, v in arguments.items() if v is not None or k in self._required}
        return kept | self.options

    def cost(self, values: Values) -> float | None:
        """None for a point that the op or the limits rule out."""
        whole = self.usual | values
        key = tuple(value for name, value in whole.items() if name not in self.options)
        if key not in self._costs:
            self._costs[key] = self._cost(whole)
        return self._costs[key]

    def _cost(self, whole: Values) -> float | None:
        point = self.point(whole)
        when = self.kinds[whole[HARD]].when if whole[HARD] else {}
        if any(whole[name] != value for name, value in when.items()) or not self.sweep.valid(point):
            return None
        if any(s.follows and whole[s.name] == whole[s.follows] for s in self.sizes()):
            return None
        layout = self.layout(whole)
        if self.limits and not limit.within(whole | self.sweep.sizes_in(layout), self.limits):
            return None
        return elements(layout) + self.sweep.work(point)

    def forms(self, values: Values) -> frozenset[str]:
        """The factors whose values a kernel may refuse."""
        factors = ((self.factors[name], value) for name, value in values.items() if name != HARD)
        return frozenset(factor.name for factor, value in factors if _is_optional(factor, value))

    def name(self, values: Values) -> str:
        """It says how the point departs from the declared one, so limits do not change it."""
        whole = self.usual | values
        words = [
            _word(name, whole[name])
            for place, (name, factor) in enumerate(self.declared.items())
            if not place or (name not in self.options and whole[name] != factor.usual)
        ]
        return ",".join([*words, *filter(None, [whole[HARD]])])

    def parse(self, name: str) -> Values | None:
        """The point of this name, if it is one within the limits."""
        known = {kind: (HARD, kind) for kind in self.kinds}
        for factor in (*self.declared.values(), *self.factors.values()):
            for value in (factor.usual, *factor.values, *factor.optional):
                known[_word(factor.name, value)] = factor.name, value
        for values in (*self.sweep.also, *(kind.when for kind in self.sweep.hard)):
            known |= {_word(*pair): pair for pair in values.items()}
        values = {key: f.usual for key, f in self.declared.items() if key not in self.options}
        for word in name.split(","):
            key, _, number = word.partition("=")
            if word in known:
                values.update([known[word]])
            elif isinstance(self.declared.get(key), Size) or key == CHUNK_SIZE in self.declared:
                if not (number.isascii() and number.isdigit() and len(number) < 11):
                    return None
                values[key] = int(number)
            else:
                return None
        if any(values.get(size.name) == 0 and not size.empty for size in self.sizes()):
            return None
        return None if self.cost(values) is None else values

    def case(self, values: Values) -> Case:
        whole = self.usual | values
        point, kind = self.point(whole), self.kinds.get(whole[HARD])
        layout, name = self.layout(whole), self.name(whole)
        if (count := elements(layout)) > MOST_ELEMENTS:
            raise ValueError(
                f"the case {name} of {self.record.name} has {count:,} elements, expected at most "
                f"{MOST_ELEMENTS:,}; let limits allow smaller sizes"
            )

        def drawn(path: str, leaf: Any) -> Any:
            is_array = isinstance(leaf, Dims)
            return self.sweep.sample(path, leaf.shape, point, kind) if is_array else leaf

        sizes = [(size, getattr(point, size.name)) for size in self.sizes()]
        is_extreme = any(_is_extreme(size, value) for size, value in sizes)
        return Case(
            name,
            trees.map_leaves(drawn, layout),
            hard=kind is not None or any(value == 0 for _, value in sizes),
            optional=bool(self.forms(whole)),
            smooth=False,
            large=any(value >= size.large for size, value in sizes),
            leeway=EXTREME_LEEWAY if is_extreme else HARD_LEEWAY if kind else 1,
            strided=whole[STRIDED],
        )


def elements(layout: Mapping[str, Any]) -> int:
    leaves = trees.leaves(dict(layout)).values()
    return sum(math.prod(leaf.shape) for leaf in leaves if isinstance(leaf, Dims))


def _is_optional(factor: Factor, value: Any) -> bool:
    if factor.optional:
        return value not in (factor.usual, *factor.values)
    return isinstance(factor, Size) and _is_extreme(factor, value)


def _is_extreme(size: Size, value: int | None) -> bool:
    """Far past the sweep's other values."""
    return bool(
        (size.blocked or size.counted)
        and value
        and size.values
        and value > 4 * max(*size.values, *size.optional, size.usual)
    )


def _fixed(factor: Any, value: Any) -> Any:
    return replace(factor, usual=value, values=(), optional=())


def _word(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return name if value else f"no_{name}"
    return f"{name}={'/'.join(map(str, value)) if isinstance(value, tuple) else value}"
