"""Run a step on every rank of a `torch.distributed` group, and give all ranks the same outcome."""

import datetime
import io
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ruda_np.backend import HostArray


class RanksOutOfStep(BaseException):
    """Some rank never ended its step. This is no `Exception`, since no check can go on after it."""


class Exchange:
    """Has a gloo group of its own, so its messages never meet a collective that is waiting."""

    def __init__(self, torch: Any, group: Any, timeout: float) -> None:
        self._torch, self._timeout = torch, timeout
        distributed = torch.distributed
        members = distributed.get_process_group_ranks(group)
        self._group = distributed.new_group(
            members,
            datetime.timedelta(seconds=timeout),
            backend="gloo",
            use_local_synchronization=True,
        )
        self.rank, self.size = distributed.get_rank(self._group), len(members)

    def outcomes(self, step: Callable[[], Mapping[str, HostArray]]) -> list[dict[str, HostArray]]:
        """What `step` gives on each rank. If it raises on any, this raises the same on all."""
        failure = None
        try:
            mine = {f"result.{name}": array for name, array in step().items()}
        except Exception as error:
            failure = error
            kind = "declined" if isinstance(error, NotImplementedError) else "failed"
            first_line = str(error).strip().partition("\n")[0]
            summary = f"{type(error).__name__}: {first_line}"
            mine = {kind: np.array([summary, "".join(traceback.format_exception(error))])}
        try:
            everyone = self._all_gather(mine)
        except RuntimeError as lost:
            what = "ended its step" if failure is None else f"raised {failure!r}"
            raise RanksOutOfStep(
                f"rank {self.rank} {what}, and another rank has left or did not end its own within "
                f"{self._timeout:g} s. It may be waiting in a collective that this rank never "
                "called; if it is only slow, give on_ranks a longer timeout"
            ) from failure or lost
        _raise_if_any_did(everyone)
        return [{key.removeprefix("result."): x for key, x in each.items()} for each in everyone]

    def _all_gather(self, arrays: Mapping[str, Any]) -> list[dict[str, HostArray]]:
        stream = io.BytesIO()
        np.savez(stream, **arrays)
        message = np.frombuffer(stream.getbuffer(), np.uint8)
        lengths = np.concatenate(self._gather_alike(np.array([len(message)])))
        padded = self._gather_alike(np.pad(message, (0, lengths.max() - len(message))))
        return [dict(np.load(io.BytesIO(x[:n]))) for x, n in zip(padded, lengths, strict=True)]

    def _gather_alike(self, array: HostArray) -> list[Any]:
        mine = self._torch.from_numpy(array)
        everyone = [self._torch.empty_like(mine) for _ in range(self.size)]
        self._torch.distributed.all_gather(everyone, mine, group=self._group)
        return [each.numpy() for each in everyone]


def _raise_if_any_did(everyone: list[dict[str, HostArray]]) -> None:
    if all("declined" in each for each in everyone):
        raise NotImplementedError(str(everyone[0]["declined"][0]).partition(": ")[2])
    errors = {
        rank: each[kind]
        for rank, each in enumerate(everyone)
        for kind in ("failed", "declined")
        if kind in each
    }
    if errors:
        summaries = "; ".join(f"rank {rank} raised {text[0]}" for rank, text in errors.items())
        tracebacks = "".join(f"\nOn rank {rank}:\n{text[1]}" for rank, text in errors.items())
        raise RuntimeError(summaries + tracebacks)
