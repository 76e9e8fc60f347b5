"""A sweep for a user's formula, from shapes in which some sizes are names."""

import math
from collections.abc import Mapping, Sequence

from ruda_np.reference.sweeps import values
from ruda_np.reference.sweeps.spec import Dims, Draw, Hard, Point, Size, Sweep

_MOST_IN_AN_ARRAY = 2**19
_MOST_IN_AN_INTERMEDIATE = 2**25
_CHANGES = {
    "large_values": values.times(30),
    "tiny_values": values.times(1e-3),
    "large_offset": values.plus(100),
    "zero_rows": values.in_rows(0),
}


def formula_sweep(shapes: Mapping[str, Sequence[int | str]], draws: Mapping[str, Draw]) -> Sweep:
    """Arrays without `draws` are normal. Hard values go to the first, and those of its shape."""
    names = list(dict.fromkeys(n for shape in shapes.values() for n in shape if isinstance(n, str)))
    # A size before the last axis may be a length, which attention squares.
    lengths = [name for name in names if any(name in shape[:-1] for shape in shapes.values())]
    sizes = [
        Size(name, 3 + place, (1, 63, 128, 257, 1025), large=257, blocked=True)
        if name in lengths
        else Size(name, 16 + 8 * place, (64, 127, 576, 1025, 4096), large=576, blocked=True)
        for place, name in enumerate(names)
    ]

    def layout(p: Point) -> dict[str, Dims]:
        return {
            array: Dims(*(getattr(p, n) if isinstance(n, str) else n for n in shape))
            for array, shape in shapes.items()
        }

    def work(p: Point) -> float:
        """With the elements, this passes the ceiling if an array or an intermediate is too big."""
        counts = [math.prod(dims.shape) for dims in layout(p).values()]
        longest = max((getattr(p, name) for name in lengths), default=1)
        meeting = longest * math.prod(getattr(p, name) for name in names)
        share = meeting * _MOST_IN_AN_ARRAY / _MOST_IN_AN_INTERMEDIATE
        return float(max([*counts, share]) - sum(counts))

    drawn = [array for array in shapes if array not in draws and shapes[array]]
    targets = [array for array in drawn if shapes[array] == shapes[drawn[0]]]
    hard = [Hard(name, dict.fromkeys(targets, change)) for name, change in _CHANGES.items()]
    return Sweep(
        sizes,
        layout,
        draws,
        hard if targets else (),
        work=work,
        random_points=4,  # A formula is slow.
        cap=_MOST_IN_AN_ARRAY / 2,
        ceiling=_MOST_IN_AN_ARRAY,
    )
