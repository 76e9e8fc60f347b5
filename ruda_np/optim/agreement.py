"""What the ranks settle before a step changes anything. All of it travels on the host."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from ruda_np.autograd import Parameter
from ruda_np.backend import to_host
from ruda_np.comm import placement_of
from ruda_np.optim.errors import ModelChanged, OptimizerError, UnsupportedDistributed

Result = TypeVar("Result")
Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items by key, in first-seen order, which is then the same on every rank."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


class Agreement:
    """The ranks that share some parameters. A vote is one all-reduce for each communicator."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = parameters
        self.placements = placements = [placement_of(parameter) for parameter in parameters]
        members = grouped(range(len(parameters)), lambda index: placements[index]._holders)
        self.groups = {group: indices for group, indices in members.items() if group.size > 1}
        self.fingerprints = {
            group: hash(tuple(placements[index].shape for index in indices)) % 2**62
            for group, indices in self.groups.items()
        }
        unsharded = [p for p, at in zip(parameters, placements, strict=True) if not at._is_flat]
        self._left_out = unsharded if len(unsharded) < len(parameters) else []
        """Parameters beside sharded ones whose gradients nothing sums over the ranks."""
        self._replicas = {at._replicas for at in placements if at._replicas}

    def any(self, vote: bool) -> bool:
        for group in self.groups:
            vote = bool(group.all_reduce(np.array([vote], np.int64), "max")[0])
        return vote

    def raise_on_all(self, error: Exception | None) -> None:
        """Raise on every rank if any has an error."""
        if self.any(error is not None):
            raise self._shared(error)

    def with_gradients(
        self, check: Callable[[], Result], skip: bool = False
    ) -> tuple[Result, list[bool], bool]:
        """Run the local checks. Learn which parameters have a gradient, and `skip`, on any rank.

        If the checks fail on one rank, all ranks raise its error and none is left waiting.
        """
        if not self.groups:
            return check(), [parameter.grad is not None for parameter in self.parameters], skip
        error: Exception | None = None
        try:
            if any(replicas.is_behind for replicas in self._replicas):
                raise UnsupportedDistributed(
                    "the gradients are not yet summed between replicas; step and clip after the "
                    "last pass of `dist.accumulating`, or after its block"
                )
            result = check()
        except OptimizerError as refusal:
            error = refusal
        present = np.array([parameter.grad is not None for parameter in self.parameters], np.int64)
        failed = error is not None
        for group, indices in self.groups.items():
            mark = self.fingerprints[group]
            vote = np.array([failed, mark, -mark, skip, *present[indices]])
            votes = group.all_reduce(vote, "max")
            if votes[1] != -votes[2]:
                error = ModelChanged(
                    "the ranks list different parameters, expected the same ones in the same order"
                )
            failed = bool(votes[0]) or error is not None
            skip, present[indices] = bool(votes[3]), votes[4:]
        if failed:
            raise self._shared(error)
        if self._left_out:
            self._require_equal_gradients()
        return result, present.astype(bool).tolist(), skip

    def _require_equal_gradients(self) -> None:
        """Without this, copies of a parameter that was left out would silently drift apart."""
        marks = np.array([_checksum(parameter) for parameter in self._left_out], np.int64)
        extremes = np.stack([marks, -marks])
        for group in self.groups:
            extremes = group.all_reduce(extremes, "max")
        for parameter, (highest, minus_lowest) in zip(self._left_out, extremes.T, strict=True):
            if highest != -minus_lowest:
                raise UnsupportedDistributed(
                    f"{parameter._describe()} is not sharded like the other parameters, and its "
                    "gradient differs between ranks; pass a module that holds it to fully_shard, "
                    "or sum its gradient with comm.all_reduce"
                )

    def _shared(self, error: Exception | None) -> Exception:
        for group in self.groups:
            try:
                with group.shared_errors():
                    if error is not None:
                        raise error
            except OptimizerError as shared:
                error = shared
        assert error is not None
        return error


def _checksum(parameter: Parameter) -> int:
    return -1 if parameter.grad is None else zlib.crc32(to_host(parameter.grad).tobytes())
