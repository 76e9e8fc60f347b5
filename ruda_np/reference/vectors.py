"""Folders of test vectors, for checking a stack that has no Python in its build."""

import json
import os
import tempfile
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ruda_np.backend import DTypeLike, HostArray
from ruda_np.common import checks
from ruda_np.reference.calling import defaults_of
from ruda_np.reference.catalogue import all_records, find_record
from ruda_np.reference.diagnosis import matching_conventions
from ruda_np.reference.expectations import expect, solve
from ruda_np.reference.frameworks import is_tf32, storage_dtype
from ruda_np.reference.records import Case, OpRecord
from ruda_np.reference.report import CaseResult, Report
from ruda_np.reference.selection import chosen_cases
from ruda_np.reference.vector_files import (
    FORMAT_VERSION,
    SUFFIX,
    Vector,
    VectorError,
    encode_vector,
    is_vector,
    read_arrays,
    read_vector,
)
from ruda_np.reference.verdicts import TensorVerdict, judge


def export_vectors(
    folder: str | os.PathLike[str],
    op_names: Sequence[str] | None = None,
    *,
    dtype: DTypeLike = "float32",
    hard: bool = True,
    seed: int = 0,
    overwrite: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, Any] | None = None,
    sweep: bool = False,
    limits: Mapping[str, Any] | None = None,
    format: int = FORMAT_VERSION,
) -> list[Path]:
    """Write `folder/<op>/<case>.safetensors` for the named ops, or for all. Returns the files.

    `dtype`, `shapes`, `inputs`, `sweep` and `limits` choose the cases as in `check`, but the sweep
    is off unless asked for. `format=1` writes the older layout, with one budget for each tensor.
    With `overwrite`, all older vectors of those ops go, whatever their cases. Other files stay.
    """
    storage, tf32 = storage_dtype(dtype), is_tf32(dtype)
    version = checks.integer(1, FORMAT_VERSION)("export_vectors", "format", format)
    if not op_names and (shapes or inputs or limits):
        raise ValueError("shapes, options or limits are given for all ops, expected an op's name")
    names = [op_names] if isinstance(op_names, str) else op_names or all_records()
    planned = {
        Path(folder, record.name, urllib.parse.quote(case.name, ",=") + SUFFIX): (record, case)
        for record in map(find_record, names)
        for case in chosen_cases(
            record,
            None,
            hard,
            shapes or {},
            {name: _as_argument(record, name, value) for name, value in (inputs or {}).items()},
            sweep=sweep,
            limits=limits,
            seed=seed,
        )
    }
    if taken := [path for path in planned if path.exists() and not overwrite]:
        raise FileExistsError(f"{taken[0]} exists; choose another folder, or ask to overwrite")

    def encoded(record: OpRecord, case: Case) -> bytes:
        arguments = record.arguments(case, storage, seed)
        try:
            judged = record.for_case(case)
            expectation = expect(judged, case.name, arguments, storage, seed=seed, tf32=tf32)
        except (TypeError, IndexError) as error:
            raise ValueError(f"{record.name} refuses the case {case.name}: {error}") from error
        return encode_vector(arguments, expectation, seed, version)

    # Nothing is replaced until the op has taken every case.
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
        for number, (record, case) in enumerate(planned.values()):
            Path(staging, str(number)).write_bytes(encoded(record, case))
        for number, path in enumerate(planned):
            path.parent.mkdir(exist_ok=True)
            Path(staging, str(number)).replace(path)
    if overwrite:
        for place in {path.parent for path in planned} if op_names else Path(folder).glob("*/"):
            for path in filter(is_vector, set(place.glob(f"*{SUFFIX}")) - planned.keys()):
                path.unlink()
    return list(planned)


