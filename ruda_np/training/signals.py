"""Turn signals into requests that the loop answers at the next step boundary."""

import enum
import signal
import threading
import time
from collections.abc import Callable
from signal import SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU
from types import FrameType
from typing import Any, Self

_REPEAT_SECONDS = 1.0

_ALWAYS = (SIGINT, SIGTERM, SIGUSR1)
# One of these that is ignored, as under nohup, or that the script handles, is left so.
_IF_UNCLAIMED = (SIGHUP, SIGQUIT, SIGUSR2, SIGXCPU, SIGALRM, SIGCONT)
_FROM_THE_KEYBOARD = (SIGINT, SIGQUIT)


class Interrupted(SystemExit):
    """A signal or a closed pipe has stopped the run, which is saved.

    The `code` is 128 + the signal's number. It is raised on all ranks, and ends a script that does
    not catch it.
    """


class Save(enum.IntEnum):
    """A request to save and go on. Of two, the higher counts."""

    NONE, ROUTINE, ASKED = range(3)


# Open MPI sends SIGCONT a second before its SIGTERM, which is half of all the time that it leaves.
_SAVES: dict[int, Save] = {SIGUSR1: Save.ASKED, SIGCONT: Save.ROUTINE}


class SignalRequests:
    """While it is open, SIGUSR1 and SIGCONT ask to save and go on, and the others to save and stop.

    A second Ctrl-C stops at once, unless it follows so closely that it is the launcher's echo.
    `on_ctrl_c` runs in the handler, at the first.
    """

    def __init__(self, on_ctrl_c: Callable[[], None]) -> None:
        self._on_ctrl_c = on_ctrl_c
        self.stop = 0
        """The signal that asked to stop."""
        self._save = Save.NONE
        self._pressed: float | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            unclaimed = [each for each in _IF_UNCLAIMED if signal.getsignal(each) == signal.SIG_DFL]
            for number in (*_ALWAYS, *unclaimed):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def take_save(self) -> Save:
        """What was asked for since the last call."""
        if asked := self._save:
            self._save = Save.NONE
        return asked

    def _note(self, number: int, _: FrameType | None) -> None:
        if number in _SAVES:
            self._save = max(self._save, _SAVES[number])
            return
        self.stop = self.stop or number
        # Others get no word: MPICH kills its ranks when it cannot pass their output on.
        if number in _FROM_THE_KEYBOARD:
            if self._pressed is None:
                self._pressed = time.monotonic()
                self._on_ctrl_c()
            elif time.monotonic() - self._pressed > _REPEAT_SECONDS:
                raise KeyboardInterrupt
