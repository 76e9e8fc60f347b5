"""Run one row: check that both sides agree, then time them in turns."""

import math
import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bench.process import WorkerProcess
from bench.row import Comparison, Measurement
from ruda_np.reference.evaluation import relative_error

TURN_SECONDS = 0.1
ROW_SECONDS = 3.0
MIN_TURNS, MAX_TURNS = 5, 11
# Long enough for the other side's threads to stop spinning.
PAUSE_SECONDS = 0.02


@dataclass(frozen=True)
class Settings:
    threads: int
    small: bool
    cpu_time: bool


def measure(family: str, row: Measurement, settings: Settings) -> dict[str, Any]:
    with WorkerProcess(
        family, row.name, "figures", ranks=row.ranks, threads=settings.threads
    ) as worker:
        return {"figures": worker.ask("figures", small=settings.small)[0]}


def compare(family: str, row: Comparison, settings: Settings, *, compiled: bool) -> dict[str, Any]:
    """The peer's forms take their turns with ours one after the other, to spare memory."""
    settings = replace(settings, threads=row.threads or settings.threads)
    with WorkerProcess(family, row.name, "ours", ranks=row.ranks, threads=settings.threads) as ours:
        ours.ask("prepare", small=settings.small)
        result: dict[str, Any] = {"forms": {"eager": _pair(ours, family, row, settings, False)}}
        if compiled:
            try:
                result["forms"]["compiled"] = _pair(ours, family, row, settings, True)
            except RuntimeError as error:
                result["compile_error"] = str(error)
    return result


def warm_cache(family: str, row: Comparison, settings: Settings) -> dict[str, Any]:
    """Compile the peer and time nothing."""
    with _peer(family, row, settings) as peer:
        return {"figures": peer.ask("prepare", small=settings.small, compiled=True)[0]}


def _peer(family: str, row: Comparison, settings: Settings) -> WorkerProcess:
    ranks = row.peer_ranks or row.ranks
    options = {"ranks": ranks, "threads": settings.threads * ranks // row.ranks}
    return WorkerProcess(family, row.name, "peer", **options, is_torch=row.peer_is_torch)


def _pair(
    ours: WorkerProcess, family: str, row: Comparison, settings: Settings, compiled: bool
) -> dict[str, Any]:
    with _peer(family, row, settings) as peer:
        compiling = peer.ask("prepare", small=settings.small, compiled=compiled)[0]
        difference = None if row.tolerance is None else _difference(ours, peer, row.tolerance)
        our_times, peer_times = _time_in_turns((ours, peer), settings)
        return {
            "ours": _summary(ours, our_times),
            "peer": _summary(peer, peer_times) | compiling,
            "difference": difference,
            "speedup": statistics.median(peer_times) / statistics.median(our_times),
        }


def _difference(ours: WorkerProcess, peer: WorkerProcess, tolerance: float) -> float:
    found, expected = (
        {path.stem: np.load(path, mmap_mode="r") for path in side.folder.glob("*.npy")}
        for side in (ours, peer)
    )
    if not found or found.keys() != expected.keys():
        raise RuntimeError(f"our results are {sorted(found)}, the peer's {sorted(expected)}")
    error, name = max((relative_error(found[name], expected[name]), name) for name in found)
    if error > tolerance:
        raise RuntimeError(f"{name} differs from the peer's by {error:.3g}, over {tolerance:.3g}")
    return error


def _time_in_turns(sides: tuple[WorkerProcess, ...], settings: Settings) -> list[list[float]]:
    def turn(side: WorkerProcess, calls: int) -> float:
        time.sleep(PAUSE_SECONDS)
        answers = side.ask("time", calls=calls, cpu_time=settings.cpu_time)
        return max(answer["seconds"] for answer in answers)

    once = [turn(side, 1) for side in sides]
    if settings.small:
        return [[seconds] for seconds in once]
    calls = [math.ceil(TURN_SECONDS / seconds) for seconds in once]
    round_seconds = sum(max(seconds, TURN_SECONDS) for seconds in once)
    turns = min(max(int(ROW_SECONDS / round_seconds), MIN_TURNS), MAX_TURNS)
    rounds = [[turn(*pair) for pair in zip(sides, calls, strict=True)] for _ in range(turns)]
    return [list(seconds) for seconds in zip(*rounds, strict=True)]


def _summary(side: WorkerProcess, seconds: list[float]) -> dict[str, Any]:
    memory = side.ask("memory")
    lower, upper = np.percentile(seconds, [25, 75])
    return {
        "seconds": statistics.median(seconds),
        "spread": (upper - lower) / statistics.median(seconds),
        "turns": seconds,
        "peak_bytes": max(rank["peak"] for rank in memory),
        "extra_bytes": max(rank["extra"] for rank in memory),
    }
