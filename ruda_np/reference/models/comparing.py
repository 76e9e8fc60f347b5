"""Judge each module of a port on its own, against one of our models in float64."""

import dataclasses
import importlib
import itertools
import math
import os
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ruda_np import nn
from ruda_np.autograd import Tensor, trees
from ruda_np.backend import FLOAT32, FLOAT64, DType, HostArray, as_float_dtype, is_half, use_backend
from ruda_np.common import checks
from ruda_np.reference.frameworks import as_host_array
from ruda_np.reference.models import hints, measures, padding, replay
from ruda_np.reference.models.arguments import first_float
from ruda_np.reference.models.measures import Verdict
from ruda_np.reference.models.pairing import Pairing, Survey
from ruda_np.reference.models.recorders import TorchRecorder
from ruda_np.reference.models.replay import ExactReplay, RoundedReplay
from ruda_np.reference.models.report import Difference, Drift, Fault, Margin, ModelReport
from ruda_np.reference.models.traces import OUTPUT, RESULT, Point, Trace
from ruda_np.reference.models.tracing import cotangent_for

_JITTERED_RUNS = 2
# More modules than any one block has.
_LONG_STRETCH = 20


def compare_models(
    model: nn.Module,
    torch_model: Any,
    *inputs: Any,
    names: Mapping[str, str] | Callable[[str], str] | None = None,
    skip: Collection[str] = (),
    tolerance: float | None = None,
    seed: int = 0,
    **keywords: Any,
) -> ModelReport:
    """Record a PyTorch model on these inputs, forward and backward, and `compare_trace`.

    Backward starts from the loss, if that is the first result, or else from a random cotangent.
    """
    torch = importlib.import_module("torch")
    _check_model(model)
    recorder = TorchRecorder(torch_model)
    device = next(torch_model.parameters(), torch.empty(0)).device

    def as_torch(value: Any) -> Any:
        return torch.from_dlpack(Tensor(as_host_array(value))).to(device)

    args, kwargs = trees.map_arrays(lambda _, x: as_torch(x), (inputs, keywords))
    trace = Trace({}, *trees.map_arrays(lambda _, x: _as_ours(x), (inputs, keywords)))
    _, is_token = padding.as_documents(model, trace)
    with _buffers_kept(torch_model), recorder, torch.enable_grad():
        root = first_float(torch_model(*args, **kwargs))
        if root is not None and root.requires_grad:
            cotangent = cotangent_for(tuple(root.shape), seed)
            if is_token is not None and cotangent.shape[:2] == is_token.shape:
                cotangent[~is_token] = 0
            root.backward(torch.zeros_like(root).copy_(as_torch(cotangent).to(root.dtype)))
    trace.values, notes = recorder.trace().values, []
    own = hints.coarsest_dtype(model)
    if measures.roundoff(own) > measures.roundoff(_dtype_of(trace)) and not all(
        np.array_equal(weight.astype(own), weight, equal_nan=True)
        for weight in map(as_host_array, torch_model.parameters())
    ):
        trace.dtype = own.name
        notes.append(f"Our weights are rounded to {own.name}; wider ones give a sharper check.")
    report = compare_trace(model, trace, names=names, skip=skip, tolerance=tolerance, seed=seed)
    return dataclasses.replace(report, notes=[*report.notes, *notes])


def _as_ours(array: Any) -> Any:
    """The port's own tensors may be given as arguments."""
    return as_host_array(array) if not isinstance(array.dtype, np.dtype) else array


@contextmanager
def _buffers_kept(torch_model: Any) -> Iterator[None]:
    """A pass in training mode moves running statistics."""
    before = [(buffer, buffer.clone()) for buffer in torch_model.buffers() if not buffer.is_meta]
    try:
        yield
    finally:
        for buffer, values in before:
            if not buffer.equal(values):
                buffer.data.copy_(values)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model is a {checks.kind_of(model)}, expected a ruda_np Module; the port comes second"
        )


