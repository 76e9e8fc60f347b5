"""Judge found tensors against expected ones, and say where they go wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, DType, HostArray
from ruda_np.reference.expectations import Expectation
from ruda_np.reference.rows import as_rows, finite_magnitudes

MISSING = "is missing"
OVERWRITTEN = "was overwritten"
UNREPEATABLE = "is right in the first run, and wrong in a later one"

# Rows that nearly cancel have no relative accuracy, and most tensors have a few.
_SLACK_QUANTILE = 0.9


@dataclass(frozen=True)
class TensorVerdict:
    """`error` and `budget` are those of the element that uses most of its budget.

    They are relative to the largest expected value in its row, or for a stepped weight the largest
    update. For a row of zeros the tensor's largest value serves, or else 1.
    """

    key: str
    error: float
    budget: float
    problem: str | None = None
    """What is wrong, if it is more than a difference in value."""

    worst_index: tuple[int, ...] | None = None
    found: float | None = None
    expected: float | None = None
    first_bad_step: int | None = None
    last_bad_step: int | None = None
    """A backward pass runs from the end, so a gradient's fault begins here."""

    factor: float | None = None
    """Set if the tensor, or a weight's update, is right but for this constant factor."""

    time_axis: int | None = None
    errors: HostArray | None = field(default=None, repr=False, compare=False)
    """Each element's error, scaled so that `budget` is the limit of all."""

    slack: float | None = None
    """How large a fault could pass: nine rows in ten fail if they are off by more than this share.

    It is None if the tensor is empty or holds only zeros.
    """

    is_update: bool = False

    @property
    def passed(self) -> bool:
        return self.problem is None and self.error <= self.budget

    @property
    def budget_used(self) -> float:
        return self.error / self.budget if self.budget else np.inf if self.error else 0.0


def judge(expectation: Expectation, found: Mapping[str, HostArray]) -> list[TensorVerdict]:
    return [
        judge_tensor(
            key,
            found.get(key),
            expected,
            expectation.budgets[key],
            expectation.dtype,
            expectation.time_axes.get(key),
            expectation.starts.get(key),
        )
        for key, expected in expectation.expected.items()
    ]


@np.errstate(all="ignore")
def judge_tensor(
    key: str,
    found: HostArray | None,
    expected: HostArray,
    absolute_budget: HostArray | float,
    dtype: DType,
    time_axis: int | None = None,
    start: HostArray | None = None,
) -> TensorVerdict:
    """`start` is the array before a step, if the tensor is judged by its update."""
    expected = np.asarray(expected, FLOAT64)
    budgets = np.broadcast_to(absolute_budget, expected.shape)
    update = expected if start is None else expected - start
    sizes = finite_magnitudes(update)
    largest = float(sizes.max(initial=0.0)) or 1.0
    loosest = float(budgets.max(initial=0.0)) / largest
    if found is None:
        return TensorVerdict(key, np.inf, loosest, MISSING)
    if found.shape != expected.shape:
        problem = f"has shape {list(found.shape)}, expected {list(expected.shape)}"
        return TensorVerdict(key, np.inf, loosest, problem)
    if not found.size:
        return TensorVerdict(key, 0.0, loosest)

    found = np.asarray(found, FLOAT64)
    errors = _absolute_errors(found, expected, dtype)
    used = np.where(errors > 0, errors / budgets, 0.0)
    # Of the elements that have no budget, as integers have none, the furthest off is the worst.
    place = int(np.argmax(np.where(np.isinf(used), errors, 0) if np.isinf(used).any() else used))
    worst = tuple(map(int, np.unravel_index(place, used.shape)))
    rows = as_rows(sizes)
    scale = float(rows[place // rows.shape[1]].max()) or largest
    error, budget = float(errors[worst]) / scale, float(budgets[worst]) / scale
    steps = [] if time_axis is None else np.unique(np.nonzero(used > 1)[time_axis]).tolist()
    moved = found if start is None else found - start
    return TensorVerdict(
        key,
        error,
        budget,
        f"is {found[worst]:.6g} where {expected[worst]:.6g} is due" if error == np.inf else None,
        worst,
        float(found[worst]),
        float(expected[worst]),
        first_bad_step=min(steps, default=None),
        last_bad_step=max(steps, default=None),
        factor=_constant_factor(moved, update, budgets) if error > budget else None,
        time_axis=time_axis,
        errors=np.asarray(used * budget if budget else errors / scale, FLOAT32),
        slack=_slack(sizes, budgets),
        is_update=start is not None,
    )


def _absolute_errors(found: HostArray, expected: HostArray, dtype: DType) -> HostArray:
    errors = np.asarray(np.abs(found - expected))
    if (odd := ~np.isfinite(errors)).any():
        got, due = found[odd], expected[odd]
        # A value beyond the dtype's range is right as the infinity that it rounds to.
        same = (got == due.astype(dtype).astype(FLOAT64)) | (np.isnan(got) & np.isnan(due))
        errors[odd] = np.where(same, 0.0, np.inf)
    return errors


def _slack(sizes: HostArray, budgets: HostArray) -> float | None:
    shares = as_rows(np.where(sizes > 0, budgets / sizes, np.inf)).min(axis=1)
    shares = shares[as_rows(sizes).any(axis=1)]
    return float(np.quantile(shares, _SLACK_QUANTILE, method="lower")) if shares.size else None


def _constant_factor(found: HostArray, expected: HostArray, budgets: HostArray) -> float | None:
    if np.unique(expected.ravel()[:4096]).size < 3:  # A factor would fit whatever the fault.
        return None
    factor = float(np.sum(found * expected) / np.sum(expected * expected))
    fits = np.all(np.abs(found - factor * expected) <= budgets * max(abs(factor), 1))
    return factor if fits else None
