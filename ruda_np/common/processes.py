"""What Linux shows of the processes above this one. Elsewhere, nothing is known of them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc")
_SHELLS = {"sh", "ash", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "xonsh", "nu"}


class Process(NamedTuple):
    """What cannot be read, as of another user's process, is empty."""

    pid: int

    def arguments(self) -> list[str]:
        return self._read("cmdline").rstrip("\0").split("\0")

    def program(self) -> str:
        return Path(self.arguments()[0]).name.lstrip("-")  # a login shell has a dash

    def environment(self) -> dict[str, str]:
        """As it was when the process started."""
        return dict(each.partition("=")[::2] for each in self._read("environ").split("\0"))

    def cpu_count(self) -> int:
        """How many CPUs it may run on."""
        return len(parse_cpus(self._status("Cpus_allowed_list")))

    def has_loaded(self, path: str) -> bool:
        return path in self._read("maps")

    def is_interactive_shell(self) -> bool:
        options = self.arguments()[1:]
        if self.program() not in _SHELLS or not (
            "-i" in options or all(option.startswith("-") for option in options)
        ):
            return False
        with suppress(OSError):
            return str((_PROC / str(self.pid) / "fd/0").readlink()).startswith("/dev/pts/")
        return False

    def _status(self, name: str) -> str:
        return self._read("status").partition(f"\n{name}:")[2].partition("\n")[0].strip()

    def _read(self, name: str) -> str:
        try:
            return os.fsdecode((_PROC / str(self.pid) / name).read_bytes())
        except OSError:
            return ""


def ancestors() -> Iterator[Process]:
    """The parent first."""
    process = Process(os.getppid())
    while process.pid:
        yield process
        process = Process(int(process._status("PPid") or 0))


def parse_cpus(text: str) -> list[int]:
    """The kernel's way to write a set of CPUs, such as "0-3,8"."""
    spans = (part.split("-") for part in text.strip().split(",") if part)
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]
