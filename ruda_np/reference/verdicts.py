"""Judge found tensors against expected ones, and say where they go wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ruda_np.backend import FLOAT64, DType, HostArray
from ruda_np.reference.budgets import largest_finite
from ruda_np.reference.expectations import Expectation

MISSING = "is missing"


@dataclass(frozen=True)
class TensorVerdict:
    """`error` and `budget` are relative to the largest expected value, unless that is 0."""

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
    """Set if the tensor is right but for this constant factor."""

    time_axis: int | None = None
    errors: HostArray | None = field(default=None, repr=False, compare=False)
    """Each element's error, in the units of `error`."""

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
        )
        for key, expected in expectation.expected.items()
    ]


@np.errstate(all="ignore")
def judge_tensor(
    key: str,
    found: HostArray | None,
    expected: HostArray,
    absolute_budget: float,
    dtype: DType,
    time_axis: int | None = None,
) -> TensorVerdict:
    scale = largest_finite(expected) or 1.0
    budget = absolute_budget / scale
    if found is None:
        return TensorVerdict(key, np.inf, budget, MISSING)
    if found.shape != expected.shape:
        problem = f"has shape {list(found.shape)}, expected {list(expected.shape)}"
        return TensorVerdict(key, np.inf, budget, problem)
    if not found.size:
        return TensorVerdict(key, 0.0, budget)

    found, expected = found.astype(FLOAT64), expected.astype(FLOAT64)
    # A value beyond the dtype's range is right as the infinity that it rounds to.
    overflowed = np.isinf(found) & (found == expected.astype(dtype).astype(FLOAT64))
    same = (found == expected) | overflowed | (np.isnan(found) & np.isnan(expected))
    errors = np.where(same, 0.0, np.abs(found - expected) / scale)
    errors = np.where(np.isnan(errors), np.inf, errors)
    worst = tuple(map(int, np.unravel_index(np.argmax(errors), errors.shape)))
    error = float(errors[worst])
    steps = [] if time_axis is None else np.unique(np.nonzero(errors > budget)[time_axis]).tolist()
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
        factor=_constant_factor(found, expected, absolute_budget) if error > budget else None,
        time_axis=time_axis,
        errors=errors,
    )


def _constant_factor(found: HostArray, expected: HostArray, budget: float) -> float | None:
    if np.unique(expected).size < 3:  # A factor would fit whatever the fault.
        return None
    factor = float(np.sum(found * expected) / np.sum(expected * expected))
    fits = np.max(np.abs(found - factor * expected)) <= budget * max(abs(factor), 1)
    return factor if fits else None
