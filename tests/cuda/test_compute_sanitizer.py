"""The kernels under NVIDIA's compute-sanitizer, where it is installed and supports the card."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from ruda_np.backend import BFLOAT16, FLOAT32, get_backend
from ruda_np.reference.evaluation import evaluate
from ruda_np_cuda import sources
from ruda_np_cuda.self_check import Draw, Family
from tests.cuda import support, workloads
from tests.support import mpi

pytestmark = support.real_only

_FOUND_A_FAULT = 86
_FAULTS = {
    "memcheck": "x[threadIdx.x + 1] = 0;",
    "racecheck": "__shared__ volatile float s[64]; s[threadIdx.x] = 1; x[threadIdx.x] = s[0];",
}


def under(tool, function, *arguments):
    """Call a function of this module. Only our own kernels are examined."""
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        support.skip_for_want_of("compute-sanitizer")
    text = "".join(path.read_text("utf-8") for path in sources.FOLDER.glob("*.cu*"))
    names = ["faulty", *sources.kernels_in(text)]
    command = [
        program,
        *("--tool", tool, "--error-exitcode", str(_FOUND_A_FAULT), "--report-api-errors", "no"),
        *("--launch-timeout", "120"),  # a busy machine is slow to start Python
        *(word for name in names for word in ("--kernel-name", f"kne={name}")),
        *(
            sys.executable,
            "-c",
            f"import {__name__} as tests; tests.{function.__name__}{arguments}",
        ),
    ]
    finished = subprocess.run(
        command, env=mpi.environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if "Device not supported" in finished.stdout:
        support.skip_for_want_of("a compute-sanitizer that supports this machine")
    return finished


def backend_without_a_pool():
    """The pool rounds sizes up and cuts arrays from larger blocks, which would hide an overrun."""
    backend = get_backend("cuda")
    backend.xp.cuda.set_allocator(None)
    return backend


def run_workloads(with_cases):
    backend = backend_without_a_pool()
    with mock.patch.object(Family, "is_trusted", return_value=True):  # it would repeat the work
        for family in workloads.families().values():
            family.example(backend, Draw(backend, BFLOAT16))
        for op, cases in workloads.CASES.items() if with_cases else ():
            for name in cases:
                record, case = workloads.record_and_case(op, name)
                evaluate(record, record.arguments(case, BFLOAT16), device="cuda")
    backend.synchronize()


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool):
    """racecheck is slow, so it gets only each family's example."""
    finished = under(tool, run_workloads, tool != "racecheck")
    assert finished.returncode == 0, f"{tool} objects:\n{finished.stdout[:6000]}"


def launch_faulty(body):
    backend = backend_without_a_pool()
    source = f'extern "C" __global__ void faulty(float* x) {{ {body} }}'
    backend.xp.RawKernel(source, "faulty")((1,), (64,), (backend.empty((64,), FLOAT32),))
    backend.synchronize()


@pytest.mark.parametrize("tool", _FAULTS)
def test_the_sanitizer_finds_a_planted_fault(tool):
    report = under(tool, launch_faulty, _FAULTS[tool]).stdout
    assert re.search(r"Invalid __global__ write|Race reported", report), report
