"""Judge a kernel on one case."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import DType
from ruda_np.reference.calling import (
    NotApplicableError,
    describe_exception,
    plan_call,
    traceback_of,
)
from ruda_np.reference.diagnosis import matching_conventions
from ruda_np.reference.evaluation import Evaluation, prefixed
from ruda_np.reference.expectations import Expectation, solve, with_budgets
from ruda_np.reference.kernels import Kernel, Run
from ruda_np.reference.records import Case
from ruda_np.reference.report import CaseResult
from ruda_np.reference.verdicts import OVERWRITTEN, UNREPEATABLE, TensorVerdict, judge

# The size of the cotangents under a loss that is the mean over a million tokens. A power of two
# changes no rounding. In float16 a loss scale undoes it.
_MEAN_OF_MANY = 2.0**-20


class Answers(NamedTuple):
    arguments: Mapping[str, Any]
    exact: Evaluation


@dataclass(frozen=True)
class Trial:
    """All that stays the same from case to case."""

    kernel: Kernel
    dtype: DType
    tf32: bool
    seed: int
    outputs: Collection[str] | None
    gradients: Collection[str] | None
    """The arguments whose gradients are judged, or None for all."""

    repeats: int

    @property
    def precision(self) -> str:
        return "tf32" if self.tf32 else self.dtype.name

    def answers(self, case: Case) -> Answers:
        record = self.kernel.record
        arguments = record.arguments(case, self.dtype, self.seed)
        exact = solve(
            record,
            arguments,
            self.dtype,
            seed=self.seed,
            outputs=self.outputs,
            cotangents={} if self.gradients == () else None,
            gradients=self.gradients,
        )
        return Answers(arguments, exact)

    def expectation(self, case: Case, answers: Answers) -> Expectation:
        arguments, exact = answers
        record = self.kernel.record.for_case(case)
        return with_budgets(record, case.name, arguments, self.dtype, exact, tf32=self.tf32)

    def blank(self, case: Case, not_run: str | None = None) -> CaseResult:
        op = self.kernel.record.name
        return CaseResult(
            op, case.name, self.precision, not_run=not_run, large=case.large, hard=case.hard
        )

    def raises_in_forward(self, case: Case) -> bool:
        run = self.kernel.run(*self.answers(case), self.dtype)
        return run.error is not None and not run.found

    def judge(self, case: Case, *, diagnose: bool = True) -> CaseResult:
        """Raises only if the reference refuses the case."""
        record = self.kernel.record.for_case(case)
        result, answers = self.blank(case), self.answers(case)
        arguments = answers.arguments
        try:
            plan_call(record.function, self.kernel.forward, arguments)
        except NotApplicableError as reason:
            return replace(result, not_run=str(reason))

        runs = self._runs(case, answers)
        run = next(runs)
        if run.error is not None:
            if excuse := _excuse(case, arguments, run):
                return replace(result, not_run=excuse)
            result = _raised(result, run.error)
            if not run.found:
                return result
        if case.optional and not case.strided and _has_other_shapes(run, answers.exact):
            return replace(result, not_run="the form is optional, and the result has another shape")
        expectation = self.expectation(case, answers)
        # Gradients that were never made are no further finding.
        expectation = expectation if run.has_gradients else expectation.forward_only()
        verdicts = judge(expectation, run.found)
        if not all(verdict.passed for verdict in verdicts):
            if diagnose:
                matches = matching_conventions(record, arguments, expectation, run.found, verdicts)
                result = replace(result, conventions=matches)
        elif run.error is None and not run.overwritten:
            for later in runs:
                run.overwritten += later.overwritten
                if later.error is not None and not _excuse(case, arguments, later):
                    return _raised(replace(result, tensors=verdicts), later.error)
                if later.error is None and (wrong := _wrong_in(later, run, expectation)):
                    verdicts = [wrong.get(verdict.key, verdict) for verdict in verdicts]
                    break
        overwritten = [
            TensorVerdict(key, np.inf, 0.0, OVERWRITTEN) for key in dict.fromkeys(run.overwritten)
        ]
        return replace(result, tensors=[*verdicts, *overwritten])

    def _runs(self, case: Case, answers: Answers) -> Iterator[Run]:
        if case.strided:
            yield self.kernel.run(*answers, self.dtype, "with gaps")
            yield self.kernel.run(*answers, self.dtype, "transposed")
            return
        yield self.kernel.run(*answers, self.dtype)
        # A shared buffer shows at any size, so the large cases are spared the other values.
        others, scale = not case.large, 1.0 if self.dtype == np.float16 else _MEAN_OF_MANY
        for _ in range(1, self.repeats):
            yield self.kernel.run(*answers, self.dtype, among_others=others, cotangent_scale=scale)


def _excuse(case: Case, arguments: Mapping[str, Any], run: Run) -> str | None:
    """Why the run's exception is no fault, if it is none."""
    assert run.error is not None
    if isinstance(run.error, NotApplicableError):
        return str(run.error)
    raised = f"the function raised {describe_exception(run.error)}"
    if run.layout != "contiguous":
        return f"the arrays are strided, and {raised}"
    if not run.found and any(not array.size for array in trees.arrays(dict(arguments)).values()):
        return f"an input is empty, and {raised}"
    return f"the form is optional, and {raised}" if case.optional and not run.found else None


def _has_other_shapes(run: Run, exact: Evaluation) -> bool:
    """A function that does not know a form may broadcast it, where another would raise."""
    due = prefixed("out", exact.outputs)
    return any(key in due and due[key].shape != found.shape for key, found in run.found.items())


def _raised(result: CaseResult, error: Exception) -> CaseResult:
    failure = f"raised {describe_exception(error)}"
    return replace(result, failure=failure, traceback=traceback_of(error))


def _wrong_in(later: Run, first: Run, expectation: Expectation) -> dict[str, TensorVerdict]:
    """A later run may differ from the first, as sums by atomics do, within the same budgets."""
    differing = {
        key: array
        for key, array in expectation.expected.items()
        if key not in later.found or later.found[key].tobytes() != first.found[key].tobytes()
    }
    problem = (
        UNREPEATABLE if later.layout == first.layout else f"is wrong for {later.layout} arrays"
    )
    verdicts = judge(replace(expectation, expected=differing), later.found)
    return {v.key: replace(v, problem=problem) for v in verdicts if not v.passed}
