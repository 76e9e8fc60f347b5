"""What the ops that drop elements at random share."""

import numbers

from ruda_np.autograd.seeds import global_offset, next_mask_seed
from ruda_np.ops import _checks as check


def drop_rate(op: str, name: str, p: float) -> float:
    if not isinstance(p, numbers.Real) or not 0 <= p < 1:
        raise ValueError(f"{op}: {name} is {p!r}, expected a probability from 0 up to, but not, 1")
    return float(p)


def seed_and_offset(op: str, seed: int | None, count: int) -> tuple[int, int]:
    """A mask's seed, and the position of the first of this rank's `count` elements in it."""
    if seed is None:
        return next_mask_seed(), global_offset(count)
    return check.integer(op, "seed", seed, minimum=0), 0
