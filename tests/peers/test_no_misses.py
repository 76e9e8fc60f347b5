"""`reference.check` catches planted faults, and passes the same kernels without them."""

import functools
import re
from pathlib import Path

import pytest

from ruda_np import reference
from tests.peers.honest import widening
from tests.peers.planted_faults import FAULTS


def check(op, kernel, fault, dtype):
    function = widening(reference.find_record(op), functools.partial(kernel, fault))
    return reference.check(op, function, framework="torch", dtype=dtype)


def is_caught(op, kernel, fault, dtype):
    """By a wrong number: an exception would be the fault of this test."""
    report = check(op, kernel, fault, dtype)
    assert not any(case.failure for case in report.cases), report
    return not report.passed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("op", "kernel"), list({op: kernel for op, kernel, _ in FAULTS}.items()))
def test_the_kernels_pass_without_their_faults(op, kernel, dtype):
    report = check(op, kernel, None, dtype)
    assert report.passed, report


@pytest.mark.parametrize(
    ("op", "kernel", "fault"), FAULTS, ids=lambda x: x if isinstance(x, str) else ""
)
def test_every_fault_is_caught_in_float32(op, kernel, fault):
    assert is_caught(op, kernel, fault, "float32")


def test_the_docs_give_the_share_caught_in_bfloat16():
    missed = [planted[2] for planted in FAULTS if not is_caught(*planted, "bfloat16")]
    text = (Path(__file__).parents[2] / "docs/checking.md").read_text()
    stated = re.search(r"all (\d+) are caught in\s+float32, and (\d+) in\s+bfloat16", text)
    assert tuple(map(int, stated.groups())) == (len(FAULTS), len(FAULTS) - len(missed)), missed
    assert len(FAULTS) >= 40