def compare_trace(
    model: nn.Module,
    trace: Trace | str | os.PathLike[str],
    *,
    names: Mapping[str, str] | Callable[[str], str] | None = None,
    skip: Collection[str] = (),
    tolerance: float | None = None,
    seed: int = 0,
) -> ModelReport:
    """Name each module of a port that differs from ours by more than rounding.

    The port must hold `model`'s weights, and neither may use dropout. Modules are paired by name;
    `names` gives the port's name for ours where the two differ. `skip` names modules of ours to
    leave out. A `tolerance` replaces the measured budgets: it bounds each element's error, as a
    share of its tensor's largest value.
    """
    _check_model(model)
    if not isinstance(trace, Trace | str | os.PathLike):
        raise ValueError(
            f"trace is a {checks.kind_of(trace)}, expected a path or what a recorder's "
            "trace(...) returns"
        )
    if names and not callable(names) and not isinstance(names, Mapping):
        raise ValueError(
            f"names is a {checks.kind_of(names)}, expected a dict or a function from our names "
            "to the port's"
        )
    checks.optional(checks.number(at_least=0))("compare_trace", "tolerance", tolerance)
    trace = trace if isinstance(trace, Trace) else Trace.load(trace)
    trace, is_token = padding.as_documents(model, trace)
    skip, dtype = [skip] if isinstance(skip, str) else skip, _dtype_of(trace)

    def rename(name: str) -> str:
        return names(name) if callable(names) else (names or {}).get(name, name)

    with use_backend("portable"), np.errstate(all="ignore"):
        survey, notes = _survey(model, trace)
        is_free = not notes  # to run in any dtype
        pairing = Pairing(survey, trace, rename, skip, is_token)
        start = _backward_start(survey, pairing)
        exact, backward = ExactReplay(model, pairing, dtype, tolerance, start), bool(start)
        with replay.converted(model, wide := FLOAT64 if is_free else None):
            replay.run(exact, trace, wide, backward)
        drift = None
        if tolerance is None:
            with replay.converted(model, narrow := dtype if is_free else None):
                replay.run(RoundedReplay(exact), trace, narrow, backward)
                replay.run(plain := Survey(model), trace, narrow)
            drift = _drift(exact, survey, plain)
            wide = FLOAT32 if is_free and dtype.itemsize == 2 else wide
            with replay.converted(model, wide):
                for number in range(_JITTERED_RUNS * seed, _JITTERED_RUNS * (seed + 1)):
                    with replay.jittered_constants(model, dtype, number):
                        replay.run(RoundedReplay(exact, number), trace, wide, backward)
        verdicts = _up_to_overflow(exact.verdicts())

    differences = [
        Difference(p, v.error, v.budget, pairing.culprit(p)) for p, v in verdicts.items()
    ]
    faults: dict[str, Fault] = {}
    for difference in differences:
        if not difference.error <= difference.tolerance and difference.culprit not in faults:
            faults[difference.culprit] = _fault(
                difference, verdicts[difference.point], exact, trace
            )
    result = trace.values.get(RESULT._replace(module=rename("")))
    if (
        result is not None
        and RESULT in survey.shapes
        and not pairing.has(RESULT)
        and "" not in skip
    ):
        differences.append(Difference(RESULT, math.inf, 0.0, ""))
        shapes = f"has shape {list(result.shape)}, expected {list(survey.shapes[RESULT])}"
        if (result.ndim == 0) != (survey.shapes[RESULT] == ()):
            shapes += "; give labels to both models or to neither"
        faults.setdefault("", Fault("", differences[-1], shapes))
    if pairing.has_gradients and not backward:
        notes.append('To compare gradients, record that of the result, the output of "".')
    if len(faults) > len(pairing.paired) / 4:  # A mistaken dtype shows all over the model.
        notes += hints.on_dtypes(model, trace, dtype)
    if faults:
        notes += hints.on_faults(survey, pairing, faults.values())
    return ModelReport(
        differences,
        list(pairing.unpaired),
        list(faults.values()),
        {point: Margin(*v.row_budgets, v.scale_budget) for point, v in verdicts.items()},
        drift,
        dtype.name if tolerance is None else None,
        pairing.unpaired,
        list(_gaps(survey, pairing, skip, backward, tolerance is None and is_half(dtype))),
        [*notes, *hints.on_names(pairing, trace)],
    )


def _dtype_of(trace: Trace) -> DType:
    if trace.dtype:
        return as_float_dtype(trace.dtype)
    dtypes = {value.dtype for point, value in trace.values.items() if point.is_forward}
    return max(dtypes, key=measures.roundoff, default=FLOAT32)


