"""A report in words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ruda_np.reference.verdicts import MISSING, OVERWRITTEN, UNREPEATABLE, TensorVerdict

if TYPE_CHECKING:
    from ruda_np.reference.report import CaseResult, Report

_HEADER = ["case", "tensor", "error", "budget", "worst at", "result"]
_MAX_CASES, _MAX_FAILED, _MAX_PASSED, _MAX_NAMED = 25, 8, 3, 6


def describe(report: "Report", all_tensors: bool) -> str:
    shown, left_out = (report.cases, []) if all_tensors else _abridged(report.cases)
    rows = [row for case in shown for row in _rows(case, all_tensors)]
    lines = [*aligned([_HEADER, *rows]), *left_out, ""]
    if raised := next((case for case in report.failures if case.traceback), None):
        lines += [f"In {_name(raised)}:", str(raised.traceback)]
    if report.shrunk and report.shrunk.case != report.failures[0].case:
        lines += ["The first failure, shrunk:", *aligned([*_rows(report.shrunk, False)]), ""]
    return "\n".join([*lines, *_summary(report)])


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _abridged(cases: Sequence["CaseResult"]) -> tuple[Sequence["CaseResult"], list[str]]:
    """The cases to show, and lines that account for the rest."""
    if len(cases) <= _MAX_CASES:
        return cases, []
    failed = [case for case in cases if case.failed]
    passed = [case for case in cases if case.tensors and not case.failed]
    passed.sort(key=lambda case: -max(tensor.budget_used for tensor in case.tensors))
    shown = failed[:_MAX_FAILED] or passed[:_MAX_PASSED]
    rest = "the first that failed" if failed else "those nearest to their budgets"
    reasons = Counter(case.not_run for case in cases if case.not_run)
    return shown, [
        f"These are {rest}, of {len(cases)} cases. table(all_tensors=True) or --all shows all.",
        *(f"{count} not run: {reason}" for reason, count in reasons.most_common(_MAX_NAMED)),
    ]


def _summary(report: "Report") -> Iterator[str]:
    run = [case for case in report.cases if case.not_run is None]
    if not run:
        yield (
            "FAILED: no case was run. To leave an optional argument out of all cases, pass "
            "inputs={<its name>: None}."
        )
        return
    verdict = "PASSED" if report.passed else "FAILED" if report.failures else "NOT PASSED"
    not_run, large = len(report.cases) - len(run), sum(case.large for case in run)
    yield (
        f"{verdict}: {len(run) - len(report.failures)} of "
        f"{len(run)} cases agree with float64"
        + (f" ({large} of the cases have real sizes)" if large else "")
        + (f"; {not_run} more were not run" if not_run else "")
        + ("." if report.gradients_checked else ". Gradients were not checked.")
    )
    if not report.failures:
        yield from (f"That is too little to pass: {doubt}." for doubt in report.doubts)
    yield from _slack(report)
    for name in report.diagnosis:
        matched = sum(name in case.conventions for case in report.cases)
        yield f"{matched} of {len(report.failures)} failed cases match a convention: {name}."
    yield from _hints(report.cases)
    if report.script:
        yield f"To repeat the failure: python {report.script}"


def _slack(report: "Report") -> Iterator[str]:
    loosest = sorted(report.slack.items(), key=lambda item: -item[1])
    if loosest:
        named = ", ".join(f"{name} {_percent(share)}" for name, share in loosest[:_MAX_NAMED])
        more = ", and less in the others" if loosest[_MAX_NAMED:] else ""
        yield f"A fault could have passed below this share of a row: {named}{more}."
    vague = [
        _name(case)
        for case in report.cases
        if any(t.passed and (t.slack or 0) >= 1 and t.key.startswith("out.") for t in case.tensors)
    ]
    if vague:
        names = "; ".join(vague[:_MAX_PASSED]) + ("; …" if vague[_MAX_PASSED:] else "")
        yield f"These say little, as a budget exceeds the result itself: {names}."


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%" if share < 1 else "over 100%"


def _hints(cases: Sequence["CaseResult"]) -> Iterator[str]:
    """What may be wrong with the check, and not with the kernel."""
    from_files = any(case.file for case in cases)
    wrong = [tensor for case in cases for tensor in case.tensors if not tensor.passed]
    if changed := sorted({_argument(t.key) for t in wrong if t.problem == OVERWRITTEN}):
        yield f"If the function is meant to overwrite its input, pass overwrites={changed}."
    if any(tensor.problem == UNREPEATABLE for tensor in wrong):
        yield "Later runs come between calls on other values, and have cotangents near 1e-6."
    wrong = [tensor for tensor in wrong if tensor.problem != OVERWRITTEN]
    if not wrong:
        return
    only_gradients = all(t.key.startswith("grad.") for t in wrong)
    absent = [t for t in wrong if t.found == 0 or t.problem == MISSING]
    if only_gradients and absent == wrong and any(t.factor == 0 or t.problem for t in absent):
        judged = {_argument(t.key) for c in cases for t in c.tensors if t.key.startswith("grad.")}
        right = sorted(judged - {_argument(t.key) for t in wrong})
        if from_files:
            yield "To judge a forward pass alone, pass --no-gradients."
        elif right:
            yield f"If the function gives only some gradients, pass gradients={right}."
        else:
            yield "If the function is outside autograd, pass backward= or gradients=False."
    if all(t.key.startswith("out.") and t.problem == MISSING for t in wrong) and not from_files:
        yield "If the function gives only some of the results, name them with outputs=."


def _argument(key: str) -> str:
    kind, name, *_ = key.split(".")
    return kind if kind == "cotangent" else name


def _name(case: "CaseResult") -> str:
    return case.file or f"{case.op}/{case.case}"


def _rows(case: "CaseResult", all_tensors: bool) -> Iterator[list[str]]:
    if case.failure or case.not_run:
        reason = f"FAIL: {case.failure}" if case.failure else f"not run: {case.not_run}"
        yield [_name(case), "", "", "", "", reason]
    shown = [tensor for tensor in case.tensors if all_tensors or not tensor.passed]
    if not shown and not case.failed and case.tensors:
        shown = [max(case.tensors, key=lambda tensor: tensor.budget_used)]
    for place, tensor in enumerate(shown):
        index = "" if tensor.worst_index is None else str(list(tensor.worst_index))
        numbers = [
            f"{x:.1e}" * (tensor.problem != OVERWRITTEN) for x in (tensor.error, tensor.budget)
        ]
        yield [_name(case) * (not place), tensor.key, *numbers, index, _outcome(tensor)]


def _outcome(tensor: TensorVerdict) -> str:
    if tensor.passed:
        return "ok"
    parts = [tensor.problem or f"found {tensor.found:.8g}, expected {tensor.expected:.8g}"]
    if tensor.first_bad_step is not None:
        parts.append(f"first wrong at step {tensor.first_bad_step}, last at {tensor.last_bad_step}")
    whole = "its update" if tensor.is_update else "all of it"
    if tensor.factor == 0:
        parts.append(f"{whole} is 0")
    elif tensor.factor is not None and (factor := f"{tensor.factor:.5g}") != "1":
        parts.append(f"{whole} is {factor} times the expected")
    return f"FAIL: {'; '.join(parts)}"
