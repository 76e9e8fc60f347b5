"""One test vector on disk: a safetensors file with JSON metadata. See docs/vectors.md."""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from ruda_np.autograd import trees
from ruda_np.backend import HostArray, as_float_dtype, is_float
from ruda_np.reference.evaluation import prefixed, unprefixed
from ruda_np.reference.expectations import Expectation

FORMAT_NAME = "ruda_np.vectors"
FORMAT_VERSION = 1
SUFFIX = ".safetensors"


class VectorError(ValueError):
    """A vector file or folder cannot be used."""


class Vector(NamedTuple):
    expectation: Expectation
    inputs: Mapping[str, HostArray]
    options: Mapping[str, Any]


def options_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that hold no array, as JSON data."""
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


def encode_vector(arguments: Mapping[str, Any], expectation: Expectation, seed: int) -> bytes:
    named = {
        **prefixed("in", trees.arrays(dict(arguments))),
        **prefixed("cotangent", expectation.cotangents),
        **expectation.expected,
    }
    # safetensors writes memory order, not logical order.
    arrays = {key: np.array(array, order="C") for key, array in named.items()}
    metadata = {
        "format": FORMAT_NAME,
        "version": str(FORMAT_VERSION),
        "op": expectation.op,
        "case": expectation.case,
        "dtype": expectation.dtype.name,
        "seed": str(seed),
        "options": json.dumps(options_of(arguments)),
        "budgets": json.dumps(expectation.budgets),
        "time_axes": json.dumps(expectation.time_axes),
        "crc32": json.dumps({key: _checksum(array) for key, array in arrays.items()}),
    }
    return _with_sorted_header(safetensors.numpy.save(arrays, metadata))


def _with_sorted_header(file: bytes) -> bytes:
    """safetensors writes the metadata in a new order each time, which would change the bytes."""
    end = 8 + int.from_bytes(file[:8], "little")
    header = json.dumps(json.loads(file[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # keeps the arrays aligned
    return len(header).to_bytes(8, "little") + header + file[end:]


def read_arrays(path: Path, kinds: tuple[str, ...] = ("",)) -> tuple[dict[str, HostArray], Any]:
    """The arrays whose keys start with one of `kinds`, and the metadata."""
    key = None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {}
            for key in filter(lambda key: key.startswith(kinds), file.keys()):
                arrays[key] = file.get_tensor(key)
                if not is_float(arrays[key].dtype) and arrays[key].dtype.kind not in "biu":
                    raise TypeError(f"its dtype is {arrays[key].dtype}, expected a real number's")
            return arrays, file.metadata() or {}
    except (safetensors.SafetensorError, OSError, TypeError, AttributeError, ValueError) as error:
        what = "is cut short or is no safetensors file" if key is None else f"has unreadable {key}"
        raise VectorError(f"{path} {what} ({error}); write it again") from None


def read_vector(path: Path) -> Vector:
    arrays, metadata = read_arrays(path)
    if metadata.get("format") != FORMAT_NAME:
        raise VectorError(
            f"{path} was not written by `ruda-np ref export`: its metadata lacks format = "
            f"{FORMAT_NAME}. The folder of expected values comes first, then the candidate's"
        )
    if metadata.get("version") != str(FORMAT_VERSION):
        raise VectorError(
            f"{path} has version {metadata.get('version')!r}, expected {FORMAT_VERSION}; use a "
            "newer ruda_np, or export it again"
        )
    checksums = _table(path, metadata, "crc32")
    for key in sorted({*checksums, *arrays}):
        if key not in arrays or checksums.get(key) != _checksum(arrays[key]):
            raise _damaged(path, f"{key} {'fails its checksum' if key in arrays else 'is missing'}")

    budgets, time_axes = _table(path, metadata, "budgets"), _table(path, metadata, "time_axes")
    for key in sorted({*budgets, *(key for key in arrays if key.startswith(("out.", "grad.")))}):
        budget, axis = budgets.get(key), time_axes.get(key)
        if key not in arrays or not isinstance(budget, int | float) or not 0 <= budget < math.inf:
            raise _damaged(path, f"the budget of {key} is {budget!r}")
        if axis is not None and (type(axis) is not int or not 0 <= axis < arrays[key].ndim):
            raise _damaged(path, f"the time axis of {key} is {axis!r}")
    try:
        op, case, dtype = metadata["op"], metadata["case"], as_float_dtype(metadata["dtype"])
    except (KeyError, ValueError):
        raise _damaged(path, "its metadata lacks a valid op, case or dtype") from None

    expected = {key: arrays[key] for key in budgets}
    cotangents = unprefixed("cotangent", arrays)
    return Vector(
        Expectation(op, case, dtype, cotangents, expected, budgets, time_axes),
        unprefixed("in", arrays),
        _table(path, metadata, "options"),
    )


def _table(path: Path, metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    try:
        table = json.loads(metadata[key])
    except (KeyError, ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise _damaged(path, f"its metadata's {key} is no JSON object")
    return table


def _checksum(array: HostArray) -> int:
    return zlib.crc32(array.tobytes())


def _damaged(path: Path, how: str) -> VectorError:
    return VectorError(f"{path} is damaged: {how}; export it again")
