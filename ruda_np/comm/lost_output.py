"""Output that can no longer be written: a closed pipe, a full log file, a terminal that is gone."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_losses: list[list[OSError]] = []
"""Those of the open guard, if there is one."""


class _Guarded:
    """A stream that notes a failed write, and from then on discards what it is given."""

    def __init__(self, stream: TextIO, name: str, losses: list[OSError]) -> None:
        self._stream, self._name, self._losses = stream, name, losses

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            self._losses.append(OSError(error.errno, error.strerror, self._name))
            # Python flushes what is left at its exit, and would then change the exit status.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def guarding_output() -> Iterator[list[OSError]]:
    """No `print` in the block fails, whoever calls it. This gives the errors, as they come.

    A block inside another shares its list.
    """
    if _losses:
        yield _losses[0]
        return
    losses: list[OSError] = []
    out: Any = sys.stdout and _Guarded(sys.stdout, "standard output", losses)
    err: Any = sys.stderr and _Guarded(sys.stderr, "standard error", losses)
    _losses.append(losses)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield losses
    finally:
        _losses.clear()
