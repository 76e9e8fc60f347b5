"""metrics.jsonl: one line for each step."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

Metrics: TypeAlias = dict[str, Any]


class MetricsLog:
    """Appends to the file, after cutting off what came after `step`."""

    def __init__(self, path: Path, step: int) -> None:
        kept = 0
        if step and path.exists():
            for end, metrics in _lines(path):
                if metrics["step"] <= step:
                    kept = end
                # What follows was never synced, so after a crash it may be anything.
                if metrics["step"] >= step:
                    break
        self._file = path.open("a+b", buffering=0)
        self._file.truncate(kept)
        if kept and os.pread(self._file.fileno(), 1, kept - 1) != b"\n":
            self._file.write(b"\n")

    def write(self, metrics: Metrics) -> None:
        line = memoryview(json.dumps(finite_or_null(metrics)).encode() + b"\n")
        while line:
            line = line[self._file.write(line) :]

    def sync(self) -> None:
        """Call before a checkpoint, which must not outlast the lines of its steps."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def finite_or_null(metrics: Metrics) -> Metrics:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def read_metrics(path: Path) -> list[Metrics]:
    return [metrics for _, metrics in _lines(path)]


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
