"""From a case to those that are one step smaller or plainer."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias, TypeVar

from ruda_np.reference.records import Case
from ruda_np.reference.sweeps import limits as limit
from ruda_np.reference.sweeps.space import HARD, Space, Values
from ruda_np.reference.sweeps.spec import Size

T = TypeVar("T")
Moves: TypeAlias = Iterable[tuple[Hashable, T]]
"""Each kind of step, boldest first, and where it leads."""

# Bold cuts, and then fine ones: to one past the edge below, and by one.
BOLD_CUTS: tuple[Callable[[int], int], ...] = (lambda _: 1, lambda n: n // 2)
FINE_CUTS: tuple[Callable[[int], int], ...] = (
    lambda n: n * 3 // 4 // 16 * 16 + 1,
    lambda n: (n - 2) // 64 * 64 + 1,
    lambda n: (n - 2) // 16 * 16 + 1,
    lambda n: n - 4,
    lambda n: n - 1,
)


def shrinkable(
    start: T,
    case_at: Callable[[T], Case],
    moves: Callable[[T], Moves[T]],
    is_valid: Callable[[Case], bool] = lambda _: True,
    passed_over: frozenset[Hashable] = frozenset(),
) -> Case:
    """The case at `start`, with its `simpler` ones.

    A shrinker takes the first that still fails. So the steps before that one did not help, and go
    to the back of its own list, or they would use up all the tries.
    """
    case = case_at(start)

    def simpler() -> Iterator[Case]:
        tried, names = passed_over, {case.name}
        for step, end in sorted(moves(start), key=lambda move: move[0] in passed_over):
            smaller = shrinkable(end, case_at, moves, is_valid, tried - {step})
            tried |= {step}
            if smaller.name not in names and is_valid(smaller):
                names.add(smaller.name)
                yield smaller

    return replace(case, simpler=simpler)


def sweep_case(space: Space, values: Values) -> Case:
    def moves(point: Values) -> Moves[Values]:
        forms = space.forms(point)
        for step, change in _changes(space, point):
            end = point | change
            if end != point and space.cost(end) is not None and space.forms(end) <= forms:
                yield step, end

    return shrinkable(space.usual | values, space.case, moves)


def _changes(space: Space, point: Values) -> Moves[Values]:
    sizes = [size for size in space.sizes() if point[size.name] is not None]
    sizes.sort(key=lambda size: -point[size.name])
    free = {size.name for size in sizes if not size.follows}
    plain = {name: usual for name, usual in space.usual.items() if name not in free}

    def cuts(kinds: Iterable[Callable[[int], int]]) -> Moves[Values]:
        for size in sizes:
            for cut in kinds:
                if (value := _cut(space, size, cut(point[size.name]))) < point[size.name]:
                    yield (size.name, cut), {size.name: value}

    yield "plain", plain
    yield from cuts(BOLD_CUTS)
    yield HARD, {HARD: None}
    yield from ((name, {name: usual}) for name, usual in plain.items())
    yield from cuts(FINE_CUTS)


def _cut(space: Space, size: Size, wanted: int) -> int:
    """No size goes below the smallest that the sweep has, which a kernel may need."""
    swept = sorted(value for value in (size.usual, *size.values, *size.optional) if value)
    if size.optional and not size.follows:
        return limit.at_most([value for value in swept if value not in size.optional], wanted)
    return limit.at_most(space.limits.get(size.name), max(wanted, 1 if size.follows else swept[0]))
