"""Activation recomputation: trade a second forward pass for the arrays that nodes save.

Chen et al., "Training Deep Nets with Sublinear Memory Cost", arXiv:1604.06174.
"""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import ParamSpec, TypeVar

import numpy as np

from ruda_np.autograd import trees
from ruda_np.autograd.record import Record
from ruda_np.autograd.recording import current_tape
from ruda_np.autograd.seeds import get_random_state, set_random_state
from ruda_np.autograd.tape import TapeError
from ruda_np.autograd.tensor import Tensor
from ruda_np.backend import HostArray

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PLACES = 64

_replaying = ContextVar("replaying", default=False)


def is_replaying() -> bool:
    """Whether `recompute` is running its function again, so side effects must not repeat."""
    return _replaying.get()


def recompute(
    function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call `function`, keep only its arguments, and call it again during the backward pass.

    Results and gradients equal those of a plain call. The second call gets the same dropout masks
    and leaves running statistics alone. It must run the same ops as the first, on the same values.
    """
    tape = current_tape()
    if tape is None or is_replaying():
        return function(*args, **kwargs)

    first_entry, random_state, context = len(tape._entries), get_random_state(), copy_context()
    result = function(*args, **kwargs)
    records = tape._records_since(first_entry)
    sample = _sample_of(result)

    def run_again() -> tuple[list[Record], list[HostArray]]:
        _replaying.set(True)
        present_state = get_random_state()
        set_random_state(random_state)
        try:
            with tape._for_replay() as second:
                again = function(*args, **kwargs)
        finally:
            set_random_state(present_state)
        return second._records_since(0), _sample_of(again)

    def replay() -> None:
        replayed, second_sample = context.run(run_again)
        if [type(record.node) for record in replayed] != [record.kind for record in records]:
            raise TapeError(
                f"recompute: {function!r} ran other ops the second time; it must not depend on "
                "anything that changes between forward and backward, such as train() and eval()"
            )
        if len(sample) != len(second_sample) or not all(map(_are_close, sample, second_sample)):
            raise TapeError(
                f"recompute: {function!r} gave other values the second time; draw random numbers "
                "other than dropout's outside it, and leave its arguments alone until backward"
            )
        for record, again in zip(records, replayed, strict=True):
            record.node, record.released = again.node, again.released
            del record.replay

    for record in records:
        if record.node is not None:  # or an inner `recompute` has dropped it
            record.kind = type(record.node)
        record.node, record.released, record.replay = None, None, replay
    return result


def _sample_of(result: object) -> list[HostArray]:
    """A few elements of each result on the host. Reading a GPU's would make it wait."""
    tensors = (y for y in trees.leaves(result).values() if isinstance(y, Tensor) and y._slot)
    arrays = (y._data for y in tensors if type(y._data) is np.ndarray)
    return [y.flat[:: y.size // _PLACES | 1].astype(np.float64) for y in arrays]


def _are_close(first: HostArray, second: HostArray) -> bool:
    """Not equal, since a user's kernel may add in another order each time."""
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, scale / 64, equal_nan=True)
