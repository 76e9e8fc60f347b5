"""These tests run on the stand-in for CuPy, or on a real GPU if RUDA_NP_TEST_GPU=1."""

import warnings
from pathlib import Path

import pytest

from bench.gpu import record
from ruda_np.backend import BackendError, get_backend
from ruda_np_cuda.self_check import SelfCheckWarning
from tests.cuda import support

support.prepare()


def pytest_configure():
    if support.ON_GPU:
        try:
            get_backend("cuda")
        except BackendError as error:
            raise pytest.UsageError(error) from None


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    """A whole run on a real GPU leaves a record."""
    whole = [Path(path).resolve() for path in config.args] == [Path(__file__).parent.resolve()]
    whole &= not config.option.keyword and exitstatus != pytest.ExitCode.INTERRUPTED
    if support.ON_GPU and whole and not hasattr(config, "workerinput"):
        stats = terminalreporter.stats
        failed = [report.nodeid for kind in ("failed", "error") for report in stats.get(kind, ())]
        path = record.write("tests", {"passed": len(stats.get("passed", ())), "failed": failed})
        terminalreporter.write_line(f"Recorded in {path}")


@pytest.fixture(autouse=True)
def _no_falling_back():
    """A family that fails its self-check would otherwise pass every test on the portable forms."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", SelfCheckWarning)
        yield


@pytest.fixture
def backend():
    return get_backend("cuda")
