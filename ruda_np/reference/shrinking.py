"""Reduce a failed case to a small one that fails in the same way.

The search is greedy, as in QuickCheck (Claessen and Hughes, ICFP 2000).
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import HostArray
from ruda_np.reference.evaluation import widened
from ruda_np.reference.records import Case
from ruda_np.reference.report import CaseResult
from ruda_np.reference.samples import Sample
from ruda_np.reference.sweeps.limits import may_cut
from ruda_np.reference.trials import Trial

_MAX_TRIES = 60


def shrink(trial: Trial, case: Case, result: CaseResult) -> tuple[Case, CaseResult]:
    tries, candidates = 0, _simpler(trial, case)
    while tries < _MAX_TRIES and (candidate := next(candidates, None)):
        try:
            outcome = trial.judge(candidate, diagnose=False)
        except (ValueError, IndexError):  # The cut has left offsets or labels out of range.
            continue
        tries += 1
        if outcome.failed and _kind(outcome) == _kind(result):
            case, result, candidates = candidate, outcome, _simpler(trial, candidate)
    return case, result


def _kind(result: CaseResult) -> str | None:
    """The exception's type, or None for wrong numbers."""
    return result.failure and result.failure.partition(":")[0]


def _simpler(trial: Trial, case: Case) -> Iterator[Case]:
    is_drawn = any(isinstance(x, Sample) for x in trees.leaves(dict(case.arguments)).values())
    if case.simpler and is_drawn:
        yield from case.simpler()
    else:
        arguments = trial.kernel.record.arguments(case, trial.dtype, trial.seed)
        yield from _halves(case, widened(arguments))


def _halves(case: Case, arguments: Mapping[str, Any]) -> Iterator[Case]:
    """For arrays that no sweep drew. Axes of one length are cut together."""
    shapes = [x.shape for x in trees.arrays(dict(arguments)).values() if x.ndim]
    name = f"{case.name.removesuffix(',cut')},cut"
    for length in sorted({n for shape in shapes for n in shape if n > 1}, reverse=True):
        for part in slice(length // 2), slice(length // 2, None), slice(length * 7 // 8):
            if may_cut(length, len(range(length)[part]), shapes):
                cut = trees.map_arrays(functools.partial(_cut, length, part), dict(arguments))
                yield replace(case, name=name, arguments=cut, large=False)


def _cut(length: int, part: slice, _: str, array: HostArray) -> HostArray:
    return np.asarray(array[tuple(part if n == length else slice(None) for n in array.shape)])
