"""A kernel's failed results, and how well other answers would account for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ruda_np.backend import FLOAT64, DType, HostArray, use_backend
from ruda_np.reference.evaluation import evaluate, unprefixed, widened
from ruda_np.reference.expectations import Expectation, expect
from ruda_np.reference.records import OpRecord
from ruda_np.reference.rows import largest_finite
from ruda_np.reference.verdicts import judge

Tensors: TypeAlias = Mapping[str, HostArray]

# Statistics of a large tensor are taken on this many of its elements.
_SAMPLE = 2**15
# An error of this many budgets is as wrong as a wrong shape.
_HOPELESS = 1e20
# An explanation leaves at most this share of the typical error.
_LEFT_OVER = 0.25
# A budget of this share of a tensor's largest value would pass nearly anything.
_USELESS_BUDGET = 0.5


@dataclass(frozen=True)
class Discrepancy:
    arguments: Mapping[str, Any]
    expectation: Expectation
    found: Tensors
    """Of the expected tensors, those that the kernel gave."""

    failed: tuple[str, ...]

    @cached_property
    def evidence(self) -> list[str]:
        """The failed results, or if there are none the failed gradients."""
        return [key for key in self.failed if key.startswith("out.")] or list(self.failed)

    @property
    def has_gradients(self) -> bool:
        return any(key.startswith("grad.") for key in self.found)

    def answers(self, record: OpRecord, *, backward: bool = False, **changes: Any) -> Tensors:
        """One float64 evaluation, with some arguments changed."""
        cotangents = self.expectation.cotangents if backward else {}
        with use_backend("portable"):
            return evaluate(record, *widened(({**self.arguments, **changes}, cotangents))).by_key()

    def sample(self, key: str, tensor: HostArray) -> HostArray:
        """Always the same elements of a tensor that broadcasts to the found one."""
        return _picked(np.broadcast_to(tensor, self.found[key].shape), self._places[key])

    def in_budgets(self, key: str, difference: HostArray) -> HostArray:
        """A sample's differences over the reference's budgets."""
        budgets = self.sample(key, self._reference[key][1])
        return np.where(difference == 0, 0.0, difference / budgets)

    def errors(self, key: str, answers: Tensors) -> HostArray:
        """How many budgets the sample is from these answers."""
        if answers[key].shape != self.found[key].shape:
            return np.array([_HOPELESS])
        distances = _distance(self.sample(key, self.found[key]), self.sample(key, answers[key]))
        return np.minimum(self.in_budgets(key, distances), _HOPELESS)

    def misfit(self, answers: Tensors) -> float:
        """The sum of each tensor's mean log error, so that no tensor's error hides another's."""
        is_forward = self.evidence[0].startswith("out.")
        keys = (k for k, x in self.found.items() if k.startswith("out.") == is_forward and x.size)
        return sum(float(np.log1p(self.errors(key, answers)).mean()) for key in keys)

    def is_far_nearer_to(self, answers: Tensors) -> bool:
        """Whether these answers take away most of the error, in the elements that failed."""
        for key, places in self._failed_places.items():
            if answers[key].shape != self.found[key].shape:
                return False
            tensors = self.found[key], answers[key], self._reference[key][0]
            found, other, reference = (_picked(tensor, places) for tensor in tensors)
            nearer = _distance(found, other) < _LEFT_OVER * _distance(found, reference)
            if 2 * nearer.sum() <= nearer.size:
                return False
        return True

    def fits(self, record: OpRecord, dtype: DType | None = None, *, tf32: bool = False) -> bool:
        """Whether all would pass as this op, within budgets that say something. It is costly."""
        ours = self.expectation
        other = expect(
            record,
            ours.case,
            self.arguments,
            dtype or ours.dtype,
            outputs=list(unprefixed("out", ours.expected)),
            cotangents=ours.cotangents if self.has_gradients else {},
            tf32=tf32 or (ours.tf32 and dtype is None),
        )
        if not all(v.passed for v in judge(other, self.found) if v.key in self.found):
            return False
        sizes = {
            key: largest_finite(other.expected[key] - other.starts.get(key, 0.0))
            for key in self.evidence
        }
        shares = [np.max(other.budgets[key]) / size for key, size in sizes.items() if size]
        return bool(shares) and max(shares) < _USELESS_BUDGET

    @cached_property
    def _reference(self) -> dict[str, tuple[HostArray, HostArray]]:
        """Expected values and budgets. In another shape, nothing is expected but zeros."""
        expected, budgets = self.expectation.expected, self.expectation.budgets
        return {
            key: (expected[key], budgets[key])
            if found.shape == expected[key].shape
            else (np.zeros(found.shape), np.max(budgets[key], initial=0.0))
            for key, found in self.found.items()
        }

    @cached_property
    def _places(self) -> dict[str, HostArray]:
        return {key: _some_of(found.size) for key, found in self.found.items()}

    @cached_property
    def _failed_places(self) -> dict[str, HostArray]:
        wrong = {}
        for key in self.evidence:
            expected, budgets = self._reference[key]
            wrong[key] = np.flatnonzero(_distance(self.found[key], expected) > budgets)
        return {key: places[_some_of(places.size)] for key, places in wrong.items()}


def _some_of(count: int) -> HostArray:
    if count <= _SAMPLE:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, _SAMPLE, replace=False))


def _picked(tensor: HostArray, places: HostArray) -> HostArray:
    return np.asarray(tensor.flat[places], FLOAT64)


def _distance(a: HostArray, b: HostArray) -> HostArray:
    a, b = np.asarray(a, FLOAT64), np.asarray(b, FLOAT64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0.0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
