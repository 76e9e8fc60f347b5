"""Keeping MPI's messages moving while the calling thread computes.

Over a network, most MPI libraries send and receive only inside their own calls. So a message that
has been started would stand still until it is waited for, unless a thread calls MPI now and then.
"""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

# A socket's buffer lasts about this long on a fast link, and a look takes 1% of it.
_SECONDS_BETWEEN_LOOKS = 0.001


class _Messages:
    def __init__(self, requests: list[Any]) -> None:
        self.requests = requests
        self.error: Exception | None = None

    def wait(self) -> None:
        from mpi4py import MPI

        with _lock:
            _moving.discard(self)
        if self.error:
            raise self.error
        MPI.Request.Waitall(self.requests)


def kept_moving(requests: list[Any]) -> Callable[[], None]:
    """The function that waits for MPI's requests. They move on for as long as it is kept."""
    from mpi4py import MPI

    messages = _Messages(requests)
    if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
        with _lock:
            _moving.add(messages)
            if _thread.ident is None:
                _thread.start()
                atexit.register(_stop)
            _lock.notify()
    return messages.wait


def _move_messages() -> None:
    while True:
        with _lock:
            _lock.wait_for(lambda: len(_moving))
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        _look()


def _look() -> None:
    from mpi4py import MPI

    with _lock:
        for messages in list(_moving):
            try:
                is_over = MPI.Request.Testall(messages.requests)
            except MPI.Exception as error:
                messages.error, is_over = error, True
            if is_over:
                _moving.discard(messages)


def _stop() -> None:
    """MPI is finalised next."""
    with _lock:
        _moving.clear()


_lock = threading.Condition()
_moving = weakref.WeakSet[_Messages]()
_thread = threading.Thread(target=_move_messages, name="ruda_np progress", daemon=True)
