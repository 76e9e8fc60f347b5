"""The sizes that a kernel accepts."""

import bisect
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from ruda_np.backend import Shape

Allowed: TypeAlias = Sequence[int]
"""Rising, and not empty."""

CHUNK_SIZE = "chunk_size"
_LARGEST_SIZE = 2**31
_LARGEST_CHUNK = 2**16


def checked_limits(op: str, limits: Any, names: Collection[str]) -> dict[str, Allowed]:
    """A user's limits on the sizes `names`. "block_size" is another word for "chunk_size"."""
    if limits is None:
        return {}
    if not isinstance(limits, Mapping):
        raise ValueError(f"limits is {limits!r}, expected a dict from the names of sizes")
    checked = {}
    for given, limit in limits.items():
        name = CHUNK_SIZE if given == "block_size" and given not in names else given
        if not names:
            raise ValueError(f"limits names {given!r}, but {op} has no named sizes; give shapes")
        if name not in (*names, CHUNK_SIZE):
            known = ", ".join(dict.fromkeys([*names, CHUNK_SIZE]))
            raise ValueError(f"limits names {given!r}, expected sizes of {op}: {known}")
        checked[name] = _allowed(given, limit)
    chunks = checked.get(CHUNK_SIZE, (1,))
    if not 1 <= chunks[0] <= _LARGEST_CHUNK:
        raise ValueError(f"limits has a chunk size of {chunks[0]}, expected 1 to {_LARGEST_CHUNK}")
    return checked


def _allowed(name: str, limit: Any) -> Allowed:
    allowed: Allowed = ()
    if isinstance(limit, range):
        rising = limit if limit.step > 0 else limit[::-1]
        allowed = range(rising.start, min(rising.stop, _LARGEST_SIZE + 1), rising.step)
    else:
        listed = limit if isinstance(limit, list | tuple | set | frozenset) else [limit]
        if all(isinstance(value, numbers.Integral) for value in listed):
            allowed = sorted({int(value) for value in listed})
    if not allowed or allowed[0] < 0 or allowed[-1] > _LARGEST_SIZE:
        raise ValueError(
            f"limits[{name!r}] is {limit!r}, expected an integer from 0 to 2**31, or a list or a "
            "range that holds some"
        )
    return allowed


def nearest(allowed: Allowed | None, size: int) -> int:
    """A tie goes to the larger, and 0 is taken only if nothing else is allowed."""
    if allowed is None:
        return size
    place = bisect.bisect_left(allowed, size)
    around = allowed[max(place - 1, 0) : place + 1]
    return min(around, key=lambda value: (not value, abs(value - size), -value))


def at_most(allowed: Allowed | None, size: int) -> int:
    """The largest allowed value up to `size`, or the smallest of all."""
    return size if allowed is None else allowed[max(bisect.bisect_right(allowed, size) - 1, 0)]


def spread(allowed: Allowed, count: int) -> list[int]:
    """Up to `count` values from first to last."""
    last = len(allowed) - 1
    return sorted({allowed[place * last // (count - 1)] for place in range(count)})


def within(sizes: Mapping[str, Any], limits: Mapping[str, Allowed]) -> bool:
    return all(sizes.get(name) is None or sizes[name] in limits[name] for name in limits)


def may_cut(old: int, new: int, shapes: Collection[Shape]) -> bool:
    """Whether a kernel that has no stated limits, and takes these shapes, should take the cut too.

    It may be built for the first array's width alone, and for whole blocks if it was given those.
    """
    first, block = next(iter(shapes), ()), math.gcd(old, 128)
    return not (len(first) > 1 and old == first[-1]) and (block < 16 or not new % block)
