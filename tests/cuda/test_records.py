"""The committed records of runs on a GPU, and that the docs claim no more than they hold."""

import json

import pytest

from bench.gpu import record
from tests.support import mpi

RECORDS = sorted(record.FOLDER.glob("*.json"))


@pytest.mark.parametrize("page", ["README.md", "docs/gpu.md"])
def test_the_docs_say_that_no_gpu_has_run_the_kernels_until_one_has(page):
    records = [json.loads(path.read_text()) for path in RECORDS]
    has_run = any(x["card"] != "Stand-in" and x["parts"]["tests"].get("passed") for x in records)
    text = " ".join((mpi.ROOT / page).read_text().split())
    assert has_run or "compiled and emulated, not yet run on a GPU" in text


def test_records_have_honest_names_and_no_folders():
    assert not record.FOLDERS_OF_A_PATH.search("tests/cuda/test_x.py::test[1/2]")
    for path in RECORDS:
        assert path.name.startswith("verdict-") == json.loads(path.read_text())["whole"]
        assert not record.FOLDERS_OF_A_PATH.search(path.read_text())
