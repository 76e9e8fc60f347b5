"""Folders of test vectors, for checking a stack that has no Python in its build."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ruda_np.autograd import trees
from ruda_np.backend import DTypeLike, HostArray, as_float_dtype
from ruda_np.reference.catalogue import all_records, find_record
from ruda_np.reference.diagnosis import matching_conventions
from ruda_np.reference.evaluation import with_arrays
from ruda_np.reference.expectations import expect
from ruda_np.reference.report import CaseResult, Report
from ruda_np.reference.selection import catalogue_cases
from ruda_np.reference.stored_calls import options_of
from ruda_np.reference.vector_files import (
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
) -> list[Path]:
    """Write `folder/<op>/<case>.safetensors` for the named ops, or for all. Returns the files.

    With `overwrite`, all older vectors of those ops go, whatever their cases. Other files stay.
    """
    storage = as_float_dtype(dtype)
    names = [op_names] if isinstance(op_names, str) else op_names or all_records()
    planned = {
        Path(folder, record.name, case.name + SUFFIX): (record, case)
        for record in map(find_record, names)
        for case in catalogue_cases(record, None, hard)
    }
    if taken := [path for path in planned if path.exists() and not overwrite]:
        raise FileExistsError(f"{taken[0]} exists; choose another folder, or ask to overwrite")
    for path, (record, case) in planned.items():
        arguments = record.arguments(case, storage, seed)
        expectation = expect(record, case.name, arguments, storage, seed=seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_vector(arguments, expectation, seed))
    if overwrite:
        for place in {path.parent for path in planned} if op_names else Path(folder).glob("*/"):
            for path in filter(is_vector, set(place.glob(f"*{SUFFIX}")) - planned.keys()):
                path.unlink()
    return list(planned)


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
    results = [
        _compare_file(read_vector(expected_root / name), candidate_root / name, gradients)
        for name in names
    ]
    return Report([replace(r, file=str(n)) for r, n in zip(results, names, strict=True)], gradients)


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
    result = CaseResult(expectation.op, expectation.case, expectation.dtype.name)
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
    """Rebuilds the call from the catalogue, which a vector of another release may not be in."""
    try:
        record = find_record(vector.expectation.op)
        arguments = record.arguments(record.case(vector.expectation.case))
    except ValueError:
        return []
    same_arrays = trees.arrays(arguments).keys() == vector.inputs.keys()
    if not same_arrays or options_of(arguments) != vector.options:
        return []
    arguments = with_arrays(arguments, vector.inputs)
    return matching_conventions(record, arguments, vector.expectation, found, verdicts)
