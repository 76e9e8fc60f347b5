"""Saving before an error ends a run, which takes all ranks, though only one may have failed."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ruda_np.comm import Communicator

_PATIENCE_SECONDS = 30.0


class _FailedElsewhere(Exception):
    pass


@contextmanager
def rescuing(comm: Communicator, save: Callable[[], None]) -> Iterator[Callable[[], Any]]:
    """If the block raises on any rank, all call `save` and raise. The block may issue collectives.

    A rank that has failed waits for the others to reach the block's end, or a call of the function
    that this gives. If they are held in a collective that needs it, it soon raises without a save.
    """
    # Nothing else uses it, so its barrier cannot match another collective.
    side = comm._channels.duplicate("rescue") if comm.size > 1 else None

    def meet(*, failed: bool = False) -> bool:
        """Whether all ranks came. Only then may one that has failed issue a collective."""
        arrival, deadline = side.Ibarrier() if side else None, time.monotonic() + _PATIENCE_SECONDS
        while failed and arrival and not arrival.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        any_failed = comm.all_reduce(np.array(failed), "max")
        if arrival:
            arrival.Wait()
        if any_failed and not failed:
            raise _FailedElsewhere
        return True

    own = None
    try:
        yield meet
        meet()
        return
    except _FailedElsewhere:
        pass
    except Exception as error:
        if not meet(failed=True):
            raise
        own = error
    save()
    with comm.shared_errors():
        if own is not None:
            raise own
