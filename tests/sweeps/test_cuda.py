"""The sweeps pass the CUDA backend: on the stand-in for CuPy, or a GPU if RUDA_NP_TEST_GPU=1."""

import pytest

from ruda_np import reference
from ruda_np.reference.sweeps import all_sweeps
from tests.cuda import support
from tests.support.checker import check_ours

support.prepare()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", all_sweeps())
def test_ours(op, dtype):
    report = check_ours(reference.find_record(op), dtype, device="cuda", repeats=1)
    assert report.passed, report
