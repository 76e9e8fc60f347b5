"""A call's arguments as JSON beside its arrays, and back again. See docs/vectors.md."""

import collections
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.autograd import trees
from ruda_np.backend import HostArray
from ruda_np.common import checks, safetensors

_NON_FINITE = ("Infinity", "-Infinity", "NaN")


class _UnsavableError(Exception):
    pass


def options_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that hold no array, as plain JSON data for another language to read."""
    options = {
        name: value._asdict() if hasattr(value, "_asdict") else value
        for name, value in arguments.items()
        if not trees.arrays(value)
    }
    text = json.dumps(options, default=_as_json)
    # JSON has no such numbers, so they become the strings "Infinity", "-Infinity" and "NaN".
    return json.loads(text, parse_constant=str)


def _as_json(value: Any) -> Any:
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    return value.item() if isinstance(value, np.generic) else repr(value)


def describe_call(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Each argument as JSON that keeps its types. One that JSON cannot hold is left out."""
    call = {}
    for name, value in arguments.items():
        try:
            call[name] = _described(value, name)
        except _UnsavableError:
            continue
    return call


def _described(value: Any, path: str) -> Any:
    def inside(keys: Any, items: Any) -> list[Any]:
        return [_described(item, f"{path}.{key}") for key, item in zip(keys, items, strict=True)]

    if trees.is_array(value) and value.dtype in safetensors.CODES:
        return {"array": path}
    if type(value) is float and not math.isfinite(value):
        return {"float": json.dumps(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"fields": dict(zip(value._fields, inside(value._fields, value), strict=True))}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": inside(range(len(value)), value)}
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {"dict": dict(zip(value, inside(value, value.values()), strict=True))}
    if isinstance(value, slice) and not trees.arrays(ends := [value.start, value.stop, value.step]):
        return {"slice": inside(range(3), ends)}
    if value is Ellipsis:
        return {"ellipsis": True}
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return {"dtype": np.dtype(value).name}
    raise _UnsavableError


def rebuild_call(call: Mapping[str, Any], arrays: Mapping[str, HostArray]) -> dict[str, Any]:
    """The arguments that `describe_call` was given, with copies of the arrays."""

    def rebuilt(node: Any) -> Any:
        match node:
            case None | bool() | int() | float() | str():
                return node
            case {"array": str(path)} if path in arrays:
                return arrays[path].copy()
            case {"float": str(text)} if text in _NON_FINITE:
                return float(text)
            case {"fields": dict(fields)}:
                return _named_tuple(tuple(fields))(*map(rebuilt, fields.values()))
            case {"tuple": list(items)}:
                return tuple(map(rebuilt, items))
            case {"list": list(items)}:
                return list(map(rebuilt, items))
            case {"dict": dict(items)}:
                return {key: rebuilt(item) for key, item in items.items()}
            case {"slice": [start, stop, step]}:
                return slice(rebuilt(start), rebuilt(stop), rebuilt(step))
            case {"ellipsis": True}:
                return Ellipsis
            case {"dtype": str(name)} if name in np.sctypeDict:
                return np.dtype(name)
        raise ValueError(f"call holds {checks.brief(node)}, which is no argument of this file")

    return {name: rebuilt(node) for name, node in call.items()}


def infer_call(paths: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """The call of a file that has only its arrays' paths and its plain options."""
    nested: dict[str, Any] = {}
    for path in paths:
        *parents, last = path.split(".")
        place = functools.reduce(lambda parent, key: parent.setdefault(key, {}), parents, nested)
        place[last] = path

    def of_arrays(node: Any) -> Any:
        if isinstance(node, str):
            return {"array": node}
        if all(key.isdecimal() for key in node):
            return {"tuple": [of_arrays(node[key]) for key in sorted(node, key=int)]}
        order = next((fields for fields in _ours() if set(fields) == set(node)), node)
        return {"fields": {key: of_arrays(node[key]) for key in order}}

    def of_option(node: Any) -> Any:
        if isinstance(node, list):
            return {"tuple": [of_option(item) for item in node]}
        if isinstance(node, dict):
            return {"fields": {key: of_option(item) for key, item in node.items()}}
        return {"float": node} if node in _NON_FINITE else node

    arrays = {name: of_arrays(node) for name, node in nested.items()}
    return arrays | {name: of_option(node) for name, node in options.items()}


@functools.cache
def _ours() -> dict[tuple[str, ...], type]:
    public = (getattr(ops, name) for name in ops.__all__)
    return {kind._fields: kind for kind in public if hasattr(kind, "_fields")}


def _named_tuple(fields: tuple[str, ...]) -> Any:
    """Ours of these fields, or a look-alike: a file must never choose what is imported."""
    return _ours().get(fields) or collections.namedtuple("Fields", fields, rename=True)
