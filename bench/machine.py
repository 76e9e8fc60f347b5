"""What the benchmarks run on, and the most that it can do."""

import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_name
from threadpoolctl import threadpool_info, threadpool_limits

from ruda_np_cpu.units import chosen_unit


def describe(threads: int) -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(names, platform.machine()),
        "microarchitecture": get_host_cpu_name(),
        "matrix_unit": unit.name if (unit := chosen_unit()) else None,
        "threads": threads,
        "blas_kernel": threadpool_info()[0].get("architecture"),
        "python": platform.python_version(),
        **{name: version(name) for name in ("numpy", "numba", "torch", "transformers")},
        "flops_per_second": _gemm_ceiling(threads),
        "bytes_per_second": _bandwidth_ceiling(threads),
    }


def _gemm_ceiling(threads: int) -> float:
    """NumPy's float32 product at 2048³."""
    a, b, product = np.ones((3, 2048, 2048), np.float32)
    with threadpool_limits(threads):
        return 2 * 2048**3 / _best_seconds(lambda: np.matmul(a, b, out=product))


def _bandwidth_ceiling(threads: int) -> float:
    """Bytes read and written by the better of two passes over 512 MB: in place, or only reading."""
    parts = np.array_split(np.ones(2**27, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        updating = _best_seconds(lambda: list(pool.map(lambda x: np.negative(x, out=x), parts)))
        reading = _best_seconds(lambda: list(pool.map(np.max, parts)))
    return 2**29 * max(2 / updating, 1 / reading)


def _best_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(5))
