"""A row's mean and variance, by the corrected two-pass method (Chan, Golub and LeVeque, 1983)."""

from typing import Any

from ruda_np.backend import Array
from ruda_np_cpu.kernels._spans import is_inside, take
from ruda_np_cpu.runtime import add_product, inline, lanes, like, new_total, select, vsum


@inline
def moments(row: Array, centred: bool) -> tuple[Any, Any, Any]:
    """The mean as a high and a low part, and the mean square about it. Uncentred, the mean is 0."""
    zero, share = like(0, row), like(1 / row.size, row)
    total = squares = new_total(row)
    if not centred:
        for j in range(0, row.size, lanes(row)):
            x = take(row, j)
            squares = add_product(squares, x, x)
        return zero, zero, vsum(squares) * share
    for j in range(0, row.size, lanes(row)):
        total += take(row, j)
    high, total = vsum(total) * share, new_total(row)
    for j in range(0, row.size, lanes(row)):
        x = select(is_inside(row, j), take(row, j) - high, 0.0)
        total += x
        squares = add_product(squares, x, x)
    low = vsum(total) * share
    return high, low, abs(vsum(squares) * share - low * low)
