"""Start the worker of one side of a row, on one rank or several, and talk to it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any, Self

# Without these, PyTorch loses much of its time to page faults, which would flatter us.
TUNED_TORCH = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "68719476736"}

ROOT = Path(__file__).parents[1]

OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def launcher() -> str:
    """MPIRUN, or else the environment's own mpirun, or else the system's."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ.get("MPIRUN") or shutil.which("mpirun", path=search_path) or "mpirun"


class WorkerProcess:
    """A waiting worker sleeps on its socket, so the other side has the cores to itself."""

    def __init__(
        self, family: str, name: str, side: str, *, ranks: int, threads: int, is_torch: bool = False
    ) -> None:
        self._stack = ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        threads_a_rank = str(max(threads // ranks, 1))
        environment = {
            "TORCHINDUCTOR_CACHE_DIR": str(ROOT / "build" / "inductor"),
            **os.environ,
            **OPEN_MPI,
            **({**TUNED_TORCH, "OMP_NUM_THREADS": threads_a_rank} if is_torch else {}),
            "RUDA_NP_NUM_THREADS": threads_a_rank,
            "BENCH_FOLDER": str(self.folder),
            "BENCH_RANKS": str(ranks),
        }
        command = [sys.executable, "-m", "bench.worker", family, name, side]
        if ranks > 1:
            command = [launcher(), "-n", str(ranks), *command]
        with Listener(str(self.folder / "socket"), backlog=ranks) as listener:
            self._process = subprocess.Popen(
                command, env=environment, cwd=ROOT, stdin=subprocess.DEVNULL
            )
            connections = [self._stack.enter_context(listener.accept()) for _ in range(ranks)]
        self._ranks = sorted(connections, key=lambda connection: int(connection.recv_bytes()))

    def ask(self, call: str, **arguments: Any) -> list[dict[str, Any]]:
        """Each rank's answer."""
        for connection in self._ranks:
            connection.send_bytes(json.dumps({"call": call, "arguments": arguments}).encode())
        try:
            return [json.loads(connection.recv_bytes()) for connection in self._ranks]
        except (EOFError, OSError):
            failure = self.folder / "failure"
            reason = failure.read_text() if failure.exists() else "the worker ended without a word"
            raise RuntimeError(reason) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._ranks:
            with suppress(OSError):
                connection.send_bytes(b"null")
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.terminate()
        self._stack.close()
