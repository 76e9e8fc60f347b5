"""Check another stack's function against the float64 reference."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruda_np.backend import DTypeLike
from ruda_np.ops import checks
from ruda_np.reference import selection
from ruda_np.reference.calling import required_by, takes
from ruda_np.reference.catalogue import find_record
from ruda_np.reference.formulas import formula_record
from ruda_np.reference.frameworks import get_framework, is_tf32, storage_dtype
from ruda_np.reference.kernels import Kernel
from ruda_np.reference.records import Case, OpRecord, is_listed
from ruda_np.reference.repetition import repetition_for, save_failure, saved_name
from ruda_np.reference.report import CaseResult, Report
from ruda_np.reference.rounding_noise import may_have_products
from ruda_np.reference.shrinking import shrink
from ruda_np.reference.trials import Trial

# Of a sweep, fewer than these say little about a kernel.
_MIN_CASES, _MIN_LARGE_CASES = 5, 2


def check(
    op_name: str | Callable[..., Any],
    fn: Callable[..., Any],
    *,
    framework: str,
    dtype: DTypeLike,
    backward: Callable[..., Any] | None = None,
    gradients: bool | Sequence[str] = True,
    outputs: Sequence[str] | None = None,
    cases: Sequence[str] | None = None,
    hard: bool = True,
    shapes: Mapping[str, Sequence[Any]] | None = None,
    inputs: Mapping[str, Any] | None = None,
    device: str | None = None,
    seed: int = 0,
    limits: Mapping[str, Any] | None = None,
    sweep: bool = True,
    overwrites: Sequence[str] = (),
    repeats: int = 2,
    leeway: float = 1.0,
    fail_fast: bool = False,
    save: bool | str | os.PathLike[str] = True,
    wide: Sequence[str] = (),
    formula_framework: str | None = None,
) -> Report:
    """Run `fn`, which has the signature of our op, and compare it with that op in float64.

    In place of an op's name, `op_name` may be your own slow formula, which then needs `shapes` or
    `inputs`. Arrays are passed by position unless keyword-only, and results are taken in the op's
    order. A case is reported as not run if it needs an argument that `fn` does not take, if `fn`
    raises `NotImplementedError`, or if it refuses an empty array, strides or an optional form, such
    as grouped heads. Any other exception fails the case.

    framework: "numpy", "cupy", "torch", "jax" or "mlx". `device` is a device of the last three.
    dtype: a float dtype, or "tf32" for float32 arrays whose products may be TF32.
    backward: used in place of the framework's autograd. `backward(cotangent, *args, **kwargs)`
        gets a cotangent shaped like the result, then `fn`'s arguments. It returns the gradient of
        each float array that has one, in order or by name. Without it NumPy and CuPy functions
        are checked forward only.
    gradients: the names of the arguments whose gradients are judged, or False for none.
    outputs: the names of the results that `fn` returns, if they are not all of ours.
    limits: the sizes that `fn` takes, such as {"head_size": [64, 128]}, for the sweep.
    cases, hard, sweep: the cases to run, by name; or all but the hard ones, or the sweep's.
    shapes, inputs: your own case instead, by argument name. Arrays are drawn at `shapes`;
        `inputs` gives arrays and options, and is rounded to `dtype`. They can be combined.
        `inputs` of options alone, such as {"eps": 1e-6} or {"bias": None}, are set in every case.
    overwrites: the arguments that `fn` may change, and "cotangent" if it may change those.
    repeats: how often each case is run.
    leeway: multiplies the budgets, for a kernel that rounds more than most.
    fail_fast: stop at the first case that fails.
    save: the first failure is shrunk, and saved with a script that repeats it, in a new folder
        inside this one or among the temporary files. False does neither.
    wide, formula_framework: for a formula, its arguments and results that stay float32 beside half
        precision, and its framework if that is not `fn`'s.
    """
    record = _record_of(op_name, formula_framework, framework, _names(wide))
    record = replace(record, leeway=record.leeway * checks.positive("check", "leeway", leeway))
    if not isinstance(save, bool) and Path(save).is_file():
        raise ValueError(f"save is {str(save)!r}, which is a file, expected a folder")
    changeable = _checked_names(record, "overwrites", overwrites, "cotangent")
    kernel = Kernel(record, fn, backward, get_framework(framework, device), changeable)
    trial = Trial(
        kernel,
        storage_dtype(dtype),
        is_tf32(dtype) and may_have_products(record),
        seed,
        outputs,
        _judged_gradients(kernel, gradients),
        checks.integer("check", "repeats", repeats, minimum=1),
    )
    with_gradients = trial.gradients != ()
    if repetition := repetition_for(record, trial.precision, fn):
        report = Report([trial.judge(repetition.case(inputs or {}))], with_gradients)
        repetition.reports.append(report)
        print(report)
        return report

    choose = functools.partial(
        selection.chosen_cases,
        record,
        cases,
        hard,
        shapes or {},
        inputs or {},
        sweep=sweep,
        limits=limits,
        takes=functools.partial(takes, fn, record.function),
        seed=seed,
    )
    chosen = choose()
    if needed := [] if shapes or cases else _needed_arrays(trial, chosen):
        chosen = choose(needed=needed)
    results = _judged(trial, chosen, fail_fast=fail_fast, has_options=bool(inputs and not shapes))
    shortfall = (None if cases else _shortfall(chosen, results)) or _unjudged(
        gradients, results, is_formula=callable(op_name) and with_gradients
    )
    report = Report(results, with_gradients, shortfall)
    if save is False or not report.failures:
        return report
    first = next(place for place, result in enumerate(results) if result.failed)
    small, outcome = shrink(trial, chosen[first], results[first])
    answers = trial.answers(small)
    expectation = replace(trial.expectation(small, answers), case=saved_name(small))
    folder = None if save is True else save
    script = save_failure(folder, fn, answers.arguments, expectation, seed)
    return replace(report, shrunk=outcome, script=str(script))


def assert_matches(
    op_name: str | Callable[..., Any],
    fn: Callable[..., Any],
    *,
    framework: str,
    dtype: DTypeLike,
    **options: Any,
) -> None:
    """`check` for pytest: raises `AssertionError`, with the report's table, unless it passes."""
    __tracebackhide__ = True
    report = check(op_name, fn, framework=framework, dtype=dtype, **options)
    if not report.passed:
        name = getattr(op_name, "__name__", op_name)
        raise AssertionError(f"{name} does not match the reference\n{report}")


