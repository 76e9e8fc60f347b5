"""What a benchmark declares."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

Run: TypeAlias = Callable[[], Mapping[str, Any]]
"""The timed work. It returns its results by name."""

Side: TypeAlias = Callable[[bool], Run]
"""Makes the inputs and returns the work. Given True, it does so at a tiny size."""

ANY_UNIT = ("amx", "avx512_bf16", "arm_bf16")


@dataclass(frozen=True)
class Comparison:
    """Our work against a peer's. `must` and `aim` are for the peer's time over ours."""

    name: str
    title: str
    ours: Side
    peer: Side
    peer_name: str
    _: KW_ONLY
    compiles: bool = False
    """Whether `peer` also takes `compiled=True`. The faster of its two forms is then the peer."""

    must: float | None = None
    aim: float | None = None
    max_extra_memory: float | None = None
    max_peak_memory: float | None = None
    targets_are_eager: bool = False
    """The four targets above are for the eager form, even where the compiled one is better."""

    tolerance: float | None = 1e-4
    """How far the first results may differ. None where the two sides differ by design."""

    flops: float | None = None
    bytes_moved: float | None = None
    ranks: int = 1
    peer_ranks: int | None = None
    """If not `ranks`. Each has as many threads as one of ours."""

    threads: int | None = None
    """Of all our ranks together, whatever the machine has."""

    peer_is_torch: bool = True
    group: str | None = None
    """Rows of one group are summed up by their geometric mean."""

    units: tuple[str, ...] = ()
    """The matrix units of which the row needs one, if any."""


@dataclass(frozen=True)
class Measurement:
    """Figures that have no peer."""

    name: str
    title: str
    figures: Callable[[bool], Mapping[str, float | str]]
    _: KW_ONLY
    ranks: int = 1
    units: tuple[str, ...] = ()


def rank() -> int:
    """This process's rank, read from the launcher so that a peer need not start MPI."""
    return int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK") or 0)


def init_gloo() -> None:
    """Join this worker's ranks in a PyTorch process group, on the loopback interface."""
    import torch.distributed

    if not torch.distributed.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group(
            "gloo",
            init_method=f"file://{os.environ['BENCH_FOLDER']}/gloo",
            rank=rank(),
            world_size=int(os.environ["BENCH_RANKS"]),
        )
