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

from bench import compiling, memory
from bench.row import Run, rank
from bench.rows import family_rows
from ruda_np.backend import is_half


class Worker:
    def __init__(self, family: str, name: str, side: str) -> None:
        row = next(row for row in family_rows(family) if row.name == name)
        self._make = getattr(row, side)
        self._run: Run
        self._baseline = 0

    def figures(self, small: bool) -> dict[str, Any]:
        return dict(self._make(small))

    def prepare(self, small: bool, compiled: bool = False) -> dict[str, Any]:
        """Make the inputs, and save the first results for the driver to compare."""
        self._make(True)()  # Loads the kernels, so that their memory is not counted as the work's.
        if compiled:
            compiling.start_compiler()
        self._run = self._make(small, compiled=True) if compiled else self._make(small)
        self._baseline = memory.reset_peak()
        start = time.perf_counter()
        results = self._run()
        seconds = time.perf_counter() - start
        if rank() == 0:
            _save(results)
        if not compiled:
            return {}
        del results
        memory.reset_peak()  # The peak is that of the compiled work, and not of compiling it.
        return {"first_call_seconds": seconds, "graphs": compiling.graph_count()}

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
        if type(value).__module__ == "torch":
            value = value.detach().float() if value.itemsize == 2 else value.detach()
        array = value.numpy() if hasattr(value, "detach") else np.asarray(value)
        array = array.astype(np.float32) if is_half(array.dtype) else array
        np.save(Path(os.environ["BENCH_FOLDER"], f"{name}.npy"), array, allow_pickle=False)


def main() -> None:
    with Client(f"{os.environ['BENCH_FOLDER']}/socket") as driver:
        driver.send_bytes(str(rank()).encode())
        worker = Worker(*sys.argv[1:])
        while request := json.loads(driver.recv_bytes()):
            try:
                answer = getattr(worker, request["call"])(**request["arguments"])
            except Exception as error:
                # Not an answer: the worker must end, or the other ranks would wait for it.
                reason = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
                Path(os.environ["BENCH_FOLDER"], "failure").write_text(reason)
                raise
            driver.send_bytes(json.dumps(answer, default=float).encode())


if __name__ == "__main__":
    main()
