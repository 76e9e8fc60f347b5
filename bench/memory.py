"""Resident memory of this process, as Linux reports it."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def resident_bytes() -> int:
    return _status_bytes("VmRSS")


def peak_bytes() -> int:
    return _status_bytes("VmHWM")


def reset_peak() -> int:
    """Hand freed memory back to the system and restart the peak. Returns what is resident."""
    gc.collect()
    # Idle blocks of our pool would let the work use memory that is not counted as its own.
    if buffers := sys.modules.get("ruda_np_cpu.buffers"):
        buffers.BUFFERS.free_idle()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


@dataclass
class Extra:
    bytes: int = 0


@contextmanager
def extra_memory() -> Iterator[Extra]:
    """How far the block raises resident memory, at its highest."""
    extra, before = Extra(), reset_peak()
    yield extra
    extra.bytes = peak_bytes() - before
