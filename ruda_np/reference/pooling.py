"""Steady a noisy estimate of each element's budget by those of its row, and of other rows."""

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.reference.rows import as_rows

# A row that has saturated or cancelled keeps this share of the noise of those around it.
_NEIGHBOURS_SHARE = 1 / 32
# More where rows are alike: a confident row of a loss's gradient, p − 1, has the rounding of 1.
_ALIKE_SHARE = 1 / 8
_BLOCK = 64
# A few draws can understate one element's noise, so a budget of its own has this much more room.
# It gets one only if that is still as many times below its row's.
_ELEMENT_MARGIN = 8
# Noise near a row's own size is past what slopes describe: it can move a saturated element.
_LINEAR_RANGE = 0.5


def along_time(budgets: HostArray, time_axis: int, *, is_running_sum: bool) -> HostArray:
    """Kernels sum the terms of a block of steps together, and a running sum those of all steps."""
    steps, last = budgets.shape[time_axis], budgets.ndim - 1
    if is_running_sum:
        return np.broadcast_to(budgets.max(tuple({time_axis, last}), keepdims=True), budgets.shape)
    rows = budgets if time_axis == last else budgets.max(axis=last, keepdims=True)
    blocks = np.maximum.reduceat(rows, np.arange(0, steps, _BLOCK), time_axis)
    beside = np.take(blocks, np.arange(steps) // _BLOCK, time_axis)
    return np.maximum(budgets, _NEIGHBOURS_SHARE * beside)


def by_rows(budgets: HostArray, sizes: HostArray, *, small_by_chance: bool) -> HostArray:
    """Each row's largest budget, or less for an element far below it, as beside a loss's label.

    `small_by_chance` is for rows that are drawn alike, of which a small one may have cancelled.
    """
    rows, row_sizes = as_rows(budgets), as_rows(sizes).max(axis=1, keepdims=True)
    top = rows.max(axis=1, keepdims=True)
    # Where a row is all noise, slopes do not say how much.
    top = np.where((top > 2 * row_sizes) & (row_sizes > 0), 4 * top, top)
    usual = np.median(top)
    if row_sizes.any():  # A row whose noise is a smaller share than most rows' was only lucky.
        due = row_sizes * min(float(np.median((top / row_sizes)[row_sizes > 0])), _LINEAR_RANGE)
        top = np.maximum(top, np.clip(usual, due, 2 * due) if small_by_chance else due)
    top = np.maximum(top, (_ALIKE_SHARE if small_by_chance else _NEIGHBOURS_SHARE) * usual)

    middle = rows.shape[1] // 2
    own = _ELEMENT_MARGIN * np.maximum(rows, np.partition(rows, middle, axis=1)[:, middle, None])
    has_own = (_ELEMENT_MARGIN * own < top) & (top < _LINEAR_RANGE * row_sizes)
    return np.where(has_own, own, top).reshape(budgets.shape)
