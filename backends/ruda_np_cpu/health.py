"""What `ruda-np doctor` and the training banner show of this backend."""

import os
import platform
from collections.abc import Collection, Iterator
from pathlib import Path

import numba
from llvmlite.binding import get_host_cpu_name

from ruda_np.backend import BFLOAT16, FLOAT64, DType
from ruda_np.backend.findings import Finding
from ruda_np.common.launcher import local_size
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

    ranks, own, job = local_size(), threads.allowed_cpus(0), int(threads.job_cpus())
    text = f"{count} a process, {ranks} process{'es' * (ranks > 1)} on this node's {job} CPUs"
    variable = threads.THREADS_VARIABLE
    if own < job // ranks:
        return Finding(
            "threads",
            f"{text}; the launcher pinned each to {own}, so the rest are idle",
            "warning",
            "use `mpirun --bind-to none`, `srun --cpus-per-task N`, or one rank for each core",
        )
    if ranks > job:
        remedy = f"start at most {job} ranks on this node"
        return Finding("threads", f"{text}, which they must share", "warning", remedy)
    if count > min(own, job // ranks):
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
    try:
        # Each folder of kernels has its own cache, found by the rule that finds this file's.
        folder = Path(KernelCache(examine).cache_path)
    except (RuntimeError, OSError):
        return Finding(
            "kernel cache",
            "no folder can be written, so every process compiles its kernels again",
            "warning",
            "set NUMBA_CACHE_DIR to a folder that you can write",
        )
    where = "the __pycache__ folders" if folder.name == "__pycache__" else "the folders"
    return Finding("kernel cache", f"{where} under {folder.parent}")
