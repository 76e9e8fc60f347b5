"""These tests run on the stand-in for CuPy, or on a real GPU if RUDA_NP_TEST_GPU=1."""

import os
import warnings
from unittest import mock

import pytest

from ruda_np.backend import BFLOAT16, FLOAT16, BackendError, get_backend
from ruda_np_cuda.self_check import SelfCheckWarning
from tests.cuda import support, workloads
from tests.support import mpi

support.prepare()


def pytest_configure():
    if support.ON_GPU:
        try:
            get_backend("cuda")
        except BackendError as error:
            raise pytest.UsageError(error) from None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A bare GPU machine may lack what the commands need, which is no fault of the backend's."""
    report = yield
    is_about_commands = support.ON_GPU and report.failed and "ruda_np/cli/" in report.longreprtext
    if is_about_commands and (unmet := support.unmet_requirement("typer")):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"missing: {unmet}")
    return report


@pytest.fixture(autouse=True)
def _launcher_if_any(monkeypatch):
    """Without a GPU, a missing MPI stays a failure: nothing would record the gap."""
    if support.ON_GPU and not support.has_mpi():
        monkeypatch.setattr(mpi, "launcher", lambda: support.skip_for_want_of("mpirun and mpi4py"))


@pytest.fixture(autouse=True)
def _faults_stay_with_their_test():
    """A fault on the GPU spoils its process for good. xdist replaces one that ends."""
    yield
    if support.ON_GPU:
        try:
            get_backend("cuda").synchronize()
        except RuntimeError:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)
            raise


@pytest.fixture(autouse=True)
def _no_falling_back():
    """A family that fails its self-check would otherwise pass every test on the portable forms."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", SelfCheckWarning)
        yield


@pytest.fixture
def backend():
    return get_backend("cuda")


@pytest.fixture
def launched(backend):
    """The names of the kernels that have been launched, half precision's self-checks aside."""
    from ruda_np_cuda.launch import Launcher

    for family in workloads.families().values():
        for dtype in (FLOAT16, BFLOAT16):
            family.is_trusted(backend, dtype)
    with mock.patch.object(
        Launcher, "__call__", autospec=True, side_effect=Launcher.__call__
    ) as spy:
        yield lambda: [call.args[0].name for call in spy.call_args_list]
