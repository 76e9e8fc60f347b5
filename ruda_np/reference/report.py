"""The outcome of a check, as an object, a table and JSON."""

import dataclasses
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ruda_np.reference.error_map import save_error_map
from ruda_np.reference.verdicts import MISSING, TensorVerdict


@dataclass(frozen=True)
class CaseResult:
    op: str
    case: str
    dtype: str
    tensors: Sequence[TensorVerdict] = ()
    failure: str | None = None
    """What kept the case from giving its results: an exception, or a missing file."""

    not_run: str | None = None
    """Why the case does not apply to the function."""

    conventions: Sequence[str] = ()
    """The known alternatives that the results match."""

    file: str | None = None

    @property
    def failed(self) -> bool:
        return self.failure is not None or not all(tensor.passed for tensor in self.tensors)


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a table. It is true if it passed."""

    cases: Sequence[CaseResult]
    gradients_checked: bool = True

    @property
    def passed(self) -> bool:
        """No case failed, and at least one tensor was compared."""
        return not self.failures and any(case.tensors for case in self.cases)

    @property
    def failures(self) -> list[CaseResult]:
        return [case for case in self.cases if case.failed]

    @property
    def diagnosis(self) -> list[str]:
        """The conventions that failed cases match, the most often matched first."""
        counts = Counter(name for case in self.cases for name in case.conventions)
        return [name for name, _ in counts.most_common()]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.table()

    def table(self, *, all_tensors: bool = False) -> str:
        """Each failed tensor, and of a passed case the tensor nearest to its budget."""
        header = ["case", "tensor", "error", "budget", "worst at", "result"]
        rows = [row for case in self.cases for row in _rows(case, all_tensors)]
        return "\n".join([*aligned([header, *rows]), "", *self._summary()])

    def to_json(self) -> str:
        cases = [
            {
                **_fields(case),
                "passed": not case.failed,
                "tensors": [
                    {**_fields(tensor), "passed": tensor.passed} for tensor in case.tensors
                ],
            }
            for case in self.cases
        ]
        summary = {"passed": self.passed, "gradients_checked": self.gradients_checked}
        return json.dumps({**summary, "diagnosis": self.diagnosis, "cases": cases}, indent=1)

    def save_error_map(self, path: str | os.PathLike[str]) -> None:
        """Draw the tensors that are furthest over, or nearest to, their budgets as a PNG."""
        cases = self.failures or self.cases
        save_error_map([(f"{c.op}/{c.case}", tensor) for c in cases for tensor in c.tensors], path)

    def _summary(self) -> Iterator[str]:
        not_run = sum(case.not_run is not None for case in self.cases)
        run = len(self.cases) - not_run
        if not run:
            yield (
                "FAILED: no case was run. To leave an optional argument out of all cases, pass "
                "inputs={<its name>: None}."
            )
            return
        yield (
            f"{'PASSED' if self.passed else 'FAILED'}: {run - len(self.failures)} of {run} cases "
            "agree with float64"
            + (f"; {not_run} more were not run" if not_run else "")
            + ("." if self.gradients_checked else ". Gradients were not checked.")
        )
        for name in self.diagnosis:
            matched = sum(name in case.conventions for case in self.cases)
            yield f"{matched} of {len(self.failures)} failed cases match a convention: {name}."
        yield from _hints(self.cases)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _hints(cases: Sequence[CaseResult]) -> Iterator[str]:
    """What may be wrong with the check, and not with the kernel."""
    undecided = [
        f"{case.op}/{case.case}"
        for case in cases
        if any(t.passed and t.budget >= 1 and t.key.startswith("out.") for t in case.tensors)
    ]
    if undecided:
        yield f"These say little, as a budget exceeds the result itself: {', '.join(undecided)}."
    from_files = any(case.file for case in cases)
    wrong = [tensor for case in cases for tensor in case.tensors if not tensor.passed]
    if not wrong:
        return
    if all(t.key.startswith("grad.") and t.found == 0 for t in wrong) and not from_files:
        yield "If the function is outside autograd, pass backward= or gradients=False."
    if all(t.key.startswith("grad.") and t.problem == MISSING for t in wrong) and from_files:
        yield "To judge a forward pass alone, pass --no-gradients."
    if all(t.key.startswith("out.") and t.problem == MISSING for t in wrong) and not from_files:
        yield "If the function gives only some of the results, name them with outputs=."


def _rows(case: CaseResult, all_tensors: bool) -> Iterator[list[str]]:
    name = case.file or f"{case.op}/{case.case}"
    if case.failure or case.not_run:
        reason = f"FAIL: {case.failure}" if case.failure else f"not run: {case.not_run}"
        yield [name, "", "", "", "", reason]
    shown = [tensor for tensor in case.tensors if all_tensors or not tensor.passed]
    if not shown and not case.failed and case.tensors:
        shown = [max(case.tensors, key=lambda tensor: tensor.budget_used)]
    for tensor in shown:
        index = "" if tensor.worst_index is None else str(list(tensor.worst_index))
        numbers = f"{tensor.error:.1e}", f"{tensor.budget:.1e}"
        yield [name, tensor.key, *numbers, index, _outcome(tensor)]


def _outcome(tensor: TensorVerdict) -> str:
    if tensor.passed:
        return "ok"
    parts = [tensor.problem or f"found {tensor.found:.8g}, expected {tensor.expected:.8g}"]
    if tensor.first_bad_step is not None:
        parts.append(f"first wrong at step {tensor.first_bad_step}, last at {tensor.last_bad_step}")
    if tensor.factor == 0:
        parts.append("all of it is 0")
    elif tensor.factor is not None and (factor := f"{tensor.factor:.5g}") != "1":
        parts.append(f"all of it is {factor} times the expected")
    return f"FAIL: {'; '.join(parts)}"


def _fields(record: Any) -> dict[str, Any]:
    """A dataclass's fields for JSON, which has no infinity or NaN: those become strings."""
    values = {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if f.repr}
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
