"""These tests run on the stand-in for CuPy, or on a real GPU if RUDA_NP_TEST_GPU=1."""

import warnings

import pytest

from ruda_np.backend import get_backend
from ruda_np_cuda.self_check import SelfCheckWarning
from tests.cuda import support

support.prepare()


@pytest.fixture(autouse=True)
def _no_falling_back():
    """A family that fails its self-check would otherwise pass every test on the portable forms."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", SelfCheckWarning)
        yield


@pytest.fixture
def backend():
    return get_backend("cuda")
