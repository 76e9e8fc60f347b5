"""One side of one row, in a process of its own, doing what the driver asks over a local socket."""

import json
import os
import sys
import time
from collections.abc import Mapping
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import numpy as np

from bench import memory
from bench.row import Run, rank
from bench.rows import family_rows


class Worker:
    def __init__(self, family: str, name: str, side: str) -> None:
        row = next(row for row in family_rows(family) if row.name == name)
        self._make = getattr(row, side)
        self._run: Run
        self._baseline = 0

    def figures(self, small: bool) -> dict[str, Any]:
        return dict(self._make(small))

    def prepare(self, small: bool) -> dict[str, Any]:
        """Make the inputs, and save the first results for the driver to compare."""
        self._make(True)()  # Loads the kernels, so that their memory is not counted as the work's.
        self._run = self._make(small)
        self._baseline = memory.reset_peak()
        results = self._run()
        if rank() == 0:
            _save(results)
        return {}

    def time(self, calls: int, cpu_time: bool) -> dict[str, Any]:
        clock = time.process_time if cpu_time else time.perf_counter
        start = clock()
        for _ in range(calls):
            self._run()
        return {"seconds": (clock() - start) / calls}

    def memory(self) -> dict[str, Any]:
        return {"peak": memory.peak_bytes(), "extra": memory.peak_bytes() - self._baseline}


def _save(results: Mapping[str, Any]) -> None:
    for name, value in results.items():
        array = value.detach().numpy() if hasattr(value, "detach") else np.asarray(value)
        np.save(Path(os.environ["BENCH_FOLDER"], f"{name}.npy"), array, allow_pickle=False)


def main() -> None:
    with Client(f"{os.environ['BENCH_FOLDER']}/socket") as driver:
        driver.send_bytes(str(rank()).encode())
        worker = Worker(*sys.argv[1:])
        while request := json.loads(driver.recv_bytes()):
            answer = getattr(worker, request["call"])(**request["arguments"])
            driver.send_bytes(json.dumps(answer, default=float).encode())


if __name__ == "__main__":
    main()
