"""Reuse of large buffers, because fresh memory costs a page fault for every page touched."""

import os
import threading
import time
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np

from ruda_np.backend import DType
from ruda_np.backend.protocol import HostArray

SMALLEST_POOLED_BYTES = 1 << 16

_ALIGNMENT = 64
_CLASSES_PER_OCTAVE = 8
_LEAST_SLACK_BYTES = 32 << 20
_IDLE_SECONDS = 60.0
# malloc reuses what is freed up to this size. A larger block always comes as fresh pages.
_MOST_HEAP_BYTES = 32 << 20


class BufferPool:
    """Lends blocks as arrays, and takes a block back when its array and all views of it are gone.

    The pool holds little more than the most that was in use at once. A block that has long been
    idle is freed the next time that one is allocated.
    """

    def __init__(self) -> None:
        self.held_bytes = 0
        self._lent_bytes = 0
        self._peak_lent_bytes = 0
        self._lent: dict[int, tuple[weakref.ref[HostArray], memoryview]] = {}
        self._idle: defaultdict[int, deque[tuple[float, memoryview]]] = defaultdict(deque)
        # The garbage collector can return a block at any moment, so that path takes no lock.
        self._returned: deque[weakref.ref[HostArray]] = deque()
        self._lock = threading.RLock()

    def take(self, count: int, dtype: DType) -> HostArray:
        """An uninitialised 1-D array."""
        size = _size_class(count * dtype.itemsize)
        with self._lock:
            self._collect()
            block = self._reuse(size) or self._allocate(size)
            # Every view of this array has it as its base, and so keeps it alive.
            array = np.frombuffer(block, dtype, count)
            loan = weakref.ref(array, self._returned.append)
            self._lent[id(loan)] = loan, block
            self._lent_bytes += len(block)
            self._peak_lent_bytes = max(self._peak_lent_bytes, self._lent_bytes)
        return array

    def free_idle(self) -> None:
        """Give back every block that is not lent."""
        with self._lock:
            self._collect()
            self._evict(limit=0)

    def renew_lock(self) -> None:
        """For a forked child, in which the thread that held the lock may not exist."""
        self._lock = threading.RLock()

    def _collect(self) -> None:
        while self._returned:
            _, block = self._lent.pop(id(self._returned.popleft()))
            self._lent_bytes -= len(block)
            self._idle[len(block)].append((time.monotonic(), block))

    def _reuse(self, size: int) -> memoryview | None:
        """The block of this size, or a little more, that was used last: it may still be cached."""
        candidate = size
        while 2 * candidate <= 3 * size:
            if blocks := self._idle.get(candidate):
                return blocks.pop()[1]
            candidate = _size_class(candidate + 1)
        return None

    def _allocate(self, size: int) -> memoryview:
        peak = max(self._peak_lent_bytes, self._lent_bytes + size)
        self._evict(limit=peak + max(peak // 8, _LEAST_SLACK_BYTES) - size)
        storage: Any = np.empty(size + _ALIGNMENT, np.uint8)
        offset = -storage.ctypes.data % _ALIGNMENT
        self.held_bytes += size
        return memoryview(storage)[offset : offset + size]

    def _evict(self, limit: int) -> None:
        """Free the stale blocks, and then other idle ones until `limit` bytes are held."""
        stale = time.monotonic() - _IDLE_SECONDS
        queues = self._idle.values()
        for blocks in queues:
            while blocks and blocks[0][0] <= stale:
                self.held_bytes -= len(blocks.popleft()[1])
        while self.held_bytes > limit and any(queues):
            self.held_bytes -= len(min(filter(None, queues), key=_worth).popleft()[1])


def _worth(blocks: deque[tuple[float, memoryview]]) -> tuple[bool, float]:
    """The order of eviction: blocks that are cheap to get again first, and then the oldest."""
    idle_since, block = blocks[0]
    return len(block) > _MOST_HEAP_BYTES, idle_since


def _size_class(size: int) -> int:
    step = max((1 << size.bit_length()) // (2 * _CLASSES_PER_OCTAVE), 1)
    return -(-size // step) * step


BUFFERS = BufferPool()
os.register_at_fork(after_in_child=BUFFERS.renew_lock)
