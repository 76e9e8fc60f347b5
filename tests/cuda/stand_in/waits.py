"""Where the host has waited for the device."""

import sys
from contextlib import contextmanager
from pathlib import Path

_logs = []


def record():
    if not _logs:
        return
    callers, frame = [], sys._getframe(1)
    while frame:
        path = Path(frame.f_code.co_filename)
        if any(part.startswith("ruda_np") for part in path.parts[-4:]):
            callers.append(f"{path.parent.name}/{path.name}:{frame.f_code.co_name}")
        frame = frame.f_back
    for log in _logs:
        log.append(" < ".join(callers))


@contextmanager
def watched():
    """Gives a list that gets the library's call stack at each wait."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()
