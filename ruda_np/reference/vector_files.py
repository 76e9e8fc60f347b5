"""One test vector on disk: a safetensors file with JSON metadata. See docs/vectors.md."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import HostArray, as_float_dtype
from ruda_np.common import checks, safetensors
from ruda_np.common.json_files import JsonObject
from ruda_np.reference.evaluation import prefixed, unprefixed
from ruda_np.reference.expectations import Expectation
from ruda_np.reference.stored_calls import describe_call, infer_call, options_of, rebuild_call

FORMAT_NAME = "ruda_np.vectors"
FORMAT_VERSION = 1
SUFFIX = ".safetensors"


class VectorError(ValueError):
    """A vector file or folder cannot be used."""


class Vector(NamedTuple):
    expectation: Expectation
    inputs: Mapping[str, HostArray]
    options: Mapping[str, Any]
    call: Mapping[str, Any]
    unsaved: Sequence[str] = ()
    """The arguments that a file cannot hold, such as functions."""

    def arguments(self) -> dict[str, Any]:
        """The call's arguments by name, as they were given, but for those in `unsaved`."""
        return rebuild_call(self.call, self.inputs)


def encode_vector(arguments: Mapping[str, Any], expectation: Expectation, seed: int) -> bytes:
    call = describe_call(arguments)
    saved = {name: arguments[name] for name in call}
    named = {
        **prefixed("in", trees.arrays(saved)),
        **prefixed("cotangent", expectation.cotangents),
        **expectation.expected,
    }
    arrays = {key: np.asarray(array) for key, array in named.items()}
    arrays = dict(sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])))
    metadata = {
        "format": FORMAT_NAME,
        "version": str(FORMAT_VERSION),
        "op": expectation.op,
        "case": expectation.case,
        "dtype": expectation.dtype.name,
        "seed": str(seed),
        "options": json.dumps(options_of(saved)),
        "call": json.dumps(call),
        "unsaved": json.dumps([name for name in arguments if name not in call]),
        "budgets": json.dumps(
            {k: float(np.max(b, initial=0)) for k, b in expectation.budgets.items()}
        ),
        "time_axes": json.dumps(expectation.time_axes),
        "crc32": json.dumps({key: _checksum(array) for key, array in arrays.items()}),
    }
    layout = {key: (array.dtype, array.shape) for key, array in arrays.items()}
    return b"".join(safetensors.encode(layout, arrays.values(), metadata))


def read_arrays(path: Path, kinds: tuple[str, ...] = ("",)) -> tuple[dict[str, HostArray], Any]:
    """The arrays whose keys start with one of `kinds`, and the metadata."""
    try:
        entries, metadata = safetensors.read_header(safetensors.OpenFile(path))
        wanted = (entries[key] for key in sorted(entries) if key.startswith(kinds))
        return {each.name: each.read(0, each.size).reshape(each.shape) for each in wanted}, metadata
    except OSError as error:
        raise VectorError(f"{path} cannot be read: {error.strerror or error}") from None
    except ValueError as error:
        raise VectorError(f"{error}; write it again") from None


def is_vector(path: Path) -> bool:
    try:
        return read_arrays(path, kinds=())[1].get("format") == FORMAT_NAME
    except VectorError:
        return False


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
    try:
        return _vector(arrays, metadata)
    except ValueError as error:
        raise VectorError(f"{path} is damaged: {error}; export it again") from None


def _vector(arrays: dict[str, HostArray], metadata: JsonObject) -> Vector:
    metadata = JsonObject(metadata, "its metadata")
    checksums, budgets, axes, options = (
        JsonObject.parse(metadata.value(key, checks.TEXT), key)
        for key in ("crc32", "budgets", "time_axes", "options")
    )
    results = (key for key in arrays if key.startswith(("out.", "grad.")))
    for key in sorted({*checksums, *arrays, *budgets}):
        if key not in arrays or checksums.get(key) != _checksum(arrays[key]):
            raise ValueError(f"{key} {'fails its checksum' if key in arrays else 'is missing'}")
    for key in sorted({*budgets, *results}):
        budgets.value(key, checks.number(at_least=0))
        axes.value(key, checks.optional(checks.integer(0, arrays[key].ndim - 1)))

    op, case, dtype = (metadata.value(key, checks.TEXT) for key in ("op", "case", "dtype"))
    cotangents, expected = unprefixed("cotangent", arrays), {key: arrays[key] for key in budgets}
    expectation = Expectation(
        op, case, as_float_dtype(dtype), cotangents, expected, dict(budgets), dict(axes)
    )
    inputs = unprefixed("in", arrays)
    call = json.loads(metadata.get("call", "null")) or infer_call(list(inputs), options)
    unsaved = json.loads(metadata.get("unsaved", "[]"))
    return Vector(expectation, inputs, dict(options), call, unsaved)


def _checksum(array: HostArray) -> int:
    return zlib.crc32(array.tobytes())
