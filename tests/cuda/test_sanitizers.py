"""The kernels under AddressSanitizer and ThreadSanitizer, and with each barrier taken out."""

import contextlib
import os
import platform
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from ruda_np.backend import BFLOAT16, FLOAT32, get_backend
from ruda_np_cuda import sources
from ruda_np_cuda.self_check import Family, disagreement
from tests.cuda import emulator, support, workloads
from tests.cuda.workloads import record_and_case
from tests.support import mpi
from tests.support.catalogue_checks import assert_matches_float64
from tests.support.tuned import tuned_calls

pytestmark = support.emulated_only

LIBRARIES = {"address": "libasan.so", "thread": "libtsan.so"}


def under(sanitizer, function, *arguments):
    """Call a function of this module in a Python that has the sanitizer loaded."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (LIBRARIES[sanitizer], "libstdc++.so")
    ]
    environment = mpi.environment(
        ASAN_OPTIONS="detect_leaks=0",
        TSAN_OPTIONS="halt_on_error=1",
        OPENBLAS_NUM_THREADS="1",
        **{emulator.SANITIZER_VARIABLE: sanitizer},
    )
    call = (
        f"import {__name__} as tests; tests.support.prepare(); tests.{function.__name__}{arguments}"
    )
    command = ["env", f"LD_PRELOAD={os.pathsep.join(libraries)}", sys.executable, "-c", call]
    # Older sanitizers cannot cope with widely randomised addresses. Some containers forbid this.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0:
        command = [*fixed_addresses, *command]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def check(op, name):
    with workloads.on_the_ops_own_kernels():
        assert_matches_float64(*record_and_case(op, name), "bfloat16", device="cuda")


def check_family(name):
    with tuned_calls(backend := get_backend("cuda")) as ran:
        assert disagreement(workloads.families()[name].example, backend, BFLOAT16) == ""
    assert any(each.startswith(f"{name}.") for each in ran)


def run_workloads(family_names, cases):
    with mock.patch.object(Family, "is_trusted", return_value=True):  # it would repeat the work
        for name in family_names:
            check_family(name)
        for case in cases:
            check(*case)


SMALL_FAMILIES = (
    "activations",
    "delta_gating",
    "dropout",
    "elementwise",
    "embedding",
    "logit_rows",
    "newton_schulz",
    "norms",
    "rotary",
    "short_conv",
    "sums",
    "updates",
)
DELTA, ATTENTION = "chunk_gated_delta_rule", "flash_attention"
SISO, MIMO = "mamba3_siso", "mamba3_mimo"
WORKLOADS = {
    "address": {
        "fused": (SMALL_FAMILIES, [("rms_norm", "wide and odd"), ("short_conv", "8 taps")]),
        "gated delta": ((), [(DELTA, x) for x in ("ragged heads, a batch", "packed", "odd heads")]),
        "kda": ((), [(DELTA, x) for x in ("KDA, odd heads", "KDA, a step")]),
        "kda chunks": ((), [(DELTA, x) for x in ("KDA, ragged heads, a batch", "KDA, packed")]),
        "stretches": (("gated_delta", "mamba3"), [(DELTA, "a step, ragged")]),
        "mamba": ((), [(SISO, "groups, a batch"), (SISO, "packed"), (MIMO, "rank 8, groups")]),
        "attention": ((), [(ATTENTION, x) for x in ("masked", "decoding", "queries without keys")]),
        "more attention": ((), [(ATTENTION, x) for x in ("decoding in pieces", "dropout, packed")]),
    },
    "thread": {
        "fused": (SMALL_FAMILIES, []),
        "chunks": ((), [(DELTA, "small"), (DELTA, "KDA, small")]),
        "stretches": (("gated_delta",), []),
        "mamba": ((), [(SISO, "small")]),
        "tokens": ((), [("gated_delta_rule", "small")]),
        "attention": ((), [(ATTENTION, x) for x in ("small", "decoding", "dropout, heads of 256")]),
    },
}


def test_every_family_has_a_workload():
    assert workloads.families().keys() == {*SMALL_FAMILIES, "gated_delta", "mamba3", "attention"}


@pytest.mark.parametrize(
    ("sanitizer", "name"), [(x, name) for x in WORKLOADS for name in WORKLOADS[x]]
)
def test_the_sanitizer_finds_nothing(sanitizer, name):
    finished = under(sanitizer, run_workloads, *WORKLOADS[sanitizer][name])
    assert finished.returncode == 0, finished.stderr[-4000:]


def launch_faulty(body, blocks):
    source = (
        sources.specialised("common.cuh")
        + f'\nextern "C" __global__ void faulty(float* x) {{ {body} }}'
    )
    array = np.zeros(64, FLOAT32)
    emulator.Kernel(source, "faulty").launch((blocks,), 64, [np.uintp(array.ctypes.data).tobytes()])


@pytest.mark.parametrize(
    ("sanitizer", "body", "blocks", "report"),
    [
        ("address", "x[0] = x[threadIdx.x + 1];", 1, "heap-buffer-overflow"),
        ("thread", "x[threadIdx.x] += 1;", 2, "data race"),
        (
            "thread",
            "auto& s = static_shared<float[64]>(); s[threadIdx.x] = 1; x[threadIdx.x] = s[0];",
            1,
            "data race",
        ),
    ],
    ids=["a read too far", "a race between blocks", "a race in shared memory"],
)
def test_the_sanitizer_finds_a_planted_fault(sanitizer, body, blocks, report):
    assert report in under(sanitizer, launch_faulty, body, blocks).stderr


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("if (threadIdx.x < 32) __syncthreads();", "some threads are at"),
        ("if (threadIdx.x % 2) exchange(0, 1);", "some threads are at"),
        ("store(x, load<4>(x + 1));", "misaligned"),
        ("start_copy(&static_shared<Packed<float, 4>>(), x + 1, false);", "misaligned"),
        ("static_shared<Floats<63>>()[threadIdx.x + 1] = 0;", "out of bounds"),
        ("dynamic_shared<float>() = 0;", "too little dynamic shared memory"),
    ],
)
def test_the_emulator_finds_a_planted_fault(body, report):
    with pytest.raises(emulator.KernelFault, match=report):
        launch_faulty(body, 1)


def one_stage_attention():
    with workloads.little_shared_memory():
        check(ATTENTION, "heads of 128, grouped")


# For each file that has barriers, a check that passes all of them.
CHECKS = {
    "common.cuh": lambda: check_family("norms"),
    "embedding.cu": lambda: check_family("embedding"),
    "sums.cu": lambda: check_family("sums"),
    "stretches.cuh": lambda: check_family("updates"),
    "tiles.cuh": one_stage_attention,
    "attention_keys.cu": lambda: check(ATTENTION, "dropout, heads of 256"),
    "attention_decode.cu": lambda: check(ATTENTION, "decoding"),
    "gated_delta_tokens.cu": lambda: check("gated_delta_rule", "small"),
    "gated_delta_prepare.cu": lambda: check(DELTA, "small"),
    "chunk_gradients.cuh": lambda: check(DELTA, "small"),
    "gated_delta_gradients.cu": lambda: check(DELTA, "KDA, small"),
    "channel_scores.cuh": lambda: check(DELTA, "KDA, small"),
    "channel_gradients.cuh": lambda: check(DELTA, "KDA, small"),
    "chunk_fold.cu": lambda: check_family("gated_delta"),
    "mamba3_prepare.cu": lambda: check(SISO, "small"),
}
BARRIERS = [
    (path.name, number)
    for path in sorted(sources.FOLDER.glob("*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), start=1)
    if "__syncthreads()" in line
]


@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_taking_out_a_barrier_gives_wrong_numbers(file, line):
    def passes(backwards):
        failures = AssertionError, emulator.KernelFault  # a branch may depend on shared memory
        with emulator.order(backwards=backwards), contextlib.suppress(*failures):
            CHECKS[file]()
            return True
        return False

    assert passes(backwards=False)  # which also gets the self-checks done
    with emulator.without_barrier(file, line):
        assert not (passes(backwards=False) and passes(backwards=True))
