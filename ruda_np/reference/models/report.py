"""The outcome of comparing a port with one of our models, and its wording."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ruda_np.reference.models.traces import Point
from ruda_np.reference.tables import aligned

_MOST_ROWS = 12


class Difference(NamedTuple):
    point: Point
    error: float
    tolerance: float
    culprit: str
    """The module whose own code made this value: the caller, for what a module is handed."""


class Fault(NamedTuple):
    """A module that departs, by the first of its tensors to do so."""

    module: str
    difference: Difference
    detail: str
    token: int | None = None
    """The first position that is past its budget, if single tokens are."""

    step: int | None = None
    """In decoding, the call that was fed that token. The prompt's is 0."""


class Margin(NamedTuple):
    """How large a fault in a tensor could pass, as a share of a row or of the whole."""

    typical_row: float
    worst_row: float
    scale: float


class Drift(NamedTuple):
    """How far a whole forward pass ends from float64, as a share of the result's norm."""

    theirs: float
    ours: float
    """In the port's dtype."""


@dataclass(frozen=True, repr=False)
class ModelReport:
    """Print it for a summary. It is true if it passed."""

    differences: Sequence[Difference]
    """Every point that both models have: forward, backward, and then the parameters' gradients.

    If the models' own results differ in shape, that comes last, with an infinite error.
    """

    unmatched: Sequence[str]
    """Our modules that were not compared. Their faults show in the module around them."""

    faults: Sequence[Fault] = ()
    margins: Mapping[Point, Margin] = field(default_factory=dict)
    drift: Drift | None = None
    dtype: str | None = None
    """The one whose rounding was allowed for. None with a fixed tolerance."""

    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why each of `unmatched` was not compared."""

    gaps: Sequence[str] = ()
    """Why too little was compared to pass."""

    notes: Sequence[str] = ()

    @property
    def departure(self) -> Difference | None:
        return next((d for d in self.differences if not d.error <= d.tolerance), None)

    @property
    def first_module(self) -> str | None:
        """The name of the first module that departs; "" for the model itself."""
        return None if self.departure is None else self.departure.culprit

    @property
    def passed(self) -> bool:
        return bool(self.differences) and self.departure is None and not self.gaps

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [*self._faults(), self._verdict(), *self._drift(), *self._margins()]
        return "\n".join([*lines, *self._left_out(), *self.notes])

    def table(self) -> str:
        """Every compared tensor, with its error and its budget."""
        rows = [_cells(difference) for difference in self.differences]
        return "\n".join(aligned([["module", "tensor", "error", "budget"], *rows]))

    def _faults(self) -> list[str]:
        rows = [[*_cells(fault.difference), fault.detail] for fault in self.faults[:_MOST_ROWS]]
        if not rows:
            return []
        more = [f"and {len(self.faults) - len(rows)} more"] * (len(self.faults) > len(rows))
        return [*aligned([["module", "tensor", "error", "budget", ""], *rows]), *more, ""]

    def _verdict(self) -> str:
        if self.departure is not None:
            others = len(self.faults) - 1
            return (
                f"FAILED: the first module to depart is {_shown(self.departure.culprit)}"
                + (f", and {others} more depart{'s' * (others == 1)}." if others > 0 else ".")
                + (f" This is more than {self.dtype} rounding." if self.dtype else "")
            )
        if not self.differences:
            return "FAILED: the models have nothing in common to compare."
        if self.gaps:
            return f"FAILED: too little was compared: {'; '.join(self.gaps)}."
        closest = max(self.differences, key=lambda d: d.error / (d.tolerance or 1))
        return (
            f"PASSED: {len(self.differences)} tensors agree"
            + (f", and what differs is {self.dtype} rounding" if self.dtype else "")
            + f". The closest to its budget has {closest.error:.1e} of {closest.tolerance:.1e}."
        )

    def _drift(self) -> Iterator[str]:
        if self.drift:
            yield (
                f"End to end the result is {self.drift.theirs:.1e} from float64; our own in "
                f"{self.dtype} is {self.drift.ours:.1e} from it."
            )

    def _margins(self) -> Iterator[str]:
        if not self.dtype:
            return
        culprits = {difference.point: difference.culprit for difference in self.differences}
        for name, is_forward in (("Forward", True), ("Backward", False)):
            margins = {p: m for p, m in self.margins.items() if p.is_forward == is_forward}
            if margins:
                row, _, scale = map(statistics.median, zip(*margins.values(), strict=True))
                point = max(margins, key=lambda p: margins[p].worst_row)
                yield (
                    f"{name}, a fault could pass below {_percent(row)} of a row or "
                    f"{_percent(scale)} of a tensor's scale in the median tensor, and below "
                    f"{_percent(margins[point].worst_row)} in the worst row, in "
                    f"{_shown(culprits[point])}."
                )

    def _left_out(self) -> Iterator[str]:
        if self.differences and all(d.point.is_forward for d in self.differences):
            yield "No gradient was compared."
        groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in self.unmatched:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
            groups[self.reasons.get(name, "no counterpart")][pattern].append(name)
        for reason, patterns in groups.items():
            names = [
                f"{pattern} ({len(found)})" if len(found) > 1 else _shown(found[0])
                for pattern, found in patterns.items()
            ]
            more = " and more" * (len(names) > _MOST_ROWS)
            yield f"Not compared alone, with {reason}: {', '.join(names[:_MOST_ROWS])}{more}."


def _cells(difference: Difference) -> list[str]:
    point, error, budget, culprit = difference
    tensor = point.what
    if point.module != culprit:
        tensor += f" of {_shown(point.module.removeprefix(f'{culprit}.'))}"
    if point.call:
        tensor += f", call {point.call}"
    return [_shown(culprit), tensor, f"{error:.1e}", f"{budget:.1e}"]


def _shown(name: str) -> str:
    return name or "the model itself"


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"
