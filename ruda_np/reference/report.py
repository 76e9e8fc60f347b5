"""The outcome of a check, as an object and as JSON."""

import dataclasses
import json
import math
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruda_np.reference import tables
from ruda_np.reference.error_map import save_error_map
from ruda_np.reference.verdicts import TensorVerdict

# A tensor that could be off by this share of each row, and pass, has not been checked.
_USELESS_SLACK = 0.5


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
    traceback: str | None = None
    large: bool = False
    """Of a size that users run."""

    hard: bool = False

    @property
    def failed(self) -> bool:
        return self.failure is not None or not all(tensor.passed for tensor in self.tensors)


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a table. It is true if it passed."""

    cases: Sequence[CaseResult]
    gradients_checked: bool = True
    shortfall: str | None = None
    """Set if too few of the cases ran."""

    shrunk: CaseResult | None = None
    """The smallest case that was found to fail as the first failed case does."""

    script: str | None = None
    """The path of a script that repeats that case."""

    @property
    def passed(self) -> bool:
        """No case failed, and enough ran for that to mean something."""
        return not self.failures and not self.doubts

    @property
    def doubts(self) -> list[str]:
        """Why the check says next to nothing, if it does."""
        compared = (t for case in self.cases for t in case.tensors if t.worst_index is not None)
        if not any(compared):
            return ["no value was compared"]
        slacks = self._slacks()
        blind = [name for name, shares in slacks.items() if min(shares) >= _USELESS_SLACK]
        reason = (
            f"{', '.join(blind)} could be off by half in every case: the dtype's rounding swamps "
            "it on these inputs. Give tamer inputs, or a wider dtype"
        )
        return [*filter(None, [self.shortfall]), *([reason] if blind else [])]

    @property
    def slack(self) -> dict[str, float]:
        """How large a fault could have passed in each tensor, as a share of a row.

        It is the median, over the ordinary cases, of `TensorVerdict.slack`.
        """
        slacks = self._slacks() | self._slacks(hard=False)
        return {name: statistics.median_high(shares) for name, shares in slacks.items()}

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
        """Each failed tensor, and of a passed case the tensor nearest to its budget.

        Of many cases only some are shown, unless `all_tensors` is set.
        """
        return tables.describe(self, all_tensors)

    def to_json(self) -> str:
        summary = {
            "passed": self.passed,
            "gradients_checked": self.gradients_checked,
            "diagnosis": self.diagnosis,
            "doubts": self.doubts,
            "slack": {name: _number(share) for name, share in self.slack.items()},
            "shrunk": self.shrunk and _case_fields(self.shrunk),
            "script": self.script,
        }
        return json.dumps({**summary, "cases": list(map(_case_fields, self.cases))}, indent=1)

    def save_error_map(self, path: str | os.PathLike[str]) -> None:
        """Draw the tensors that are furthest over, or nearest to, their budgets as a PNG."""
        cases = self.failures or self.cases
        save_error_map([(f"{c.op}/{c.case}", tensor) for c in cases for tensor in c.tensors], path)

    def _slacks(self, *, hard: bool = True) -> dict[str, list[float]]:
        several_ops = len({case.op for case in self.cases}) > 1
        slacks = defaultdict(list)
        for case in (case for case in self.cases if hard or not case.hard):
            for tensor in case.tensors:
                name = re.sub(r"^(grad\..*)\.\d+$", r"\1", tensor.key)  # A list is one argument.
                if tensor.slack is not None:
                    slacks[f"{case.op}/{name}" if several_ops else name].append(tensor.slack)
        return slacks


def _case_fields(case: CaseResult) -> dict[str, Any]:
    tensors = [{**_fields(tensor), "passed": tensor.passed} for tensor in case.tensors]
    return {**_fields(case), "passed": not case.failed, "tensors": tensors}


def _fields(record: Any) -> dict[str, Any]:
    return {f.name: _number(getattr(record, f.name)) for f in dataclasses.fields(record) if f.repr}


def _number(value: Any) -> Any:
    """JSON has no infinity or NaN, so those become strings."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
