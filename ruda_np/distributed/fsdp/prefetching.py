"""Starting the all-gather that came next the last time, while a block computes."""

from collections.abc import Callable

from ruda_np.distributed.fsdp.buckets import Bucket


class Prefetcher:
    """All ranks have joined the same gathers, so all of them make the same guess."""

    def __init__(self) -> None:
        self._last: tuple[Bucket, object] | None = None
        self._started: tuple[Bucket, Callable[[bool], None]] | None = None

    def gather(self, bucket: Bucket, *, keep: bool) -> None:
        if self._started and self._started[0] is bucket:
            finish = self._started[1]
        else:
            self._drop()
            finish = bucket.start_all_gather()
        self._started = None
        finish(keep)

    def start_after(self, bucket: Bucket, request: int) -> None:
        route = (request, self._last and self._last[0].number)
        self.learn_successor(bucket)
        self._last = (bucket, route)
        if successor := bucket.successors.get(route):
            self._started = (successor, successor.start_all_gather())

    def learn_successor(self, successor: Bucket | None) -> None:
        if self._last:
            bucket, route = self._last
            bucket.successors[route] = successor

    def stop(self) -> None:
        """Weights may change between passes, so nothing fetched in one serves the next."""
        self._drop()
        self._last = None

    def _drop(self) -> None:
        if self._started:
            self._started[1](False)
            self._started = None
