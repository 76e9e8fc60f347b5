"""Running one part, of the tests or of the benchmarks, and recording what it reports."""

import importlib.util
import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.gpu.child import Child, Lost, OutOfTime, is_past
from bench.gpu.record import FAILED, PASSED, SKIPPED, UNFINISHED, Record, anonymous

_MISSING = "missing: "


@dataclass(frozen=True)
class Launcher:
    python: Sequence[str]
    """The command that runs a module."""

    environment: dict[str, str]
    logs: Path

    def start(self, name: str, module: str, *arguments: str) -> Child:
        return Child([*self.python, module, *arguments], self.environment, self.log(name))

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"


def run_tests(
    part: str, arguments: list[str], launcher: Launcher, record: Record, deadline: float
) -> None:
    """`arguments` go to pytest."""
    if absent := [x for x in ("pytest", "hypothesis") if not importlib.util.find_spec(x)]:
        record.update(part, missing=absent)
        return
    start, status, counts = time.monotonic(), UNFINISHED, Counter[str]()
    failed, skipped = dict[str, str](), Counter[str]()

    def write() -> None:
        record.update(
            part,
            status=status,
            seconds=round(time.monotonic() - start),
            passed=counts["passed"],
            failed=failed,
            skipped=skipped,
            missing=[x.removeprefix(_MISSING) for x in skipped if x.startswith(_MISSING)],
        )

    write()
    child = launcher.start(part, "pytest", "-p", "bench.gpu.tally", *arguments)
    child.give_way()  # The peers compile in a chain, which is what the whole run waits for.
    try:
        for event in child.events(deadline):
            if "exit_status" in event:
                if event["exit_status"] and not failed:
                    failed["pytest"] = f"it ended with status {event['exit_status']}"
                if event["exit_status"] in (0, 1):  # or it has not tried every test
                    status = FAILED if failed else PASSED if counts["passed"] else SKIPPED
                break
            counts[event["outcome"]] += 1
            if event["outcome"] == "failed":
                failed.setdefault(event["test"], anonymous(event["reason"]))
            elif event["outcome"] == "skipped":
                skipped[anonymous(event["reason"])] += 1
            write()
    except Lost as error:
        failed["pytest"] = str(error)
    except OutOfTime:
        pass
    finally:
        child.stop(grace=0 if status == UNFINISHED else 5)  # for its report
    write()
    print(f"{part}: {status}, {counts['passed']} passed, {len(failed)} failed", flush=True)


class Benchmarks:
    """One module of rows. If a row takes its worker down, a new one goes on with the next."""

    def __init__(self, part: str, arguments: list[str], launcher: Launcher, record: Record) -> None:
        self._part, self._arguments = part, [part, *arguments]
        self._launcher, self._record = launcher, record
        self._worker: Child | None = None
        self._rows: dict[str, dict[str, Any]] = {}

    def rehearse(self, deadline: float) -> None:
        """Compile, while others use the card. Whatever goes wrong here is tried again later."""
        start, self._worker = time.monotonic(), self._start("--rehearse")
        try:
            next(self._worker.events(deadline))
        except (Lost, OutOfTime):
            self.stop()
        self._record.update(self._part, rehearsal_seconds=round(time.monotonic() - start))

    def measure(self, deadline: float, patience: float) -> None:
        start, has_ended = time.monotonic(), False
        while not has_ended and not is_past(deadline):
            worker = self._worker = self._worker or self._start(f"--skip={len(self._rows)}")
            worker.proceed()
            row = None
            try:
                for row in worker.events(deadline, patience):
                    if has_ended := "name" not in row:
                        break
                    self._note(row)
            except Lost as error:
                if row is None:
                    self._record.update(self._part, failed={"worker": str(error)})
                    break
                if "running" in row:
                    self._note(_blamed(row, str(error)))
            except OutOfTime:
                pass
            finally:
                self.stop()
            self._record.update(self._part, seconds=round(time.monotonic() - start))
        if has_ended:
            self._record.update(self._part, status=FAILED if self._failures() else PASSED)

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None

    def _start(self, option: str) -> Child:
        return self._launcher.start(self._part, "bench.gpu.worker", *self._arguments, option)

    def _note(self, row: dict[str, Any]) -> None:
        timed = [form["ms"] for form in row["forms"].values() if "ms" in form]
        if timed:
            row["speedup"] = round(min(timed) / row["ours"]["ms"], 3)
        self._rows[row["name"]] = row
        self._record.update(
            self._part,
            status=UNFINISHED,
            failed=self._failures(),
            missing=sorted({what for row in self._rows.values() for what in _gaps(row)}),
            rows=list(self._rows.values()),
        )
        if "running" not in row:
            print(line_for(row), flush=True)

    def _failures(self) -> dict[str, str]:
        return {name: fault for name, row in self._rows.items() if (fault := _fault(row))}


def _blamed(row: dict[str, Any], reason: str) -> dict[str, Any]:
    """The row, with an error for the side that was running."""
    side = row.pop("running")
    (row if side == "ours" else row["forms"])[side] = {"error": reason}
    return row


def _fault(row: dict[str, Any]) -> str | None:
    for name, form in row["forms"].items():
        if "difference" in form and not float(form["difference"]) <= row["tolerance"]:
            return f"differs from {row['peer']} ({name}) by {form['difference']}"
    return row["ours"].get("error")


def _gaps(row: dict[str, Any]) -> list[str]:
    """A peer that cannot run is not our failure, but nor has it been beaten."""
    broken = [name for name, form in row["forms"].items() if "error" in form]
    return row["missing"] + [f"{row['peer']} ({name}) fails on {row['name']}" for name in broken]


def line_for(row: dict[str, Any]) -> str:
    line = f"{row['name']:<76}{row['ours'].get('ms', math.nan):9.3f} ms"
    if "speedup" in row:
        fastest = min(row["forms"], key=lambda name: row["forms"][name].get("ms", math.inf))
        line += f"{row['speedup']:7.2f}x {row['peer']} ({fastest})"
    elif "error" not in row["ours"]:
        line += "  with no peer"
    return f"{line}  FAILED: {fault}" if (fault := _fault(row)) else line
