"""Save a failed case beside a script, and have a program's check run that case alone."""

import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from ruda_np.reference.expectations import Expectation
from ruda_np.reference.records import Case, OpRecord
from ruda_np.reference.report import Report
from ruda_np.reference.vector_files import SUFFIX, Vector, encode_vector, read_vector

_CASE_FILE, _SCRIPT_FILE = f"case{SUFFIX}", "repeat.py"
_STRIDED, _LEEWAY = "strided", "leeway="

_SCRIPT = '''\
"""Repeats a failed check: runs its program again, with only the case that lies beside this file."""

import os
import sys
from pathlib import Path

from ruda_np import reference

case = Path(__file__).resolve().with_name({case_file!r})
os.chdir({folder!a})
with reference.repeating(case, kernel={kernel!a}) as reports:
{program}
sys.exit(0 if reports and all(reports) else 1 if reports else "No check took the case.")
'''

_RUN_TEST = """\
    import pytest

    sys.path.insert(0, {first_path!a})
    pytest.main([{test!a}, "--capture=no", "--quiet", "--tb=no"])"""

_RUN_SCRIPT = """\
    import runpy

    sys.path.insert(0, {first_path!a})
    sys.argv = {argv!a}
    runpy.{runner}({target!a}, run_name="__main__")"""

_RUN_NOTHING = "    pass  # The check was not in a file. Put its call here."


class Repetition(NamedTuple):
    vector: Vector
    kernel: str | None
    reports: list[Report]

    def case(self, inputs: Mapping[str, Any]) -> Case:
        """A file holds no function, so such options come from the check's own `inputs`."""
        name, unsaved = self.vector.expectation.case, self.vector.unsaved
        arguments = {**self.vector.arguments(), **{key: inputs[key] for key in unsaved}}
        leeway = float(name.rpartition(_LEEWAY)[2]) if _LEEWAY in name else 1.0
        return Case(name, arguments, leeway=leeway, strided=_STRIDED in name.split(","))


_REPETITION: ContextVar[Repetition | None] = ContextVar("repetition", default=None)


@contextmanager
def repeating(path: str | os.PathLike[str], *, kernel: str | None = None) -> Iterator[list[Report]]:
    """Inside the block, a check of the saved case's op and dtype runs that case alone.

    Its report is printed, and added to the list. `kernel` picks the checks of one function by name.
    """
    repetition = Repetition(read_vector(Path(path)), kernel, [])
    token = _REPETITION.set(repetition)
    try:
        yield repetition.reports
    finally:
        _REPETITION.reset(token)


def repetition_for(
    record: OpRecord, precision: str, function: Callable[..., Any]
) -> Repetition | None:
    repetition = _REPETITION.get()
    if repetition is None or repetition.kernel not in (None, _name_of(function)):
        return None
    saved = repetition.vector.expectation
    try:  # All formulas that are lambdas have one name.
        names = *repetition.vector.call, *repetition.vector.unsaved
        inspect.signature(record.function).bind(**dict.fromkeys(names))
    except TypeError:
        return None
    return repetition if (saved.op, saved.precision) == (record.name, precision) else None


def saved_name(case: Case) -> str:
    """The name carries what the arrays in a file do not."""
    words = [*case.name.split(","), *[_STRIDED] * case.strided]
    return ",".join([*dict.fromkeys(words), *[f"{_LEEWAY}{case.leeway}"] * (case.leeway != 1)])


def save_failure(
    parent: str | os.PathLike[str] | None,
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    expectation: Expectation,
    seed: int,
) -> Path:
    """Write a new folder in `parent`, or among the temporary files. Gives the script's path."""
    if parent is not None:
        Path(parent).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{expectation.op}-{expectation.precision}-", dir=parent))
    (folder / _CASE_FILE).write_bytes(encode_vector(arguments, expectation, seed))
    script = _SCRIPT.format(
        case_file=_CASE_FILE, folder=str(Path.cwd()), kernel=_name_of(function), program=_program()
    )
    (folder / _SCRIPT_FILE).write_text(script, encoding="utf-8")
    return folder / _SCRIPT_FILE


def _program() -> str:
    """The lines that run this process's test, module or script again."""
    main, first_path = sys.modules["__main__"], sys.path[0]
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        return _RUN_TEST.format(first_path=first_path, test=test.rpartition(" ")[0])
    file = getattr(main, "__file__", "")
    if not Path(file).is_file():
        return _RUN_NOTHING
    runner, target = ("run_module", main.__spec__.name) if main.__spec__ else ("run_path", file)
    return _RUN_SCRIPT.format(first_path=first_path, argv=sys.argv, runner=runner, target=target)


def _name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__qualname__", type(inner).__qualname__))
