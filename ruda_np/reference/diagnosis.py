"""When results fail, find the known conventions that they follow instead.

A convention is named only if it explains the error: it takes most of the error away, and all that
the kernel gave, gradients too, then fits within budgets that say something. The first is decided
by one float64 pass, and only a convention that survives it has its budgets measured.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import HostArray, as_float_dtype
from ruda_np.reference.conventions import Convention, conventions_of, following
from ruda_np.reference.discrepancies import Discrepancy, Tensors
from ruda_np.reference.expectations import Expectation
from ruda_np.reference.records import OpRecord
from ruda_np.reference.rounding_noise import explain_as_rounding
from ruda_np.reference.verdicts import TensorVerdict

# optax.contrib.muon takes three.
_MOST_AT_ONCE = 4
# In logarithms of the error: what one of several conventions must take away, and how far behind
# the best an alternative may be.
_GAIN, _RIVALRY = 0.05, 0.2
# Results that passed cannot be this many budgets from those of a convention that they follow.
_FAR = 16


class _Hypothesis(NamedTuple):
    conventions: tuple[Convention, ...]
    answers: Tensors
    misfit: float


@np.errstate(all="ignore")
def matching_conventions(
    record: OpRecord,
    arguments: Mapping[str, Any],
    expectation: Expectation,
    found: Mapping[str, HostArray],
    verdicts: Sequence[TensorVerdict],
) -> list[str]:
    """The conventions that explain the failure: each alone, or else all of them together."""
    given = {key: found[key] for key in expectation.expected if key in found}
    failed = tuple(v.key for v in verdicts if not v.passed and v.key in given)
    discrepancy = Discrepancy(arguments, expectation, given, failed)
    if not failed or _says_nothing(discrepancy):
        return []

    best = _Hypothesis((), expectation.expected, discrepancy.misfit(expectation.expected))
    for _ in range(_MOST_AT_ONCE):
        others = (other for other in conventions_of(record) if other not in best.conventions)
        tried = (_tried(discrepancy, record, (*best.conventions, other)) for other in others)
        nearest = _nearest([each for each in tried if each])
        if matches := [each for each in nearest if _explains(discrepancy, record, each)]:
            needed = (_needed(discrepancy, record, match) for match in matches)
            return list(dict.fromkeys(each.description for group in needed for each in group))
        if not nearest or nearest[0].misfit > best.misfit - _GAIN:
            break
        best = nearest[0]
    if noise := explain_as_rounding(discrepancy, following(record, best.conventions), best.answers):
        return [*(each.description for each in _needed(discrepancy, record, best)), noise]
    return []


def _says_nothing(discrepancy: Discrepancy) -> bool:
    """Too many faults give NaN, zeros or an input back, so a convention that does is no clue."""
    found = {key: discrepancy.found[key] for key in discrepancy.evidence}
    expected = discrepancy.expectation.expected
    if any(np.isnan(x).sum() > np.isnan(expected[key]).sum() for key, x in found.items()):
        return True
    inputs = trees.arrays(dict(discrepancy.arguments)).values()
    return all(not x.any() or any(np.array_equal(x, y) for y in inputs) for x in found.values())


def _tried(
    discrepancy: Discrepancy, record: OpRecord, conventions: tuple[Convention, ...]
) -> _Hypothesis | None:
    other = following(record, conventions)
    try:
        answers = discrepancy.answers(other)
        if discrepancy.evidence[0].startswith("grad."):
            results = (key for key in discrepancy.found if key in answers)
            if any(discrepancy.errors(key, answers).max(initial=0) > _FAR for key in results):
                return None
            answers = discrepancy.answers(other, backward=True)
    except (ValueError, IndexError):  # This case's shapes or options rule the convention out.
        return None
    return _Hypothesis(conventions, answers, discrepancy.misfit(answers))


def _nearest(tried: Sequence[_Hypothesis]) -> list[_Hypothesis]:
    """The best, and those that the results cannot tell from it."""
    ranked = sorted(tried, key=lambda each: each.misfit)
    return [each for each in ranked if each.misfit <= ranked[0].misfit + _RIVALRY]


def _explains(discrepancy: Discrepancy, record: OpRecord, hypothesis: _Hypothesis) -> bool:
    if not discrepancy.is_far_nearer_to(hypothesis.answers):
        return False
    rounding = next((each.rounds_to for each in hypothesis.conventions if each.rounds_to), None)
    dtype = as_float_dtype(rounding) if rounding else None
    return discrepancy.fits(following(record, hypothesis.conventions), dtype)


def _needed(
    discrepancy: Discrepancy, record: OpRecord, hypothesis: _Hypothesis
) -> tuple[Convention, ...]:
    """A later convention may have made an earlier one idle."""
    for convention in hypothesis.conventions[:-1]:
        rest = tuple(each for each in hypothesis.conventions if each is not convention)
        without = _tried(discrepancy, record, rest)
        if without and without.misfit < hypothesis.misfit + _GAIN:
            hypothesis = without
    return hypothesis.conventions
