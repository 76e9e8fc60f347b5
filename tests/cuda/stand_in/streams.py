"""Streams and events, in the least helpful order that CUDA allows.

The default stream runs its work at once. Another stream reads as early as it may, so it gets
rubbish unless it has waited for all of that work. It writes as late as it may, so its results are
rubbish until something has waited for them.
"""

import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from tests.cuda.stand_in import real, waits


class Overlap(NamedTuple):
    """An operation on another stream, and how many the default one ran before it waited."""

    name: str
    stream: int
    work: int


overlaps: deque[Overlap] = deque(maxlen=10_000)

_streams = {}
_addressed = deque(maxlen=8)


class Stream:
    def __init__(self, **options):
        real.signature(real.cupy.cuda.Stream).bind(**options)
        assert options.get("non_blocking") or not _streams, "it would not run beside the default"
        self.ptr = len(_streams)
        self.queued = 0
        self.seen = 0
        """How much of the default stream's work it has waited for."""
        self.unfinished = deque()
        _streams[self.ptr] = self

    def wait_event(self, event):
        if self is DEFAULT:
            finish(event.stream, event.count)
        elif event.stream is DEFAULT:
            self.seen = max(self.seen, event.count)

    def synchronize(self):
        waits.record()
        finish(self, self.queued)


class Event:
    def __init__(self, **options):
        real.signature(real.cupy.cuda.Event).bind(**options)
        self.stream, self.count = DEFAULT, 0

    def record(self, stream=None):
        self.stream = stream or DEFAULT
        self.count = self.stream.queued

    @property
    def done(self):
        return self.count <= self.stream.queued - len(self.stream.unfinished)

    def synchronize(self):
        finish(self.stream, self.count)


DEFAULT = Stream()


def count_work():
    DEFAULT.queued += 1


def finish(stream, count):
    """End that many of the stream's operations, from its first."""
    while stream.queued - len(stream.unfinished) < count:
        stream.unfinished.popleft()()


def finish_all():
    for stream in _streams.values():
        finish(stream, stream.queued)


def note_address_of(host):
    """So that a raw pointer can be traced to the array that owns its memory."""
    _addressed.append(weakref.ref(host.base if isinstance(host.base, np.ndarray) else host))


def read(handle, source):
    """A copy of the memory, as that stream sees it."""
    stream, values = _streams[handle], source.copy()
    if stream is not DEFAULT and stream.seen < DEFAULT.queued:
        _spoil(values)
    return values


def deliver(handle, name, values, target, *sources):
    """Queue a write to `target`. Until it ends, the sources too must stay alive and unchanged."""
    stream, start, used = _streams[handle], DEFAULT.queued, (target, *sources)
    if stream is DEFAULT:
        target[...] = values
        return
    _spoil(target)
    owners, contents = [_owner(x) for x in used if x.size], [x.tobytes() for x in used]

    def write():
        assert all(owner() is not None for owner in owners), f"memory was freed during {name}"
        if contents == [x.tobytes() for x in used]:
            target[...] = values
        overlaps.append(Overlap(name, handle, DEFAULT.queued - start))

    stream.queued += 1
    stream.unfinished.append(write)


def _owner(memory):
    alive = (array for reference in _addressed if (array := reference()) is not None)
    return weakref.ref(next(array for array in alive if np.may_share_memory(array, memory)))


def _spoil(array):
    array.view(np.uint8).fill(255)  # NaN in every float type