def _needed_arrays(trial: Trial, cases: Sequence[Case]) -> list[str]:
    """Optional arrays for which the function has no default, and with None in which it raises."""
    kernel = trial.kernel
    swept = [case for case in cases if case.simpler and not (case.hard or case.optional)]
    needed = []
    for name in required_by(kernel.forward, kernel.record.function):
        without = next((case for case in swept if case.arguments.get(name) is None), None)
        if without and trial.raises_in_forward(without):
            needed.append(name)
    return needed


def _judged(
    trial: Trial, cases: Sequence[Case], *, fail_fast: bool, has_options: bool
) -> list[CaseResult]:
    """A user's options may clash with those of some cases. If with all, they are wrong."""
    results, refusals = [], []
    for case in cases:
        try:
            results.append(trial.judge(case))
        except Exception as error:
            error.add_note(f"The reference raised this in the case {case.name}.")
            if not (has_options and isinstance(error, ValueError)):
                raise
            refusals.append(error)
            results.append(trial.blank(case, not_run=f"with these inputs, {error}"))
        if fail_fast and results[-1].failed:
            break
    if len(refusals) == len(cases):
        raise refusals[0]
    return results


def _record_of(
    op: str | Callable[..., Any], formula_framework: str | None, framework: str, wide: Sequence[str]
) -> OpRecord:
    if callable(op):
        return formula_record(op, formula_framework or framework, wide)
    if wide or formula_framework:
        raise ValueError(
            f"wide or formula_framework is given with the op {op!r}, expected only with a formula"
        )
    return find_record(op)


def _judged_gradients(kernel: Kernel, gradients: bool | Sequence[str]) -> Collection[str] | None:
    """None stands for all, and () for none."""
    can_give = kernel.backward is not None or kernel.framework.has_autograd
    if not isinstance(gradients, str | Collection):
        return None if gradients and can_give else ()
    names = _checked_names(kernel.record, "gradients", gradients)
    if constants := [name for name in names if name in kernel.record.constants]:
        raise ValueError(
            f"gradients names {', '.join(constants)}, of which {kernel.record.name} has no "
            "gradient; leave it out"
        )
    return names if can_give else ()


def _names(names: str | Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _checked_names(
    record: OpRecord, option: str, names: str | Collection[str], *others: str
) -> tuple[str, ...]:
    known = [*inspect.signature(record.function).parameters, *others]
    if unknown := [name for name in _names(names) if str(name).partition(".")[0] not in known]:
        raise ValueError(f"{option} names {unknown[0]!r}, expected some of {', '.join(known)}")
    return _names(names)


def _shortfall(cases: Sequence[Case], results: Sequence[CaseResult]) -> str | None:
    """What is missing, if the function has declined nearly all cases."""
    ran = [case for case, result in zip(cases, results, strict=False) if result.not_run is None]
    offered, large = (sum(case.large for case in each) for each in (cases, ran))
    if len(cases) > _MIN_CASES and offered:
        if len(ran) < _MIN_CASES or large < min(offered, _MIN_LARGE_CASES):
            return (
                f"{len(ran)} of {len(cases)} cases ran, and {large} of {offered} at real sizes. "
                "Give the function's sizes with limits=, or fix its options with inputs="
            )
    elif all(case.hard for case in ran) and not all(case.hard for case in cases):
        return "only hard cases ran, and no ordinary one. Give one with shapes="
    return None


def _unjudged(
    gradients: bool | Sequence[str], results: Sequence[CaseResult], *, is_formula: bool
) -> str | None:
    """Says so, if gradients were asked for and none was compared."""
    judged = [t for case in results for t in case.tensors if t.key.startswith("grad.")]
    for name in _names(gradients) if isinstance(gradients, str | Collection) else ():
        if not any(is_listed(tensor.key, [f"grad.{name}"]) for tensor in judged):
            return f"no case has a gradient of {name}. Name float arrays, and give NumPy backward="
    if is_formula and judged and all(tensor.slack is None for tensor in judged):
        return "all the formula's gradients are 0. If that is meant, pass gradients=False"
    return None
