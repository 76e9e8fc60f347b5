"""metrics.jsonl: one line for each step."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from ruda_np.checkpoint.run_folder import RunFolder
from ruda_np.common.checks import brief
from ruda_np.common.files import Log
from ruda_np.models.hf.origin import as_path

Metrics: TypeAlias = dict[str, Any]

DIGEST = "weight_digest"
"""The one metric that is no number."""

MEASURED = ("tokens_per_second", "rows_per_second", "peak_memory_bytes")
"""Those that tell of the machine, and differ between equal runs."""

BUILT_IN = (
    *("step", "loss", "lr", "grad_norm", "skipped", "count", DIGEST),
    *MEASURED,
    *("balance_loss", "min_expert_load", "max_expert_load"),
)


class MetricsLog(Log):
    """Appends to the file, after cutting off what came after `step`."""

    def __init__(self, path: Path, step: int) -> None:
        kept, _ = last_kept(path, step)
        super().__init__(path)
        self._file.truncate(kept)
        if kept and os.pread(self._file.fileno(), 1, kept - 1) != b"\n":
            self.append(b"\n")

    def write(self, metrics: Metrics) -> None:
        self.append(json.dumps(finite_or_null(metrics)).encode() + b"\n")


def finite_or_null(metrics: Metrics) -> Metrics:
    """JSON has no NaN or infinity."""
    return {
        name: value if name == DIGEST or math.isfinite(value) else None
        for name, value in metrics.items()
    }


def require_free_name(name: object) -> None:
    if not isinstance(name, str) or name in BUILT_IN or name.startswith(("eval_", "initial_")):
        raise ValueError(
            f"the loss has a metric named {brief(name)}, expected a string that is none of "
            f"{', '.join(BUILT_IN)}, and begins neither with eval_ nor with initial_"
        )


def as_numbers(metrics: Metrics) -> Metrics:
    """Python's own numbers, in place of NumPy's and of Tensors with one element."""
    plain = {}
    for name, value in metrics.items():
        plain[name] = value.item() if getattr(value, "size", None) == 1 else value
        kinds = str if name == DIGEST else int | float
        if not isinstance(name, str) or not isinstance(plain[name], kinds):
            raise ValueError(f"the metric {name!r} is {brief(value)}, expected a number")
    return plain


def read_metrics(run: str | os.PathLike[str]) -> list[Metrics]:
    """Each step's metrics, from the folder of a run or from its metrics.jsonl."""
    path = as_path(run)
    return [line for _, line in _lines(RunFolder(path).metrics_file if path.is_dir() else path)]


def last_kept(path: Path, step: int) -> tuple[int, Metrics]:
    """The end in bytes, and the values, of the last line that a resume after `step` keeps."""
    kept = 0, Metrics()
    for end, metrics in _lines(path) if step and path.exists() else ():
        if metrics["step"] <= step:
            kept = end, metrics
        # What follows was never synced, so after a crash it may be anything.
        if metrics["step"] >= step:
            break
    return kept


def _lines(path: Path) -> Iterator[tuple[int, Metrics]]:
    """Each line's end in bytes, and its values. A last line cut short by a kill is left out."""
    end = 0
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        end += len(line)
        if line.isspace():
            continue
        try:
            metrics = json.loads(line)
        except (ValueError, RecursionError):
            if not line.endswith((b"\n", b"\r")):
                return
            metrics = None
        if not isinstance(metrics, dict) or type(metrics.get("step")) is not int:
            raise ValueError(
                f"{path}, line {number}: found {line.decode(errors='replace').strip():.40}; "
                'expected a JSON object with a whole number as "step"; mend or remove the line'
            )
        yield end, metrics
