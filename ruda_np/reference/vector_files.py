"""One test vector on disk: a safetensors file with JSON metadata. See docs/vectors.md."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ruda_np.autograd import trees
from ruda_np.backend import FLOAT64, HostArray, as_float_dtype
from ruda_np.common import checks, safetensors
from ruda_np.common.json_files import JsonObject
from ruda_np.reference.evaluation import prefixed, unprefixed
from ruda_np.reference.expectations import Expectation
from ruda_np.reference.stored_answers import answer_tensors, read_answer
from ruda_np.reference.stored_calls import describe_call, infer_call, options_of, rebuild_call

FORMAT_NAME = "ruda_np.vectors"
FORMAT_VERSION = 2
SUFFIX = ".safetensors"

_ANSWERS = ("out.", "grad.")


class VectorError(ValueError):
    """A vector file or folder cannot be used."""


class Vector(NamedTuple):
    expectation: Expectation
    inputs: Mapping[str, HostArray]
    options: Mapping[str, Any]
    call: Mapping[str, Any]
    unsaved: Sequence[str]
    """The arguments that a file cannot hold, such as functions."""

    version: int

    def arguments(self) -> dict[str, Any]:
        """The call's arguments by name, as they were given, but for those in `unsaved`."""
        return rebuild_call(self.call, self.inputs)


def encode_vector(
    arguments: Mapping[str, Any], expectation: Expectation, seed: int, version: int = FORMAT_VERSION
) -> bytes:
    call = describe_call(arguments)
    saved = {name: arguments[name] for name in call}
    inputs = trees.arrays(saved)
    named = {**prefixed("in", inputs), **prefixed("cotangent", expectation.cotangents)}
    metadata = {
        "format": FORMAT_NAME,
        "version": str(version),
        "op": expectation.op,
        "case": expectation.case,
        "dtype": expectation.dtype.name,
        "seed": str(seed),
        "options": json.dumps(options_of(saved)),
        "time_axes": json.dumps(expectation.time_axes),
    }
    if expectation.tf32:
        metadata["products"] = "tf32"
    budgets = {key: expectation.budgets[key] for key in expectation.expected}
    if version == 1:
        named |= expectation.expected
        largest = {key: float(np.max(budget, initial=0.0)) for key, budget in budgets.items()}
        metadata["budgets"] = json.dumps(largest)
    else:
        for key, expected in expectation.expected.items():
            narrow = expectation.dtype != FLOAT64
            named |= answer_tensors(key, expected, budgets[key], narrow=narrow)
        metadata["call"] = json.dumps(call)
        metadata["unsaved"] = json.dumps([name for name in arguments if name not in call])
        metadata["updates"] = json.dumps(_updated_inputs(expectation, inputs))

    arrays = {key: np.asarray(array) for key, array in named.items()}
    # This keeps the results in the op's order, which the tensors' own order does not.
    metadata["crc32"] = json.dumps({key: _checksum(array) for key, array in arrays.items()})
    arrays = dict(sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])))
    layout = {key: (array.dtype, array.shape) for key, array in arrays.items()}
    return b"".join(safetensors.encode(layout, arrays.values(), metadata))


def _updated_inputs(expectation: Expectation, inputs: Mapping[str, HostArray]) -> dict[str, str]:
    return {
        key: f"in.{path}"
        for key, start in expectation.starts.items()
        for path, array in reversed(list(inputs.items()))
        if key in expectation.expected and np.array_equal(array, start, equal_nan=True)
    }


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
    if (version := metadata.get("version")) not in ("1", "2"):
        raise VectorError(
            f"{path} has version {checks.brief(version)}, expected 1 or 2; use a newer ruda_np, "
            "or export it again"
        )
    try:
        return _vector(arrays, JsonObject(metadata, "its metadata"), int(version))
    except (ValueError, RecursionError) as error:
        raise VectorError(f"{path} is damaged: {error}; export it again") from None


def _vector(arrays: dict[str, HostArray], metadata: JsonObject, version: int) -> Vector:
    def section(key: str) -> JsonObject:
        return JsonObject.parse(metadata.value(key, checks.TEXT), key)

    checksums, axes, options = map(section, ("crc32", "time_axes", "options"))
    for key in sorted({*checksums, *arrays}):
        if key not in arrays or checksums.get(key) != _checksum(arrays[key]):
            raise ValueError(f"{key} {'fails its checksum' if key in arrays else 'is missing'}")
    keys = [key for key in checksums if key.startswith(_ANSWERS)]
    inputs = unprefixed("in", arrays)
    unsaved: Sequence[str] = ()
    if version == 1:
        listed = section("budgets")
        if absent := [key for key in listed if key not in keys]:
            raise ValueError(f"{absent[0]} is missing")
        budget_of = {key: listed.value(key, checks.number(at_least=0)) for key in sorted(keys)}
        answers = {key: (arrays[key], np.array(budget_of[key])) for key in listed}
        call, starts = infer_call(list(inputs), options), {}
    else:
        answers = {key: read_answer(key, arrays) for key in keys}
        call, starts = dict(section("call")), _starts(section("updates"), arrays, keys)
        names = json.loads(metadata.value("unsaved", checks.TEXT))
        unsaved = checks.each(checks.TEXT)(None, "unsaved", names)
        rebuild_call(call, dict.fromkeys(inputs, np.zeros(())))
    for key in keys:
        axes.value(key, checks.optional(checks.integer(0, arrays[key].ndim - 1)))

    op, case, dtype = (metadata.value(key, checks.TEXT) for key in ("op", "case", "dtype"))
    expectation = Expectation(
        op,
        case,
        as_float_dtype(dtype),
        unprefixed("cotangent", arrays),
        {key: expected for key, (expected, _) in answers.items()},
        {key: budget for key, (_, budget) in answers.items()},
        dict(axes),
        starts,
        tf32=metadata.value("products", checks.optional(checks.one_of("tf32"))) is not None,
    )
    return Vector(expectation, inputs, dict(options), call, unsaved, version)


def _starts(
    updates: JsonObject, arrays: Mapping[str, HostArray], keys: Sequence[str]
) -> dict[str, HostArray]:
    starts = {}
    for key in updates:
        start = arrays.get(updates.value(key, checks.TEXT))
        if key not in keys or start is None or start.shape != arrays[key].shape:
            raise updates.refusal(key, "an input in the shape of that result")
        starts[key] = start.astype(FLOAT64)
    return starts


def _checksum(array: HostArray) -> int:
    return zlib.crc32(array.tobytes())
