"""Without a matrix unit, exact runs have the same bits on every processor, this one too."""

import json
import platform
import subprocess
import sys

import numpy as np
import pytest

from ruda_np_cpu.runtime.processor import VECTOR_BYTES
from tests.exact import pinned
from tests.support.mpi import ROOT, environment

PINNED = json.loads(pinned.PINNED_FILE.read_text())
RENEWAL = (
    "If a change is meant to alter the bits, run `python -m tests.exact.pinned > "
    "tests/exact/pinned.json` and `make test-arm`, and say so in the commit."
)


def test_this_processor_gives_the_pinned_bits(tmp_path):
    assert pinned.hashes(tmp_path) == PINNED, RENEWAL


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON has one width")
def test_registers_of_another_width_give_them_too():
    """Those of NEON's width, with NumPy on its plainest code."""
    variables = environment(
        NUMBA_CPU_NAME="x86-64",
        NUMBA_CPU_FEATURES="+sse4.2,+fma",
        NPY_DISABLE_CPU_FEATURES=" ".join(np.show_config("dicts")["SIMD Extensions"]["found"]),
    )
    code = "from ruda_np_cpu.runtime.processor import VECTOR_BYTES; print(VECTOR_BYTES)"
    width, found = (
        subprocess.check_output([sys.executable, *arguments], env=variables, cwd=ROOT, text=True)
        for arguments in (("-c", code), ("-m", "tests.exact.pinned"))
    )
    assert int(width) != VECTOR_BYTES
    assert json.loads(found) == PINNED, RENEWAL
