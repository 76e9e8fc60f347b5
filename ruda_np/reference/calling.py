"""Hand a case's arguments to a function that imitates one of our ops, and name its results."""

import inspect
import numbers
import re
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruda_np.autograd import trees

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class NotApplicableError(Exception):
    """The function does not take what this case needs."""


@dataclass(frozen=True)
class CallPlan:
    positional: Sequence[str]
    keywords: Sequence[str]
    defaults: Mapping[str, Any]

    def call(
        self, function: Callable[..., Any], arguments: Mapping[str, Any], *leading: Any
    ) -> Any:
        values = {**self.defaults, **arguments}
        try:
            return function(
                *leading,
                *(values[name] for name in self.positional),
                **{name: values[name] for name in self.keywords},
            )
        except NotImplementedError as error:
            raise NotApplicableError(str(error) or "the function declines it") from error
        except TypeError as error:
            # A built-in function has no signature to read beforehand.
            refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if refused and refused[1] in self.keywords and refused[1] in self.defaults:
                raise NotApplicableError(f"the function takes no {refused[1]}") from error
            raise


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A module's is that of its `forward`."""
    return inspect.signature(getattr(function, "forward", function))


def required_by(function: Callable[..., Any], op: Callable[..., Any]) -> list[str]:
    """The op's arguments for which the function has no default."""
    try:
        theirs = signature_of(function).parameters
    except (TypeError, ValueError):  # A built-in function.
        return []
    ours = inspect.signature(op).parameters
    order = [name for name, p in ours.items() if p.kind in _POSITIONAL]
    names = [
        name if name in ours or p.kind not in _POSITIONAL else "".join(order[place : place + 1])
        for place, (name, p) in enumerate(theirs.items())
        if p.default is p.empty and p.kind in (*_POSITIONAL, *_BY_NAME)
    ]
    return [name for name in names if name]


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def plan_call(
    op: Callable[..., Any], function: Callable[..., Any], arguments: Mapping[str, Any]
) -> CallPlan:
    """Arrays go by position unless keyword-only, and options by name.

    An option at our default is passed if the function names it, since its default may be another;
    but None leaves the choice to the function. An option that the function requires under a name
    of its own goes by position.
    """
    ours = inspect.signature(op).parameters
    defaults = defaults_of(op)
    order = [name for name, p in ours.items() if p.kind in _POSITIONAL]
    places = [place for place, name in enumerate(order) if trees.arrays(arguments.get(name))]
    count = max(places, default=-1) + 1
    keywords = [name for name, value in arguments.items() if not _is_default(defaults, name, value)]
    try:
        theirs = signature_of(function)
    except (TypeError, ValueError):  # A built-in function.
        positional = order[: max(count, sum(name not in defaults for name in order))]
        return CallPlan(positional, [name for name in keywords if name not in positional], defaults)

    values = {**defaults, **arguments}
    for index, (name, p) in enumerate(theirs.parameters.items()):
        is_required = p.default is p.empty
        if p.kind in _POSITIONAL and is_required and not _goes_by_name(p, {*ours, *arguments}):
            count = max(count, index + 1)
        elif p.kind in _BY_NAME and name in values and (is_required or values[name] is not None):
            keywords.append(name)
    positional = order[:count]
    by_name = [name for name in dict.fromkeys(keywords) if name not in positional]
    plan = CallPlan(positional, by_name, defaults)
    try:
        theirs.bind(*plan.positional, **dict.fromkeys(plan.keywords))
    except TypeError:
        raise NotApplicableError(_why_not(plan, theirs)) from None
    return plan


def takes(function: Callable[..., Any], op: Callable[..., Any], name: str) -> bool:
    """Whether the function may take an argument of the op, by name or by position."""
    try:
        theirs = signature_of(function).parameters
    except (TypeError, ValueError):  # A built-in function.
        return True
    ours = inspect.signature(op).parameters
    order = [other for other, p in ours.items() if p.kind in _POSITIONAL]
    places = [p for p in theirs.values() if p.kind in _POSITIONAL]
    by_position = any(
        other == name and not _goes_by_name(p, ours)
        for other, p in zip(order, places, strict=False)
    )
    is_open = any(p.kind is p.VAR_KEYWORD for p in theirs.values())
    return name in theirs or by_position or is_open


def name_results(result: Any, names: Sequence[str]) -> dict[str, Any]:
    """A dict's entries go by their keys, and anything else by position. None stays missing."""
    found = trees.leaves(result)
    if not isinstance(result, dict):
        found = dict(zip(names, found.values(), strict=False))
    return {
        name: value
        for name, value in found.items()
        if name in names and (trees.is_array(value) or isinstance(value, numbers.Real))
    }


def _why_not(plan: CallPlan, theirs: inspect.Signature) -> str:
    takes_any = any(p.kind is p.VAR_KEYWORD for p in theirs.parameters.values())
    if not takes_any and (unknown := [n for n in plan.keywords if n not in theirs.parameters]):
        return f"the function takes no {' or '.join(unknown)}"
    call = ", ".join([*plan.positional, *(f"{name}=" for name in plan.keywords)])
    return f"the function cannot be called with ({call})"


def describe_exception(error: Exception) -> str:
    """Its first line, and the last place that it passed in the file of the function under test."""
    first_line = str(error).strip().partition("\n")[0]
    text = f"{type(error).__name__}: {first_line}"
    frames = traceback.extract_tb(error.__traceback__)
    calls = [place for place, frame in enumerate(frames) if frame.filename == __file__]
    theirs = frames[calls[-1] + 1 :] if calls else []
    own = [frame for frame in theirs if frame.filename == theirs[0].filename]
    return f"{text} ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else text


def traceback_of(error: Exception) -> str:
    """As Python prints it, from the function under test on."""
    start = step = error.__traceback__
    while step is not None:
        if step.tb_frame.f_code.co_filename == __file__ and step.tb_next is not None:
            start = step.tb_next
        step = step.tb_next
    return "".join(traceback.format_exception(type(error), error, start))


def _is_default(defaults: Mapping[str, Any], name: str, value: Any) -> bool:
    return name in defaults and not trees.arrays(value) and value == defaults[name]


def _goes_by_name(parameter: inspect.Parameter, our_names: Collection[str]) -> bool:
    return parameter.name in our_names and parameter.kind is not parameter.POSITIONAL_ONLY
