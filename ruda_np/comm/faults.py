"""Ending the whole job when one rank fails, and passing errors between ranks."""

import contextlib
import faulthandler
import io
import os
import sys
import time
from types import TracebackType
from typing import Any, NoReturn

_ABORT_SECONDS = 5.0


class CommunicationError(RuntimeError):
    """MPI cannot start, or the ranks do not agree on a collective."""


def abort_job(message: str) -> NoReturn:
    """End every rank, with a non-zero status."""
    from mpi4py import MPI

    try:
        # A launcher that is cut off may block the output or the abort. This timer needs no GIL.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(_ABORT_SECONDS, file=nowhere, exit=True)
        sys.stderr.write(message)
        sys.stderr.flush()
        sys.stdout.flush()
        # Some launchers drop output that they have not yet forwarded when the abort arrives.
        time.sleep(0.2)
    finally:
        MPI.COMM_WORLD.Abort(1)
        os._exit(1)


class _AbortingHook:
    """Without it, a failed rank would wait in MPI_Finalize for ranks that wait for it."""

    def __init__(self, rank: int, size: int) -> None:
        self.heading = f"ruda_np: rank {rank} of {size} failed, which ends the job\n"
        self.previous = sys.excepthook

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # In one write, so that the tracebacks of several ranks do not interleave.
        report = io.StringIO()
        try:
            with contextlib.redirect_stderr(report):
                self.previous(kind, error, trace)
        finally:
            abort_job(self.heading + report.getvalue())


def abort_on_uncaught_errors() -> None:
    from mpi4py import MPI

    size = MPI.COMM_WORLD.Get_size()
    if size > 1 and not isinstance(sys.excepthook, _AbortingHook):
        sys.excepthook = _AbortingHook(MPI.COMM_WORLD.Get_rank(), size)


def describe_error(error: Exception) -> dict[str, Any]:
    """An error as JSON: its message, and its class with that class's bases."""
    classes = [[kind.__module__, kind.__name__] for kind in type(error).__mro__]
    return {"message": str(error), "classes": classes}


def rebuild_error(description: dict[str, Any]) -> Exception:
    """An error with that message, of the nearest class that is loaded and takes a message."""
    message = description["message"]
    for module, name in description["classes"]:
        kind = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and issubclass(kind, Exception) and kind is not Exception:
            try:
                error = kind(_Verbatim(message) if issubclass(kind, KeyError) else message)
            except TypeError:
                continue
            if str(error) == message:
                return error
    return RuntimeError(message)


class _Verbatim(str):
    """KeyError shows its argument's repr, which would quote a message twice."""

    def __repr__(self) -> str:
        return str(self)
