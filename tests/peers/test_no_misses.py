"""`reference.check` catches faults that it was not tuned on, and passes their honest kernels."""

import re
from pathlib import Path

import pytest

from tests.peers.faults.held_out import FAULTS
from tests.peers.faults.planting import missed, must_be_caught
from tests.support.checker import shared_answers


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", dict.fromkeys(fault.op for fault in FAULTS))
def test_every_fault_is_caught_that_the_dtype_can_show(op, dtype):
    faults = [fault for fault in FAULTS if fault.op == op and must_be_caught(fault, dtype)]
    with shared_answers():
        assert [fault.name for fault in missed(faults, dtype)] == []


def test_the_docs_count_these_faults():
    text = (Path(__file__).parents[2] / "docs/checking.md").read_text(encoding="utf-8")
    stated = re.search(r"\| Held out \| (\d+) \| (\d+) \|", text)
    large = sum(must_be_caught(fault, "bfloat16") for fault in FAULTS)
    assert tuple(map(int, stated.groups())) == (len(FAULTS), large)
