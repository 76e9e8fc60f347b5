import pytest

import ruda_np as rn


@pytest.fixture(params=["reference", "cpu"])
def each_backend(request):
    """Runs the test on the portable kernels, and again on the tuned ones."""
    with rn.use_backend(request.param):
        yield