def _survey(model: nn.Module, trace: Trace) -> tuple[Survey, list[str]]:
    """In float64 or, with a note, in the one dtype that a model with fixed constants runs in."""
    try:
        with replay.converted(model, FLOAT64):
            replay.run(survey := Survey(model), trace, FLOAT64)
        return survey, []
    except (IndexError, TypeError, ValueError) as error:
        note = f"The reference is our model in its own dtype, since in float64 it fails: {error}"
    try:
        with replay.converted(model, None):
            replay.run(survey := Survey(model), trace, None)
    except (IndexError, TypeError) as error:
        raise ValueError(
            f"our model cannot take the trace's arguments: {error}. If the port takes others, "
            "run it under a recorder, and give ours to its trace(...)"
        ) from error
    return survey, [note]


def _backward_start(survey: Survey, pairing: Pairing) -> Point | None:
    """A loss's gradient is 1 unless it was recorded. Any other result's must have been."""
    recorded = [point.gradient for point in survey.results if pairing.has(point.gradient)]
    if not recorded and pairing.has_gradients and survey.shapes.get(RESULT) == ():
        return RESULT.gradient
    return recorded[-1] if recorded else None


def _drift(exact: ExactReplay, wide: Survey, narrow: Survey) -> Drift | None:
    point = next((point for point in wide.last if point in exact.theirs), None)
    if point is None or point not in narrow.last:
        return None
    due, *others = (
        exact.pairing.covered(point, values[point]).astype(FLOAT64)
        for values in (wide.last, exact.theirs, narrow.last)
    )
    return Drift(*(float(np.linalg.norm(x - due) / (np.linalg.norm(due) or 1)) for x in others))


def _up_to_overflow(verdicts: Mapping[Point, Verdict]) -> dict[Point, Verdict]:
    """How a NaN spreads differs from kernel to kernel, so only the first one is a fault."""
    spoiled = [point for point, v in verdicts.items() if v.measure == measures.NOT_FINITE]
    later = set(spoiled[1:])
    return {point: verdict for point, verdict in verdicts.items() if point not in later}


def _fault(difference: Difference, verdict: Verdict, exact: ExactReplay, trace: Trace) -> Fault:
    point, parts, token, step = difference.point, [], None, None
    theirs: HostArray = exact.theirs[point]
    if verdict.measure == measures.NOT_FINITE:
        parts.append("not finite")
    elif verdict.measure == measures.BRANCH:
        parts.append(f"the branch is added {verdict.factor:.4g} times")
    elif verdict.measure == measures.SCALE and abs(verdict.factor - 1) > 1e-3:
        parts.append(f"{verdict.factor:.4g} times ours")
    if rows := verdict.bad_rows.tolist():
        count = math.prod(theirs.shape[:-1])
        parts += [f"{len(rows)} of {count} rows"] * (count > 1)
        places = (exact.pairing.token_of(point, theirs.shape, row) for row in rows)
        if first := min(filter(None, places), key=lambda place: place[1], default=None):
            token = first[1]
            parts.append(f"first at token {token} of sequence {first[0]}")
    if token is not None and trace.steps:
        step = bisect_right(list(itertools.accumulate(trace.steps)), token)
        parts.append(f"in step {step}")
    return Fault(difference.culprit, difference, ", ".join(parts), token, step)


def _gaps(
    survey: Survey, pairing: Pairing, skip: Collection[str], backward: bool, is_coarse: bool
) -> Iterator[str]:
    """With coarse budgets, the rounding of many modules in a row would hide a fault in one."""
    points = [point for point in survey.shapes if point.module not in skip]
    stretches = (run for is_paired, run in itertools.groupby(points, pairing.has) if not is_paired)
    longest = max((sum(point.what == OUTPUT for point in run) for run in stretches), default=0)
    count = sum(point.what == OUTPUT for point in points)
    if is_coarse and longest > max(_LONG_STRETCH, count / 2):
        yield (
            f"{longest} of our {count} module calls in a row have no counterpart, so record more "
            "modules or give the port's names"
        )
    if RESULT in survey.shapes and "" not in skip and not any(map(pairing.has, survey.results)):
        yield 'the model\'s result is missing, so record it as the output of ""'
    elif is_coarse and survey.shapes.get(RESULT) == () and not backward:
        # A mean over tokens hardly moves when the layers before it are wrong.
        last = [point for point in survey.last if point.module not in skip]
        if last and not any(map(pairing.has, last)):
            yield f"a loss alone shows too little, so record the output of {last[-1].module} too"
