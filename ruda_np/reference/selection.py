"""Choose the cases of a check: the catalogue's, or those of a user's shapes or inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import FLOAT64, HostArray, is_float
from ruda_np.reference.calling import defaults_of
from ruda_np.reference.frameworks import as_host_array
from ruda_np.reference.records import Case, OpRecord
from ruda_np.reference.samples import Sample, integers


def catalogue_cases(record: OpRecord, names: Sequence[str] | None, hard: bool) -> list[Case]:
    if names is None:
        return [case for case in record.cases if hard or not case.hard]
    return [record.case(name) for name in ([names] if isinstance(names, str) else names)]


def chosen_cases(
    record: OpRecord,
    names: Sequence[str] | None,
    hard: bool,
    shapes: Mapping[str, Sequence[int]],
    inputs: Mapping[str, Any],
    *,
    sweep: bool = True,
    limits: Mapping[str, Any] | None = None,
    takes: Callable[[str], bool] = lambda _: True,
    seed: int = 0,
) -> list[Case]:
    """The catalogue's cases with the options among `inputs`, or one case of the user's arrays."""
    if not shapes and not trees.arrays(dict(inputs)):
        cases = [case.but(case.name, inputs) for case in catalogue_cases(record, names, hard)]
    elif names is None:
        cases = [_own_case(record, shapes, inputs)]
    else:
        raise ValueError("cases is given with shapes or arrays, expected only one of them")
    for case in cases:
        _check_names(record, case.arguments)
    return cases


def _own_case(
    record: OpRecord, shapes: Mapping[str, Sequence[int]], inputs: Mapping[str, Any]
) -> Case:
    drawn = _drawn_at(record, shapes) if shapes else {}
    arguments = drawn | trees.map_arrays(_as_case_array, dict(inputs))

    def shape_of(name: str) -> Sequence[int]:
        value = arguments.get(name)
        if isinstance(value, Sample):
            return shapes[name] if name in shapes else value.draw(0, name).shape
        return getattr(value, "shape", ())

    # Labels must reach the last class, which is where a kernel's index overflows.
    for name, (target, axis) in record.index_axes.items():
        if name in drawn and name not in inputs and shape_of(target):
            arguments[name] = integers(*shape_of(name), below=max(shape_of(target)[axis], 1))
    return Case("own", arguments)


def _check_names(record: OpRecord, arguments: Mapping[str, Any]) -> None:
    try:
        inspect.signature(record.function).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"inputs: {error}; expected {_call_form(record)}") from None


def _as_case_array(_: str, value: Any) -> HostArray:
    """Floats become float64, which a case then rounds to the dtype under test."""
    array = as_host_array(value)
    return array.astype(FLOAT64) if is_float(array.dtype) else array


def _drawn_at(record: OpRecord, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """The required arguments of the first case that has these arrays, drawn at these shapes."""
    optional = defaults_of(record.function)
    for case in record.cases:
        if all(_is_drawn(case.arguments.get(name)) for name in shapes):
            return {
                name: _resized(value, tuple(shapes[name])) if name in shapes else value
                for name, value in case.arguments.items()
                if name in shapes or name not in optional
            }
    raise ValueError(
        f"shapes names {', '.join(shapes)}, expected array arguments of {_call_form(record)}"
    )


def _is_drawn(value: Any) -> bool:
    return isinstance(value, Sample | np.ndarray)


def _resized(value: Any, shape: tuple[int, ...]) -> Sample:
    if isinstance(value, Sample) and value.at_shape:
        return value.at_shape(shape)
    pool = value.draw(0, "pool") if isinstance(value, Sample) else value
    return Sample(lambda rng: rng.choice(pool.ravel(), shape))


def _call_form(record: OpRecord) -> str:
    return f"{record.name}({', '.join(inspect.signature(record.function).parameters)})"
