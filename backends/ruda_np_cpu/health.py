"""What `ruda-np doctor` and the training banner show of this backend."""

import os
import platform
from collections.abc import Collection, Iterator
from pathlib import Path

import numba
from llvmlite.binding import get_host_cpu_name

from ruda_np.backend import BFLOAT16, FLOAT64, DType
from ruda_np.backend.findings import Finding
from ruda_np.common import cpus
from ruda_np_cpu import threads
from ruda_np_cpu.runtime.caching import KernelCache
from ruda_np_cpu.runtime.processor import HAS_FMA
from ruda_np_cpu.units import choice


def examine() -> Iterator[Finding]:
    yield _threads()
    yield (compiler := _compiler())
    if compiler.status != "broken":
        yield _matrix_unit()
    yield _kernel_cache()


def describe(dtype: DType) -> str:
    count = threads.thread_count()
    if unit := choice.unit_for(dtype):
        products = f"products on {unit.title}"
    elif dtype != BFLOAT16 and (unit := choice.wanted_unit()):
        products = f"no matrix unit in {dtype} (bfloat16 would use {unit.title})"
    else:
        products = "no matrix unit"
    return f"{count} thread{'s' * (count > 1)} a rank, {products}"


def same_bits_on(dtypes: Collection[DType]) -> str:
    """Ranks and resumes are compared by this text, so it names whatever the bits depend on."""
    if not HAS_FMA or FLOAT64 in dtypes:  # in float64, some kernels call the C library
        why = "in float64" if HAS_FMA else "without fused multiply-add"
        library = " ".join(platform.libc_ver()).strip() or platform.platform()
        return f"{_processor()} processors with {library} only, as it works {why}"
    if BFLOAT16 in dtypes and (unit := choice.unit_for(BFLOAT16)):
        return f"processors that multiply bfloat16 on {unit.title}"
    without = " that uses no matrix unit" * (BFLOAT16 in dtypes)
    return f"any AVX2, AVX-512 or NEON processor{without}"


def _broken(subject: str, error: ValueError) -> Finding:
    problem, _, remedy = str(error).partition("; ")
    return Finding(subject, problem, "broken", remedy)


def _threads() -> Finding:
    try:
        count = threads.thread_count()
    except ValueError as error:
        return _broken("threads", error)

    seats = cpus.neighbours()
    ranks, job, variable = len(seats), cpus.usable(seats), threads.THREADS_VARIABLE
    text = f"{count} a process, {ranks} process{'es' * (ranks > 1)} on this node's {job} CPUs"
    if idle := cpus.idleness():
        return Finding("threads", f"{text}; {idle.problem}", "warning", idle.remedy)
    if ranks > job:
        remedy = f"start at most {job} ranks on this node"
        return Finding("threads", f"{text}, which they must share", "warning", remedy)
    if not (share := cpus.share(seats)):
        remedy = "bind each rank to CPUs of its own, or bind none"
        return Finding("threads", f"{text}, but they are bound to the same ones", "warning", remedy)
    if count > share:
        return Finding("threads", f"{text}, which they must share", "warning", f"unset {variable}")
    return Finding("threads", text + f", by {variable}" * bool(os.environ.get(variable)))


def _compiler() -> Finding:
    if numba.config.DISABLE_JIT:
        return Finding("compiler", "Numba is switched off", "broken", "unset NUMBA_DISABLE_JIT")
    return Finding("compiler", f"Numba {numba.__version__}, for {_processor()}")


def _processor() -> str:
    return str(numba.config.CPU_NAME or get_host_cpu_name())


def _matrix_unit() -> Finding:
    subject, variable = "matrix unit", choice.UNIT_VARIABLE
    try:
        unit = choice.wanted_unit()
    except ValueError as error:
        return _broken(subject, error)
    by = f", by {variable}" * bool(os.environ.get(variable))
    if unit is None:
        return Finding(subject, f"none{by}, so bfloat16 is multiplied as float32", "absent")
    if problem := choice.problem_with(unit):
        return Finding(subject, problem, "warning", f"set {variable}=off to skip the unit")
    return Finding(subject, f"{unit.title}{by}; its bfloat16 products agree with float64")


def _kernel_cache() -> Finding:
    # Each folder of kernels has its own cache, found by the rule that finds this file's.
    cache = KernelCache(examine)
    read_only = " and ".join(map(_place, cache.read_only_folders()))
    if cache.is_writable:
        also = f"; {read_only} are read too" * bool(read_only)
        return Finding("kernel cache", _place(cache.cache_path) + also)
    which = f"the kernels that are not in {read_only}" if read_only else "its kernels"
    return Finding(
        "kernel cache",
        f"no folder can be written, so every process compiles {which} again",
        "warning",
        "set NUMBA_CACHE_DIR to a folder that you can write",
    )


def _place(cache_path: str) -> str:
    folder = Path(cache_path)
    where = "the __pycache__ folders" if folder.name == "__pycache__" else "the folders"
    return f"{where} under {folder.parent}"