def _as_argument(record: OpRecord, name: str, value: Any) -> Any:
    """An option in the kind that the catalogue gives it, as a command line has only plain ones."""
    calls = [defaults_of(record.function), *(case.arguments for case in record.cases)]
    usual = next((call[name] for call in calls if call.get(name) is not None), None)
    if isinstance(usual, bool):  # Any word would count as true.
        return checks.FLAG(record.name, name, value)
    if isinstance(value, str) and value == "none" and not isinstance(usual, str):
        return None
    if isinstance(usual, np.ndarray) and isinstance(value, tuple | list):
        return np.array(value)
    return value


@dataclass(frozen=True, repr=False)
class _CoarseReport(Report):
    """A report on vectors of which some have format 1."""

    note: str = ""

    def table(self, *, all_tensors: bool = False) -> str:
        return f"{super().table(all_tensors=all_tensors)}\n{self.note}"

    def to_json(self) -> str:
        return json.dumps({"note": self.note, **json.loads(super().to_json())}, indent=1)


def compare_vectors(
    expected_folder: str | os.PathLike[str],
    candidate_folder: str | os.PathLike[str],
    *,
    op_names: Sequence[str] | None = None,
    gradients: bool = True,
) -> Report:
    """Judge the `out.*` and `grad.*` tensors of a candidate's files, which have the same names.

    A missing file or tensor fails. Input that cannot be used at all raises `VectorError`.
    """
    expected_root, candidate_root = Path(expected_folder), Path(candidate_folder)
    names = _vector_names(expected_root, [op_names] if isinstance(op_names, str) else op_names)
    if not any((candidate_root / name).exists() for name in names):
        raise VectorError(
            f"{candidate_root} has none of the expected files, such as {names[0]}; write each "
            "result under the name of its vector"
        )
    results, coarse = [], 0
    for name in names:
        vector = read_vector(expected_root / name)
        coarse += vector.version == 1
        result = _compare_file(vector, candidate_root / name, gradients)
        results.append(replace(result, file=str(name)))
    if not coarse:
        return Report(results, gradients)
    note = (
        f"{coarse} of {len(names)} vectors have format 1. Its one coarse budget for a whole tensor "
        "can pass a fault in the smaller rows, or in an update. Export them again, in format 2."
    )
    return _CoarseReport(results, gradients, note=note)


def _vector_names(root: Path, op_names: Sequence[str] | None) -> list[Path]:
    # Hidden files are other programs': macOS leaves a "._name" beside each file in an archive.
    paths = sorted(path for path in root.rglob(f"*{SUFFIX}") if not path.name.startswith("."))
    for op in op_names or ():
        if not any(path.parent.name == op for path in paths):
            raise VectorError(f"{root} has no vectors of {op!r}; write them with `ref export`")
    if not paths:
        raise VectorError(f"{root} has no {SUFFIX} files; write them with `ruda-np ref export`")
    return [p.relative_to(root) for p in paths if not op_names or p.parent.name in op_names]


def _compare_file(vector: Vector, path: Path, gradients: bool) -> CaseResult:
    expectation = vector.expectation
    result = CaseResult(expectation.op, expectation.case, expectation.precision)
    if not path.exists():
        return replace(result, failure=f"{path} is missing")
    if not gradients:
        expectation = expectation.forward_only()
    found, _ = read_arrays(path, ("out.", "grad."))
    verdicts = judge(expectation, found)
    conventions = _diagnose(vector._replace(expectation=expectation), found, verdicts)
    return replace(result, tensors=verdicts, conventions=conventions)


def _diagnose(
    vector: Vector, found: dict[str, HostArray], verdicts: Sequence[TensorVerdict]
) -> list[str]:
    """Only if our op of that name gives the file's answers. A user's formula may bear its name."""
    expectation, record = vector.expectation, all_records().get(vector.expectation.op)
    if record is None or all(verdict.passed or verdict.key not in found for verdict in verdicts):
        return []
    try:
        arguments = vector.arguments()
        ours = solve(record, arguments, expectation.dtype, cotangents={}).by_key()
    except (ValueError, TypeError, IndexError, AttributeError):
        return []
    if not all(verdict.passed for verdict in judge(expectation.forward_only(), ours)):
        return []
    return matching_conventions(record, arguments, expectation, found, verdicts)
