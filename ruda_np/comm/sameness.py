"""Refusing values that differ between ranks, which would hang them or train on without a word."""

import socket
from collections.abc import Mapping, Sequence
from typing import Any

from ruda_np.comm.communicator import Communicator
from ruda_np.common.checks import brief


def node_names(comm: Communicator) -> list[str]:
    """Each rank's host name. Collective."""
    return comm.all_gather_values(socket.gethostname())


def name_rank(rank: int, nodes: Sequence[str]) -> str:
    """With its host, if the job has several."""
    return f"rank {rank} ({nodes[rank]})" if len(set(nodes)) > 1 else f"rank {rank}"


def require_same(
    values: Mapping[str, Any], comm: Communicator, way_out: str, caller: str | None = None
) -> None:
    """Raise on all ranks if any has other JSON values than rank 0. The first such is named."""
    if comm.size == 1:
        return
    # As a broadcast and a vote, so that the traffic does not grow with the square of the ranks.
    first, own = comm.broadcast_value(values), Communicator().all_gather_values(values)[0]
    findings = comm.all_gather_values(_difference(first, own))
    for rank, finding in enumerate(findings):
        if finding:
            name, expected, found = finding
            raise ValueError(
                f"{f'{caller}: ' if caller else ''}{name} is {_shown(expected)} on rank 0 and "
                f"{_shown(found)} on {name_rank(rank, node_names(comm))}, expected the same on "
                f"all; {way_out}"
            )


def _difference(first: Mapping[str, Any], own: Mapping[str, Any]) -> list[Any] | None:
    for name in {**first, **own}:
        pair = first.get(name), own.get(name)
        if pair[0] != pair[1] and repr(pair[0]) != repr(pair[1]):  # NaN is like NaN
            return [name, *pair]
    return None


def _shown(value: Any) -> str:
    return "not set" if value is None else brief(value)
