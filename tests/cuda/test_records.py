"""The GPU benchmarks run, and the docs claim no more than has been recorded."""

import json
import subprocess
import sys
from unittest import mock

import pytest

from bench.gpu import record
from bench.gpu.__main__ import compare, line_for
from ruda_np_cuda import sources
from tests.cuda.support import emulated_only, module_arguments
from tests.support import mpi


@emulated_only
def test_the_benchmarks_run_and_record_the_card_and_the_sources(tmp_path):
    command = [sys.executable, *module_arguments("bench.gpu"), "--small", "--out", tmp_path]
    subprocess.run(command, env=mpi.environment(), check=True)
    found = json.loads((tmp_path / "small-benchmarks-stand-in.json").read_text())
    assert (found["card"], found["kernel_sources"]) == ("Stand-in", sources.fingerprint())
    assert min(result["ms"] for result in found["results"]) > 0


def test_a_peer_that_fails_is_reported_and_the_run_goes_on():
    peer = mock.Mock(side_effect=RuntimeError("wrong Triton"))
    result = {"name": "row", "ms": 1.0, "peer": "FLA", **compare([], peer, 1)}
    assert line_for(result).endswith("1.000 ms  FLA FAILED: RuntimeError: wrong Triton")


@pytest.mark.parametrize("page", ["README.md", "docs/gpu.md"])
def test_the_docs_say_that_no_gpu_has_run_the_kernels_until_one_has(page):
    records = [json.loads(path.read_text()) for path in record.FOLDER.glob("tests-*.json")]
    has_run = any(
        found["results"]["passed"] and not found["results"]["failed"] for found in records
    )
    text = " ".join((mpi.ROOT / page).read_text().split())
    assert has_run or "compiled and emulated, not yet run on a GPU" in text
