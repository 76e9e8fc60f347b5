"""Seeds for initial weights and dropout masks, the same on any number of ranks.

Nothing here is a running stream of numbers. A seed is a hash of the user's seed, the step and the
number of seeds drawn so far, so ranks agree without talking and a replay needs only the counters.
"""

import hashlib
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ruda_np.backend.lookup import warn_if_exact


class RandomState(NamedTuple):
    seed: int = 0
    parameters_drawn: int = 0
    step: int | None = None
    masks_drawn: int = 0
    rows: range | None = None
    """The rows of the global batch that this rank holds."""
    tokens: tuple[range, int] | None = None
    """Under context parallelism, which of those rows' tokens it holds, and how many they have."""


class _PerThread(threading.local):
    state = RandomState()


_thread = _PerThread()


def manual_seed(seed: int) -> None:
    """Restart this thread's initial weights and dropout masks. The seed is 0 until it is set."""
    _thread.state = RandomState(operator.index(seed))


def get_random_state() -> RandomState:
    return _thread.state


def set_random_state(state: RandomState) -> None:
    _thread.state = state


@contextmanager
def random_step(step: int, *, rows: range | None = None) -> Iterator[None]:
    """Key the block's dropout masks by step and by position in the global batch.

    `rows` are the rows of the global batch that the block works on. A row then gets the same
    masks however the batch is divided among ranks and micro-batches.
    """
    if rows is not None and (not isinstance(rows, range) or rows.step != 1):
        raise ValueError(f"rows is {rows!r}, expected range(start, stop)")
    before = _thread.state
    _thread.state = before._replace(step=operator.index(step), masks_drawn=0, rows=rows)
    try:
        yield
    finally:
        _thread.state = before._replace(parameters_drawn=_thread.state.parameters_drawn)


@contextmanager
def holding_tokens(tokens: tuple[range, int] | None) -> Iterator[None]:
    """The block's arrays hold just these tokens of the rows, or with None all of them."""
    before = _thread.state.tokens
    _thread.state = _thread.state._replace(tokens=tokens)
    try:
        yield
    finally:
        _thread.state = _thread.state._replace(tokens=before)


def state_for_document(state: RandomState, start: int, length: int, total: int) -> RandomState:
    """For a call on one document of this rank's `total` tokens: masks follow its global place.

    A document that fills a row gets the masks that the row gets in a batch.
    """
    rows = state.rows or range(1)
    width = -(-total // len(rows))
    row, column = divmod(rows.start * width + start, width)
    if (column, length) == (0, width):
        return state._replace(rows=range(row, row + 1))
    return state._replace(seed=_hash("document", state.seed, row, column), rows=None)


def next_parameter_seed() -> int:
    state = _thread.state
    _thread.state = state._replace(parameters_drawn=state.parameters_drawn + 1)
    return _hash("parameter", state.seed, state.parameters_drawn)


def next_mask_seed() -> int:
    state = _thread.state
    if state.step is None:
        warn_if_exact("masks follow the order of this rank's calls", "use rn.random_step")
    _thread.state = state._replace(masks_drawn=state.masks_drawn + 1)
    return _hash("mask", state.seed, state.step, state.masks_drawn)


def global_offset(size: int) -> int:
    """The flat position, in the global batch, of a local batch-major array of `size` elements."""
    rows, within = _thread.state.rows, 0
    if _thread.state.tokens:
        held, total = _thread.state.tokens
        each = -(-size // max(len(held), 1))
        size, within = each * total, each * held.start
    return within + (rows.start * -(-size // len(rows)) if rows else 0)


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")
