"""The record that a run leaves: which card, which sources, and what came of each part."""

import datetime
import hashlib
import json
import re
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.process import ROOT

FOLDER = Path(__file__).with_name("records")

TEST_PARTS = ("tests", "sanitizer", "full-card")
BENCH_PARTS = (
    *("qwen", "gpt2", "delta", "delta-grouped", "delta-long"),
    *("attention", "optimizers", "mamba", "norms", "elementwise", "delta-kda"),
)
PARTS = (*TEST_PARTS, *BENCH_PARTS)

NOT_RUN, UNFINISHED = "not run", "unfinished"
FAILED, PASSED, SKIPPED = _ENDINGS = "failed", "passed", "skipped"

_SOURCES = {
    "cuda_backend": ["backends/ruda_np_cuda"],
    "library": ["ruda_np", "backends/ruda_np_cpu"],
    "tests": ["tests"],
    "bench": ["bench"],
}
FOLDERS_OF_A_PATH = re.compile(r"(?<![\w./])/(?:[\w.+@-]+/)+")


def fingerprints(root: Path = ROOT) -> dict[str, str]:
    """A hash of each body of code that decides the results."""
    found = {}
    for name, folders in _SOURCES.items():
        digest = hashlib.sha256()
        for path in sorted(path for folder in folders for path in (root / folder).rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
        found[name] = digest.hexdigest()[:16]
    return found


def anonymous(message: str) -> str:
    """A message's first line, without this machine's name or folders: records are published."""
    line = FOLDERS_OF_A_PATH.sub("", message.strip().partition("\n")[0])
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", line)[:300]


class Record:
    """Is written at each change, as partial-*.json. Only a whole run gets verdict-*.json."""

    def __init__(self, folder: Path, machine: dict[str, Any], asked: Sequence[str], small: bool):
        self._asked, self._small = asked, small
        self._parts: dict[str, dict[str, Any]] = {name: {"status": NOT_RUN} for name in PARTS}
        self._header = {
            **machine,
            "sources": fingerprints(),
            "date": datetime.date.today().isoformat(),
            "sizes": "small" if small else "full",
        }
        card = re.sub(r"[^a-z0-9]+", "-", machine["card"].lower())
        groups = {PARTS: (), TEST_PARTS: ["all-tests"], BENCH_PARTS: ["all-bench"]}
        choice = "".join(f"{name}-" for name in groups.get(tuple(asked), asked))
        self._partial_path = folder / f"partial-{'small-' * small}{choice}{card}.json"
        self._whole_path = folder / f"verdict-{card}.json"
        self._lock = threading.Lock()
        self._write()

    def update(self, part: str, **fields: Any) -> None:
        with self._lock:
            self._parts[part] |= json.loads(json.dumps(fields))  # a copy, as other threads write
            self._write()

    @property
    def is_whole(self) -> bool:
        return not self._small and self._have_ended(PARTS)

    @property
    def path(self) -> Path:
        return self._whole_path if self.is_whole else self._partial_path

    @property
    def missing(self) -> list[str]:
        return sorted({x for part in self._parts.values() for x in part.get("missing", ())})

    @property
    def verdict(self) -> str:
        if any(part.get("failed") for part in self._parts.values()):
            return FAILED
        if not self.is_whole:
            return "partial"
        return "passed, with something missing" if self.missing else PASSED

    @property
    def exit_status(self) -> int:
        return 1 if self.verdict == FAILED else 0 if self._have_ended(self._asked) else 3

    def summary(self) -> str:
        lines = []
        for name, part in self._parts.items():
            lines.append(f"{name:<15}{part['status']}")
            lines += [f"    {what}: {why}" for what, why in part.get("failed", {}).items()]
        lines += [f"Missing: {what}" for what in self.missing]
        return "\n".join([*lines, f"Verdict: {self.verdict}. Recorded in {self.path}"])

    def _have_ended(self, names: Sequence[str]) -> bool:
        return all(self._parts[name]["status"] in _ENDINGS for name in names)

    def _write(self) -> None:
        outcome = {"verdict": self.verdict, "whole": self.is_whole, "missing": self.missing}
        text = json.dumps({**outcome, **self._header, "parts": self._parts}, indent=1)
        draft = self.path.with_suffix(".new")  # so that a kill leaves no half of a file
        draft.write_text(text + "\n")
        draft.replace(self.path)
        if self.is_whole:
            self._partial_path.unlink(missing_ok=True)
