"""Choose the cases of a check: the catalogue's and a sweep, or those of a user's shapes."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import FLOAT64, HostArray, Shape, is_float
from ruda_np.reference.calling import defaults_of
from ruda_np.reference.frameworks import as_host_array
from ruda_np.reference.records import Case, OpRecord
from ruda_np.reference.samples import Sample, integers
from ruda_np.reference.sweeps import find_sweep
from ruda_np.reference.sweeps.formulas import formula_sweep
from ruda_np.reference.sweeps.limits import Allowed, checked_limits, within
from ruda_np.reference.sweeps.own import OwnCases
from ruda_np.reference.sweeps.planning import planned
from ruda_np.reference.sweeps.shrinking import sweep_case
from ruda_np.reference.sweeps.space import HARD, STRIDED, Space
from ruda_np.reference.sweeps.spec import Dims, Draw, Sweep

_MOST_ELEMENTS = 2**32


def catalogue_cases(record: OpRecord, names: Sequence[str] | None, hard: bool) -> list[Case]:
    if names is None:
        return [case for case in record.cases if hard or not case.hard]
    return [record.case(name) for name in ([names] if isinstance(names, str) else names)]


def chosen_cases(
    record: OpRecord,
    names: Sequence[str] | None,
    hard: bool,
    shapes: Mapping[str, Sequence[int | str]],
    inputs: Mapping[str, Any],
    *,
    sweep: bool = True,
    limits: Mapping[str, Any] | None = None,
    takes: Callable[[str], bool] = lambda _: True,
    needed: Collection[str] = (),
    seed: int = 0,
) -> list[Case]:
    """The cases to run, within the kernel's `limits` and on the options that it `takes`.

    The sweep always gives the optional arrays that are `needed`.

    Without shapes or arrays they are the catalogue's and then the sweep's, each with the options
    among `inputs`. With them they are the case "own", and the hard values at its shapes. A record
    with no cases is a user's formula, whose shapes may hold names, and those are swept.
    """
    names = [names] if isinstance(names, str) else names
    if names is not None and not names:
        raise ValueError("cases is empty, expected some names, or None for all")
    checked = {name: _checked_shape(name, shape) for name, shape in shapes.items()}
    draws = {k: _user_draw(k, v) for k, v in inputs.items() if k in shapes and callable(v)}
    given = trees.map_arrays(_as_case_array, {k: v for k, v in inputs.items() if k not in draws})
    named_sizes = [n for shape in checked.values() for n in shape if isinstance(n, str)]
    if named_sizes:
        _check_named_sizes(record, named_sizes, checked, given)
    declared = find_sweep(record) if record.cases else formula_sweep(checked, draws)
    allowed = checked_limits(record.name, limits, declared.limited() if declared else ())

    if named_sizes or (record.cases and not shapes and not trees.arrays(given)):
        space = Space(record, declared, allowed, given, takes, needed) if declared else None
        if names is not None:
            cases = [_named_case(record, space, given, name) for name in names]
        else:
            cases = _swept_cases(record, space, given, hard=hard, sweep=sweep, seed=seed)
    else:
        own = _own_cases(record, declared, checked, allowed, given, draws)
        kinds = [STRIDED] * bool(shapes and not record.cases) + list(own.hard_kinds()) * hard
        cases = [own.case(kind) for kind in ["", *kinds * sweep]]
        if names is not None:
            cases = [own.named(name) or _refuse_name(name, cases) for name in names]
    for case in cases:
        _check_names(record, case.arguments)
    return cases


def _swept_cases(
    record: OpRecord,
    space: Space | None,
    options: Mapping[str, Any],
    *,
    hard: bool,
    sweep: bool,
    seed: int,
) -> list[Case]:
    listed = [case.but(case.name, options) for case in catalogue_cases(record, None, hard)]
    if space is None:
        return listed
    cases = [case for case in listed if _is_within(space, case)]
    if sweep and space.fits_options():
        points = planned(space, seed, hard=hard, empty=len(cases) < len(listed))
        cases += [sweep_case(space, point) for point in points]
    elif not record.cases:
        cases = [sweep_case(space, {})]
    if not cases:
        way_out = "" if sweep else "; or turn the sweep on"
        raise ValueError(f"limits leave no case of {record.name}, expected sizes it takes{way_out}")
    return cases


def _is_within(space: Space, case: Case) -> bool:
    if not space.stated:
        return True
    arguments = space.record.arguments(case)
    return within({**arguments, **space.sweep.sizes_in(arguments)}, space.stated)


def _named_case(
    record: OpRecord, space: Space | None, options: Mapping[str, Any], name: str
) -> Case:
    if space is None or any(case.name == name for case in record.cases):
        return record.case(name).but(name, options)
    if (point := space.parse(str(name))) is None:
        known = "".join(f"{case.name}, " for case in record.cases)
        raise ValueError(
            f"{record.name} has no case {name!r}; its cases are {known}and points of its sweep "
            f"within the limits, such as {space.name({})!r}"
        )
    return sweep_case(space, point)


def _refuse_name(name: str, cases: Sequence[Case]) -> Case:
    raise ValueError(
        f"cases names {name!r} and is given with shapes or arrays, expected only one of them, or "
        f"cases among {'; '.join(case.name for case in cases)}"
    )


def _own_cases(
    record: OpRecord,
    sweep: Sweep | None,
    shapes: Mapping[str, Shape],
    limits: Mapping[str, Allowed],
    given: Mapping[str, Any],
    draws: Mapping[str, Draw],
) -> OwnCases:
    template = _template(record, shapes) if shapes and record.cases else {}

    def arguments_at(shapes: Mapping[str, Shape]) -> dict[str, Any]:
        layout = {
            name: Dims(*value.draw(0, name).shape) if isinstance(value, Sample) else value
            for name, value in template.items()
        }
        layout |= {name: Dims(*shape) for name, shape in shapes.items()} | dict(given)
        arguments = dict(layout)
        for name, value in layout.items():
            if name in draws:
                arguments[name] = _drawn_by_user(draws[name], value.shape)
            elif name in given or not hasattr(value, "shape"):
                continue
            elif sweep and (name in shapes or isinstance(value, Dims) or name in record.index_axes):
                arguments[name] = Dims(*value.shape)
            elif name in record.index_axes:
                # Labels must reach the last class, which is where a kernel's index overflows.
                target, axis = record.index_axes[name]
                classes = getattr(layout.get(target), "shape", ()) or (1,)
                arguments[name] = integers(*value.shape, below=max(classes[axis], 1))
            else:
                arguments[name] = template[name]
                if name in shapes:
                    arguments[name] = _resized(template[name], value.shape)
        return arguments

    return OwnCases(
        record, sweep, {k: v for k, v in shapes.items() if k not in given}, limits, arguments_at
    )


def _checked_shape(name: str, shape: Any) -> tuple[Any, ...]:
    def is_size(n: Any) -> bool:
        return (
            n.isidentifier()
            if isinstance(n, str)
            else isinstance(n, numbers.Integral) and int(n) >= 0
        )

    if isinstance(shape, str) or not np.iterable(shape) or not all(map(is_size, shape)):
        raise ValueError(f"shapes[{name!r}] is {shape!r}, expected a tuple of sizes or their names")
    sizes = tuple(n if isinstance(n, str) else int(n) for n in shape)
    if math.prod(n for n in sizes if isinstance(n, int)) > _MOST_ELEMENTS:
        raise ValueError(f"shapes[{name!r}] is {shape!r}, expected at most 2**32 elements")
    return sizes


def _check_named_sizes(
    record: OpRecord, sizes: Sequence[str], shapes: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    if record.cases:
        raise ValueError(
            f"shapes holds the name {sizes[0]!r}, expected integers; the sizes of {record.name} "
            "are swept without shapes, within limits"
        )
    if taken := [name for name in sizes if name in (HARD, STRIDED, "path", *shapes)]:
        raise ValueError(f"shapes names a size {taken[0]!r}, which is taken; expected another name")
    if fixed := [k for k in shapes if k in given and any(isinstance(n, str) for n in shapes[k])]:
        raise ValueError(
            f"inputs fixes {fixed[0]}, whose shape is swept; expected a function (rng, shape)"
        )


def _check_names(record: OpRecord, arguments: Mapping[str, Any]) -> None:
    try:
        inspect.signature(record.function).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"inputs: {error}; expected {_call_form(record)}") from None


def _as_case_array(_: str, value: Any) -> HostArray:
    """Floats become float64, which a case then rounds to the dtype under test."""
    array = as_host_array(value)
    return array.astype(FLOAT64) if is_float(array.dtype) else array


def _user_draw(name: str, function: Callable[..., Any]) -> Draw:
    def draw(rng: np.random.Generator, shape: Shape, _: Any) -> HostArray:
        array = _as_case_array(name, function(rng, shape))
        if array.shape != shape:
            raise ValueError(
                f"inputs[{name!r}] gave the shape {list(array.shape)}, expected {list(shape)}"
            )
        return array

    return draw


def _drawn_by_user(draw: Callable[..., HostArray], shape: Shape) -> Sample:
    return Sample(lambda rng: draw(rng, shape, None), shape=shape)


def _template(record: OpRecord, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """These arrays and the required arguments, from the first case that has them all."""
    optional = defaults_of(record.function)
    for case in record.cases:
        if all(isinstance(case.arguments.get(name), Sample | np.ndarray) for name in shapes):
            return {k: v for k, v in case.arguments.items() if k in shapes or k not in optional}
    raise ValueError(
        f"shapes names {', '.join(shapes)}, expected array arguments of {_call_form(record)}"
    )


def _resized(value: Any, shape: Shape) -> Sample:
    if isinstance(value, Sample) and value.at_shape:
        return value.at_shape(shape)
    pool = value.draw(0, "pool") if isinstance(value, Sample) else value
    return Sample(lambda rng: rng.choice(pool.ravel(), shape))


def _call_form(record: OpRecord) -> str:
    return f"{record.name}({', '.join(inspect.signature(record.function).parameters)})"
