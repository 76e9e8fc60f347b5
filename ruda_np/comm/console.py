"""Output, from rank 0 alone. Text is always literal: no markup, and no terminal escapes."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ruda_np.comm import CommunicationError, world
from ruda_np.common import launcher

if TYPE_CHECKING:
    from rich.console import Console

# Control characters but tab and newline, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    stream(text + "\n")


def stream(text: str) -> None:
    if is_root():
        print(printable(text), end="", flush=True)


def interject(text: str) -> None:
    """`say` for a signal handler, which may have interrupted a write to Python's own stream."""
    if is_root():
        with suppress(OSError):
            os.write(1, f"\n{text}\n".encode())


def console() -> "Console":
    from rich.console import Console

    return Console(
        markup=False,
        emoji=False,
        highlight=False,
        force_terminal=is_terminal(),
        quiet=not is_root(),
    )


def is_root() -> bool:
    try:
        return world().rank == 0
    except (CommunicationError, ValueError):
        return launcher.is_rank_zero()


def is_terminal() -> bool:
    if not (sys.stdout and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        return False
    if not launcher.is_open_mpi():
        return True
    # Open MPI gives each rank a pseudo-terminal, even when its own output goes to a file.
    with suppress(OSError):
        return _launcher_output().startswith(("/dev/pts/", "/dev/tty"))
    return False


def _launcher_output() -> str:
    """The output of the nearest ancestor that does not share this process's. Linux only."""
    process = Path("/proc/self")
    own = (process / "fd/1").readlink()
    while (target := (process / "fd/1").readlink()) == own:
        _state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
        process = Path("/proc", parent.decode())
    return str(target)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_root():
            label = "warning: " if record.levelno >= logging.WARNING else ""
            print(label + printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def output() -> Iterator[None]:
    """Show the library's notes, and let no character be too much for the terminal's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("ruda_np"), _Notes()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
