"""A child process that reports events as it goes, and that can be given up on."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.process import ROOT

EVENTS_VARIABLE = "BENCH_EVENTS"

interrupted = threading.Event()
"""Once it is set, every deadline has passed."""


def emit(**event: Any) -> None:
    """In the child: tell the parent."""
    with Path(os.environ[EVENTS_VARIABLE]).open("a") as file:
        file.write(json.dumps(event) + "\n")


def is_past(deadline: float) -> bool:
    return interrupted.is_set() or time.monotonic() > deadline


class OutOfTime(Exception):
    """The run's time is up, through no fault of the child's."""


class Lost(Exception):
    """The child has died or hangs."""


class Child:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._events = tempfile.NamedTemporaryFile("r")  # noqa: SIM115  (`stop` closes it)
        self._text = ""
        with log.open("a") as output:
            self._process = subprocess.Popen(
                command,
                env={**environment, EVENTS_VARIABLE: self._events.name},
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def events(self, deadline: float, patience: float = float("inf")) -> Iterator[dict[str, Any]]:
        """It has no end but an exception: the caller stops at the event that it waits for."""
        last = time.monotonic()
        while True:
            status = self._process.poll()
            self._text += self._events.read()
            while "\n" in self._text:
                line, _, self._text = self._text.partition("\n")
                yield json.loads(line)
                last = time.monotonic()
            if is_past(deadline):
                raise OutOfTime
            if status is not None:
                raise Lost(f"its process ended with status {status}")
            if time.monotonic() - last > patience:
                raise Lost(f"it hung for {patience:g} s")
            time.sleep(0.02)

    def give_way(self) -> None:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, 5)

    def proceed(self) -> None:
        """The child may be waiting for the end of its input."""
        self._process.stdin.close()

    def stop(self, grace: float = 0.0) -> None:
        """End it, and all that it has started. mpirun needs the first signal to end its ranks."""
        for wait, ending in ((grace, signal.SIGTERM), (2.0, signal.SIGKILL)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(wait)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, ending)
        self._process.stdin.close()
        self._events.close()
